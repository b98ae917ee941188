/* Chooses a map's kernel. The more one assumes, the sooner it starts to load. */
#include "cuda/jagged/plan.h"

static bool suits_vectors(const jagged_problem *p) {
    const view *out = &p->operands[OPERAND_OUT].values, *b = &p->operands[OPERAND_B].values;
    bool suits = out->column_stride == out_bytes(p) &&
                 (!has(b) || b->dtype == out->dtype || b->dtype == AK_BOOL);
    for (const jagged *t = p->operands; t < p->operands + OPERANDS; t++) {
        const double widest = !t->blocks        ? 1
                              : t->heights.data ? (double)t->limit
                                                : sqrt((double)t->limit);
        suits &= fabs((double)t->values.row_stride) * widest < INT32_MAX &&
                 fabs((double)t->values.column_stride) < INT32_MAX;
    }
    return suits;
}

static bool suits_elements(const jagged_problem *p) {
    const jagged *out = &p->operands[OPERAND_OUT];
    bool suits = out->values.row_stride == (int64_t)out->columns * out_bytes(p);
    for (const jagged *t = p->operands; t < p->operands + OPERANDS; t++) {
        const double down = fabs((double)t->values.row_stride) * (double)(t->limit + t->rows);
        suits &= down + fabs((double)t->values.column_stride) * t->columns < INT32_MAX;
    }
    return suits;
}

static bool is_whole_vectors(const jagged_problem *p) {
    const jagged *out = &p->operands[OPERAND_OUT];
    bool suits = true;
    for (const jagged *t = p->operands; t < p->operands + OPERANDS && has(&t->values); t++) {
        const view *v = &t->values;
        suits &= !t->transposed && v->column_stride == out_bytes(p) &&
                 v->dtype == out->values.dtype && t->columns == out->columns &&
                 v->row_stride == t->columns * v->column_stride &&
                 ((uintptr_t)v->data | (uint64_t)(v->sample_stride | v->row_stride)) % 16 == 0 &&
                 (t->limit + t->rows) * (double)v->row_stride / 16 < INT32_MAX;
    }
    return suits;
}

/* Gives a work item about `size` vectors or elements, which are `width` elements each. */
static void divide_evenly(jagged_params *params, int size, int width) {
    const jagged *out = &params->problem.operands[OPERAND_OUT];
    work_partition *d = &params->partition;
    *d = ak_divide_elements(&params->problem, (int64_t)size * width);
    const int64_t rows = is_dense(out) ? out->rows : 1LL << d->span_bits;
    params->item_size = (int)divide_up(rows * out->columns / width, d->items_per_span.value);
}

/* map_regions moves vectors, but starts slowly. map_elements costs more with a second input. */
static bool is_small(const jagged_problem *p, int64_t resident) {
    const int most = has(&p->operands[OPERAND_B].values) ? 4096 : 24576;
    return sample_elements(p) <= most || element_count(p, OPERAND_OUT) <= 36 * resident;
}

void ak_plan_jagged_map(jagged_plan *plan, const gpu *device) {
    jagged_params *params = &plan->params;
    const jagged_problem *p = &params->problem;
    const int64_t resident = device->sms * 1024LL; /* threads */
    const int bytes = out_bytes(p);
    const bool overlays = p->map != AK_PREPEND; /* its inputs, at their top-left corners */
    launch *l = &plan->main;
    kernel_job job;
    params->by_vectors = suits_vectors(p);
    if (overlays && is_whole_vectors(p) && ak_find_simple_problem(p, &params->simple)) {
        job = JOB_JAGGED_MAP_VECTORS;
        l->threads = MAP_VECTORS_THREADS;
        divide_evenly(params, 128, 16 / bytes);
    } else if (overlays && params->by_vectors && suits_elements(p) && is_small(p, resident)) {
        job = JOB_JAGGED_MAP_ELEMENTS;
        /* Threads do more each as the device fills. */
        const int per_thread = 1 << bits_for(element_count(p, OPERAND_OUT) / resident, 2, 5);
        l->threads = ak_jagged_threads(p, min_int(per_thread, 16) * bytes, JAGGED_THREADS / 2);
        divide_evenly(params, max_int(l->threads * per_thread, 256), 1);
    } else {
        job = JOB_JAGGED_MAP_REGIONS;
        l->threads = ak_jagged_threads(p, 32, JAGGED_THREADS);
        params->smem_bytes = MAP_SMEM_BYTES;
        params->partition = ak_divide_elements(p, l->threads * 128 / bytes);
    }
    const ak_dtype dtype = p->operands[OPERAND_OUT].values.dtype;
    l->kernel = ak_find_kernel(
        job, dtype == AK_I32 || dtype == AK_I64 ? MATH_ANY : math_for(dtype, false), 0, 0, false);
}
