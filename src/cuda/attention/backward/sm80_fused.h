/* What the host, sm80_fused.cu and sm80_convert_grad_q.cu agree on. */
#pragma once

#include "cuda/attention/backward/params.h"

typedef struct {
    int warps, ctas_per_sm;
    int tile_keys, block_rows;
    int stages;
    int smem_bytes;
} sm80_fused_shape;

/* Eight warps fill the registers of an SM, and nearly all the shared memory of the smallest. */
CONSTEXPR sm80_fused_shape sm80_fused_shape_for(int head_size) {
    const bool narrow = head_size <= 64;
    const int tile_keys = head_size <= 128 ? 128 : 64, block_rows = head_size == 128 ? 64 : 32;
    const int stages = narrow ? 2 : 1, rows = tile_keys + stages * 2 * block_rows;
    const sm80_fused_shape shape = {
        narrow ? 4 : 8, narrow ? 2 : 1, tile_keys,
        block_rows,     stages,         rows * 2 * head_size + 4 * tile_keys * block_rows + 1024};
    return shape;
}

/* grad_q_sums has m16 tiles as first_m_tile numbers them, each with the variant's columns in the
 * order of a warp's registers. */
typedef struct {
    backward_params common;
    float *grad_q_sums;
} sm80_fused_params;
