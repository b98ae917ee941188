// Masking by position: causality, windows, key ranges and the ends of a sequence. It overwrites
// scores with -inf, so it comes after the score mods, and removes NaN too.
#pragma once

#include "cuda/lib/fragment.cuh"

// The columns that row r sees, counted from the thread's first.
template <bool TRANSPOSED> DEVICE range visible_columns(FragmentCoord at, int r) {
    const range seen = TRANSPOSED ? queries_seeing_any(at.seq, at.key + 8 * r, at.key + 8 * r + 1)
                                  : keys_seen_by(at.seq, at.query + 8 * r);
    const int first = TRANSPOSED ? at.query : at.key;
    return {seen.begin - first, seen.end - first};
}

// Most blocks that need masking need it at only one end of their rows.
template <int COUNT, bool TRANSPOSED = false>
DEVICE void apply_mask(FragmentCoord at, float *s, bool at_start, bool at_end) {
    if (at_start) {
        const int begin[] = {visible_columns<TRANSPOSED>(at, 0).begin,
                             visible_columns<TRANSPOSED>(at, 1).begin};
        UNROLL
        for (int i = 0; i < COUNT; i++)
            if (column_of(i) < begin[row_of(i)]) s[i] = -INFINITY;
    }
    if (at_end) {
        const int end[] = {visible_columns<TRANSPOSED>(at, 0).end,
                           visible_columns<TRANSPOSED>(at, 1).end};
        UNROLL
        for (int i = 0; i < COUNT; i++)
            if (column_of(i) >= end[row_of(i)]) s[i] = -INFINITY;
    }
}
