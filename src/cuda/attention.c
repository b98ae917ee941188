#include "cuda/cuda_backend.h"
#include "cuda/decode.h"
#include "cuda/kernels/sm80/shape.h"
#include "cuda/kernels/sm90/forward.h"
#include "cuda/plan.h"
#include "cuda/pool.h"
#include "cuda/short.h"
#include "cuda/tensor_map.h"

static ak_status launch_sm80(const ak_context *context, const attention_plan *plan) {
    return ak_launch(context, &plan->main, &(sm80_forward_params){plan->problem, plan->order});
}

static ak_status launch_tma(const ak_context *context, const attention_plan *plan) {
    const attention_problem *p = &plan->problem;
    const sm90_forward_shape shape = ak_tma_forward_shape(plan->main.kernel);
    sm90_forward_params params = {.problem = *p, .order = plan->order};
    params.scale_log2 = p->scale * LOG2_E;
    params.box_keys = sm90_box_keys(p, shape.block_keys);
    TRY(ak_map_rows(&params.q, &p->q, p->head_size, shape.tile_rows));
    TRY(ak_map_rows(&params.k, &p->k, p->head_size, params.box_keys));
    TRY(ak_map_rows(&params.v, &p->v, p->v_head_size, params.box_keys));
    TRY(ak_map_rows(&params.out, &p->out, p->v_head_size, WARP_ROWS));
    return ak_launch(context, &plan->main, &params);
}

ak_status ak_run_attention(const ak_context *context, void *data) {
    attention_plan *plan = data;
    TRY(ak_copy_staged(context, &plan->staged, READ));
    TRY(ak_list_tiles(context, &plan->problem, OP_ATTENTION, &plan->order, 1));
    if (plan->family == POOL)
        TRY(ak_launch_pool(context, &plan->main, &plan->problem, &plan->order,
                           plan->staged.gathered_columns));
    else if (plan->family == SHORT)
        TRY(ak_launch_short(context, &plan->main, &plan->problem, NULL, &plan->order,
                            plan->staged.gathered_columns));
    else
        TRY(plan->family == SM80 ? launch_sm80(context, plan) : launch_tma(context, plan));
    if (plan->join.count) TRY(ak_join_key_parts(context, &plan->join));
    return ak_copy_staged(context, &plan->staged, WRITTEN);
}

ak_status ak_cuda_attention(const attention_problem *p, ak_call *call) {
    gpu device;
    attention_plan plan = {0};
    TRY(ak_find_target(call->context, &device));
    if (ak_suits_decode(p, &device)) return ak_attend_by_decode(p, &device, call);
    TRY(ak_plan_attention(p, false, &device, call, &plan));
    if (!ak_may_run(call)) return call->status;
    ak_set_kernel(plan.main.kernel->name);
    return plan.main.ctas ? ak_on_gpu(call->context, ak_run_attention, &plan) : AK_OK;
}
