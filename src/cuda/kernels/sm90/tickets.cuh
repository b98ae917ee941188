// How a persistent CTA gets its tiles.
#pragma once

#include "cuda/kernels/ptx.cuh"
#include "cuda/kernels/schedule.h"

// For one thread. A schedule without a list has at most two rounds, and pairs long with short.
DEVICE unsigned next_ticket(const schedule *order, unsigned round) {
    if (round == 0) return blockIdx.x;
    if (!order->list) return round == 1 ? 2 * gridDim.x - 1 - blockIdx.x : order->tickets;
    await_previous_kernel();
    return gridDim.x + atomicAdd(&order->list->drawn, 1);
}
