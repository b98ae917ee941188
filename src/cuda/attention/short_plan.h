/* The host code that the short forward and the short backward share: see short.h. */
#pragma once

#include "cuda/attention/kernel.h"
#include "cuda/attention/short.h"
#include "cuda/attention/tiling.h"

const kernel *ak_short_variant(kernel_job job, const attention_request *r);

/* Fills in the launch, which has its kernel, and the scheduler. */
ak_status ak_plan_short(const attention_problem *p, const gpu *device, bool alone, ak_call *call,
                        launch *l, tile_scheduler *scheduler);

/* Whether every query sees every key of its sample. */
static inline bool sees_all_keys(const attention_problem *p) {
    return !p->key_begin.data && !p->key_end.data && !p->diagonal.data &&
           p->window_left == NO_WINDOW && p->window_right == NO_WINDOW;
}

/* Completes parameters that have the problem, the scheduler and the views, and launches. Only
 * within ak_on_gpu. */
ak_status ak_launch_short(const ak_context *context, const launch *l, short_params *params);
