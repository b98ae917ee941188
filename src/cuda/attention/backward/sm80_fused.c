/* The table's row for sm80_fused.cu. It sums grad_q in any order, so it is not deterministic. */
#include "cuda/attention/backward/sm80_fused.h"

#include "cuda/attention/backward/plan.h"
#include "cuda/attention/cost.h"

/* The passes have variants for narrower heads, and can spread many queries over the SMs.
 * The sums of grad_q take an m16 tile for each sample, however few its queries. */
static const kernel *find_variant(const attention_request *r) {
    const attention_problem *p = r->problem;
    const int64_t keys = all_rows(p, &p->keys);
    const int64_t tiles =
        divide_up(keys, sm80_fused_shape_for(widest_head(p)).tile_keys) * p->heads;
    const bool few_tiles = tiles < r->device->sms && all_rows(p, &p->queries) > 4 * keys;
    const bool few_queries = 4 * all_rows(p, &p->queries) < (int64_t)p->samples * WARP_ROWS;
    if (keys == 0 || few_tiles || few_queries || widest_head(p) <= 32) return NULL;
    return variant_for(JOB_SM80_FUSED_BACKWARD, p, has_score_mods(p) || has_prepared_mask(p));
}

static ak_status plan_kernel(const attention_request *r, ak_call *call, backward_plan *plan) {
    const attention_problem *p = &plan->common.problem;
    launch *l = &plan->passes[0].main;
    const sm80_fused_shape shape = sm80_fused_shape_for(l->kernel->head_size);
    l->threads = 32 * shape.warps;
    l->smem_bytes = shape.smem_bytes;
    ak_plan_head_splits(ak_count_head_splits(p, p->group, r->device->sms), call, plan);
    TRY(ak_plan_prepare(r->device, true, call, plan));
    const size_t m_tiles = size_product((size_t)m_tiles_per_head(p, 0), (size_t)p->heads);
    plan->cleared = (cleared_sums){.m_tile_floats = WARP_ROWS * l->kernel->head_size};
    plan->cleared.sums =
        ak_reserve(call, size_product(m_tiles, sizeof(float) * plan->cleared.m_tile_floats));
    return ak_plan_pass(0, ak_tiling_for(p, r->device, shape.tile_keys),
                        shape.ctas_per_sm * r->device->sms, call, plan);
}

static ak_status launch_kernel(const ak_context *context, const backward_plan *plan, int index) {
    const launch *main = &plan->passes[index].main;
    const kernel *k = main->kernel;
    sm80_fused_params params = {params_with_scheduler(plan, FIRST_PASS_SCHEDULER + index),
                                plan->cleared.sums};
    TRY(ak_launch(context, main, &params));
    params.common.scheduler = plan->schedulers[QUERY_SCHEDULER];
    const launch convert = {
        ak_find_kernel(JOB_SM80_CONVERT_GRAD_Q, k->math, k->head_size, k->head_size, NO_MODS),
        params.common.scheduler.tile_count, .threads = 2 * PREPARE_ROWS};
    return convert.kernel ? ak_launch(context, &convert, &params) : ak_no_kernel();
}

const attention_kernel ak_sm80_fused_backward = {
    .family = SM80,
    .features = SEQUENCE_FEATURES | SCORE_MOD_FEATURES | EPILOGUE_FEATURES | FEATURE_PREPARED_MASK |
                FEATURE_BIAS_GRID,
    .variant = find_variant,
    .cost = ak_sm80_backward_cost,
    .backward = {plan_kernel, launch_kernel},
};
