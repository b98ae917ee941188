// From scores to weights, against a row's maximum.
#pragma once

#include "cuda/lib/fragment.cuh"
#include "cuda/ptx/common.cuh"

// A weight is 2^((s - shift) * to_log2 - offset), and one of the two terms is 0. An offset makes
// that a single FMA, but is rounded, which the weights would show if row_max is huge.
struct Exponent {
    float shift, offset;
};

DEVICE bool is_huge(float row_max, float to_log2) {
    return fabsf(row_max * to_log2) > (MATH == MATH_BF16 ? 0x1p13F : 0x1p10F);
}

// The general variants always shift, as their masks often hold the dtype's minimum.
DEVICE Exponent exponent_for(float row_max, float to_log2) {
    if (SCORE_MODS == ALL_MODS || is_huge(row_max, to_log2)) return {row_max, 0};
    return {0, __fmul_rn(row_max, to_log2)};
}

// What a row's sums must be multiplied by when its row_max rises. Exactly 1 if it stays.
DEVICE float rescale_factor(float old_max, float row_max, float to_log2) {
    const Exponent from = exponent_for(old_max, to_log2), to = exponent_for(row_max, to_log2);
    return ex2(fmaf(from.shift - to.shift, to_log2, from.offset - to.offset));
}

// w[FROM..TO) = the weights of those scores. `sum` runs over the block, so FROM = 0 starts it
// afresh.
template <int FROM, int TO>
DEVICE void exponentiate(const float *s, const Exponent (&rows)[2], float to_log2, float *w,
                         float *sum) {
    UNROLL
    for (int i = FROM; i < TO; i++) {
        const Exponent e = rows[row_of(i)];
        w[i] = ex2(SCORE_MODS == ALL_MODS ? (s[i] - e.shift) * to_log2
                                          : fmaf(s[i] - e.shift, to_log2, -e.offset));
        sum[row_of(i)] = i == 0 || i == 2 ? w[i] : sum[row_of(i)] + w[i];
    }
}

// The same under a bias, where a huge maximum is neither usual nor rare. A warp that has none saves
// an instruction for each score, and its rows get the same bits either way.
template <int FROM, int TO>
DEVICE void exponentiate_biased(const float *s, float upper_max, float lower_max, float *w,
                                float *sum) {
    const bool shifts = is_huge(fmaxf(fabsf(upper_max), fabsf(lower_max)), LOG2_E);
    if (__builtin_expect(__any_sync(ALL_LANES, shifts), 0))
        exponentiate<FROM, TO>(
            s, {exponent_for(upper_max, LOG2_E), exponent_for(lower_max, LOG2_E)}, LOG2_E, w, sum);
    else
        exponentiate<FROM, TO>(
            s, {{0, __fmul_rn(upper_max, LOG2_E)}, {0, __fmul_rn(lower_max, LOG2_E)}}, LOG2_E, w,
            sum);
}
