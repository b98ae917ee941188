/* Plans and launches the jagged kernels. */
#include "cuda/cuda_backend.h"
#include "cuda/faults.h"
#include "cuda/kernels/jagged/params.h"
#include "cuda/plan.h"

typedef struct {
    launch main, multiply, sum; /* the last two are usually empty */
    jagged_params params;
    parts_params multiplied, summed;
} jagged_launches;

static ak_status run(const ak_context *context, void *data) {
    jagged_launches *all = data;
    TRY(ak_open_fault_record(OP_JAGGED, &all->params.faults));
    ak_set_kernel(all->main.kernel->name);
    TRY(ak_launch(context, &all->main, &all->params));
    TRY(ak_launch(context, &all->multiply, &all->multiplied));
    return ak_launch(context, &all->sum, &all->summed);
}

static int out_bytes(const jagged_problem *p) {
    return dtype_bytes(p->operands[OPERAND_OUT].values.dtype);
}

/* A CTA works on one sample at a time, so small samples get small CTAs. */
static int threads_for(const jagged_problem *p, int most) {
    const int64_t bytes = element_count(p, OPERAND_OUT) / max_int(p->samples, 1) * out_bytes(p);
    int threads = 32;
    while (threads < most && threads * 32 < bytes) threads *= 2;
    return threads;
}

/* Many small CTAs balance best. But finding ten samples takes no longer than finding one, so a CTA
 * takes more units if there would be over eight waves of those that are `resident` at once. */
static void divide(jagged_params *params, cost_rule rule, int least, int resident) {
    params->rule = rule;
    params->units = clamp_int(total_cost(&params->problem, rule) / (8 * resident), least, 10);
}

/* For maps and softmaxes, whose unit is 128 bytes of out for each thread. */
static void divide_elements(jagged_params *params, const gpu *device, int threads) {
    const jagged_problem *p = &params->problem;
    const cost_rule rule = cost_rule_for(p, OPERAND_OUT, threads * 128 / out_bytes(p), 1);
    divide(params, rule, 1, device->sms * 1024 / threads);
}

static int dense_tiles(const jagged *out, int tile_columns) {
    return clamp_int(divide_up(out->rows, PRODUCT_TILE_ROWS) *
                         divide_up(out->columns, tile_columns),
                     1, AK_MAX_LENGTH);
}

static void plan_product(jagged_params *params, const gpu *device, launch *l) {
    const jagged_problem *p = &params->problem;
    const jagged *out = &p->operands[OPERAND_OUT];
    const int math = math_for(out->values.dtype, p->allow_tf32);
    const bool small = element_count(p, OPERAND_OUT) <= 64LL * 64 * p->samples;
    const bool narrow = math == MATH_F32 || (out->blocks ? small : out->columns <= 64);
    const int tile_columns = narrow ? 64 : 128, ctas_per_sm = narrow && out_bytes(p) == 2 ? 3 : 2;
    l->kernel = ak_find_kernel(narrow ? JOB_JAGGED_PRODUCT_NARROW : JOB_JAGGED_PRODUCT_WIDE, math,
                               0, false);
    l->threads = JAGGED_THREADS;
    params->smem_bytes = product_smem_bytes(tile_columns);
    const int width = out->blocks ? tile_columns : clamp_int(out->columns, 1, tile_columns);
    cost_rule rule = cost_rule_for(p, OPERAND_OUT, (int64_t)PRODUCT_TILE_ROWS * width, 1);
    if (is_dense(out)) rule.each = dense_tiles(out, tile_columns);
    divide(params, rule, is_dense(out) ? 1 : 2, device->sms * ctas_per_sm);
}

static void plan_softmax(jagged_params *params, const gpu *device, launch *l) {
    const jagged_problem *p = &params->problem;
    const jagged *out = &p->operands[OPERAND_OUT];
    const bool backward = has(&p->operands[OPERAND_B].values);
    l->kernel = ak_find_kernel(JOB_JAGGED_SOFTMAX, math_for(out->values.dtype, false), 0, false);
    /* Strips of unaligned rows have two ragged ends each, and so should be wide. */
    l->threads =
        threads_for(p, p->down_columns && out->blocks ? JAGGED_THREADS : JAGGED_THREADS / 2);
    params->smem_bytes = l->threads * (backward ? 320 : 256);
    divide_elements(params, device, l->threads);
}

