// A producer-consumer pipeline: full and empty mbarriers for a ring of shared-memory stages. Item n
// uses stage n % STAGES.
#pragma once

#include "cuda/ptx/sm90.cuh"

template <int STAGES> struct Pipeline { uint64_t full[STAGES], empty[STAGES]; };

template <int STAGES>
DEVICE void init_pipeline(Pipeline<STAGES> *pipeline, int writers, int readers) {
    for (int i = 0; i < STAGES; i++) {
        mbarrier_init(&pipeline->full[i], writers);
        mbarrier_init(&pipeline->empty[i], readers);
    }
}

// Waits until the item's stage is free, and returns the barrier on which to announce the item.
template <int STAGES> DEVICE uint64_t *producer_acquire(Pipeline<STAGES> *pipeline, unsigned n) {
    mbarrier_wait_watched(&pipeline->empty[n % STAGES], ~(n / STAGES) & 1);
    return &pipeline->full[n % STAGES];
}

template <int STAGES> DEVICE void consumer_wait(Pipeline<STAGES> *pipeline, unsigned n) {
    mbarrier_wait(&pipeline->full[n % STAGES], n / STAGES & 1);
}

// For a stage that only wgmma or TMA reads. A whole warp counts as one reader.
template <int STAGES> DEVICE void consumer_release(Pipeline<STAGES> *pipeline, unsigned n) {
    if (lane_id() == 0) mbarrier_arrive(&pipeline->empty[n % STAGES]);
}

// For a stage that lanes read themselves: an arrival orders only its own thread's loads, so each
// lane counts as a reader.
template <int STAGES> DEVICE void consumer_release_by_lane(Pipeline<STAGES> *pipeline, unsigned n) {
    mbarrier_arrive(&pipeline->empty[n % STAGES]);
}

// Ping-pong: the consumer warpgroups issue their products one after another, in a circle, so that
// one's softmax runs under another's wgmmas. It takes named barriers 1 to WARPGROUPS.
DEVICE void ping_pong_wait(int warpgroup) { bar_sync(1 + warpgroup, 256); }

template <int WARPGROUPS> DEVICE void ping_pong_signal(int warpgroup) {
    bar_arrive(warpgroup == WARPGROUPS - 1 ? 1 : 2 + warpgroup, 256);
}
