// Split-KV, for a kernel with too few tiles of queries for the SMs. Row y of the grid takes split y
// of the keys and leaves partial results, which a later kernel combines. With fixed splits, a
// sample may have fewer than the grid has rows, or more, and row y then takes every gridDim.y-th.
#pragma once

#include "cuda/attention/tile_scheduler.h"
#include "cuda/ptx/common.cuh"

DEVICE range keys_of_split(const sequence *s, unsigned split, unsigned count) {
    enum { GRAIN = 64 };
    const range seen = keys_seen_by_any(s, 0, s->q_length);
    if (count == 1 || is_empty(seen)) return s->keys;
    const int size = ((unsigned)(seen.end - seen.begin - 1) / (GRAIN * count) + 1) * GRAIN;
    const int begin = min_int(seen.begin + split * size, seen.end);
    return {begin, min_int(begin + size, seen.end)};
}

// ---- Forward ----

DEVICE unsigned count_splits(const tile_scheduler *scheduler, const sequence *s) {
    return scheduler->fixed_splits ? fixed_splits_of(s->keys.end, scheduler->fixed_splits)
                                   : gridDim.y;
}

// In place of a split's number, if it has all the keys and so makes the final result.
enum { UNSPLIT = -1 };

// Leaves the sequence only the keys of a split, and returns its number or UNSPLIT.
DEVICE int take_split(const tile_scheduler *scheduler, sequence *s, unsigned split) {
    const unsigned count = count_splits(scheduler, s);
    s->keys = keys_of_split(s, split, count);
    return count > 1 ? (int)split : UNSPLIT;
}

// ---- Backward ----

DEVICE range own_keys(const sequence *s) { return keys_of_split(s, blockIdx.y, gridDim.y); }

// Partials are neighbouring heads of grad_q, for backward/sum_heads.cu.
DEVICE int head_of_split(int head) { return head * gridDim.y + blockIdx.y; }
