/* The table's row for sm80.cu, the forward that every GPU runs. */
#include "cuda/attention/cost.h"
#include "cuda/attention/forward/plan.h"
#include "cuda/attention/sm80_shape.h"

static sm80_forward_shape shape_of(const kernel *k) {
    return sm80_forward_shape_for(k->math, k->head_size, k->score_mods,
                                  k->job == JOB_SM80_DOUBLED_FORWARD);
}

static int ctas_per_sm(const kernel *k, const gpu *device) {
    return min_int(ctas_that_fit(device, shape_of(k).smem_bytes), shape_of(k).most_ctas);
}

/* The variants without score mods have no registers to spare for following pages, cells or slices.
 */
static const kernel *find_variant(const attention_request *r) {
    const attention_problem *p = r->problem;
    const kernel *k = slice_variant_for(JOB_SM80_FORWARD, p,
                                        is_sliced(p) || has_score_mods(p) || has_prepared_mask(p) ||
                                            is_mapped(&p->cache));
    if (!k || ctas_per_sm(k, r->device) > 1 || p->deterministic) return k;
    const kernel *doubled = variant_for(JOB_SM80_DOUBLED_FORWARD, p, k->score_mods);
    if (!doubled || doubled->head_size != k->head_size || !ctas_per_sm(doubled, r->device))
        return k;
    /* Its tiles must be mostly full. */
    const int samples = p->queries.offsets.data ? p->samples : 1;
    return p->queries.rows >= 2L * shape_of(doubled).tile_rows * samples ? doubled : k;
}

/* The kernel has no model of its own. Where it takes sm90's place on Hopper, it takes its cost. */
static double cost(const attention_request *r) {
    const bool replaces_sm90 = r->families.allowed & SM90 && has_mask_rows(r->problem);
    return replaces_sm90 ? ak_sm90_forward_cost(r->problem, r->device->sms) : LAST_RESORT;
}

static ak_status plan_kernel(const attention_request *r, ak_call *call, forward_plan *plan) {
    const kernel *k = plan->main.kernel;
    const sm80_forward_shape shape = shape_of(k);
    plan->main.threads = 32 * shape.warps;
    plan->main.smem_bytes = shape.smem_bytes;
    plan->main.slices = slices_for(plan->problem.v_head_size);
    ak_plan_inputs(&plan->inputs, &plan->problem, WRITTEN, call);
    const tiling t = ak_tiling_for(&plan->problem, r->device, shape.tile_rows);
    const int resident = ctas_per_sm(k, r->device) * t.sms / plan->main.slices;
    return ak_plan_tiled_forward(r, t, max_int(resident, 1), call, plan);
}

static ak_status launch_kernel(const ak_context *context, forward_plan *plan) {
    return ak_launch(
        context, &plan->main,
        &(sm80_forward_params){plan->problem, plan->scheduler, plan->combine.partials});
}

const attention_kernel ak_sm80_forward = {
    .family = SM80,
    .features = SEQUENCE_FEATURES | SCORE_MOD_FEATURES | EPILOGUE_FEATURES | FEATURE_PREPARED_MASK |
                FEATURE_BIAS_GRID | FEATURE_PAGED | FEATURE_RING | FEATURE_DETERMINISTIC |
                FEATURE_ANY_CAPACITY | PREFILL_FEATURES,
    .variant = find_variant,
    .cost = cost,
    .forward = {plan_kernel, launch_kernel},
};
