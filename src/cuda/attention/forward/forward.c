/* The attention forward on a GPU: choose a kernel, plan it, and run it. */
#include "cuda/attention/forward/plan.h"
#include "cuda/attention/mask/mask.h"
#include "cuda/attention/table.h"
#include "cuda/backend.h"

ak_status ak_cuda_attention(const attention_problem *p, ak_call *call) {
    attention_request request;
    kernel_choice choice;
    TRY(ak_make_request(p, call->context, &request));
    TRY(ak_choose_forward(&request, &choice));

    forward_plan plan;
    start_forward_plan(choice, p, &plan);
    if (has(&p->mask)) {
        ak_plan_mask(&request, &plan.problem, ak_choose_forward, &choice, call, &plan.inputs.mask);
        plan.row = choice.row;
        plan.main.kernel = choice.variant;
    }
    TRY(choice.row->forward.plan(&request, call, &plan));
    if (!ak_may_run(call)) return call->status;

    ak_set_kernel(choice.variant->name);
    return plan.main.ctas ? ak_on_gpu(call->context, ak_run_forward, &plan) : AK_OK;
}
