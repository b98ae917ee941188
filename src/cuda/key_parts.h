/* The host's part of dividing the keys: see kernels/key_parts.cuh. */
#pragma once

#include "cuda/kernels/join_parts.h"
#include "cuda/tiles.h"

bool ak_may_divide_keys(const attention_problem *p);

/* The quickest number of parts. */
int ak_count_key_parts(const attention_problem *given, int tile_rows, int sms);

/* Points a forward's results at the workspace. */
join_params ak_reserve_key_parts(attention_problem *p, const kernel *k, int count, ak_call *call);

/* Only within ak_on_gpu. */
ak_status ak_join_key_parts(const ak_context *context, const join_params *join);
