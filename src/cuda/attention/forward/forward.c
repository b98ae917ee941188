/* The attention forward on a GPU: choose a kernel, plan it, and run it. */
#include "cuda/attention/forward/plan.h"
#include "cuda/attention/mask/mask.h"
#include "cuda/attention/routing.h"
#include "cuda/attention/table.h"
#include "cuda/backend.h"
#include "cuda/runtime/faults.h"

static ak_status plan_for_long(const attention_request *r, kernel_choice choice, ak_call *call,
                               forward_plan *plan, forward_plan *for_long) {
    start_forward_plan(choice, &plan->problem, for_long);
    TRY(choice.row->forward.plan(r, call, for_long));
    plan->scheduler.route = short_route;
    for_long->scheduler.route = long_route;
    plan->for_long = for_long;
    return AK_OK;
}

typedef struct {
    forward_plan tiled, served; /* the former has no row if the queries are all few */
} routed_plan;

static ak_status run_routed(const ak_context *context, void *data) {
    routed_plan *plan = data;
    TRY(ak_open_fault_record(context, OP_ATTENTION, &plan->served.scheduler.faults));
    TRY(ak_launch_schedule(context, &plan->served));
    if (plan->tiled.row) TRY(ak_run_forward(context, &plan->tiled));
    return ak_serve_kernel.forward.launch(context, &plan->served);
}

/* As a step whose cache is the keys. A varlen one is ragged. */
static ak_status attend_with_decodes(attention_request *r, ak_call *call) {
    const decode_problem step = as_decode(r->problem);
    kernel_choice tiled = {0};
    r->families.allowed &= SM90 | SM80;
    if (is_ragged(&step)) TRY(ak_choose_forward(r, &tiled));
    r->step = &step;
    r->routes = tiled.row;
    const kernel_choice served = {&ak_serve_kernel, ak_serve_kernel.variant(r)};
    if (!served.variant) return ak_no_kernel();

    routed_plan plan;
    start_forward_plan(tiled, r->problem, &plan.tiled);
    start_forward_plan(served, r->problem, &plan.served);
    if (tiled.row) TRY(tiled.row->forward.plan(r, call, &plan.tiled));
    TRY(served.row->forward.plan(r, call, &plan.served));
    if (tiled.row) ak_share_batch(&plan.served, &plan.tiled);
    if (!ak_may_run(call)) return call->status;
    ak_set_kernel(served.variant->name);
    return ak_on_gpu(call->context, run_routed, &plan);
}

ak_status ak_cuda_attention(const attention_problem *p, ak_call *call) {
    attention_request request;
    kernel_choice choice;
    TRY(ak_make_request(p, call->context, &request));
    if (ak_may_hold_decodes(&request)) return attend_with_decodes(&request, call);
    TRY(ak_choose_forward(&request, &choice));

    forward_plan plan, for_long;
    start_forward_plan(choice, p, &plan);
    if (has(&p->mask)) {
        ak_plan_mask(&request, &plan.problem, ak_choose_forward, &choice, call, &plan.inputs.mask);
        plan.row = choice.row;
        plan.main.kernel = choice.variant;
    }
    TRY(choice.row->forward.plan(&request, call, &plan));
    const kernel_choice second = ak_choose_for_long(&request, choice, false);
    if (second.row) TRY(plan_for_long(&request, second, call, &plan, &for_long));
    if (!ak_may_run(call)) return call->status;

    ak_set_kernel(choice.variant->name);
    return plan.main.ctas ? ak_on_gpu(call->context, ak_run_forward, &plan) : AK_OK;
}
