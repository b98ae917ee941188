#include "cuda/attention/forward/tma.h"

#include "cuda/runtime/tensor_map.h"

ak_status ak_plan_tma_forward(const attention_request *r, sm90_forward_shape shape, ak_call *call,
                              forward_plan *plan) {
    plan->main.threads = shape.threads;
    plan->main.smem_bytes = shape.smem_bytes;
    plan->main.pdl = true;
    ak_plan_inputs(&plan->inputs, &plan->problem, WRITTEN, call);
    tiling t = ak_tiling_for(&plan->problem, r->device, shape.tile_rows);
    t.assignment = PERSISTENT;
    return ak_plan_tiled_forward(r, t, 1, call, plan);
}

ak_status ak_launch_tma_forward(const ak_context *context, sm90_forward_shape shape,
                                const forward_plan *plan) {
    const attention_problem *p = &plan->problem;
    sm90_forward_params params = {.problem = *p,
                                  .scheduler = plan->scheduler,
                                  .scale_log2 = p->scale * LOG2_E,
                                  .box_keys = sm90_box_keys(p, shape.block_keys)};
    TRY(ak_map_rows(&params.q, &p->q, p->head_size, shape.tile_rows));
    TRY(ak_map_rows(&params.k, &p->k, p->head_size, params.box_keys));
    TRY(ak_map_rows(&params.v, &p->v, p->v_head_size, params.box_keys));
    TRY(ak_map_rows(&params.out, &p->out, p->v_head_size, WARP_ROWS));
    if (plan->inputs.bias_by_tma) {
        params.bias_at = plan->inputs.bias;
        TRY(ak_map_rows(&params.bias, &params.bias_at.rows, p->keys.rows, WARP_ROWS));
    }
    return ak_launch(context, &plan->main, &params);
}
