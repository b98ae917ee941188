// The online softmax of a warp's 16 rows, with a running maximum.
#pragma once

#include "cuda/lib/exponent.cuh"
#include "cuda/lib/scores.cuh"

struct Softmax {
    float row_max[2]; // in the units of the scores, which may be unscaled
    float sum[2];     // of this thread's weights only
};

DEVICE Softmax start_softmax() { return {{LOWEST_SCORE, LOWEST_SCORE}, {0, 0}}; }

// A key that dominates its row should have the weight 1, which P V does not round. If blocks go
// from first to last, this much slack in row_max costs real heads up to 10% more error, and 3 costs
// 16%.
enum { ACCURATE_SLACK = 2 };

// Turns a block's scores into weights, and rescales the OUTPUTS values that were summed before.
// A row's maximum stands until one of its own scores tops it by SLACK in log2 units, which spares
// shuffles and rescaling.
template <int COUNT, int OUTPUTS = V_HEAD_SIZE / 2, int SLACK = 0>
DEVICE void online_softmax(Softmax *row, float to_log2, float *s, float *o) {
    float top[2];
    UNROLL
    for (int r = 0; r < 2; r++) {
        top[r] = fmaxf(s[2 * r], s[2 * r + 1]);
        UNROLL
        for (int i = 4 + 2 * r; i < COUNT; i += 4) top[r] = fmaxf(top[r], fmaxf(s[i], s[i + 1]));
    }
    const float rise = fmaxf(top[0] - row->row_max[0], top[1] - row->row_max[1]) * to_log2;
    if (OUTPUTS == 0 || __any_sync(ALL_LANES, rise > SLACK)) {
        float rescale[2];
        UNROLL
        for (int r = 0; r < 2; r++) {
            const float pair[] = {top[r], top[r]};
            float row_max = fmaxf(row->row_max[r], reduce_row_max<2>(pair, 0));
            if (SLACK > 0 && (row_max - row->row_max[r]) * to_log2 <= SLACK)
                row_max = row->row_max[r];
            rescale[r] = SCORE_MODS == ONLY_BIAS ? rescale_factor(row->row_max[r], row_max, to_log2)
                                                 : ex2((row->row_max[r] - row_max) * to_log2);
            row->row_max[r] = row_max;
            row->sum[r] *= rescale[r];
        }
        UNROLL
        for (int i = 0; i < OUTPUTS; i++) o[i] *= rescale[row_of(i)];
    }
    float sum[2] = {};
    if (SCORE_MODS == ONLY_BIAS)
        exponentiate_biased<0, COUNT>(s, row->row_max[0], row->row_max[1], s, sum);
    UNROLL
    for (int i = 0; i < COUNT && SCORE_MODS != ONLY_BIAS; i++) {
        s[i] = ex2((s[i] - row->row_max[row_of(i)]) * to_log2);
        sum[row_of(i)] += s[i];
    }
    UNROLL
    for (int r = 0; r < 2; r++) row->sum[r] += sum[r];
}
