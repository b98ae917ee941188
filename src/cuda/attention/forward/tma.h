/* The host code that the sm90 and sm100 forwards share, as their kernels share tma.cuh. */
#pragma once

#include "cuda/attention/forward/plan.h"
#include "cuda/attention/forward/sm90.h"

ak_status ak_plan_tma_forward(const attention_request *r, sm90_forward_shape shape, ak_call *call,
                              forward_plan *plan);

/* Only within ak_on_gpu. */
ak_status ak_launch_tma_forward(const ak_context *context, sm90_forward_shape shape,
                                const forward_plan *plan);

static inline int key_loads_of(const kernel *k) {
    return k->job == JOB_SM90_8_BIT_FORWARD    ? WIDENED
           : k->job == JOB_SM90_GATHER_FORWARD ? GATHERED
                                               : BY_TMA;
}

/* For K or V of a cache. */
slot_strides ak_slot_strides(const view *v, const attention_problem *p);
