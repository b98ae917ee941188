// Online softmax against a stale maximum, for the kernels that cannot afford a running one.
//
// Softmax does not depend on what is subtracted from a row's scores. So row_max is the row's
// maximum in its first block, and later blocks neither look for a maximum nor rescale O. If a row's
// weights grow too large, S is still intact: the warp raises that row's row_max and redoes the
// block. A redo gives the warp's other rows the same bits again, so no row depends on another.
#pragma once

#include "cuda/lib/exponent.cuh"
#include "cuda/lib/scores.cuh"

// What a first try at a block keeps of row_max. In the general variants it is minus row_max.
// Otherwise it is minus the offset, or under a huge row_max makes every weight infinite, which
// brings on a redo.
DEVICE float first_try_term(float row_max, float to_log2) {
    return SCORE_MODS == ALL_MODS      ? -row_max
           : is_huge(row_max, to_log2) ? FLT_MAX
                                       : __fmul_rn(-row_max, to_log2);
}

// Whether any of the four threads of this thread's row says so.
DEVICE bool any_in_row(bool own) { return __ballot_sync(ALL_LANES, own) >> (lane_id() & ~3) & 0xf; }
