#include "api/jagged_args.h"

#include <inttypes.h>

/* The first tensor that has samples sets their number. */
static int64_t sample_count(jagged_reader *r, int64_t own) {
    if (!r->knows_samples) r->problem.samples = (int)own;
    r->knows_samples = true;
    return r->problem.samples;
}

static ak_status read_offsets(jagged_reader *r, argument a, integers *list) {
    extents size;
    if (!given(a)) return AK_OK;
    TRY(ak_read_extents(a, INTEGER_DTYPES, "s", &size));
    if (size.samples == 0)
        return FAIL(AK_INVALID, "%s is empty, but must have B + 1 elements", a.name);
    return ak_read_integers(a, sample_count(r, size.samples - 1) + 1, false, list);
}

/* An axis of one element gets the stride that it would have if it were longer. */
static ak_status read_values(jagged_reader *r, argument a, unsigned dtypes, jagged *t) {
    view *v = &t->values;
    extents size = {.rows = a.tensor->shape[0], .columns = 1};
    const bool by_sample = is_dense(t) && (a.tensor->rank != 2 || t == r->problem.operands);
    const char *axes = t->blocks ? "r" : by_sample ? "src" : "rc";
    if (!t->blocks) TRY(ak_read_extents(a, dtypes, axes, &size));
    if (by_sample) size.samples = sample_count(r, size.samples);
    TRY(ak_read_view(a, dtypes, axes, size, v));
    if (size.columns <= 1) v->column_stride = dtype_bytes(v->dtype);
    if (size.rows <= 1) v->row_stride = size.columns * v->column_stride;
    if (size.columns <= 1 && size.rows > 1) v->column_stride = v->row_stride;
    t->columns = (int)size.columns;
    t->rows = is_dense(t) ? (int)size.rows : 0;
    t->limit = is_dense(t) ? 0 : size.rows;
    return AK_OK;
}

ak_status ak_read_jagged(jagged_reader *r, int role, const jagged_argument *a, unsigned dtypes) {
    jagged *t = &r->problem.operands[role];
    const char *name = r->names[role] = a->name;
    const ak_jagged *from = a->from;
    const argument rows = a->offsets, columns = a->column_offsets, blocks = a->block_offsets;
    if (given(columns) && !(given(rows) && given(blocks)))
        return FAIL(AK_INVALID, "%s needs offsets and block_offsets beside it", columns.name);
    if (role == OPERAND_OUT && (from->transposed || from->skip))
        return FAIL(AK_INVALID, "%s is an output, and cannot be transposed or skip rows", name);
    if (from->skip < 0 || (from->skip && (!given(rows) || given(blocks))))
        return FAIL(AK_INVALID, "%s.skip is %d, but must not be negative, and is only for rows",
                    name, from->skip);
    t->blocks = given(blocks);
    TRY(read_offsets(r, rows, t->blocks ? &t->heights : &t->starts));
    TRY(read_offsets(r, blocks, &t->starts));
    t->widths = t->heights;
    TRY(read_offsets(r, columns, &t->widths));
    t->skip = from->skip;
    t->transposed = from->transposed;
    return read_values(r, a->values, dtypes, t);
}

ak_status ak_read_jagged_like(jagged_reader *r, int role, argument a, const ak_jagged *like) {
    const ak_tensor *model = &like->values;
    jagged *t = &r->problem.operands[role];
    const extents size = {model->shape[0], 1, model->shape[model->rank == 3],
                          model->shape[model->rank - 1]};
    *t = r->problem.operands[OPERAND_A];
    r->names[role] = r->names[OPERAND_A];
    const char *axes = model->rank == 1 ? "r" : model->rank == 2 ? "rc" : "src";
    TRY(ak_read_view(a, DTYPE(model->dtype), axes, size, &t->values));
    return read_values(r, a, DTYPE(model->dtype), t);
}

ak_status ak_read_max_length(ak_optional_int option, jagged_problem *p) {
    if (option.value < 0)
        return FAIL(AK_INVALID, "max_length is %" PRId64 ", but must not be negative",
                    option.value);
    p->max_length = option.set ? clamp_int(option.value, 0, AK_MAX_LENGTH) : AK_MAX_LENGTH;
    return AK_OK;
}

static ak_status refuse_matrix(const jagged_reader *r, int role, int sample, fault kind) {
    const jagged *t = &r->problem.operands[role];
    offset_pair found = offsets_at(&t->starts, sample);
    int64_t limit = t->limit;
    if (kind == BAD_OFFSETS && is_valid(found, limit)) { /* so a block's height or width is bad */
        limit = AK_MAX_LENGTH;
        found = offsets_at(&t->heights, sample);
        if (is_valid(found, limit)) found = offsets_at(&t->widths, sample);
    }
    return FAIL(AK_INVALID,
                "sample %d of %s has offsets %" PRId64 " and %" PRId64 " out of %" PRId64
                ", but %s",
                sample, r->names[role], found.begin, found.end, limit, ak_fault_rule(kind));
}

ak_status ak_check_samples(const jagged_reader *r) {
    const jagged_problem *p = &r->problem;
    for (int sample = 0; sample < p->samples; sample++) {
        sample_matrix m[OPERANDS];
        for (int role = OPERANDS - 1; role >= 0; role--) {
            const fault kind = find_matrix(p, role, sample, &m[role]);
            if (kind) return refuse_matrix(r, role, sample, kind);
        }
        if (lengths_fault(p, sample, m))
            return FAIL(AK_INVALID, "sample %d has a %d x %d, b %d x %d and out %d x %d, but %s",
                        sample, m[OPERAND_A].used_rows, m[OPERAND_A].used_columns,
                        m[OPERAND_B].used_rows, m[OPERAND_B].used_columns, m[OPERAND_OUT].used_rows,
                        m[OPERAND_OUT].used_columns, ak_fault_rule(UNEQUAL_LENGTHS));
    }
    return AK_OK;
}
