/* How a jagged output is divided into work items, and whether a problem is simple. */
#include "cuda/jagged/plan.h"

work_partition ak_divide_elements(const jagged_problem *p, int64_t elements) {
    const jagged *out = &p->operands[OPERAND_OUT];
    const int64_t columns = max_int(out->columns, 1);
    const int64_t items_per_span =
        divide_up(is_dense(out) ? out->rows * columns : columns, elements);
    return (work_partition){.span_bits = bits_for(divide_up(elements, columns), 0, 30),
                            .items_per_span =
                                divisor_of(clamp_int(items_per_span, 1, AK_MAX_LENGTH))};
}

int64_t ak_count_work_items(const jagged_problem *p, work_partition *d) {
    const jagged *out = &p->operands[OPERAND_OUT];
    int64_t slots = p->samples;
    if (!is_dense(out)) {
        const int64_t last = max_i64(out->limit + (int64_t)out->rows * p->samples - 1, 0);
        const int64_t cuts = min_i64(last >> d->span_bits, INT32_MAX);
        slots += cuts + 2;
        d->first_sample = -1;
        d->search_fraction =
            (unsigned)((((uint64_t)cuts << 32) + (uint64_t)slots - 1) / (uint64_t)slots);
    }
    d->items = (unsigned)(slots * d->items_per_span.value);
    return slots * d->items_per_span.value;
}

int ak_jagged_threads(const jagged_problem *p, int bytes, int most) {
    return min_int(1 << bits_for(sample_elements(p) / (bytes / out_bytes(p)), 5, 10), most);
}

static bool have_same_rows(const jagged *x, const jagged *y) {
    return x->starts.data == y->starts.data && x->starts.stride == y->starts.stride &&
           x->starts.wide == y->starts.wide && x->limit == y->limit;
}

bool ak_find_simple_problem(const jagged_problem *p, simple_problem *simple) {
    const jagged *first = NULL;
    for (int role = 0; role < OPERANDS; role++) {
        const jagged *t = &p->operands[role];
        const view *v = &t->values;
        const bool dense = is_dense(t);
        if (!dense && !first) first = t;
        if (t->blocks || t->skip || !has_short_strides(v) || !(dense || have_same_rows(t, first)))
            return false;
        const int64_t pitch = v->column_stride == out_bytes(p) ? v->row_stride : v->column_stride;
        simple->operands[role] = (simple_operand){v->data,
                                                  (unsigned)v->sample_stride,
                                                  dense ? 0 : (unsigned)v->row_stride,
                                                  (unsigned)pitch,
                                                  t->rows,
                                                  dense ? 0 : -1};
    }
    if (!first) return false;
    simple->offsets = first->starts;
    simple->limit = (unsigned)first->limit;
    return (uint64_t)first->starts.stride <= INT32_MAX && p->samples &&
           p->operands[OPERAND_OUT].columns;
}
