/* The table's row for short.cu, the Hopper backward for short sequences. */
#include "cuda/attention/backward/plan.h"
#include "cuda/attention/cost.h"
#include "cuda/attention/short_plan.h"

static const kernel *find_variant(const attention_request *r) {
    return ak_short_variant(JOB_SM90_SHORT_BACKWARD, r);
}

static double cost(const attention_request *r) {
    return ak_short_backward_cost(r->problem, r->device->sms);
}

/* The kernel has each score's gradient at hand, which is grad_bias if nothing is broadcast. */
static bool writes_grad_bias(const backward_plan *plan) {
    const attention_problem *p = &plan->common.problem;
    const attention_gradients *grads = &plan->common.grads;
    const bool unsummed = grads->bias_samples == p->samples && grads->bias_heads == p->heads &&
                          grads->bias_rows == p->queries.rows && grads->bias_columns > 1;
    return has(&grads->bias) && unsummed && !p->bias_by_distance && !p->queries.offsets.data &&
           sees_all_keys(p) && p->softcap == 0 &&
           plan->passes[0].main.kernel->score_mods == ALL_MODS;
}

static ak_status plan_kernel(const attention_request *r, ak_call *call, backward_plan *plan) {
    const attention_problem *p = &plan->common.problem;
    const attention_gradients *grads = &plan->common.grads;
    if (writes_grad_bias(plan)) plan->sums_bias = false;
    ak_plan_bias_sums(r, call, plan);
    ak_plan_head_splits(p->group, call, plan);
    /* The kernel finds its own row statistics, but does not store them for the summed gradients. */
    if (plan->sums_bias || has(&grads->sinks)) TRY(ak_plan_prepare(r->device, false, call, plan));
    return ak_plan_short(p, r->device, false, call, &plan->passes[0].main,
                         &plan->schedulers[FIRST_PASS_SCHEDULER]);
}

static ak_status launch_kernel(const ak_context *context, const backward_plan *plan, int index) {
    const attention_problem *p = &plan->common.problem;
    const attention_gradients *grads = &plan->common.grads;
    short_params params = {
        .views = {p->k, p->v, p->q, p->out, grads->out, grads->q, grads->k, grads->v},
        .problem = *p,
        .scheduler = plan->schedulers[FIRST_PASS_SCHEDULER + index],
        .grad_lse = grads->lse,
        .bias_columns = grads->bias_columns,
        .bias_sums = plan->common.bias_sums};
    if (writes_grad_bias(plan)) params.grad_bias = grads->bias;
    return ak_launch_short(context, &plan->passes[index].main, &params);
}

/* A tile loads whole blocks of keys from the first, and those before key_begin may be NaN. The
 * range that trim_keys.cu finds does no harm, since masked keys are finite. */
const attention_kernel ak_short_backward = {
    .family = SHORT,
    .features = (SEQUENCE_FEATURES & ~FEATURE_KEY_BEGIN) | SCORE_MOD_FEATURES | EPILOGUE_FEATURES |
                FEATURE_DETERMINISTIC,
    .variant = find_variant,
    .cost = cost,
    .backward = {plan_kernel, launch_kernel},
};
