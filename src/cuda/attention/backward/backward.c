/* The attention backward on a GPU: choose a kernel, plan it, and run it between the kernels that
 * every backward shares. */
#include "cuda/attention/backward/plan.h"
#include "cuda/attention/mask/mask.h"
#include "cuda/attention/routing.h"
#include "cuda/attention/short_plan.h"
#include "cuda/attention/table.h"
#include "cuda/backend.h"
#include "cuda/runtime/faults.h"

static ak_status launch_split_lse(const ak_context *context, const backward_plan *plan) {
    /* Any list will do, and the short kernel may run without prepare.cu's. */
    const tile_list *list = plan->schedulers[QUERY_SCHEDULER].list;
    split_lse_params params = {.problem = plan->common.problem,
                               .source = plan->lse_split.source,
                               .list = list ? list : plan->schedulers[FIRST_PASS_SCHEDULER].list,
                               .slice_columns = plan->passes[0].main.kernel->head_size};
    params.problem.bias_fragments = (view){0}; /* its m16 tiles start at any query */
    return ak_launch(context, &plan->lse_split.launch, &params);
}

static ak_status launch_prepare(const ak_context *context, const backward_plan *plan) {
    const int64_t tiles = (int64_t)plan->schedulers[QUERY_SCHEDULER].tile_count +
                          plan->schedulers[KEY_SCHEDULER].tile_count;
    if (tiles == 0) return AK_OK;
    const kernel *consumer = plan->passes[0].main.kernel;
    const bool scaled = has_scaled_scores(consumer->score_mods);
    prepare_params params = {.common = params_with_scheduler(plan, QUERY_SCHEDULER),
                             .key_scheduler = plan->schedulers[KEY_SCHEDULER],
                             .sink_terms = plan->sink_terms,
                             .unit = scaled ? 1 : plan->common.problem.scale,
                             .lse_factor = lse_factor(plan->common.problem.q.dtype, scaled),
                             .cleared = plan->cleared,
                             .counts = plan->accum.counts,
                             .fused_block_rows = fused_block_rows(consumer->head_size)};
    for (int i = 0; i < plan->pass_count; i++)
        params.lists[i] = plan->schedulers[FIRST_PASS_SCHEDULER + i].list;
    const launch l = {.kernel =
                          kernel_for_dtype(JOB_PREPARE_BACKWARD, plan->common.problem.q.dtype),
                      .ctas = tiles,
                      .threads = PREPARE_THREADS,
                      .pdl = true};
    return ak_launch(context, &l, &params);
}

static ak_status launch_sums(const ak_context *context, backward_plan *plan) {
    TRY(ak_launch(context, &plan->sum_head_splits.launch, &plan->sum_head_splits.params));
    TRY(ak_launch(context, &plan->sum_kv_splits.launch, &plan->sum_kv_splits.params));
    if (plan->bias.ctas) plan->bias_params.common = params_with_scheduler(plan, QUERY_SCHEDULER);
    TRY(ak_launch(context, &plan->bias, &plan->bias_params));
    TRY(ak_launch(context, &plan->convert_grad_bias, &plan->convert_grad_bias_params));
    TRY(ak_launch(context, &plan->bias_sum.launch, &plan->bias_sum.params));
    return ak_launch(context, &plan->sink_sum.launch, &plan->sink_sum.params);
}

static ak_status run(const ak_context *context, void *data) {
    backward_plan *plan = data;
    TRY(ak_prepare_inputs(context, &plan->inputs));
    const int schedulers = FIRST_PASS_SCHEDULER + plan->pass_count;
    if (is_varlen(&plan->common.problem))
        TRY(ak_list_tiles(context, &plan->common.problem, OP_ATTENTION_BACKWARD, plan->schedulers,
                          schedulers));
    for (int i = 0; i < schedulers; i++)
        TRY(ak_open_fault_record(context, OP_ATTENTION_BACKWARD, &plan->schedulers[i].faults));
    TRY(launch_split_lse(context, plan));
    TRY(launch_prepare(context, plan));
    for (int i = 0; i < plan->pass_count; i++)
        if (plan->passes[i].main.ctas) TRY(plan->passes[i].row->backward.launch(context, plan, i));
    TRY(launch_sums(context, plan));
    return ak_copy_repacked(context, &plan->inputs.repacked, WRITTEN);
}

