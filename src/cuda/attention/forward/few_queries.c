/* The table's row for few_queries.cu: a few dense queries over varlen keys, under a bias. */
#include "cuda/attention/forward/few_queries.h"

#include "cuda/attention/forward/plan.h"

static const kernel *find_variant(const attention_request *r) {
    const attention_problem *p = r->problem;
    const bool fits = p->keys.offsets.data && p->queries.rows <= FEW_QUERIES_QUERIES &&
                      p->bias.dtype == p->q.dtype;
    return fits ? variant_for(JOB_FEW_QUERIES_FORWARD, p, true) : NULL;
}

/* The kernel is made for the few problems that it takes. */
static double cost(const attention_request *r) {
    (void)r;
    return PREFERRED;
}

static ak_status plan_kernel(const attention_request *r, ak_call *call, forward_plan *plan) {
    attention_problem *p = &plan->problem;
    tile_scheduler *scheduler = &plan->scheduler;
    launch *l = &plan->main;
    plan->inputs.repacked.gathered_columns = p->head_size;
    ak_plan_inputs(&plan->inputs, p, WRITTEN, call);
    tiling t = ak_tiling_for(p, r->device, FEW_QUERIES_QUERIES);
    t.may_skip_list = true;
    const int stages = p->keys.max_length > FEW_QUERIES_BLOCK_KEYS ? 2 : 1;
    TRY(ak_plan_tiles(p, &t, call, scheduler));
    scheduler->unlisted = scheduler->checked_beside = true;
    l->ctas = scheduler->tile_count;
    /* If there is room, warps without queries help to load. */
    const int rows =
        scheduler->tile_count <= 3U * r->device->sms ? FEW_QUERIES_QUERIES : p->queries.rows;
    l->threads = 32 * (int)divide_up(rows, WARP_ROWS);
    l->smem_bytes = stages * few_queries_stage_bytes(l->kernel->math, l->kernel->head_size);
    l->pdl = true;
    return AK_OK;
}

static ak_status launch_kernel(const ak_context *context, forward_plan *plan) {
    const attention_problem *p = &plan->problem;
    const few_queries_params params = {*p, plan->scheduler, divisor_of(p->heads),
                                       divisor_of(p->group),
                                       plan->inputs.repacked.gathered_columns};
    return ak_launch(context, &plan->main, &params);
}

const attention_kernel ak_few_queries_forward = {
    .family = FEW_QUERIES,
    .features = (SEQUENCE_FEATURES & ~FEATURE_VARLEN_Q) | EPILOGUE_FEATURES | FEATURE_BIAS |
                FEATURE_UNUSUAL_SCALE | FEATURE_DETERMINISTIC,
    .variant = find_variant,
    .cost = cost,
    .forward = {plan_kernel, launch_kernel},
};
