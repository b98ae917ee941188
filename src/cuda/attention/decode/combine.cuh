// The two ways in which partials pass between the CTAs of decode.cu.
#pragma once

#include "cuda/attention/decode/partial.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/global_memory.cuh"
#include "cuda/ptx/sm90.cuh"

// ---- Within a cluster ----
//
// CTAs store their partials into the *inbox* in one CTA's shared memory, which is a microsecond
// quicker than the workspace. `delivered` is an mbarrier for each row. Only Hopper has clusters.

// Every thread of the cluster calls these two before any partial is sent.
DEVICE void open_inboxes(uint64_t *delivered) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x < WARP_ROWS) mbarrier_init(delivered + threadIdx.x, 1);
    fence_mbarrier_init();
    cluster_arrive_relaxed();
#endif
}

DEVICE void await_open_inboxes() {
#if __CUDA_ARCH__ >= 900
    cluster_wait();
#endif
}

// Sends o, row_max, sum and `invalid` to CTA `rank`. `to` and `delivered` are given as addresses in
// the sender's own shared memory.
DEVICE void send_partial(const Partial &partial, bool invalid, float *to, uint64_t *delivered,
                         int rank) {
#if __CUDA_ARCH__ >= 900
    const auto send = [&](const float *at, float x, float y) {
        st_async(mapa(at, rank), x, y, mapa(delivered, rank));
    };
    UNROLL
    for (int c = 0; c < LANE_COLUMNS; c += 2)
        send(to + lane_id() * LANE_COLUMNS + c, partial.o.x[c], partial.o.x[c + 1]);
    if (lane_id() < 2)
        send(to + HEAD_SIZE + 2 * lane_id(), lane_id() ? invalid : partial.row_max, partial.sum);
#endif
}

DEVICE void await_partials(uint64_t *delivered, int count) {
#if __CUDA_ARCH__ >= 900
    if (lane_id() == 0)
        mbarrier_arrive_expect_tx(delivered, count * (HEAD_SIZE + 4) * sizeof(float));
    mbarrier_wait_cluster(delivered);
#endif
}

// ---- Through the workspace ----
//
// A counter for each row tells the last CTA to arrive that all partials are there. The workspace
// holds anything on entry, and a memset would cost a fifth of a small step. So the CTA with the
// sample's first split *opens* the counter as it starts, by storing a 40-bit tag. An arrival that
// finds no tag was too early, and tries again: CTAs start in order, so the wait ends on any number
// of SMs. Every counter is closed again before the kernel ends.

typedef unsigned long long Counter;
constexpr Counter COUNTER_TAG = 0x9e3779b97fULL;
enum { COUNT_BITS = 12 }; // for the arrivals, and as many for the invalid ones among them

DEVICE void set_counter(Counter *counter, bool open) {
    store_relaxed(counter, open ? COUNTER_TAG << 2 * COUNT_BITS : 0);
}

// Publishes the warp's `own` partials, out of `count`, and returns whether they were the last. If
// so, the warp sees all partials, and `invalid` becomes whether any of them is.
DEVICE bool arrives_last(Counter *counter, int own, int count, bool *invalid) {
    const Counter arrival = own + (*invalid << COUNT_BITS), mask = (1 << COUNT_BITS) - 1;
    Counter seen = 0;
    __syncwarp();
    while (lane_id() == 0 && seen >> 2 * COUNT_BITS != COUNTER_TAG)
        seen = atomic_add_acq_rel(counter, arrival);
    __syncwarp();
    const unsigned counts = __shfl_sync(ALL_LANES, (unsigned)(seen + arrival), 0);
    if ((counts & mask) != count) return false;
    if (lane_id() == 0) set_counter(counter, false);
    *invalid = counts >> COUNT_BITS & mask;
    return true;
}
