/* What the host and sm90.cu agree on. */
#pragma once

#include <cuda.h>

#include "cuda/attention/backward/params.h"
#include "cuda/tma_rows.h"

#define SM90_PASS_THREADS 384
#define SM90_PASS_SMEM_BYTES (227 * 1024)
#define SM90_PASS_ROWS 128 /* of a tile: 64 for each of two consumer warpgroups */

typedef struct {
    int block_rows;
    int resident_stages, streamed_stages;
} sm90_pass_shape;

CONSTEXPR sm90_pass_shape sm90_pass_shape_for(backward_pass pass, int head_size, bool score_mods) {
    const int resident_matrices = pass == PASS_V ? 1 : 2;
    const int resident_stages = head_size <= 128 ? 2 : 1;
    const int row_bytes = slabs_for(head_size) * SLAB_ROW_BYTES;
    const int resident_rows = resident_stages * resident_matrices * SM90_PASS_ROWS;
    const int free_rows = 224 * 1024 / row_bytes - resident_rows;
    /* Wider blocks read the tile from shared memory less often, but need registers. */
    const int accumulators = (pass == PASS_KV ? head_size : head_size / 2) + (score_mods ? 24 : 0);
    const int fitting = min_int(free_rows / 4, (200 - accumulators) * 2 / resident_matrices);
    const int block_rows = min_int(fitting / 16 * 16, score_mods ? 64 : 128);
    const int streamed_stages = min_int(free_rows / (2 * block_rows), 3);
    const sm90_pass_shape shape = {block_rows, resident_stages, streamed_stages};
    return shape;
}

/* Index 0 is q, k or their gradient, and index 1 is grad_out, v or grad_v. */
typedef struct {
    CUtensorMap resident[2], streamed[2], grad[2];
    backward_params common;
} sm90_pass_params;
