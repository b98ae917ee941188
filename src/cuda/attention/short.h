/* What the host and the kernels for short sequences agree on.
 *
 * A short sequence gives a pipeline no time to fill. So these kernels have small CTAs, one for each
 * tile and several on each SM, which hide each other's waits. What a CTA does before its first load
 * counts, since a lone warp takes several clocks for each instruction. They are right at any
 * length.
 */
#pragma once

#include <cuda.h>

#include "core/divisor.h"
#include "cuda/attention/backward/params.h"
#include "cuda/tma_rows.h"

#define SHORT_ROWS 64     /* of a block, and of a warpgroup's part of a tile */
#define SHORT_HEADER 1024 /* bytes of shared memory before the blocks */

#define SHORT_BLANKERS 128 /* CTAs at the end of a varlen grid, for the rows of no valid sample */

typedef struct {
    int groups; /* warpgroups; two share their keys where shared memory is scarce */
    int blocks; /* in shared memory */
    int block_bytes;
} short_shape;

/* If no sequence has a second block, fewer buffers leave room for more CTAs. */
CONSTEXPR short_shape short_shape_for(bool backward, int math, int head_size, bool score_mods,
                                      bool one_block) {
    const bool wide = math == MATH_TF32;
    const int slabs = slabs_for(wide ? 2 * head_size : head_size);
    const int groups = !backward && !wide && !score_mods && head_size == 128 ? 2 : 1;
    const int slots = one_block || (slabs > groups && groups == 1) ? 2 : 4;
    const short_shape shape = {groups,
                               !backward            ? groups + slots
                               : one_block && !wide ? 5
                                                    : 7,
                               slabs * SHORT_ROWS * SLAB_ROW_BYTES};
    return shape;
}

/* The order in which the kernels' warps take the tensors. The forward has the first four. */
enum { MAP_K, MAP_V, MAP_Q, MAP_OUT, MAP_GRAD_OUT, MAP_GRAD_Q, MAP_GRAD_K, MAP_GRAD_V, MAPS };

typedef struct {
    CUtensorMap maps[MAPS];
    view views[MAPS];
    attention_problem problem;
    tile_scheduler scheduler;
    view grad_lse;
    view grad_bias; /* only if each element is one score's, and queries are dense */
    int bias_columns;
    int gathered_columns; /* of q, if it is transposed and so has no map; only in a general forward
                           */
    divisor heads, group, ranks;
    bool sees_all;        /* no window, key range or diagonal */
    bool finds_own_tiles; /* though it is varlen: see few_sequences.cuh */
    float scale_log2, inverse_out_scale;
    view bias_sums; /* as in backward_params */
} short_params;
