// The accumulator fragment of mma.sync and wgmma: where a thread's scores are.
//
// A warp holds 16 rows. A thread has two, lane / 4 and 8 below it, and in each a pair of columns
// out of every 8, from 2 * (lane % 4). Rows are queries and columns keys, unless TRANSPOSED.
#pragma once

#include "core/sequence.h"
#include "cuda/lib/row_map.cuh"

// Of a thread's element i: which of its two rows, and how many columns after its first.
CONSTEXPR int row_of(int i) { return i / 2 % 2; }
CONSTEXPR int column_of(int i) { return i / 4 * 8 + i % 2; }

// Where a thread's element 0 is.
struct FragmentCoord {
    const attention_problem *p;
    const sequence *seq;
    int head, query, key;
};

// From the warp's first query and key.
template <bool TRANSPOSED = false>
DEVICE FragmentCoord fragment_coord(const attention_problem *p, const sequence *seq, int head,
                                    int query, int key) {
    const int row = lane_id() / 4, column = lane_id() % 4 * 2;
    return {p, seq, head, query + (TRANSPOSED ? column : row), key + (TRANSPOSED ? row : column)};
}

// For the warp whose 16 rows start at `row` of a tile.
DEVICE FragmentCoord fragment_coord(const attention_problem *p, const sequence *seq, HeadRows map,
                                    int row, int key) {
    const QueryHead first = query_of_row(map, row);
    return fragment_coord(p, seq, first.head, first.query, key);
}

// How far element i is from element 0.
template <bool TRANSPOSED> CONSTEXPR int query_of(int i) {
    return TRANSPOSED ? column_of(i) : 8 * row_of(i);
}
template <bool TRANSPOSED> CONSTEXPR int key_of(int i) { return query_of<!TRANSPOSED>(i); }

// The warp's first query and key.
template <bool TRANSPOSED> DEVICE FragmentCoord warp_coord(FragmentCoord at) {
    const FragmentCoord own = fragment_coord<TRANSPOSED>(at.p, at.seq, at.head, 0, 0);
    return {at.p, at.seq, at.head, at.query - own.query, at.key - own.key};
}

// Two 8-column accumulators become the A operand of one 16-wide step.
template <int COUNT> DEVICE void pack_operand(uint32_t *a, const float *x) {
    UNROLL
    for (int i = 0; i < COUNT / 2; i++) a[i] = pack_halves(x[2 * i], x[2 * i + 1]);
}

// ---- Reductions along a row. The four threads of a row get the same result. ----

template <int COUNT> DEVICE float reduce_row_max(const float *s, int r) {
    float even = s[2 * r], odd = s[2 * r + 1];
    UNROLL
    for (int i = 4 + 2 * r; i < COUNT; i += 4) {
        even = fmaxf(even, s[i]);
        odd = fmaxf(odd, s[i + 1]);
    }
    float top = fmaxf(even, odd);
    top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
    return fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
}

DEVICE float reduce_row_sum(float own) {
    own += __shfl_xor_sync(ALL_LANES, own, 1);
    return own + __shfl_xor_sync(ALL_LANES, own, 2);
}
