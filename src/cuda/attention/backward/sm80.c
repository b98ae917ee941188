/* The table's row for sm80.cu, the separate passes that every GPU runs. */
#include "cuda/attention/backward/plan.h"
#include "cuda/attention/cost.h"
#include "cuda/attention/sm80_shape.h"

static const kernel_job jobs[] = {[PASS_Q] = JOB_SM80_BACKWARD_Q,
                                  [PASS_KV] = JOB_SM80_BACKWARD_KV,
                                  [PASS_K] = JOB_SM80_BACKWARD_K,
                                  [PASS_V] = JOB_SM80_BACKWARD_V};

static const kernel *find_variant(const attention_request *r) {
    return ak_first_pass_variant(jobs, r->problem, is_sliced(r->problem));
}

double ak_sm80_backward_cost(const attention_request *r) {
    const bool replaces_sm90 = r->families.allowed & SM90 && has_mask_rows(r->problem);
    return replaces_sm90 ? ak_sm90_backward_cost(r->problem, r->device->sms) : LAST_RESORT;
}

static ak_status plan_kernel(const attention_request *r, ak_call *call, backward_plan *plan) {
    const attention_problem *p = &plan->common.problem;
    TRY(ak_add_passes(jobs, r->device, call, plan));
    for (int i = 0; i < plan->pass_count; i++) {
        launch *l = &plan->passes[i].main;
        const kernel *k = l->kernel;
        const sm80_shape shape =
            sm80_backward_shape(plan->passes[i].pass, k->math, k->head_size, k->score_mods);
        l->threads = 32 * shape.warps;
        l->smem_bytes = shape.smem_bytes;
        const backward_pass pass = plan->passes[i].pass;
        l->slices = slices_for(pass == PASS_KV  ? widest_head(p)
                               : pass == PASS_V ? p->v_head_size
                                                : p->head_size);
        const tiling t = ak_tiling_for(p, r->device, shape.tile_rows);
        const int resident = min_int(ctas_that_fit(r->device, l->smem_bytes), 2) * t.sms;
        TRY(ak_plan_pass(i, t, max_int(resident / l->slices, 1), call, plan));
    }
    return AK_OK;
}

static ak_status launch_kernel(const ak_context *context, const backward_plan *plan, int index) {
    const backward_params params = params_with_scheduler(plan, FIRST_PASS_SCHEDULER + index);
    return ak_launch(context, &plan->passes[index].main, &params);
}

const attention_kernel ak_sm80_backward = {
    .family = SM80,
    .features = SEQUENCE_FEATURES | SCORE_MOD_FEATURES | EPILOGUE_FEATURES | FEATURE_PREPARED_MASK |
                FEATURE_BIAS_GRID | FEATURE_DETERMINISTIC,
    .variant = find_variant,
    .cost = ak_sm80_backward_cost,
    .backward = {plan_kernel, launch_kernel},
};