/* Weights come back from lse only by the forward's arithmetic. Some forwards have no TF32, and the
 * short one has TMA round its operands. */
static void match_forward_math(const attention_request *r, attention_problem *p) {
    kernel_choice forward;
    if (!p->allow_tf32 || p->q.dtype != AK_F32 || ak_choose_forward(r, &forward) != AK_OK) return;
    p->allow_tf32 = forward.variant->math == MATH_TF32;
    p->tf32_ties_to_even = forward.variant->job == JOB_SM90_SHORT_FORWARD;
}

/* The sinks' gradient needs prepare.cu on every row, and the fused kernel's sums take an m16 tile
 * for each sample. */
static bool may_take_long(kernel_choice choice, const attention_problem *p,
                          const attention_gradients *grads) {
    return choice.row && choice.variant->job == JOB_SM90_FUSED_BACKWARD && !has(&grads->sinks) &&
           (int64_t)p->samples * WARP_ROWS <= 4L * p->queries.rows;
}

/* Both kernels then have a head split for each query head, and so share one sum. */
static ak_status add_short_pass(kernel_choice choice, const gpu *device, ak_call *call,
                                backward_plan *plan) {
    planned_pass *pass = &plan->passes[plan->pass_count++];
    tile_scheduler *own = &plan->schedulers[FIRST_PASS_SCHEDULER + 1];
    *pass = (planned_pass){PASS_KV, {.kernel = choice.variant}, choice.row};
    TRY(ak_plan_short(&plan->common.problem, device, false, call, &pass->main, own));
    for (tile_scheduler *other = plan->schedulers; other < own; other++) other->route = long_route;
    own->route = short_route;
    return AK_OK;
}

static ak_status plan_backward(attention_request *r, ak_call *call, backward_plan *plan) {
    attention_problem *p = &plan->common.problem;
    attention_gradients *grads = &plan->common.grads;
    kernel_choice choice;
    TRY(ak_choose_backward(r, &choice));
    if (has(&p->mask)) ak_plan_mask(r, p, ak_choose_backward, &choice, call, &plan->inputs.mask);
    const kernel_choice for_short = choice, for_long = ak_choose_for_long(r, choice, true);
    plan->only_long = may_take_long(for_long, p, grads);
    if (plan->only_long) choice = for_long;
    plan->passes[plan->pass_count++] =
        (planned_pass){PASS_KV, {.kernel = choice.variant}, choice.row};
    plan->sums_bias = has(&grads->bias);

    ak_repack_gradients(&plan->inputs.repacked, p, grads, call);
    ak_plan_inputs(&plan->inputs, p, READ, call);
    if (!grads->out.data) grads->out.data = p->q.data; /* even an empty tensor map needs a base */
    TRY(ak_plan_lse_split(JOB_SPLIT_LSE, choice.variant, p, call, &plan->lse_split));
    TRY(choice.row->backward.plan(r, call, plan));
    if (plan->only_long) TRY(add_short_pass(for_short, r->device, call, plan));
    return ak_plan_summed_gradients(r->device, call, plan);
}

ak_status ak_cuda_attention_backward(const attention_problem *p, const attention_gradients *grads,
                                     ak_call *call) {
    backward_plan plan = {
        .common = {.problem = *p, .grads = *grads, .scale_log2 = p->scale * LOG2_E}};
    attention_request request;
    TRY(ak_make_request(&plan.common.problem, call->context, &request));
    match_forward_math(&request, &plan.common.problem);
    if (grads->deterministic) request.features |= FEATURE_DETERMINISTIC;

    TRY(plan_backward(&request, call, &plan));
    if (!ak_may_run(call)) return call->status;

    ak_set_kernel(plan.passes[0].main.kernel->name);
    return ak_on_gpu(call->context, run, &plan);
}
