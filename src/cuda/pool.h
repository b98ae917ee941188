/* Planning and launching kernels/pool.cu. */
#pragma once

#include "cuda/tiles.h"

/* NULL unless a few dense queries meet packed keys and a bias. */
const kernel *ak_pool_kernel(const attention_problem *p, const gpu *device);

/* Fills in the rest of the launch, and its schedule. */
ak_status ak_plan_pool(const attention_problem *p, const gpu *device, ak_call *call, launch *l,
                       schedule *order);

/* Only within ak_on_gpu. */
ak_status ak_launch_pool(const ak_context *context, const launch *l, const attention_problem *p,
                         const schedule *order, int q_columns);
