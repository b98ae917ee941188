// How the two CTAs of a sliced backward add up their products (slices.h). They take the same steps,
// so each consumer warp has a twin in the other CTA. It stores its products into the twin's inbox,
// and adds those that arrive in its own. Both then hold the same bits.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/wgmma.cuh"

enum { TRADING_WARPS = 8 };

// For up to COUNT products of each thread.
template <int COUNT> struct Inboxes { float4 inboxes[TRADING_WARPS][COUNT / 4][32]; };
template <> struct Inboxes<0> {};

struct TradeBarriers {
    uint64_t arrived[TRADING_WARPS];
    uint64_t taken[TRADING_WARPS]; // by the twin
};

// For one thread, before it fences its barriers.
DEVICE void init_trades(TradeBarriers *barriers) {
    for (int warp = 0; warp < TRADING_WARPS && SLICED; warp++) {
        mbarrier_init(&barriers->arrived[warp], 1);
        mbarrier_init(&barriers->taken[warp], 1);
    }
}

// In place of the __syncthreads that follows the set-up.
DEVICE void sync_slices() {
    __syncthreads();
    if (!SLICED) return;
    cluster_arrive_relaxed();
    cluster_wait();
}

// Waits until the twin has taken the products of all trades before number `trade`. A warp must do
// so before it exits, as the twin's last signal needs its barrier.
DEVICE void await_twin(TradeBarriers *barriers, int warp, unsigned trade) {
    if (SLICED) mbarrier_wait(&barriers->taken[warp], ~trade & 1);
}

// Adds the twin's products to each of the arrays, which hold COUNT. They take a while to come,
// in which it calls meanwhile().
template <int COUNT, int ARRAYS, int ROOM, typename Work>
DEVICE void trade_products(Inboxes<ROOM> *shared, TradeBarriers *barriers, int warp, unsigned trade,
                           float *const (&arrays)[ARRAYS], Work meanwhile) {
    if constexpr (SLICED) {
        const int twin = blockIdx.z ^ 1;
        const uint32_t to = mapa(&shared->inboxes[warp][0][lane_id()], twin);
        await_twin(barriers, warp, trade);
        UNROLL
        for (int i = 0; i < ARRAYS * COUNT; i += 4)
            st_async(to + i * 32 * sizeof(float), arrays[i / COUNT] + i % COUNT,
                     mapa(&barriers->arrived[warp], twin));
        meanwhile();
        if (lane_id() == 0)
            mbarrier_arrive_expect_tx(&barriers->arrived[warp],
                                      ARRAYS * COUNT * 32 * sizeof(float));
        mbarrier_wait(&barriers->arrived[warp], trade & 1);
        UNROLL
        for (int i = 0; i < ARRAYS * COUNT; i += 4) {
            const float4 other = load_shared(&shared->inboxes[warp][i / 4][lane_id()]);
            float *x = arrays[i / COUNT] + i % COUNT;
            x[0] += other.x, x[1] += other.y, x[2] += other.z, x[3] += other.w;
        }
        UNROLL
        for (int i = 0; i < ARRAYS; i++) pin<COUNT>(arrays[i]); // so the loads are done
        __syncwarp();
        if (lane_id() == 0) mbarrier_arrive_remote(mapa(&barriers->taken[warp], twin));
    }
}
