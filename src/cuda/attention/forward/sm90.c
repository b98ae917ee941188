/* The table's row for the persistent Hopper forwards: sm90.cu, and for wide heads sliced.cu. */
#include "cuda/attention/cost.h"
#include "cuda/attention/forward/tma.h"
#include "cuda/attention/score_mods.h"

static sm90_forward_shape shape_of(const kernel *k) {
    if (k->job == JOB_SM90_SLICED_FORWARD) return sm90_sliced_forward_shape(k->head_size);
    return sm90_forward_shape_for(k->head_size, k->v_head_size, k->score_mods,
                                  k->job == JOB_SM90_MASKED_FORWARD, key_loads_of(k));
}

static const kernel *find_sliced_variant(const attention_problem *p) {
    if (has_prepared_mask(p) || is_8_bit(p->k.dtype)) return NULL;
    const kernel *k = slice_variant_for(JOB_SM90_SLICED_FORWARD, p, has_score_mods(p));
    return k && sm90_box_keys(p, shape_of(k).block_keys) ? k : NULL;
}

/* Pages that do not divide into good TMA boxes are gathered. */
static const kernel *find_variant(const attention_request *r) {
    const attention_problem *p = r->problem;
    if (is_sliced(p)) return find_sliced_variant(p);
    const kernel_job job = has_prepared_mask(p) ? JOB_SM90_MASKED_FORWARD : JOB_SM90_FORWARD;
    const int score_mods = ak_sm90_forward_mods(p);
    const kernel *k = variant_for(job, p, score_mods);
    const bool widens = is_8_bit(p->k.dtype);
    if (!k || (!widens && sm90_box_keys(p, shape_of(k).block_keys))) return k;
    const bool fits = ak_slot_strides(&p->k, p).unit && ak_slot_strides(&p->v, p).unit;
    if (!fits) return NULL;
    if (!widens) return variant_for(JOB_SM90_GATHER_FORWARD, p, score_mods);
    const int math = p->cache.scales.v.per_token ? k->math : MATH_F16; /* see widen_keys.cuh */
    return ak_find_kernel(JOB_SM90_8_BIT_FORWARD, math, p->head_size, p->v_head_size, score_mods);
}

static double cost(const attention_request *r) {
    if (has_mask_rows(r->problem)) return LAST_RESORT;
    return ak_sm90_forward_cost(r->problem, r->device->sms);
}

static ak_status plan_kernel(const attention_request *r, ak_call *call, forward_plan *plan) {
    plan->inputs.bias_by_tma = plan->main.kernel->score_mods == ONLY_BIAS;
    return ak_plan_tma_forward(r, shape_of(plan->main.kernel), call, plan);
}

static ak_status launch_kernel(const ak_context *context, forward_plan *plan) {
    return ak_launch_tma_forward(context, shape_of(plan->main.kernel), plan);
}

const attention_kernel ak_sm90_forward = {
    .family = SM90,
    .features = SEQUENCE_FEATURES | SCORE_MOD_FEATURES | EPILOGUE_FEATURES | FEATURE_PREPARED_MASK |
                FEATURE_PAGED | FEATURE_RING | FEATURE_DETERMINISTIC | FEATURE_ANY_CAPACITY |
                PREFILL_FEATURES | FEATURE_8_BIT,
    .variant = find_variant,
    .cost = cost,
    .forward = {plan_kernel, launch_kernel},
};
