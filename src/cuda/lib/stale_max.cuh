// Online softmax against a stale maximum, for the kernels that cannot afford a running one.
//
// Softmax does not depend on what is subtracted from a row's scores. So row_max is the row's
// maximum in its first block, and later blocks neither look for a maximum nor rescale O. If a row's
// weights grow too large, S is still intact: the warp raises that row's row_max and redoes the
// block. A redo gives the warp's other rows the same bits again, so no row depends on another.
#pragma once

#include "cuda/lib/scores.cuh"

// A weight is 2^((s - shift) * to_log2 - offset), and one of the two terms is 0. An offset makes
// that a single FMA, but is rounded, which the weights would show if row_max is huge.
struct Exponent {
    float shift, offset;
};

DEVICE bool is_huge(float row_max, float to_log2) {
    return fabsf(row_max * to_log2) > (MATH == MATH_BF16 ? 0x1p13F : 0x1p10F);
}

// Scaled scores are always shifted, since a mask may hold the dtype's minimum.
DEVICE Exponent exponent_for(float row_max, float to_log2) {
    if (SCALED_SCORES || is_huge(row_max, to_log2)) return {row_max, 0};
    return {0, __fmul_rn(row_max, to_log2)};
}

// All that a first try at a block adds to a score: minus the offset, or for scaled scores minus the
// shift. Under a huge row_max it makes every weight infinite, which brings on a redo.
DEVICE float first_try_term(float row_max, float to_log2) {
    return SCALED_SCORES               ? -row_max
           : is_huge(row_max, to_log2) ? FLT_MAX
                                       : __fmul_rn(-row_max, to_log2);
}

// What a row's sums must be multiplied by when its row_max rises. Exactly 1 if it stays.
DEVICE float rescale_factor(float old_max, float row_max, float to_log2) {
    const Exponent from = exponent_for(old_max, to_log2), to = exponent_for(row_max, to_log2);
    return ex2(fmaf(from.shift - to.shift, to_log2, from.offset - to.offset));
}

// Whether any of the four threads of this thread's row says so.
DEVICE bool any_in_row(bool own) { return __ballot_sync(ALL_LANES, own) >> (lane_id() & ~3) & 0xf; }
