#include "cuda/attention/backward/plan.h"
#include "cuda/attention/backward/sm90.h"
#include "cuda/attention/short_plan.h"
#include "cuda/backend.h"
#include "cuda/runtime/faults.h"
#include "cuda/runtime/tensor_map.h"

static backward_params params_for(const backward_plan *plan, int scheduler) {
    backward_params params = plan->common;
    params.scheduler = plan->schedulers[scheduler];
    return params;
}

static ak_status launch_split_lse(const ak_context *context, const backward_plan *plan) {
    const tile_list *list =
        plan->schedulers[QUERY_SCHEDULER].list; /* which the short kernel may lack */
    split_lse_params params = {.problem = plan->common.problem,
                               .source = plan->lse_split.source,
                               .list = list ? list : plan->schedulers[FIRST_PASS_SCHEDULER].list,
                               .ties_to_even = plan->family == SHORT};
    params.problem.bias_fragments = (view){0}; /* its strips start at any query */
    return ak_launch(context, &plan->lse_split.launch, &params);
}

static ak_status launch_prepare(const ak_context *context, const backward_plan *plan) {
    prepare_params params = {
        .common = params_for(plan, QUERY_SCHEDULER),
        .key_scheduler = plan->schedulers[KEY_SCHEDULER],
        .sink_terms = plan->sink_terms,
        .unit = plan->passes[0].main.kernel->score_mods ? 1 : plan->common.problem.scale,
        .counts = plan->fused ? plan->sums.counts : NULL,
        .fused_block_rows = fused_block_rows(plan->passes[0].main.kernel->head_size)};
    for (int i = 0; i < plan->pass_count; i++)
        params.lists[i] = plan->schedulers[FIRST_PASS_SCHEDULER + i].list;
    const int math = math_for(plan->common.problem.q.dtype, false);
    const launch l = {.kernel = ak_find_kernel(JOB_PREPARE_BACKWARD, math, 0, false),
                      .ctas = (int64_t)params.common.scheduler.tile_count +
                              params.key_scheduler.tile_count,
                      .threads = PREPARE_THREADS,
                      .pdl = true};
    return ak_launch(context, &l, &params);
}

static ak_status launch_fused(const ak_context *context, const backward_plan *plan) {
    const attention_problem *p = &plan->common.problem;
    const attention_gradients *grads = &plan->common.grads;
    const kernel *k = plan->passes[0].main.kernel;
    const int block_rows = fused_block_rows(k->head_size);
    fused_params params = {.common = params_for(plan, FIRST_PASS_SCHEDULER),
                           .sums = plan->sums,
                           .finish = plan->finish};
    const struct {
        const view *rows;
        int columns, box_rows;
    } tensors[] = {
        [FUSED_Q] = {&p->q, p->head_size, block_rows},
        [FUSED_GRAD_OUT] = {&grads->out, p->v_head_size, block_rows},
        [FUSED_GRAD_Q] = {&grads->q, p->head_size, WARP_ROWS},
        [FUSED_K] = {&p->k, p->head_size, FUSED_TILE_KEYS},
        [FUSED_V] = {&p->v, p->v_head_size, FUSED_TILE_KEYS},
        [FUSED_GRAD_V] = {&grads->v, p->v_head_size, FUSED_TILE_KEYS},
        [FUSED_GRAD_K] = {&grads->k, p->head_size, FUSED_TILE_KEYS},
    };
    for (int i = 0; i < FUSED_TENSORS; i++) {
        params.views[i] = *tensors[i].rows;
        TRY(ak_map_rows(&params.maps[i], tensors[i].rows, tensors[i].columns, tensors[i].box_rows));
    }
    TRY(ak_launch(context, &plan->passes[0].main, &params));
    if (plan->finish) return AK_OK;

    const convert_params convert = {params_for(plan, QUERY_SCHEDULER), plan->sums};
    const launch l = {.kernel =
                          ak_find_kernel(JOB_SM90_CONVERT_GRAD_Q, k->math, k->head_size, false),
                      .ctas = convert.common.scheduler.tile_count,
                      .threads = convert_threads(k->head_size),
                      .pdl = true};
    return ak_launch(context, &l, &convert);
}

