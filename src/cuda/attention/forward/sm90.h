/* What the host and the kernels of sm90.cu and sliced.cu agree on. */
#pragma once

#include <cuda.h>

#include "core/cache.h"
#include "cuda/attention/tile_bias.h"
#include "cuda/attention/tile_scheduler.h"
#include "cuda/lib/epilogue.h"
#include "cuda/slices.h"
#include "cuda/tma_rows.h"
#include "cuda/variant.h"

/* How a variant loads K and V: see gather_keys.cuh and widen_keys.cuh for the last two. */
enum { BY_TMA, GATHERED, WIDENED };
#ifndef KEY_LOADS
#define KEY_LOADS BY_TMA
#endif

typedef struct {
    int consumers; /* warpgroups */
    int tile_rows, block_keys;
    int q_stages, kv_stages;
    int threads, smem_bytes;
} sm90_forward_shape;

CONSTEXPR sm90_forward_shape pipeline_shape(int head_size, int consumers, int consumer_rows,
                                            int block_keys, int q_stages, int kv_stages) {
    const int rows = q_stages * consumer_rows * consumers + 2 * kv_stages * block_keys;
    const sm90_forward_shape shape = {consumers,
                                      consumer_rows * consumers,
                                      block_keys,
                                      q_stages,
                                      kv_stages,
                                      128 * (consumers + 1),
                                      rows * slabs_for(head_size) * SLAB_ROW_BYTES +
                                          1024 * (1 + consumers)};
    return shape;
}

CONSTEXPR sm90_forward_shape sm90_forward_shape_for(int head_size, int v_head_size, int score_mods,
                                                    bool masked, int key_loads) {
    /* Narrow heads are bound by the exponentials, which a third warpgroup hides better. But these
     * score mods need its registers, as does gathering keys, and a prepared mask's tile is a
     * stripe. */
    const bool heavy =
        score_mods == ALL_MODS || score_mods == ONLY_DROPOUT || masked || key_loads != BY_TMA;
    const int consumers = head_size <= 64 && !heavy ? 3 : 2;
    const int block_keys = v_head_size <= 128 ? 128
                           : head_size <= 192 ? (heavy ? 96 : 112)
                           : heavy            ? 64
                                              : 80;
    const int q_stages = head_size <= 64 ? 2 : 1;
    /* A block of the bias takes the place of a stage. */
    const bool stages_bias = score_mods == ONLY_BIAS;
    const int kv_stages = (head_size <= 64 ? 4 : head_size <= 128 ? 3 : 2) - stages_bias;
    sm90_forward_shape shape =
        pipeline_shape(head_size, consumers, 64, block_keys, q_stages, kv_stages);
    shape.smem_bytes -=
        kv_stages * block_keys * (slabs_for(head_size) - slabs_for(v_head_size)) * SLAB_ROW_BYTES;
    if (stages_bias) shape.smem_bytes += shape.tile_rows * block_keys * 2 + 1024;
    if (key_loads != BY_TMA) shape.threads += 128;
    /* More stages have more key_scales or cells. */
    if ((key_loads == WIDENED || masked) && head_size <= 64) shape.smem_bytes += 1024;
    return shape;
}

/* Of sliced.cu. `block_keys` are one CTA's, and a stage has one slice of their K or V. A narrower
 * slice needs more keys, for its products to cover the softmax. */
CONSTEXPR sm90_forward_shape sm90_sliced_forward_shape(int slice_columns) {
    const int keys = slice_columns <= 192 ? 80 : 64, stages = slice_columns <= 192 ? 4 : 3;
    const sm90_forward_shape shape = {2, 128, keys, 1, stages, 384, 227 * 1024};
    return shape;
}

/* Boxes start at multiples of their height, so that none crosses a page's end. 0 if they would
 * break the swizzle's 8 rows, or reach back into padding, which may hold anything. A warp issues
 * boxes of 8 so slowly that gathering 16-bit keys is quicker, where a variant can. */
INLINE int sm90_box_keys(const attention_problem *p, int block_keys) {
    if (has_prepared_mask(p)) return CELL;
    if (p->cache.scales.k.per_token || p->cache.scales.v.per_token) return 0; /* found by key */
    if (!has_page_ends(&p->cache)) return block_keys;
    const int sizes = run_length(&p->cache) | block_keys, keys = sizes & -sizes;
    const int least = is_8_bit(p->k.dtype) || is_sliced(p) ? 8 : 16;
    return keys < least || p->key_begin.data ? 0 : keys;
}

/* A cache's strides as multiples of `unit` bytes, so that one int locates a slot. */
typedef struct {
    int unit; /* 0 if they do not fit */
    int page, row;
} slot_strides;

typedef struct {
    CUtensorMap q, k, v, out;
    attention_problem problem;
    tile_scheduler scheduler;
    split_partials partials;
    float scale_log2;
    int box_keys;                 /* the rows of a box of k or v, or 0 */
    slot_strides slot_strides[2]; /* of k and v, if they are gathered */
    bias_rows bias_at;            /* these two only for ONLY_BIAS */
    CUtensorMap bias;
} sm90_forward_params;
