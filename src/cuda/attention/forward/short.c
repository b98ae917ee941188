/* The table's row for short.cu, the Hopper forward for short sequences. */
#include "cuda/attention/cost.h"
#include "cuda/attention/forward/plan.h"
#include "cuda/attention/routing.h"
#include "cuda/attention/short_plan.h"

static const kernel *find_variant(const attention_request *r) {
    return ak_short_variant(JOB_SM90_SHORT_FORWARD, r);
}

static double cost(const attention_request *r) {
    return ak_short_forward_cost(r->problem, r->device->sms);
}

static ak_status plan_kernel(const attention_request *r, ak_call *call, forward_plan *plan) {
    attention_problem *p = &plan->problem;
    /* The variants with all score mods gather a transposed q themselves, which spares a copy. */
    if (plan->main.kernel->score_mods == ALL_MODS && p->keys.rows &&
        p->q.row_stride == dtype_bytes(p->q.dtype))
        plan->inputs.repacked.gathered_columns = p->head_size;
    ak_plan_inputs(&plan->inputs, p, WRITTEN, call);
    const bool alone =
        !r->routes && max_int(p->queries.max_length, p->keys.max_length) < LONG_SEQUENCE;
    return ak_plan_short(p, r->device, alone, call, &plan->main, &plan->scheduler);
}

static ak_status launch_kernel(const ak_context *context, forward_plan *plan) {
    const attention_problem *p = &plan->problem;
    const int gathered_columns = plan->inputs.repacked.gathered_columns;
    /* A gathered q can have no tensor map, so out fills its place. */
    short_params params = {.views = {p->k, p->v, gathered_columns ? p->out : p->q, p->out},
                           .problem = *p,
                           .scheduler = plan->scheduler,
                           .gathered_columns = gathered_columns};
    return ak_launch_short(context, &plan->main, &params);
}

const attention_kernel ak_short_forward = {
    .family = SHORT,
    .features = SEQUENCE_FEATURES | SCORE_MOD_FEATURES | EPILOGUE_FEATURES | FEATURE_DETERMINISTIC,
    .variant = find_variant,
    .cost = cost,
    .forward = {plan_kernel, launch_kernel},
};
