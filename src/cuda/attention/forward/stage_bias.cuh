// How sm90.cu's variants for a bias alone read it. Each consumer warp has one stage, which it fills
// by TMA a whole block ahead, and reads by ldmatrix just as it adds. So the bias holds no
// registers, and narrow heads keep their third warpgroup.
#pragma once

#include "cuda/attention/forward/tma.cuh"

#define bias_stages (*(BiasStages<true> *)dynamic_smem)

DEVICE void set_up_bias() {
    if (elect_one()) mbarrier_init(&bias_stages.bias_full[consumer_warp()], 1);
    fence_mbarrier_init();
    __syncwarp();
}

DEVICE void request_bias(const Params *params, int key) {
    const int warp = uniform(consumer_warp());
    if (!elect_one()) return;
    uint64_t *full = &bias_stages.bias_full[warp];
    mbarrier_arrive_expect_tx(full, sizeof bias_stages.bias[0]);
    UNROLL
    for (int slab = 0; slab < slabs_for(BLOCK_KEYS); slab++)
        tma_load(bias_stages.bias[warp][slab], &params->bias, bias_stages.bias_runs[warp], 0,
                 (unsigned)key / SLAB_COLUMNS + slab, full, NO_HINT);
}

// Finds the warp's rows for a tile, and requests their first block.
DEVICE void start_bias(const Params *params, const ForwardTile *t, int key) {
    const int m_tile = (unsigned)t->row / WARP_ROWS + consumer_warp();
    const int rows = clamp_int(t->seq.q_length - WARP_ROWS * m_tile, 0, WARP_ROWS);
    const bias_rows *at = &params->bias_at;
    bias_stages.bias_runs[consumer_warp()] = shifted_by(
        rows_from(&at->rows, t->seq.sample, t->head, 0, rows), m_tile * at->m_tile_stride);
    __syncwarp();
    request_bias(params, key);
}

// Turns the products of the warp's `nth` block into scores.
template <int COUNT> DEVICE void add_staged_bias(float scale, unsigned nth, float *s) {
    const int warp = uniform(consumer_warp());
    mbarrier_wait(&bias_stages.bias_full[warp], nth % 2);
    UNROLL
    for (int step = 0; step < COUNT / 8; step++) {
        uint16_t __align__(4) bias[8];
        ldmatrix_x4((uint32_t *)bias, lane_fragment(bias_stages.bias[warp], 0, step));
        UNROLL
        for (int i = 0; i < 8; i++) s[8 * step + i] = with_bias(s[8 * step + i], scale, bias[i]);
    }
}
