/* Planning and launching the kernels for short sequences: see kernels/sm90/short.h. */
#pragma once

#include "cuda/attention/tiling.h"

/* The kernel to use, or NULL if the problem is not short or has no such kernel. */
const kernel *ak_short_forward_kernel(const attention_problem *p, const gpu *device);
const kernel *ak_short_backward_kernel(const attention_problem *p, const gpu *device);

/* Whether the short backward writes the bias's gradient itself, as it has each element at hand. */
bool ak_short_makes_grad_bias(const attention_problem *p, const attention_gradients *grads);

/* Whether a short forward reads transposed queries itself, which spares a copy. */
bool ak_short_gathers_queries(const kernel *k, const attention_problem *p);

/* Fills in the rest of the launch of either, and its schedule. */
ak_status ak_plan_short(const attention_problem *p, const gpu *device, ak_call *call, launch *l,
                        tile_scheduler *scheduler);

/* `grads` is NULL for the forward. Only within ak_on_gpu. */
ak_status ak_launch_short(const ak_context *context, const launch *l, const attention_problem *p,
                          const attention_gradients *grads, const tile_scheduler *scheduler,
                          int gathered_columns);
