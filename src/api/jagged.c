#include <inttypes.h>
#include <stdio.h>

#include "api/args.h"
#include "api/jagged_args.h"
#include "api/overlap.h"
#include "cpu/cpu.h"
#include "cuda/backend.h"

static ak_status run(const jagged_reader *r, const field_table *table, const void *args,
                     ak_call *call) {
    const bool writes_offsets = r->problem.map == AK_PREPEND;
    if (!call->measure) TRY(ak_check_overlap(table, args, writes_offsets));
    if (call->context->device == AK_CUDA) return ak_cuda_jagged(&r->problem, call);
    if (!call->measure) TRY(ak_check_samples(r));
    return ak_cpu_jagged(&r->problem, call);
}

/* ---- Products ---- */

enum { RAGGED = -1 };

/* What the host knows of an operand's matrices. */
static sample_matrix known_extents(const jagged *t) {
    const sample_matrix m = {.used_rows = is_dense(t) ? t->rows : RAGGED,
                             .used_columns = t->blocks ? RAGGED : t->columns};
    return t->transposed ? transpose_of(m) : m;
}

static ak_status check_product_extents(const jagged_problem *p) {
    sample_matrix m[OPERANDS];
    char text[OPERANDS][2][12];
    for (int i = 0; i < OPERANDS; i++) m[i] = known_extents(&p->operands[i]);
    if (can_multiply(m)) return AK_OK;
    for (int i = 0; i < 2 * OPERANDS; i++) {
        const int extent = i % 2 ? m[i / 2].used_columns : m[i / 2].used_rows;
        (void)snprintf(text[i / 2][i % 2], sizeof **text, extent == RAGGED ? "n" : "%d", extent);
    }
    return FAIL(AK_INVALID, "matrices of %s x %s times %s x %s do not give %s x %s",
                text[OPERAND_A][0], text[OPERAND_A][1], text[OPERAND_B][0], text[OPERAND_B][1],
                text[OPERAND_OUT][0], text[OPERAND_OUT][1]);
}

static ak_status product(const ak_jagged_product_args *given_args, ak_call *call) {
    ak_jagged_product_args args;
    jagged_reader r = {.problem.kind = JAGGED_PRODUCT};
    TRY(ak_check_context(call->context));
    TRY(ak_read_args(&ak_jagged_product_fields, &args, given_args));
    TRY(ak_read_jagged(&r, OPERAND_A, JAGGED_ARGUMENT(&args, a), FLOAT_DTYPES));
    TRY(ak_read_jagged(&r, OPERAND_B, JAGGED_ARGUMENT(&args, b), DTYPE(args.a.values.dtype)));
    TRY(ak_read_jagged(&r, OPERAND_OUT, JAGGED_ARGUMENT(&args, out), DTYPE(args.a.values.dtype)));
    TRY(ak_read_max_length(args.max_length, &r.problem));
    TRY(check_product_extents(&r.problem));
    r.problem.allow_tf32 = args.allow_tf32;
    return run(&r, &ak_jagged_product_fields, &args, call);
}

ak_status ak_jagged_product(const ak_jagged_product_args *args, const ak_context *context) {
    return product(args, &(ak_call){.context = context});
}

ak_status ak_jagged_product_workspace(const ak_jagged_product_args *args, const ak_context *context,
                                      size_t *bytes) {
    if (!bytes) return FAIL(AK_INVALID, "bytes is NULL");
    *bytes = 0;
    return product(args, &(ak_call){.context = context, .measure = bytes});
}

/* ---- Softmax ---- */

static ak_status softmax(const ak_jagged_softmax_args *given_args, ak_call *call) {
    ak_jagged_softmax_args args;
    jagged_reader r = {.problem.kind = JAGGED_SOFTMAX};
    TRY(ak_check_context(call->context));
    TRY(ak_read_args(&ak_jagged_softmax_fields, &args, given_args));
    if (args.x.skip) return FAIL(AK_INVALID, "x.skip is %d, but must be 0", args.x.skip);
    r.problem.down_columns = args.x.transposed;
    args.x.transposed = false;
    TRY(ak_read_jagged(&r, OPERAND_A, JAGGED_ARGUMENT(&args, x), FLOAT_DTYPES));
    TRY(ak_read_jagged_like(&r, OPERAND_OUT, ARGUMENT(&args, out), &args.x));
    if (given(ARGUMENT(&args, grad_out)))
        TRY(ak_read_jagged_like(&r, OPERAND_B, ARGUMENT(&args, grad_out), &args.x));
    TRY(ak_read_max_length(args.max_length, &r.problem));
    return run(&r, &ak_jagged_softmax_fields, &args, call);
}

ak_status ak_jagged_softmax(const ak_jagged_softmax_args *args, const ak_context *context) {
    return softmax(args, &(ak_call){.context = context});
}

ak_status ak_jagged_softmax_workspace(const ak_jagged_softmax_args *args, const ak_context *context,
                                      size_t *bytes) {
    if (!bytes) return FAIL(AK_INVALID, "bytes is NULL");
    *bytes = 0;
    return softmax(args, &(ak_call){.context = context, .measure = bytes});
}

/* ---- Maps ---- */

static uint64_t twice(uint32_t word) { return (uint64_t)word << 32 | word; }