static ak_status launch_pass(const ak_context *context, const backward_plan *plan, int index) {
    const planned_pass *pass = &plan->passes[index];
    sm90_pass_params params = {.common = params_for(plan, FIRST_PASS_SCHEDULER + index)};
    if (plan->family == SM80) return ak_launch(context, &pass->main, &params.common);

    const attention_problem *p = &plan->common.problem;
    const attention_gradients *grads = &plan->common.grads;
    if (plan->family == SHORT)
        return ak_launch_short(context, &pass->main, p, grads, &params.common.scheduler, 0);
    const kernel *k = pass->main.kernel;
    const int block_rows = sm90_pass_shape_for(pass->pass, k->head_size, k->score_mods).block_rows;
    const view *const inputs[2][2] = {{&p->q, &grads->out}, {&p->k, &p->v}};
    const bool over_keys = pass->pass != PASS_Q;
    const view *const outputs[2] = {over_keys ? &grads->k : &grads->q, &grads->v};
    for (int i = 0; i < 2; i++) {
        const int columns = i ? p->v_head_size : p->head_size;
        TRY(ak_map_rows(&params.own[i], inputs[over_keys][i], columns, SM90_PASS_ROWS));
        TRY(ak_map_rows(&params.block[i], inputs[!over_keys][i], columns, block_rows));
        if (over_keys || i == 0) TRY(ak_map_rows(&params.grad[i], outputs[i], columns, WARP_ROWS));
    }
    return ak_launch(context, &pass->main, &params);
}

static ak_status run(const ak_context *context, void *data) {
    backward_plan *plan = data;
    TRY(ak_copy_repacked(context, &plan->repacked, READ));
    const int schedulers = FIRST_PASS_SCHEDULER + plan->pass_count;
    if (is_varlen(&plan->common.problem))
        TRY(ak_list_tiles(context, &plan->common.problem, OP_ATTENTION_BACKWARD, plan->schedulers,
                          schedulers));
    for (int i = 0; i < schedulers; i++)
        TRY(ak_open_fault_record(context, OP_ATTENTION_BACKWARD, &plan->schedulers[i].faults));
    TRY(launch_split_lse(context, plan));
    TRY(launch_prepare(context, plan));
    for (int i = 0; i < plan->pass_count; i++) {
        const bool has_work = plan->family == SHORT || plan->schedulers[QUERY_SCHEDULER].tile_count;
        if (!plan->passes[i].main.ctas || !has_work) continue;
        TRY(plan->fused ? launch_fused(context, plan) : launch_pass(context, plan, i));
    }
    TRY(ak_launch(context, &plan->shares_sum.launch, &plan->shares_sum.params));
    TRY(ak_launch(context, &plan->parts_sum.launch, &plan->parts_sum.params));
    plan->bias_params.common = params_for(plan, QUERY_SCHEDULER);
    TRY(ak_launch(context, &plan->bias, &plan->bias_params));
    TRY(ak_launch(context, &plan->bias_sum.launch, &plan->bias_sum.params));
    TRY(ak_launch(context, &plan->sink_sum.launch, &plan->sink_sum.params));
    return ak_copy_repacked(context, &plan->repacked, WRITTEN);
}

ak_status ak_cuda_attention_backward(const attention_problem *p, const attention_gradients *grads,
                                     ak_call *call) {
    gpu device;
    backward_plan plan;
    TRY(ak_find_target(call->context, &device));
    TRY(ak_plan_backward(p, grads, &device, call, &plan));
    if (!ak_may_run(call)) return call->status;
    ak_set_kernel(plan.passes[0].main.kernel->name);
    return ak_on_gpu(call->context, run, &plan);
}
