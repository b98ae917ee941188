#include "cuda/pool.h"

#include "cuda/kernels/pool.h"
#include "cuda/plan.h"

const kernel *ak_pool_kernel(const attention_problem *p, const gpu *device) {
    const bool pools =
        p->keys.offsets.data && !p->queries.offsets.data && p->queries.rows <= POOL_QUERIES;
    const bool only_biased =
        p->bias.dtype == p->q.dtype && !has_rare_options(p) && !p->dropout_seed;
    return pools && only_biased && !device->forced ? ak_kernel_for(JOB_POOL, p) : NULL;
}

ak_status ak_plan_pool(const attention_problem *p, const gpu *device, ak_call *call, launch *l,
                       schedule *order) {
    const tiling t = ak_tiling_for(p, device, POOL_QUERIES);
    const int stages = p->keys.max_length > POOL_BLOCK_KEYS ? 2 : 1;
    TRY(ak_plan_tiles(p, &t, call, order));
    order->unlisted = order->checked_beside = true;
    l->ctas = order->tickets;
    /* If there is room, warps without queries help to load. */
    const int rows = order->tickets <= 3U * device->sms ? POOL_QUERIES : p->queries.rows;
    l->threads = 32 * (int)divide_up(rows, WARP_ROWS);
    l->smem_bytes = stages * pool_stage_bytes(l->kernel->math, l->kernel->head_size);
    l->early = true;
    return AK_OK;
}

ak_status ak_launch_pool(const ak_context *context, const launch *l, const attention_problem *p,
                         const schedule *order, int q_columns) {
    const pool_params params = {*p, *order, divisor_of(p->heads), divisor_of(p->group), q_columns};
    return ak_launch(context, l, &params);
}