static ak_status read_fill(double fill, ak_dtype dtype, uint64_t *bits) {
    if (DTYPE(dtype) & FLOAT_DTYPES) {
        const float x = (float)fill;
        const uint32_t half = dtype == AK_F16 ? f16_of_float(x) : bf16_of_float(x);
        *bits = twice(dtype == AK_F32 ? bits_of_float(x) : half << 16 | half);
        return AK_OK;
    }
    const double limit = dtype == AK_I32 ? 0x1p31 : 0x1p63;
    if (!(fill >= -limit && fill < limit) || fill != floor(fill))
        return FAIL(AK_INVALID, "fill is %g, but must be an integer that out can hold", fill);
    *bits = dtype == AK_I32 ? twice((uint32_t)(int32_t)fill) : (uint64_t)(int64_t)fill;
    return AK_OK;
}

/* Kernels write out.offsets and so cannot read them: they find out's samples from b's offsets. */
static ak_status describe_prepend(jagged_problem *p) {
    jagged *out = &p->operands[OPERAND_OUT];
    const jagged *a = &p->operands[OPERAND_A], *b = &p->operands[OPERAND_B];
    if (!is_dense(a) || is_dense(b) || is_dense(out) || b->blocks || out->blocks || a->transposed ||
        b->transposed || b->skip)
        return FAIL(AK_INVALID, "AK_PREPEND takes a dense a, and plain rows as b and out");
    const int64_t rows = b->limit + (int64_t)a->rows * p->samples;
    if (out->limit != rows || a->columns != out->columns || b->columns != out->columns)
        return FAIL(AK_INVALID,
                    "out has shape (%" PRId64 ", %d), but a and b have %" PRId64
                    " rows, of %d and %d columns",
                    out->limit, out->columns, rows, a->columns, b->columns);
    p->new_offsets = out->starts;
    out->starts = b->starts;
    out->limit = b->limit;
    out->rows = a->rows;
    out->values.sample_stride = a->rows * out->values.row_stride;
    return AK_OK;
}

ak_status ak_jagged_map(const ak_jagged_map_args *given_args, const ak_context *context) {
    ak_jagged_map_args args;
    jagged_reader r = {.problem.kind = JAGGED_MAP};
    TRY(ak_check_context(context));
    TRY(ak_read_args(&ak_jagged_map_fields, &args, given_args));
    if ((unsigned)args.map > AK_PREPEND)
        return FAIL(AK_INVALID, "map is %d, not one of ak_map", (int)args.map);
    r.problem.map = args.map;
    TRY(ak_read_jagged(&r, OPERAND_A, JAGGED_ARGUMENT(&args, a), FLOAT_DTYPES | INTEGER_DTYPES));
    const unsigned dtype = DTYPE(args.a.values.dtype);
    if (args.map != AK_ADD || given(ARGUMENT(&args, b.values)))
        TRY(ak_read_jagged(&r, OPERAND_B, JAGGED_ARGUMENT(&args, b),
                           dtype & FLOAT_DTYPES ? FLOAT_DTYPES | DTYPE(AK_BOOL) : dtype));
    else
        args.b = (ak_jagged){0}; /* the overlap check must not see unchecked offsets */
    TRY(ak_read_jagged(&r, OPERAND_OUT, JAGGED_ARGUMENT(&args, out), dtype));
    TRY(ak_read_max_length(args.max_length, &r.problem));
    TRY(read_fill(args.fill, args.a.values.dtype, &r.problem.fill));
    if (args.map == AK_PREPEND) TRY(describe_prepend(&r.problem));
    return run(&r, &ak_jagged_map_fields, &args, &(ak_call){.context = context});
}

/* ---- Offsets ---- */

static ak_status sum_lengths(const offsets_problem *p) {
    int64_t sum = 0;
    for (int sample = 0; sample < p->samples; sample++) {
        const int64_t size = sample_size(p, sample);
        if (size < 0 || (sum += size) > largest_offset(&p->offsets))
            return FAIL(AK_INVALID, "sample %d has length %" PRId64 ", but %s", sample,
                        integer_at(&p->lengths, sample), ak_fault_rule(BAD_SUM));
    }
    sum = 0;
    store_integer(&p->offsets, 0, 0);
    for (int sample = 0; sample < p->samples; sample++)
        store_integer(&p->offsets, sample + 1, sum += sample_size(p, sample));
    ak_set_kernel("cpu_jagged_offsets");
    return AK_OK;
}

ak_status ak_jagged_offsets(const ak_jagged_offsets_args *given_args, const ak_context *context) {
    ak_jagged_offsets_args args;
    extents size;
    TRY(ak_check_context(context));
    TRY(ak_read_args(&ak_jagged_offsets_fields, &args, given_args));
    const argument offsets = ARGUMENT(&args, offsets), lengths = ARGUMENT(&args, lengths);
    const argument widths = ARGUMENT(&args, widths);
    TRY(ak_read_extents(lengths, INTEGER_DTYPES, "s", &size));
    offsets_problem p = {.samples = (int)size.samples};
    TRY(ak_check_tensor(offsets, INTEGER_DTYPES));
    TRY(ak_read_integers(offsets, size.samples + 1, false, &p.offsets));
    TRY(ak_read_integers(lengths, size.samples, false, &p.lengths));
    TRY(ak_read_integers(widths, size.samples, false, &p.widths));
    TRY(ak_check_overlap(&ak_jagged_offsets_fields, &args, false));
    return context->device == AK_CPU ? sum_lengths(&p) : ak_cuda_jagged_offsets(&p, context);
}
