#include "cuda/attention/decode/decode.h"
#include "cuda/attention/forward/few_queries_plan.h"
#include "cuda/attention/forward/sm90.h"
#include "cuda/attention/plan.h"
#include "cuda/attention/short_plan.h"
#include "cuda/attention/sm80_shape.h"
#include "cuda/backend.h"
#include "cuda/runtime/tensor_map.h"

static ak_status launch_sm80(const ak_context *context, const attention_plan *plan) {
    return ak_launch(context, &plan->main, &(sm80_forward_params){plan->problem, plan->scheduler});
}

static ak_status launch_tma(const ak_context *context, const attention_plan *plan) {
    const attention_problem *p = &plan->problem;
    const sm90_forward_shape shape = ak_tma_forward_shape(plan->main.kernel);
    sm90_forward_params params = {.problem = *p, .scheduler = plan->scheduler};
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
    TRY(ak_copy_repacked(context, &plan->repacked, READ));
    TRY(ak_list_tiles(context, &plan->problem, OP_ATTENTION, &plan->scheduler, 1));
    if (plan->family == FEW_QUERIES)
        TRY(ak_launch_few_queries(context, &plan->main, &plan->problem, &plan->scheduler,
                                  plan->repacked.gathered_columns));
    else if (plan->family == SHORT)
        TRY(ak_launch_short(context, &plan->main, &plan->problem, NULL, &plan->scheduler,
                            plan->repacked.gathered_columns));
    else
        TRY(plan->family == SM80 ? launch_sm80(context, plan) : launch_tma(context, plan));
    if (plan->combine.count) TRY(ak_combine_partials(context, &plan->combine));
    return ak_copy_repacked(context, &plan->repacked, WRITTEN);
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
