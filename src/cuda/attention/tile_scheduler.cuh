// How a persistent CTA gets its tiles.
#pragma once

#include "cuda/attention/tile_scheduler.h"
#include "cuda/ptx/common.cuh"

// For one thread. Without a counter, the rounds are dealt forth and back, which pairs long tiles
// with short.
DEVICE unsigned next_tile_id(const tile_scheduler *scheduler, unsigned round) {
    if (round == 0) return blockIdx.x;
    if (!scheduler->list)
        return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    return gridDim.x + atomicAdd(&scheduler->list->drawn, 1);
}

// A tile that sees no keys still scores one masked block. Its sequence may be padding rows, of
// which there can be more than a mask or a bias has, so that block must read neither.
DEVICE void forget_keys(sequence *s) { s->k_length = 0; }
