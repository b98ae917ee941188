/* The host code that the sm90 and sm100 forwards share, as their kernels share tma.cuh. */
#pragma once

#include "cuda/attention/forward/plan.h"
#include "cuda/attention/forward/sm90.h"

ak_status ak_plan_tma_forward(const attention_request *r, sm90_forward_shape shape, ak_call *call,
                              forward_plan *plan);

/* Only within ak_on_gpu. */
ak_status ak_launch_tma_forward(const ak_context *context, sm90_forward_shape shape,
                                const forward_plan *plan);

/* For K or V of a cache that has page ends. */
slot_strides ak_slot_strides(const view *v, const key_map *m);
