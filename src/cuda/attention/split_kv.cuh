// Split-KV, for a kernel with too few tiles of queries for the SMs. Each row of the grid takes one
// split of the keys and leaves partial results, which a later kernel combines.
#pragma once

#include "core/sequence.h"
#include "cuda/ptx/common.cuh"

DEVICE bool is_split_kv() { return gridDim.y > 1; }

// This CTA's split.
DEVICE range own_keys(const sequence *s) {
    enum { GRAIN = 64 };
    const range seen = keys_seen_by_any(s, 0, s->q_length);
    if (!is_split_kv() || is_empty(seen)) return s->keys;
    const int size = ((unsigned)(seen.end - seen.begin - 1) / (GRAIN * gridDim.y) + 1) * GRAIN;
    const int begin = min_int(seen.begin + blockIdx.y * size, seen.end);
    return {begin, min_int(begin + size, seen.end)};
}

// A forward's partials follow each other along the rows of out and lse, for forward/combine.cu. The
// result locates this split's keys and partials. Its queries are still found by the whole sequence.
DEVICE sequence own_split(sequence s) {
    s.keys = own_keys(&s);
    s.q_start += blockIdx.y * s.q_length;
    return s;
}

// A backward's partials are neighbouring heads of grad_q, for backward/sum_heads.cu.
DEVICE int head_of_split(int head) { return head * gridDim.y + blockIdx.y; }
