// A kernel with too few tiles of queries for the SMs divides the keys into parts, one for each row
// of the grid. Each part has results of its own, which a later kernel combines.
#pragma once

#include "core/sequence.h"
#include "cuda/ptx/common.cuh"

DEVICE bool is_split_kv() { return gridDim.y > 1; }

DEVICE range own_keys(const sequence *s) {
    enum { GRAIN = 64 };
    const range seen = keys_seen_by_any(s, 0, s->q_length);
    if (!is_split_kv() || is_empty(seen)) return s->keys;
    const int size = ((unsigned)(seen.end - seen.begin - 1) / (GRAIN * gridDim.y) + 1) * GRAIN;
    const int begin = min_int(seen.begin + blockIdx.y * size, seen.end);
    return {begin, min_int(begin + size, seen.end)};
}

// In a forward the parts follow each other along the rows of out and lse, for join_parts.cu. So
// this is the sequence for the keys and the results, while the queries are still found by the whole
// one.
DEVICE sequence own_split(sequence s) {
    s.keys = own_keys(&s);
    s.q_start += blockIdx.y * s.q_length;
    return s;
}

// In a backward they are neighbouring heads of grad_q, for sum_heads.cu.
DEVICE int head_of_split(int head) { return head * gridDim.y + blockIdx.y; }
