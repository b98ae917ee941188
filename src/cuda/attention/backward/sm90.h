/* What the host and sm90.cu agree on. */
#pragma once

#include <cuda.h>

#include "cuda/attention/backward/params.h"
#include "cuda/tma_rows.h"

#define SM90_PASS_THREADS 384
#define SM90_PASS_SMEM_BYTES (227 * 1024)

typedef struct {
    int tile_rows, block_rows;
    int resident_stages, streamed_stages;
    bool by_roles; /* one warpgroup makes dV and the other dK, of the same rows */
} sm90_pass_shape;

CONSTEXPR sm90_pass_shape sm90_pass_shape_for(backward_pass pass, int head_size, int v_head_size,
                                              bool score_mods, bool sliced) {
    const bool by_roles = pass == PASS_KV && v_head_size > 128;
    const int tile_rows = by_roles ? 64 : 128;
    const int resident_stages = head_size <= 128 ? 2 : 1;
    const int pair_bytes = (slabs_for(head_size) + slabs_for(v_head_size)) * SLAB_ROW_BYTES;
    const int free_bytes = 224 * 1024 - resident_stages * tile_rows * pair_bytes;
    /* For each streamed row, of the products that other warps are sent. */
    const int sent_bytes = (2 * sliced + by_roles) * tile_rows * (int)sizeof(float);
    /* Wider blocks read the tile from shared memory less often, but need registers. */
    const int columns = pass == PASS_KV && !by_roles ? head_size + v_head_size : head_size;
    const int registers = (columns > 256 ? 208 : 200) - columns / 2 - 24 * score_mods;
    const int least_stages = by_roles ? 3 : 2;
    const int fitting = min_int(free_bytes / (least_stages * pair_bytes + sent_bytes), registers);
    const int block_rows = min_int(fitting / 16 * 16, score_mods ? 64 : 128);
    const int streamed_stages = min_int((free_bytes / block_rows - sent_bytes) / pair_bytes, 3);
    const sm90_pass_shape shape = {tile_rows, block_rows, resident_stages, streamed_stages,
                                   by_roles};
    return shape;
}

/* Index 0 is q, k or their gradient, and index 1 is grad_out, v or grad_v. */
typedef struct {
    CUtensorMap resident[2], streamed[2], grad[2];
    backward_params common;
} sm90_pass_params;
