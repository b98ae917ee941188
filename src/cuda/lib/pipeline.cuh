// Barriers for a ring of shared-memory buffers between a writer and its readers. Item n uses slot
// n % SLOTS.
#pragma once

#include "cuda/ptx/sm90.cuh"

template <int SLOTS> struct Pipeline { uint64_t full[SLOTS], empty[SLOTS]; };

template <int SLOTS> DEVICE void init_pipeline(Pipeline<SLOTS> *ring, int writers, int readers) {
    for (int i = 0; i < SLOTS; i++) {
        mbarrier_init(&ring->full[i], writers);
        mbarrier_init(&ring->empty[i], readers);
    }
}

// Waits until the item's slot is free, and returns the barrier on which to announce the item.
template <int SLOTS> DEVICE uint64_t *producer_acquire(Pipeline<SLOTS> *ring, unsigned n) {
    mbarrier_wait_watched(&ring->empty[n % SLOTS], ~(n / SLOTS) & 1);
    return &ring->full[n % SLOTS];
}

template <int SLOTS> DEVICE void consumer_wait(Pipeline<SLOTS> *ring, unsigned n) {
    mbarrier_wait(&ring->full[n % SLOTS], n / SLOTS & 1);
}

// For a slot that only wgmma or TMA reads. A whole warp counts as one reader.
template <int SLOTS> DEVICE void consumer_release(Pipeline<SLOTS> *ring, unsigned n) {
    if (lane_id() == 0) mbarrier_arrive(&ring->empty[n % SLOTS]);
}

// For a slot that lanes read themselves: an arrival orders only its own thread's loads, so each
// lane counts as a reader.
template <int SLOTS> DEVICE void consumer_release_by_lane(Pipeline<SLOTS> *ring, unsigned n) {
    mbarrier_arrive(&ring->empty[n % SLOTS]);
}
