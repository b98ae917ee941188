/* What the host and forward.cu agree on. */
#pragma once

#include <cuda.h>

#include "cuda/kernels/schedule.h"
#include "cuda/kernels/sm90/row_map.h"

typedef struct {
    int consumers; /* warpgroups of 64 queries each */
    int tile_rows, block_keys;
    int q_slots, kv_slots;
    int threads, smem_bytes;
} sm90_forward_shape;

CONSTEXPR sm90_forward_shape sm90_forward_shape_for(int head_size, bool general) {
    /* Narrow heads are bound by the exponentials, which a third warpgroup hides better. */
    const int consumers = head_size == 64 && !general ? 3 : 2;
    const int block_keys = head_size <= 128 ? 128 : head_size <= 192 ? 112 : general ? 64 : 80;
    const int q_slots = head_size == 64 ? 2 : 1;
    const int kv_slots = head_size == 64 ? 4 : head_size <= 128 ? 3 : 2;
    const int rows = q_slots * 64 * consumers + 2 * kv_slots * block_keys;
    const sm90_forward_shape shape = {consumers,
                                      64 * consumers,
                                      block_keys,
                                      q_slots,
                                      kv_slots,
                                      128 * (consumers + 1),
                                      rows * slabs_for(head_size) * SLAB_ROW_BYTES + 1024};
    return shape;
}

typedef struct {
    CUtensorMap q, k, v, out;
    attention_problem problem;
    schedule order;
    float scale_log2;
} sm90_forward_params;
