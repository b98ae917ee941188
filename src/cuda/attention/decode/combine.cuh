// A row's results over parts of its keys, and how they meet: those of a CTA's warps in shared
// memory, and those of several CTAs in one's inbox or in the workspace. A warp merges one row.
#pragma once

#include "core/score.h"
#include "cuda/ptx/sm90.cuh"

enum { LANE_COLUMNS = HEAD_SIZE / 32 };

struct alignas(min_int(16, 4 * LANE_COLUMNS)) Columns {
    float x[LANE_COLUMNS];
};

struct Part {
    Columns sums; // this lane's
    float row_max, sum;
};

// By one integer instruction. Flipping a negative number's other bits orders floats as integers.
DEVICE float warp_max(float x) {
    const auto ordered = [](int bits) { return bits ^ (bits >> 31 & INT32_MAX); };
    return __int_as_float(ordered(__reduce_max_sync(ALL_LANES, ordered(__float_as_int(x)))));
}

// Adds up to BATCH parts, whose loads are all in flight together. `columns` is this lane's of the
// first. The steps from part to part count floats.
template <int BATCH, int COLUMNS_STEP, int WEIGHTS_STEP>
DEVICE void add_parts(Part *total, const float *columns, const float *weights, int count) {
    const int own = lane_id() % BATCH;
    float2 mine = {LOWEST_MAX, 0};
    if (own < count) mine = *(const float2 *)(weights + own * WEIGHTS_STEP);
    Columns loaded[BATCH] = {};
    UNROLL
    for (int i = 0; i < BATCH; i++)
        if (i < count) loaded[i] = *(const Columns *)(columns + i * COLUMNS_STEP);

    const float row_max = fmaxf(total->row_max, warp_max(mine.x));
    const float keep = ex2((total->row_max - row_max) * LOG2_E),
                share = ex2((mine.x - row_max) * LOG2_E);
    float sum = share * mine.y;
    UNROLL
    for (int step = 1; step < BATCH; step *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
    total->row_max = row_max;
    total->sum = total->sum * keep + sum;
    UNROLL
    for (int c = 0; c < LANE_COLUMNS; c++) total->sums.x[c] *= keep;
    UNROLL
    for (int i = 0; i < BATCH; i++) {
        const float factor = __shfl_sync(ALL_LANES, share, i);
        UNROLL
        for (int c = 0; c < LANE_COLUMNS; c++) total->sums.x[c] += factor * loaded[i].x[c];
    }
}

// ---- Sending a part to another CTA of the cluster, which is a microsecond quicker ----

// For every thread of the cluster.
DEVICE void open_inboxes(uint64_t *delivered) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x < WARP_ROWS) mbarrier_init(delivered + threadIdx.x, 1);
    fence_mbarrier_init();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;");
#endif
}

DEVICE void await_open_inboxes() {
#if __CUDA_ARCH__ >= 900
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
#endif
}

// `to` and `delivered` are this CTA's own addresses. The part's weights are followed by `invalid`.
DEVICE void send_part(const Part &part, bool invalid, float *to, uint64_t *delivered, int cta) {
#if __CUDA_ARCH__ >= 900
    const auto remote = [&](const void *own) {
        uint32_t address;
        asm("mapa.shared::cluster.u32 %0, %1, %2;"
            : "=r"(address)
            : "r"(smem_address(own)), "r"(cta));
        return address;
    };
    const auto send = [&](const float *at, float x, float y) {
        asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32"
                     " [%0], {%1, %2}, [%3];" ::"r"(remote(at)),
                     "f"(x), "f"(y), "r"(remote(delivered))
                     : "memory");
    };
    UNROLL
    for (int c = 0; c < LANE_COLUMNS; c += 2)
        send(to + lane_id() * LANE_COLUMNS + c, part.sums.x[c], part.sums.x[c + 1]);
    if (lane_id() < 2)
        send(to + HEAD_SIZE + 2 * lane_id(), lane_id() ? invalid : part.row_max, part.sum);
#endif
}

DEVICE void await_parts(uint64_t *delivered, int count) {
#if __CUDA_ARCH__ >= 900
    if (lane_id() == 0)
        mbarrier_arrive_expect_tx(delivered, count * (HEAD_SIZE + 4) * sizeof(float));
    asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64"
                 " p, [%0], 0; @!p bra again;}" ::"r"(smem_address(delivered))
                 : "memory");
#endif
}

// ---- Counting the parts that CTAs have left ----
//
// The workspace holds anything on entry, and clearing it would cost a fifth of a small step. So the
// CTA with a row's first part opens the counter as it starts, by storing a 40-bit tag. An arrival
// that finds no tag was too early, and tries again: CTAs start in order, so the wait ends on
// any number of SMs. Every counter is closed again before the kernel ends.

typedef unsigned long long Counter;
constexpr Counter COUNTER_TAG = 0x9e3779b97fULL;
enum { COUNT_BITS = 12 }; // for the arrivals, and as many for those that met a fault

DEVICE void set_counter(Counter *counter, bool open) {
    asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(counter),
                 "l"(open ? COUNTER_TAG << 2 * COUNT_BITS : 0)
                 : "memory");
}

// Publishes the warp's `own` parts of `count`. Returns whether it came last, and then sees all
// parts, and `invalid` becomes whether any was.
DEVICE bool arrives_last(Counter *counter, int own, int count, bool *invalid) {
    const Counter arrival = own + (*invalid << COUNT_BITS), mask = (1 << COUNT_BITS) - 1;
    Counter seen = 0;
    __syncwarp();
    while (lane_id() == 0 && seen >> 2 * COUNT_BITS != COUNTER_TAG)
        asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], %2;"
                     : "=l"(seen)
                     : "l"(counter), "l"(arrival)
                     : "memory");
    __syncwarp();
    const unsigned counts = __shfl_sync(ALL_LANES, (unsigned)(seen + arrival), 0);
    if ((counts & mask) != count) return false;
    if (lane_id() == 0) set_counter(counter, false);
    *invalid = counts >> COUNT_BITS & mask;
    return true;
}
