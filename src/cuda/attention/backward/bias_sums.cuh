// Sums a shared bias's gradient in a main kernel, which has each dS at hand: see bias_fragment.h.
#pragma once

#include "cuda/lib/bias_fragment.h"
#include "cuda/lib/fragment.cuh"
#include "cuda/ptx/sm90.cuh"

// `ds` is transposed. Keys that are not in use may have anything there.
template <int COUNT>
DEVICE void add_to_bias_sums(const view *sums, FragmentCoord thread, const float *ds) {
    if (SCORE_MODS != ONLY_BIAS || !has(sums)) return;
    const FragmentCoord at = warp_coord<true>(thread);
    const int keys = at.seq->keys.end - thread.key;
    const int queries = keys > 0 ? at.seq->q_length - at.query : 0;
    char *first = view_at(sums, at.seq->sample, at.head, (unsigned)at.query / WARP_ROWS, 0);
    first = (char *)((bias_sums *)first)[(unsigned)at.key / WARP_ROWS].halves[0][lane_id()];
    UNROLL
    for (int i = 0; i < COUNT; i += 4) {
        const float x[] = {ds[i], ds[i + 1], keys > 8 ? ds[i + 2] : 0, keys > 8 ? ds[i + 3] : 0};
        add_vector_if(
            (float *)(first + i / 8 * sums->row_stride + i / 4 % 2 * sizeof(bias_sums) / 2), x,
            column_of(i) < queries);
    }
}
