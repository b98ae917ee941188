// The online softmax of a warp's 16 rows, in the layout of corner.cuh.
#pragma once

#include "cuda/kernels/scores.cuh"

struct Softmax {
    float base[2]; // in the units of the scores, which plain variants leave unscaled
    float sum[2];  // of this thread's weights only
};

DEVICE Softmax start_softmax() { return {{LOWEST_PRODUCT, LOWEST_PRODUCT}, {0, 0}}; }

// Turns a block's scores into weights, and rescales the OUTPUTS values that were summed before.
// A row's base stands until one of its own scores tops it by SLACK in log2 units, which spares
// shuffles and rescaling.
template <int COUNT, int OUTPUTS = HEAD_SIZE / 2, int SLACK = 0>
DEVICE void weigh(Softmax *row, float to_log2, float *s, float *o) {
    float top[2];
    UNROLL
    for (int r = 0; r < 2; r++) {
        top[r] = fmaxf(s[2 * r], s[2 * r + 1]);
        UNROLL
        for (int i = 4 + 2 * r; i < COUNT; i += 4) top[r] = fmaxf(top[r], fmaxf(s[i], s[i + 1]));
    }
    const float rise = fmaxf(top[0] - row->base[0], top[1] - row->base[1]) * to_log2;
    if (OUTPUTS == 0 || __any_sync(ALL_LANES, rise > SLACK)) {
        float shrink[2];
        UNROLL
        for (int r = 0; r < 2; r++) {
            const float pair[] = {top[r], top[r]};
            float base = fmaxf(row->base[r], row_max<2>(pair, 0));
            if (SLACK > 0 && (base - row->base[r]) * to_log2 <= SLACK) base = row->base[r];
            shrink[r] = ex2((row->base[r] - base) * to_log2);
            row->base[r] = base;
            row->sum[r] *= shrink[r];
        }
        UNROLL
        for (int i = 0; i < OUTPUTS; i++) o[i] *= shrink[row_of(i)];
    }
    float sum[2] = {};
    UNROLL
    for (int i = 0; i < COUNT; i++) {
        s[i] = ex2((s[i] - row->base[row_of(i)]) * to_log2);
        sum[row_of(i)] += s[i];
    }
    UNROLL
    for (int r = 0; r < 2; r++) row->sum[r] += sum[r];
}
