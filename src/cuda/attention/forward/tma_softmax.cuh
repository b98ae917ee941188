// The Hopper and Blackwell forwards' softmax of one block, against a stale maximum.
#pragma once

#include "cuda/attention/forward/sm90.h"
#include "cuda/lib/stale_max.cuh"

typedef sm90_forward_params Params;

DEVICE float to_log2(const Params *params) { return SCALED_SCORES ? LOG2_E : params->scale_log2; }

template <int FROM, int TO>
DEVICE void try_weights(const Params *params, const float *s, const float *terms, float *w,
                        float *sum) {
    if (SCORE_MODS == ALL_MODS)
        exponentiate<FROM, TO>(s, {{-terms[0], 0}, {-terms[1], 0}}, to_log2(params), w, sum);
    else
        exponentiate<FROM, TO>(s, {{0, -terms[0]}, {0, -terms[1]}}, to_log2(params), w, sum);
    // A bias can be so low that even the term of a huge row_max leaves its weight 0.
    UNROLL
    for (int r = 0; r < 2 && SCORE_MODS == ONLY_BIAS && FROM > 0; r++)
        if (terms[r] == FLT_MAX) sum[r] = INFINITY;
}

template <int COUNT>
DEVICE void redo_weights(const Params *params, const float *s, const float *row_max, float *w,
                         float *sum) {
    const float factor = to_log2(params);
    exponentiate<0, COUNT>(s, {exponent_for(row_max[0], factor), exponent_for(row_max[1], factor)},
                           factor, w, sum);
}

constexpr float WEIGHT_LIMIT = 6e4F; // what fp16 holds

// The most that a thread's weights for a row may sum to in one block, from their sum before it.
// P V takes a weight rounded while the sum takes it whole. That shows when one key dominates its
// row, unless its weight is exactly 1. With these factors real heads' errors are within 15% of a
// running maximum's; 8 in place of the 2 gives 22%.
DEVICE float block_limit(float sum) { return fminf(fmaf(sum, 32, 2), WEIGHT_LIMIT); }

DEVICE bool needs_redo(const float *block_sum, const float *sum) {
    return __builtin_expect(
        any_above(block_sum[0], block_limit(sum[0]), block_sum[1], block_limit(sum[1])), 0);
}

// Raises the row_max of the rows that passed their limit to the block's maximum. The caller must
// multiply O by `rescale`.
template <int KEYS>
DEVICE void raise_row_max(const Params *params, const float *s, const float *block_sum,
                          float *row_max, float *sum, float *rescale) {
    UNROLL
    for (int r = 0; r < 2; r++) {
        const float top = fmaxf(row_max[r], reduce_row_max<KEYS / 2>(s, r));
        const float raised = any_in_row(block_sum[r] > block_limit(sum[r])) ? top : row_max[r];
        rescale[r] = rescale_factor(row_max[r], raised, to_log2(params));
        row_max[r] = raised;
        sum[r] *= rescale[r];
    }
}
