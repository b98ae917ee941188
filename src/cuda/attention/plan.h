/* Picks a kernel and a schedule. Planning is a pure function of the problem, the device's
 * properties and AK_KERNEL, so any machine can test it. */
#pragma once

#include "cuda/attention/forward/sm90.h"
#include "cuda/attention/split_kv.h"
#include "cuda/attention/tiling.h"
#include "cuda/runtime/repack.h"

/* SM100 has not run on its hardware, so only AK_KERNEL chooses it. */
typedef enum { SM80, SM90, SM100, SHORT, FEW_QUERIES } family;

/* ak_find_gpu, for an operation that has families. */
ak_status ak_find_target(const ak_context *context, gpu *device);

/* Whether each query has a mask of its own. A packed batch's mask may have one row by chance, which
 * must not decide a deterministic plan. */
static inline bool ak_has_mask_rows(const attention_problem *p) {
    return has(&p->mask) && (p->mask.row_stride || (p->deterministic && p->queries.offsets.data));
}

/* The family to try first: the best for the problem, or the one that AK_KERNEL names. It leaves to
 * sm80 what it has no kernel for. */
ak_status ak_choose_family(const attention_problem *p, const gpu *device, family *chosen);

/* Only a build with AK_KERNEL_FILTER can lack a kernel. */
ak_status ak_no_kernel(void);

/* The variant of `job` for a problem, or NULL. */
const kernel *ak_kernel_for(kernel_job job, const attention_problem *p);

/* Of a variant of the sm90 or the sm100 forward. */
sm90_forward_shape ak_tma_forward_shape(const kernel *k);

typedef struct {
    attention_problem problem; /* after staging */
    repacking repacked;
    family family;
    tile_scheduler scheduler;
    launch main;
    combine_params combine; /* if the keys are divided */
} attention_plan;

/* The plan starts zeroed. With `any_capacity`, the keys' rows are a cache's slots, whose number
 * must not change a sample's arithmetic. */
ak_status ak_plan_attention(const attention_problem *given, bool any_capacity, const gpu *device,
                            ak_call *call, attention_plan *plan);

/* `data` is the plan. Only within ak_on_gpu. */
ak_status ak_run_attention(const ak_context *context, void *data);
