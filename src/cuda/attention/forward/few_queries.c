#include "cuda/attention/forward/few_queries_plan.h"

#include "cuda/attention/forward/few_queries.h"
#include "cuda/attention/plan.h"

const kernel *ak_few_queries_kernel(const attention_problem *p, const gpu *device) {
    const bool pools =
        p->keys.offsets.data && !p->queries.offsets.data && p->queries.rows <= FEW_QUERIES_QUERIES;
    const bool only_biased =
        p->bias.dtype == p->q.dtype && !has_rare_options(p) && !p->dropout_seed;
    return pools && only_biased && !device->forced ? ak_kernel_for(JOB_FEW_QUERIES_FORWARD, p)
                                                   : NULL;
}

ak_status ak_plan_few_queries(const attention_problem *p, const gpu *device, ak_call *call,
                              launch *l, tile_scheduler *scheduler) {
    const tiling t = ak_tiling_for(p, device, FEW_QUERIES_QUERIES);
    const int stages = p->keys.max_length > FEW_QUERIES_BLOCK_KEYS ? 2 : 1;
    TRY(ak_plan_tiles(p, &t, call, scheduler));
    scheduler->unlisted = scheduler->checked_beside = true;
    l->ctas = scheduler->tile_count;
    /* If there is room, warps without queries help to load. */
    const int rows =
        scheduler->tile_count <= 3U * device->sms ? FEW_QUERIES_QUERIES : p->queries.rows;
    l->threads = 32 * (int)divide_up(rows, WARP_ROWS);
    l->smem_bytes = stages * few_queries_stage_bytes(l->kernel->math, l->kernel->head_size);
    l->pdl = true;
    return AK_OK;
}

ak_status ak_launch_few_queries(const ak_context *context, const launch *l,
                                const attention_problem *p, const tile_scheduler *scheduler,
                                int q_columns) {
    const few_queries_params params = {*p, *scheduler, divisor_of(p->heads), divisor_of(p->group),
                                       q_columns};
    return ak_launch(context, l, &params);
}