static bool suits_granules(const jagged_problem *p) {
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

static void plan_map(jagged_params *params, const gpu *device, launch *l) {
    const jagged_problem *p = &params->problem;
    const ak_dtype dtype = p->operands[OPERAND_OUT].values.dtype;
    const int math = dtype == AK_I32 || dtype == AK_I64 ? MATH_ANY : math_for(dtype, false);
    l->kernel = ak_find_kernel(JOB_JAGGED_MAP, math, 0, false);
    l->threads = threads_for(p, JAGGED_THREADS);
    params->by_granules = suits_granules(p);
    params->smem_bytes = MAP_SMEM_BYTES;
    divide_elements(params, device, l->threads);
}

/* The launches that redo the long samples of a dense product, if it can have any and has too few
 * tiles to fill the device. The first launch then stops at LONG_ROWS. */
static void plan_parts(jagged_launches *all, ak_call *call) {
    jagged_problem *p = &all->params.problem;
    const jagged *out = &p->operands[OPERAND_OUT], *b = &p->operands[OPERAND_B];
    const int tiles = dense_tiles(out, 64);
    if (!is_dense(out) || min_i64(b->limit, p->max_length) <= LONG_ROWS || tiles > 32) return;
    const int64_t segments = divide_up(b->limit, SEGMENT_ROWS),
                  size = (int64_t)out->rows * out->columns;
    const int sums = (int)divide_up(size, SUM_ELEMENTS);
    float *parts = ak_reserve(call, size_product(2 * segments, size * sizeof *parts));
    all->multiplied = (parts_params){*p, parts, tiles};
    all->summed = (parts_params){*p, parts, sums};
    all->multiply = (launch){.kernel = ak_find_kernel(JOB_JAGGED_PRODUCT_PARTS,
                                                      math_for(out->values.dtype, false), 0, false),
                             .ctas = size ? 2 * segments * tiles : 0,
                             .threads = JAGGED_THREADS,
                             .smem_bytes = SHARE_BYTES + product_smem_bytes(64),
                             .early = all->main.early};
    all->sum = (launch){.kernel = only_kernel(JOB_JAGGED_SUM_PARTS),
                        .ctas = segments * sums,
                        .threads = JAGGED_THREADS,
                        .early = all->main.early};
    p->max_length = LONG_ROWS;
}

static bool prepends_elements(const jagged_problem *p) {
    const jagged *out = &p->operands[OPERAND_OUT];
    return p->map == AK_PREPEND && out->rows == 1 && out->columns == 1 &&
           p->operands[OPERAND_B].values.dtype == out->values.dtype;
}

/* A thread for each element. */
static void plan_prepend(jagged_params *params, launch *l) {
    l->kernel = only_kernel(JOB_JAGGED_PREPEND);
    l->threads = params->units = JAGGED_THREADS;
    params->rule = cost_rule_for(&params->problem, OPERAND_OUT, 1, 0);
}

ak_status ak_cuda_jagged(const jagged_problem *p, ak_call *call) {
    const gpu *device;
    TRY(ak_find_gpu(call->context, &device));
    jagged_launches all = {.params.problem = *p, .main.early = device->arch >= 90};
    jagged_params *params = &all.params;
    if (p->kind == JAGGED_PRODUCT) {
        plan_product(params, device, &all.main);
        plan_parts(&all, call);
    } else if (p->kind == JAGGED_SOFTMAX) {
        plan_softmax(params, device, &all.main);
    } else if (prepends_elements(p)) {
        plan_prepend(params, &all.main);
    } else {
        plan_map(params, device, &all.main);
    }
    if (!all.main.kernel || (all.multiply.ctas && !all.multiply.kernel)) return ak_no_kernel();
    const int64_t cost = total_cost(p, params->rule);
    if (cost > 2LL * AK_MAX_LENGTH) return FAIL(AK_UNSUPPORTED, "the output has too many tiles");
    params->checkers = (int)divide_up(p->samples + 1, all.main.threads);
    all.main.ctas = params->checkers + divide_up(cost, params->units);
    all.main.smem_bytes = params->smem_bytes + SHARE_BYTES;
    if (!ak_may_run(call)) return call->status;
    return ak_on_gpu(call->context, run, &all);
}

static ak_status run_offsets(const ak_context *context, void *data) {
    offsets_params *params = data;
    const launch one = {only_kernel(JOB_JAGGED_OFFSETS), .ctas = 1, .threads = OFFSETS_THREADS};
    TRY(ak_open_fault_record(OP_JAGGED, &params->faults));
    ak_set_kernel(one.kernel->name);
    return ak_launch(context, &one, params);
}

ak_status ak_cuda_jagged_offsets(const offsets_problem *p, const ak_context *context) {
    const gpu *device;
    TRY(ak_find_gpu(context, &device));
    return ak_on_gpu(context, run_offsets, &(offsets_params){.problem = *p});
}
