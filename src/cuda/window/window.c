/* Plans and launches window attention: one pass for the forward, and two or three for the
 * backward. */
#include "cuda/attention/backward/split_lse_plan.h"
#include "cuda/attention/family.h"
#include "cuda/backend.h"
#include "cuda/runtime/faults.h"
#include "cuda/runtime/repack.h"
#include "cuda/window/params.h"

/* The sm80 CTAs take equal numbers of tiles. 12 to an SM make whole waves, whether an SM holds
 * 1, 2, 3 or 4 at once. */
#define SM80_CTAS_PER_SM 12

typedef struct {
    window_params params;
    repacking repacked;
    operation source;
    planned_lse_split lse_split; /* of a backward */
    launch passes[3];
    int pass_count;
} window_plan;

static bool add_sm90_pass(window_plan *plan, window_pass pass, const gpu *device) {
    const attention_problem *p = &plan->params.problem.attention;
    const kernel *k = ak_find_kernel(JOB_SM90_WINDOW_FORWARD + pass, math_for(p->q.dtype, false),
                                     p->head_size, p->v_head_size, false);
    if (!k) return false;
    plan->passes[plan->pass_count++] =
        (launch){.kernel = k,
                 .ctas = device->sms,
                 .threads = 128 * (sm90_window_shape_for(pass, k->head_size).consumers + 1),
                 .smem_bytes = SM90_WINDOW_SMEM_BYTES,
                 .pdl = pass != WINDOW_FORWARD};
    return true;
}

static bool add_sm80_pass(window_plan *plan, window_pass pass, const gpu *device) {
    const attention_problem *p = &plan->params.problem.attention;
    const kernel *k = ak_find_kernel(JOB_SM80_WINDOW_FORWARD + pass, math_for(p->q.dtype, false),
                                     p->head_size, p->v_head_size, false);
    if (!k) return false;
    const sm80_window_shape shape = sm80_window_shape_for(pass, k->math, k->head_size);
    /* A guess, since the grids may be on the device. Any count gives the same results. */
    const int64_t tiles = (int64_t)p->samples * (has_resident_keys(pass) ? p->kv_heads : p->heads) *
                          divide_up(p->queries.rows, (int64_t)shape.warps * WARP_ROWS / 2);
    plan->passes[plan->pass_count++] =
        (launch){.kernel = k,
                 .ctas = min_i64(tiles, (int64_t)device->sms * SM80_CTAS_PER_SM),
                 .threads = 32 * shape.warps,
                 .smem_bytes = shape.smem_bytes};
    return true;
}

static bool add_passes(window_plan *plan, family chosen, const gpu *device) {
    bool (*add)(window_plan *, window_pass, const gpu *) =
        chosen == SM90 ? add_sm90_pass : add_sm80_pass;
    plan->pass_count = 0;
    if (plan->source == OP_WINDOW) return add(plan, WINDOW_FORWARD, device);
    return add(plan, WINDOW_Q, device) &&
           (add(plan, WINDOW_KV, device) ||
            (chosen == SM80 && add(plan, WINDOW_K, device) && add(plan, WINDOW_V, device)));
}

static void reserve(window_plan *plan, ak_call *call) {
    attention_problem *p = &plan->params.problem.attention;
    attention_gradients *grads = &plan->params.grads;
    if (plan->source == OP_WINDOW_BACKWARD) {
        ak_repack_gradients(&plan->repacked, p, grads, call);
        plan->params.stats =
            ak_reserve(call, size_product(first_stats(p, p->samples, 0), sizeof(query_stats)));
    }
    ak_repack_problem(&plan->repacked, p, plan->source == OP_WINDOW ? WRITTEN : READ, call);
}

/* The sm90 kernels find a token with one 32-bit product. */
static bool has_short_strides(const window_params *params) {
    const attention_problem *p = &params->problem.attention;
    const attention_gradients *g = &params->grads;
    return (p->q.row_stride | p->k.row_stride | p->v.row_stride | p->out.row_stride |
            g->out.row_stride | g->q.row_stride | g->k.row_stride | g->v.row_stride) <= UINT32_MAX;
}

static ak_status run(const ak_context *context, void *data) {
    window_plan *plan = data;
    if (plan->params.problem.sizes[0].data)
        TRY(ak_open_fault_record(context, plan->source, &plan->params.faults));
    TRY(ak_copy_repacked(context, &plan->repacked, READ));
    if (plan->source == OP_WINDOW_BACKWARD)
        TRY(ak_launch(
            context, &plan->lse_split.launch,
            &(window_split_lse_params){plan->params.problem, plan->lse_split.source,
                                       divisor_of(plan->params.problem.rules[AXIS_X].dilation)}));
    for (int i = 0; i < plan->pass_count; i++)
        TRY(ak_launch(context, &plan->passes[i], &plan->params));
    return ak_copy_repacked(context, &plan->repacked, WRITTEN);
}

ak_status ak_cuda_window(const window_problem *w, const attention_gradients *grads, ak_call *call) {
    const attention_problem *p = &w->attention;
    window_plan plan = {.params = {.problem = *w, .scale_log2 = p->scale * LOG2_E},
                        .source = grads ? OP_WINDOW_BACKWARD : OP_WINDOW};
    if (grads) plan.params.grads = *grads;
    const gpu *device;
    kernel_families families;
    TRY(ak_find_gpu(call->context, &device));
    TRY(ak_find_families(device, &families));
    reserve(&plan, call);
    const family chosen = families.allowed & SM90 && has_short_strides(&plan.params) ? SM90 : SM80;
    if (!add_passes(&plan, chosen, device) && !add_passes(&plan, SM80, device))
        return ak_no_kernel();
    if (grads)
        TRY(ak_plan_lse_split(JOB_WINDOW_SPLIT_LSE, plan.passes[0].kernel,
                              &plan.params.problem.attention, call, &plan.lse_split));
    if (!ak_may_run(call)) return call->status;
    ak_set_kernel(plan.passes[plan.pass_count - 1].kernel->name);
    return first_stats(p, p->samples, 0) ? ak_on_gpu(call->context, run, &plan) : AK_OK;
}
