// Where a thread's scores are, in the accumulator layout of mma.sync and wgmma.
//
// A warp holds 16 rows. A thread has two, lane / 4 and 8 below it, and in each a pair of columns
// out of every 8, from 2 * (lane % 4). Rows are queries and columns keys, unless TRANSPOSED.
#pragma once

#include "core/sequence.h"
#include "cuda/kernels/ptx.cuh"

// Of a thread's element i: which of its two rows, and how many columns after its first.
CONSTEXPR int row_of(int i) { return i / 2 % 2; }
CONSTEXPR int column_of(int i) { return i / 4 * 8 + i % 2; }

// Where a thread's element 0 is.
struct Corner {
    const attention_problem *p;
    const sequence *seq;
    int head, query, key;
};

// From the warp's first query and key.
template <bool TRANSPOSED = false>
DEVICE Corner corner_at(const attention_problem *p, const sequence *seq, int head, int query,
                        int key) {
    const int row = lane_id() / 4, column = lane_id() % 4 * 2;
    return {p, seq, head, query + (TRANSPOSED ? column : row), key + (TRANSPOSED ? row : column)};
}

template <bool TRANSPOSED> CONSTEXPR int query_of(int i) {
    return TRANSPOSED ? column_of(i) : 8 * row_of(i);
}
template <bool TRANSPOSED> CONSTEXPR int key_of(int i) { return query_of<!TRANSPOSED>(i); }

// The warp's first query and key.
template <bool TRANSPOSED> DEVICE Corner warp_corner(Corner at) {
    const Corner own = corner_at<TRANSPOSED>(at.p, at.seq, at.head, 0, 0);
    return {at.p, at.seq, at.head, at.query - own.query, at.key - own.key};
}
