/* The table's row for fused.cu, which makes all three gradients in one pass. It sums grad_q in any
 * order, so it is not deterministic. */
#include "cuda/attention/backward/plan.h"
#include "cuda/attention/cost.h"
#include "cuda/attention/score_mods.h"
#include "cuda/runtime/tensor_map.h"

/* Tiles of keys write grad_q, so there must be some. */
static const kernel *find_variant(const attention_request *r) {
    const attention_problem *p = r->problem;
    if (all_rows(p, &p->keys) == 0) return NULL;
    return variant_for(has_prepared_mask(p) ? JOB_SM90_MASKED_BACKWARD : JOB_SM90_FUSED_BACKWARD, p,
                       ak_score_mods_for(p, false));
}

static double cost(const attention_request *r) {
    if (has_mask_rows(r->problem)) return LAST_RESORT;
    return ak_sm90_backward_cost(r->problem, r->device->sms);
}

/* The sums of grad_q for all the heads in flight must stay in the L2. But the few tiles of a short
 * sequence start together, and so use a block of the sums at the same time. */
static int most_heads_per_split(const attention_problem *p, int head_size, const gpu *device) {
    if (all_rows(p, &p->queries) <= 1024L * p->samples) return p->group;
    return (int)(device->l2_bytes / (8L * device->sms * FUSED_TILE_KEYS * head_size));
}

/* To finish grad_q itself, the fused kernel waits for the other tiles of a sequence. That costs
 * less than a pass over the sums only if they are few, and do not all start together. */
static bool finishes_grad_q(const attention_problem *p, const tile_scheduler *scheduler,
                            int head_size, const gpu *device) {
    const int64_t keys = all_rows(p, &p->keys), mean_keys = keys / max_int(p->samples, 1);
    const bool causal = p->window_right < NO_WINDOW;
    if (has_prepared_mask(p) || keys >= 2 * all_rows(p, &p->queries) ||
        (!causal && scheduler->tile_count <= 3U * device->sms && mean_keys > 512))
        return false;
    /* Narrow heads have the least time to wait, under a causal mask or with score mods. */
    const int most_keys = head_size == 64 && (causal || has_score_mods(p)) ? 512 : 4096;
    return min_i64(mean_keys, p->window_left + p->window_right) <= most_keys;
}

static dq_accum reserve_dq_accum(const attention_problem *p, int head_size, ak_call *call) {
    const size_t m_tiles = size_product((size_t)m_tiles_per_head(p, 0), (size_t)p->heads);
    dq_accum accum = {.head_m_tiles = (unsigned)m_tiles_per_head(p, 0),
                      .slab_m_tiles = (unsigned)m_tiles};
    accum.counts = ak_reserve(call, size_product(m_tiles, sizeof *accum.counts));
    accum.m_tiles =
        ak_reserve(call, size_product(m_tiles, slabs_for(head_size) * sizeof *accum.m_tiles));
    return accum;
}

static ak_status plan_kernel(const attention_request *r, ak_call *call, backward_plan *plan) {
    const attention_problem *p = &plan->common.problem;
    const gpu *device = r->device;
    launch *l = &plan->passes[0].main;
    const int head_size = l->kernel->head_size;
    const int most_heads = plan->only_long ? 1 : most_heads_per_split(p, head_size, device);
    ak_plan_bias_sums(r, call, plan);
    ak_plan_head_splits(ak_count_head_splits(p, most_heads, device->sms), call, plan);
    TRY(ak_plan_prepare(device, true, call, plan));

    l->threads = FUSED_THREADS;
    l->smem_bytes = FUSED_SMEM_BYTES;
    l->pdl = true;
    tiling t = ak_tiling_for(p, device, FUSED_TILE_KEYS);
    t.assignment = PERSISTENT_DYNAMIC;
    t.streamed_bytes += 4L * head_size; /* the sums */
    TRY(ak_plan_pass(0, t, t.sms, call, plan));

    plan->accum = reserve_dq_accum(p, head_size, call);
    plan->finishes_grad_q =
        !plan->only_long &&
        finishes_grad_q(p, &plan->schedulers[FIRST_PASS_SCHEDULER], head_size, device);
    return AK_OK;
}

static ak_status launch_convert_grad_q(const ak_context *context, const backward_plan *plan) {
    const kernel *k = plan->passes[0].main.kernel;
    const convert_params params = {params_with_scheduler(plan, QUERY_SCHEDULER), plan->accum};
    const launch l = {.kernel = ak_find_kernel(JOB_SM90_CONVERT_GRAD_Q, k->math, k->head_size,
                                               k->v_head_size, false),
                      .ctas = params.common.scheduler.tile_count,
                      .threads = convert_threads(k->head_size),
                      .pdl = true};
    return ak_launch(context, &l, &params);
}

static ak_status launch_kernel(const ak_context *context, const backward_plan *plan, int index) {
    const attention_problem *p = &plan->common.problem;
    const attention_gradients *grads = &plan->common.grads;
    const launch *l = &plan->passes[index].main;
    const int block_rows = fused_block_rows(l->kernel->head_size);
    fused_params params = {.common = params_with_scheduler(plan, FIRST_PASS_SCHEDULER),
                           .accum = plan->accum,
                           .finish = plan->finishes_grad_q};
    const struct {
        const view *rows;
        int columns, box_rows;
    } tensors[] = {
        [FUSED_Q] = {&p->q, p->head_size, block_rows},
        [FUSED_GRAD_OUT] = {&grads->out, p->v_head_size, block_rows},
        [FUSED_GRAD_Q] = {&grads->q, p->head_size, WARP_ROWS},
        [FUSED_K] = {&p->k, p->head_size, FUSED_TILE_KEYS},
        [FUSED_V] = {&p->v, p->v_head_size, FUSED_TILE_KEYS},
        [FUSED_GRAD_V] = {&grads->v, p->v_head_size, FUSED_TILE_KEYS},
        [FUSED_GRAD_K] = {&grads->k, p->head_size, FUSED_TILE_KEYS},
    };
    for (int i = 0; i < FUSED_TENSORS; i++) {
        params.views[i] = *tensors[i].rows;
        TRY(ak_map_rows(&params.maps[i], tensors[i].rows, tensors[i].columns, tensors[i].box_rows));
    }
    TRY(ak_launch(context, l, &params));
    return plan->finishes_grad_q ? AK_OK : launch_convert_grad_q(context, plan);
}

const attention_kernel ak_fused_backward = {
    .family = SM90,
    .features = SEQUENCE_FEATURES | SCORE_MOD_FEATURES | EPILOGUE_FEATURES | FEATURE_PREPARED_MASK,
    .variant = find_variant,
    .cost = cost,
    .backward = {plan_kernel, launch_kernel},
};
