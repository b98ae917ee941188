// The online softmax of a warp's strip of 16 rows.
#pragma once

#include "cuda/kernels/scores.cuh"

struct Softmax {
    float base[2]; // in the units of the scores, which plain variants leave unscaled
    float sum[2];  // of this thread's weights only
};

// Turns a strip's scores into weights, and rescales what was summed before.
template <int SCORES> DEVICE void weigh(Softmax *row, float to_log2, float *s, float *o) {
    float shrink[2];
    UNROLL for (int r = 0; r < 2; r++) {
        const float base = fmaxf(row->base[r], row_max<SCORES>(s, r));
        shrink[r] = ex2((row->base[r] - base) * to_log2);
        row->base[r] = base;
        row->sum[r] *= shrink[r];
    }
    if (__any_sync(ALL_LANES, shrink[0] != 1 || shrink[1] != 1)) {
        UNROLL for (int i = 0; i < HEAD_SIZE / 2; i++) o[i] *= shrink[row_of(i)];
    }
    float sum[2] = {};
    UNROLL for (int i = 0; i < SCORES; i++) {
        s[i] = ex2((s[i] - row->base[row_of(i)]) * to_log2);
        sum[row_of(i)] += s[i];
    }
    UNROLL for (int r = 0; r < 2; r++) row->sum[r] += sum[r];
}
