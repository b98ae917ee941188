/* Plans the first kernel of every backward: see split_lse.h. */
#pragma once

#include "core/call.h"
#include "cuda/attention/backward/split_lse.h"
#include "cuda/runtime/driver.h"

typedef struct {
    launch launch;
    lse_source source;
} planned_lse_split;

/* Reserves the two terms and points the problem at them. `consumer` is the kernel that will
 * recompute the weights. */
ak_status ak_plan_lse_split(kernel_job job, const kernel *consumer, attention_problem *p,
                            ak_call *call, planned_lse_split *plan);
