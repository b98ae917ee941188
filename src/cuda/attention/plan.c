#include "cuda/attention/plan.h"

#include <stdlib.h>

#include "cuda/attention/forward/few_queries_plan.h"
#include "cuda/attention/forward/sm100.h"
#include "cuda/attention/short_plan.h"
#include "cuda/attention/sm80_shape.h"

ak_status ak_find_target(const ak_context *context, gpu *device) {
    const gpu *found;
    TRY(ak_find_gpu(context, &found));
    const char *name = getenv("AK_KERNEL");
    *device = *found;
    device->forced = name && *name ? name : NULL;
    return AK_OK;
}

ak_status ak_choose_family(const attention_problem *p, const gpu *device, family *chosen) {
    const char *forced = device->forced;
    const bool hopper = device->arch == 90;
    if (!forced || strcmp(forced, "short") == 0) {
        /* Only sm80 looks for the blocks that a mask hides. */
        *chosen = hopper && !ak_has_mask_rows(p) ? SM90 : SM80;
        return AK_OK;
    }
    *chosen = strcmp(forced, "sm90") == 0 ? SM90 : strcmp(forced, "sm100") == 0 ? SM100 : SM80;
    if (*chosen == SM80 && strcmp(forced, "sm80") != 0)
        return FAIL(AK_INVALID, "AK_KERNEL is \"%s\", but must be sm80, sm90, sm100 or short",
                    forced);
    if (*chosen != SM80 && device->arch != (*chosen == SM90 ? 90 : 100))
        return FAIL(AK_UNSUPPORTED, "AK_KERNEL is %s, but the GPU is sm_%d", forced, device->arch);
    return AK_OK;
}

ak_status ak_no_kernel(void) {
    return FAIL(AK_UNSUPPORTED, "this build has no kernel for the problem");
}

const kernel *ak_kernel_for(kernel_job job, const attention_problem *p) {
    /* sm80's plain variants have no registers to spare for following pages. */
    const bool score_mods = has_score_mods(p) || (job == JOB_SM80_FORWARD && is_mapped(&p->cache));
    return ak_find_kernel(job, math_for(p->q.dtype, p->allow_tf32),
                          max_int(p->head_size, p->v_head_size), score_mods);
}

sm90_forward_shape ak_tma_forward_shape(const kernel *k) {
    return k->job == JOB_SM100_FORWARD ? sm100_forward_shape_for(k->head_size)
                                       : sm90_forward_shape_for(k->head_size, k->score_mods);
}

static ak_status plan_long(bool any_capacity, const gpu *device, ak_call *call,
                           attention_plan *plan) {
    attention_problem *p = &plan->problem;
    const kernel *k = plan->family == SM90 ? ak_kernel_for(JOB_SM90_FORWARD, p) : NULL;
    if (plan->family == SM100 && !is_mapped(&p->cache)) k = ak_kernel_for(JOB_SM100_FORWARD, p);
    if (!k || !sm90_box_keys(p, ak_tma_forward_shape(k).block_keys)) {
        plan->family = SM80;
        k = ak_kernel_for(JOB_SM80_FORWARD, p);
        if (!k) return ak_no_kernel();
    }
    ak_repack_problem(&plan->repacked, p, WRITTEN, call);

    tiling t;
    if (plan->family != SM80) {
        const sm90_forward_shape shape = ak_tma_forward_shape(k);
        t = ak_tiling_for(p, device, shape.tile_rows);
        t.assignment = PERSISTENT;
        plan->main =
            (launch){.kernel = k, .threads = shape.threads, .smem_bytes = shape.smem_bytes};
    } else {
        const sm80_shape shape = sm80_forward_shape(k->math, k->head_size, k->score_mods);
        t = ak_tiling_for(p, device, shape.tile_rows);
        plan->main =
            (launch){.kernel = k, .threads = 32 * shape.warps, .smem_bytes = shape.smem_bytes};
    }
    const int at_once = device->sms * (plan->family == SM80 ? 2 : 1);
    plan->main.parts = any_capacity ? 1 : ak_count_kv_splits(p, t.tile_rows, at_once);
    if (plan->main.parts > 1) {
        plan->combine = ak_reserve_partials(p, k, plan->main.parts, call);
        t.assignment = BY_BLOCK_INDEX;
    }
    TRY(ak_plan_tiles(p, &t, call, &plan->scheduler));
    plan->main.ctas = ctas_for(&plan->scheduler, &t);
    plan->main.pdl = plan->family != SM80;
    return AK_OK;
}

ak_status ak_plan_attention(const attention_problem *given, bool any_capacity, const gpu *device,
                            ak_call *call, attention_plan *plan) {
    attention_problem *p = &plan->problem;
    *p = *given;
    TRY(ak_choose_family(p, device, &plan->family));
    const kernel *few_queries = ak_few_queries_kernel(p, device);
    const kernel *k =
        few_queries || any_capacity ? few_queries : ak_short_forward_kernel(p, device);
    if (!k) return plan_long(any_capacity, device, call, plan);
    plan->family = few_queries ? FEW_QUERIES : SHORT;
    plan->main = (launch){.kernel = k};
    if (few_queries || ak_short_gathers_queries(k, p))
        plan->repacked.gathered_columns = p->head_size;
    ak_repack_problem(&plan->repacked, p, WRITTEN, call);
    return (few_queries ? ak_plan_few_queries : ak_plan_short)(p, device, call, &plan->main,
                                                               &plan->scheduler);
}
