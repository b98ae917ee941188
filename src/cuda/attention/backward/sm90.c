/* The table's row for sm90.cu, Hopper's separate passes. They take what the fused kernel cannot. */
#include "cuda/attention/backward/sm90.h"

#include "cuda/attention/backward/plan.h"
#include "cuda/attention/cost.h"
#include "cuda/runtime/tensor_map.h"

static const kernel_job *jobs_for(const attention_problem *p) {
    static const kernel_job jobs[][4] = {
        {[PASS_Q] = JOB_SM90_BACKWARD_Q, [PASS_KV] = JOB_SM90_BACKWARD_KV, JOBS, JOBS},
        {[PASS_Q] = JOB_SM90_SLICED_BACKWARD_Q,
         [PASS_KV] = JOB_SM90_SLICED_BACKWARD_KV,
         JOBS,
         JOBS}};
    return jobs[is_sliced(p)];
}

static sm90_pass_shape shape_of(const planned_pass *pass, const attention_problem *p) {
    const kernel *k = pass->main.kernel;
    return sm90_pass_shape_for(pass->pass, k->head_size, k->v_head_size, k->score_mods,
                               is_sliced(p));
}

static const kernel *find_variant(const attention_request *r) {
    return ak_first_pass_variant(jobs_for(r->problem), r->problem, false);
}

/* Wide heads have no short backward, so tiny sequences go to sm80, whose tiles are half as long. */
static bool is_tiny_and_wide(const attention_problem *p) {
    const int64_t rows = max_i64(all_rows(p, &p->queries), all_rows(p, &p->keys));
    return widest_head(p) > 128 && !is_sliced(p) && rows <= 64L * p->samples &&
           !(p->deterministic && is_varlen(p));
}

static double cost(const attention_request *r) {
    const attention_problem *p = r->problem;
    if (has_mask_rows(p) || (!r->families.forced && is_tiny_and_wide(p))) return LAST_RESORT;
    return ak_sm90_backward_cost(p, r->device->sms);
}

static ak_status plan_kernel(const attention_request *r, ak_call *call, backward_plan *plan) {
    const attention_problem *p = &plan->common.problem;
    TRY(ak_add_passes(jobs_for(p), r->device, call, plan));
    for (int i = 0; i < plan->pass_count; i++) {
        tiling t = ak_tiling_for(p, r->device, shape_of(&plan->passes[i], p).tile_rows);
        t.assignment = is_sliced(p) ? CTA_PER_TILE : PERSISTENT;
        launch *l = &plan->passes[i].main;
        l->threads = SM90_PASS_THREADS;
        l->smem_bytes = SM90_PASS_SMEM_BYTES;
        l->pdl = true;
        l->cluster = l->slices = slices_for(widest_head(p));
        TRY(ak_plan_pass(i, t, t.sms / l->slices, call, plan));
    }
    return AK_OK;
}

static ak_status launch_kernel(const ak_context *context, const backward_plan *plan, int index) {
    const attention_problem *p = &plan->common.problem;
    const attention_gradients *grads = &plan->common.grads;
    const planned_pass *pass = &plan->passes[index];
    sm90_pass_params params = {.common = params_with_scheduler(plan, FIRST_PASS_SCHEDULER + index)};
    const sm90_pass_shape shape = shape_of(pass, p);
    const view *const inputs[2][2] = {{&p->q, &grads->out}, {&p->k, &p->v}};
    const bool over_keys = pass->pass != PASS_Q;
    const view *const outputs[2] = {over_keys ? &grads->k : &grads->q, &grads->v};
    for (int i = 0; i < 2; i++) {
        const int columns = i ? p->v_head_size : p->head_size;
        TRY(ak_map_rows(&params.resident[i], inputs[over_keys][i], columns, shape.tile_rows));
        TRY(ak_map_rows(&params.streamed[i], inputs[!over_keys][i], columns, shape.block_rows));
        if (over_keys || i == 0) TRY(ak_map_rows(&params.grad[i], outputs[i], columns, WARP_ROWS));
    }
    return ak_launch(context, &pass->main, &params);
}

const attention_kernel ak_sm90_backward = {
    .family = SM90,
    .features = SEQUENCE_FEATURES | SCORE_MOD_FEATURES | EPILOGUE_FEATURES | FEATURE_DETERMINISTIC,
    .variant = find_variant,
    .cost = cost,
    .backward = {plan_kernel, launch_kernel},
};
