/* The host's part of dividing the keys: see kernels/key_parts.cuh. */
#pragma once

#include "cuda/attention/forward/combine.h"
#include "cuda/attention/tiling.h"

bool ak_may_split_kv(const attention_problem *p);

/* The quickest number of parts. */
int ak_count_kv_splits(const attention_problem *given, int tile_rows, int sms);

/* Points a forward's results at the workspace. */
combine_params ak_reserve_partials(attention_problem *p, const kernel *k, int count, ak_call *call);

/* Only within ak_on_gpu. */
ak_status ak_combine_partials(const ak_context *context, const combine_params *combine);
