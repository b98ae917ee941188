/* Plans and launches the jagged kernels. */
#include "cuda/backend.h"
#include "cuda/jagged/plan.h"
#include "cuda/runtime/faults.h"

static ak_status run(const ak_context *context, void *data) {
    jagged_plan *plan = data;
    TRY(ak_open_fault_record(context, OP_JAGGED, &plan->params.faults));
    ak_set_kernel(plan->main.kernel->name);
    TRY(ak_launch(context, &plan->main, &plan->params));
    TRY(ak_launch(context, &plan->split, &plan->split_params));
    return ak_launch(context, &plan->combine, &plan->combine_params);
}

static const char *last_vector(const jagged *t, int samples) {
    const view *v = &t->values;
    const int64_t last = max_i64((samples - 1) * v->sample_stride, 0) +
                         max_i64((t->limit + t->rows - 1) * v->row_stride, 0) +
                         max_i64((t->columns - 1) * v->column_stride, 0);
    const uintptr_t end = (uintptr_t)v->data + (uintptr_t)last + (uintptr_t)dtype_bytes(v->dtype);
    return (const char *)(end / 16 * 16 - 16); /* NOLINT(performance-no-int-to-ptr) */
}

static void plan_softmax(jagged_params *params, launch *l) {
    const jagged_problem *p = &params->problem;
    const jagged *out = &p->operands[OPERAND_OUT];
    const bool backward = has(&p->operands[OPERAND_B].values);
    l->kernel = kernel_for_dtype(JOB_JAGGED_SOFTMAX, out->values.dtype);
    /* Each unaligned row of a tile has two ragged ends, so such tiles should be wide. */
    l->threads = ak_jagged_threads(
        p, 32, p->down_columns && out->blocks ? JAGGED_THREADS : JAGGED_THREADS / 2);
    params->smem_bytes = l->threads * (backward ? 320 : 256);
    params->partition = ak_divide_elements(p, l->threads * 128 / out_bytes(p));
}

static bool prepends_elements(const jagged_problem *p) {
    const jagged *out = &p->operands[OPERAND_OUT];
    return p->map == AK_PREPEND && out->rows == 1 && out->columns == 1 &&
           p->operands[OPERAND_B].values.dtype == out->values.dtype;
}

/* A thread for each offset, and one for each element. */
static void plan_prepend(const jagged_problem *p, launch *l) {
    l->kernel = only_kernel(JOB_JAGGED_PREPEND);
    l->threads = JAGGED_THREADS;
    l->ctas =
        p->samples / JAGGED_THREADS + 1 + divide_up(element_count(p, OPERAND_OUT), JAGGED_THREADS);
}

static int64_t count_ctas(jagged_plan *plan, const gpu *device) {
    work_partition *d = &plan->params.partition;
    const int64_t items = ak_count_work_items(&plan->params.problem, d);
    if (items >= INT32_MAX) return items;
    const bool by_warps = plan->main.kernel->job == JOB_JAGGED_MAP_VECTORS;
    const int64_t ctas = divide_up(items, by_warps ? MAP_VECTORS_THREADS / 32 : 1);
    d->last_wave = (unsigned)(plan->delays_pdl ? ctas : max_i64(ctas - 32LL * device->sms, 0));
    return ctas;
}

ak_status ak_cuda_jagged(const jagged_problem *p, ak_call *call) {
    const gpu *device;
    TRY(ak_find_gpu(call->context, &device));
    jagged_plan plan = {.params.problem = *p, .main.pdl = true};
    for (int role = OPERAND_A; role < OPERANDS; role++)
        plan.params.last_vectors[role] = last_vector(&p->operands[role], p->samples);
    if (p->kind == JAGGED_PRODUCT)
        ak_plan_jagged_product(&plan, device, call);
    else if (p->kind == JAGGED_SOFTMAX)
        plan_softmax(&plan.params, &plan.main);
    else if (prepends_elements(p))
        plan_prepend(p, &plan.main);
    else
        ak_plan_jagged_map(&plan, device);
    if (!plan.main.kernel || (plan.split.ctas && !plan.split.kernel)) return ak_no_kernel();
    if (!plan.main.ctas) plan.main.ctas = count_ctas(&plan, device);
    plan.main.smem_bytes = plan.params.smem_bytes + WORK_ITEM_BYTES;
    if (!ak_may_run(call)) return call->status;
    if (plan.main.ctas >= INT32_MAX) return FAIL(AK_UNSUPPORTED, "the output has too many tiles");
    return ak_on_gpu(call->context, run, &plan);
}

static ak_status run_offsets(const ak_context *context, void *data) {
    offsets_params *params = data;
    const launch one = {only_kernel(JOB_JAGGED_OFFSETS), .ctas = 1, .threads = OFFSETS_THREADS};
    TRY(ak_open_fault_record(context, OP_JAGGED, &params->faults));
    ak_set_kernel(one.kernel->name);
    return ak_launch(context, &one, params);
}

ak_status ak_cuda_jagged_offsets(const offsets_problem *p, const ak_context *context) {
    const gpu *device;
    TRY(ak_find_gpu(context, &device));
    return ak_on_gpu(context, run_offsets, &(offsets_params){.problem = *p});
}
