/* What the host, fused_backward.cu and convert_grad_q.cu agree on. */
#pragma once

#include <cuda.h>

#include "cuda/attention/backward/params.h"
#include "cuda/tma_rows.h"

#define FUSED_THREADS 384
#define FUSED_SMEM_BYTES (227 * 1024)
#define FUSED_TILE_KEYS 128 /* 64 for each of two warpgroups */

CONSTEXPR int fused_block_rows(int head_size) { return 8192 / head_size; }

/* One slab of a strip of grad_q, unfinished and unscaled: a warp's registers, four at a time. */
typedef struct {
    float x[8][32][4];
} m_tile_sum;

typedef struct {
    m_tile_sum *m_tiles; /* (slabs, heads, strips) */
    unsigned
        *counts; /* (heads, strips): at a block's first strip, the tiles that have added to it */
    unsigned head_m_tiles, slab_m_tiles; /* 2^32 strips would be 16 TB */
} query_sums;

/* The tensors with a row for each query come first. */
enum {
    FUSED_Q,
    FUSED_GRAD_OUT,
    FUSED_GRAD_Q,
    FUSED_K,
    FUSED_V,
    FUSED_GRAD_V,
    FUSED_GRAD_K,
    FUSED_TENSORS
};

typedef struct {
    CUtensorMap maps[FUSED_TENSORS];
    view views[FUSED_TENSORS];
    backward_params common;
    query_sums sums;
    bool
        finish; /* the last tile to reach a block writes its grad_q, instead of convert_grad_q.cu */
} fused_params;

typedef struct {
    backward_params common; /* its order is prepare's */
    query_sums sums;
} convert_params;

CONSTEXPR int convert_threads(int head_size) {
    return PREPARE_ROWS / WARP_ROWS * slabs_for(head_size) * 32;
}
