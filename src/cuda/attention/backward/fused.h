/* What the host, fused.cu and convert_grad_q.cu agree on. */
#pragma once

#include <cuda.h>

#include "cuda/attention/backward/params.h"
#include "cuda/tma_rows.h"

#define FUSED_THREADS 384
#define FUSED_SMEM_BYTES (227 * 1024)
#define FUSED_TILE_KEYS 128 /* 64 for each of two consumer warpgroups */

/* Queries in a streamed block, whose dQ is then two 64 x 64 halves. */
CONSTEXPR int fused_block_rows(int head_size) { return 8192 / head_size; }

/* 16 queries by 64 columns of unscaled dQ, in the order of a warp's accumulator registers. */
typedef struct {
    float x[8][32][4];
} m_tile_accum;

/* dQ in float32, summed over the tiles of keys, in the workspace. */
typedef struct {
    m_tile_accum *m_tiles; /* (slabs, heads, m16 tiles) */
    /* (heads, m16 tiles). A block's first entry counts the tiles that have stored or added. */
    unsigned *counts;
    unsigned head_m_tiles, slab_m_tiles; /* strides; 2^32 m16 tiles would be 16 TB */
} dq_accum;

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
    dq_accum accum;
    bool finish; /* a block's last tile writes its grad_q, so convert_grad_q.cu is not needed */
} fused_params;

typedef struct {
    backward_params common; /* with prepare's tile scheduler */
    dq_accum accum;
} convert_params;

CONSTEXPR int convert_threads(int head_size) {
    return PREPARE_ROWS / WARP_ROWS * slabs_for(head_size) * 32;
}
