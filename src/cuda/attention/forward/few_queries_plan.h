/* Planning and launching kernels/pool.cu. */
#pragma once

#include "cuda/attention/tiling.h"

/* NULL unless a few dense queries meet packed keys and a bias. */
const kernel *ak_few_queries_kernel(const attention_problem *p, const gpu *device);

/* Fills in the rest of the launch, and its schedule. */
ak_status ak_plan_few_queries(const attention_problem *p, const gpu *device, ak_call *call,
                              launch *l, tile_scheduler *scheduler);

/* Only within ak_on_gpu. */
ak_status ak_launch_few_queries(const ak_context *context, const launch *l,
                                const attention_problem *p, const tile_scheduler *scheduler,
                                int q_columns);
