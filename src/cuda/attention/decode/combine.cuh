// The combine step of split-KV inside the decode kernel: the arithmetic, and the two ways in which
// partials pass between CTAs. A warp combines one row.
//
// Partials keep row_max and sum apart, unlike those of core/merge.h, so combining takes no
// logarithm and loses nothing under huge scores.
#pragma once

#include "core/score.h"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/global_memory.cuh"
#include "cuda/ptx/sm90.cuh"

enum { LANE_COLUMNS = HEAD_SIZE / 32 };

struct alignas(min_int(16, 4 * LANE_COLUMNS)) Columns {
    float x[LANE_COLUMNS];
};

// A row's online softmax over some of its keys.
struct Partial {
    Columns o; // the lane's columns of the output, not yet divided by `sum`
    float row_max, sum;
};

DEVICE Partial empty_partial() { return {{}, LOWEST_MAX, 0}; }

// One integer reduction: flipping a negative number's other bits orders floats as integers.
DEVICE float warp_max(float x) {
    const auto ordered = [](int bits) { return bits ^ (bits >> 31 & INT32_MAX); };
    return __int_as_float(ordered(__reduce_max_sync(ALL_LANES, ordered(__float_as_int(x)))));
}

// Adds up to BATCH partials to `total`, with all their loads in flight together. `o` points at the
// lane's columns of the first, and `stats` at its row_max and sum. The strides count floats.
template <int BATCH, int O_STRIDE, int STATS_STRIDE>
DEVICE void add_partials(Partial *total, const float *o, const float *stats, int count) {
    const int own = lane_id() % BATCH;
    float2 max_and_sum = {LOWEST_MAX, 0};
    if (own < count) max_and_sum = *(const float2 *)(stats + own * STATS_STRIDE);
    Columns loaded[BATCH] = {};
    UNROLL
    for (int i = 0; i < BATCH; i++)
        if (i < count) loaded[i] = *(const Columns *)(o + i * O_STRIDE);

    const float row_max = fmaxf(total->row_max, warp_max(max_and_sum.x));
    const float rescale = ex2((total->row_max - row_max) * LOG2_E),
                own_weight = ex2((max_and_sum.x - row_max) * LOG2_E);
    float sum = own_weight * max_and_sum.y;
    UNROLL
    for (int step = 1; step < BATCH; step *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
    total->row_max = row_max;
    total->sum = total->sum * rescale + sum;
    UNROLL
    for (int c = 0; c < LANE_COLUMNS; c++) total->o.x[c] *= rescale;
    UNROLL
    for (int i = 0; i < BATCH; i++) {
        const float weight = __shfl_sync(ALL_LANES, own_weight, i);
        UNROLL
        for (int c = 0; c < LANE_COLUMNS; c++) total->o.x[c] += weight * loaded[i].x[c];
    }
}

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
