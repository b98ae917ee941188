/* What a forward or a backward does to its tensors before the main kernel: repacking, preparing a
 * mask or finding the key range that it leaves, and copying a shared bias into fragment order. */
#pragma once

#include "core/prepare_mask.h"
#include "cuda/attention/tile_bias.h"
#include "cuda/attention/trim_keys.h"
#include "cuda/runtime/driver.h"
#include "cuda/runtime/repack.h"

typedef struct {
    repacking repacked;
    mask_problem mask; /* from ak_plan_mask */
    launch trim_keys, tile_bias;
    trim_params trim_params;
    tile_bias_params tile_params;
    bool bias_by_tma; /* set before planning, if the kernel wants `bias` in place of fragments */
    bias_rows bias;
} input_plan;

/* Makes the plan do nothing. A tiny call would notice the zeroing of all of it. */
static inline void clear_input_plan(input_plan *plan) {
    plan->repacked.count = plan->repacked.gathered_columns = 0;
    plan->mask.pairs.dtype = AK_ABSENT;
    plan->bias_by_tma = false;
    plan->trim_keys.ctas = plan->tile_bias.ctas = 0;
}

/* Adds to the plan, and points the problem at what it reserves. `out` is WRITTEN in a forward. */
void ak_plan_inputs(input_plan *plan, attention_problem *p, tensor_use out, ak_call *call);

/* Room for a bias's fragments, or for the sums of their gradients. */
view ak_reserve_fragments(const tile_bias_params *tiles, int64_t bytes_each, ak_call *call);

/* Only within ak_on_gpu. */
ak_status ak_prepare_inputs(const ak_context *context, const input_plan *plan);
