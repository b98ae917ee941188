// How a persistent CTA gets its tiles.
#pragma once

#include "cuda/kernels/ptx.cuh"
#include "cuda/kernels/schedule.h"

// For one thread. A schedule without a list deals its rounds forth and back, which pairs long tiles
// with short.
DEVICE unsigned next_ticket(const schedule *order, unsigned round) {
    if (round == 0) return blockIdx.x;
    if (!order->list)
        return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    return gridDim.x + atomicAdd(&order->list->drawn, 1);
}

// A tile that sees no keys still scores one hidden block. Its sequence may be spare rows, of which
// there can be more than a mask or a bias has, so that block must read neither.
DEVICE void forget_keys(sequence *s) { s->k_length = 0; }
