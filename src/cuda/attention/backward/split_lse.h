/* What the host, the kernels that split lse, and the backward kernels that follow them agree on.
 *
 * Every backward starts by copying lse to the workspace as two lse_terms (core/score.h). Nearly all
 * rows become {0, lse}. A coarse one has its scores recomputed, with the bits that the backward
 * kernel will give them, to find its row maximum and log-sum. Those are the split rows, which have
 * nothing to do with split-KV. */
#pragma once

#include "core/window.h"
#include "cuda/attention/sm80_shape.h"

#define SPLIT_LSE_CTAS 256 /* each writes one byte of row_max_flags, so nothing needs clearing */
#define SPLIT_LSE_THREADS 128
#define SPLIT_LSE_ROWS 64 /* of a tile of queries */

/* A CTA has its tile and two blocks of keys in shared memory. */
CONSTEXPR int split_lse_block_keys(int math, int head_size) {
    return min_int(16384 / sm80_pitch(math, head_size), 64);
}

CONSTEXPR int split_lse_smem_bytes(int math, int head_size) {
    const int rows = SPLIT_LSE_ROWS + 2 * split_lse_block_keys(math, head_size);
    return rows * sm80_pitch(math, head_size) + SPLIT_LSE_THREADS / 8;
}

typedef struct {
    view given; /* the caller's lse */
    int count;  /* of its elements */
    divisor rows, heads;
} lse_source;

typedef struct {
    attention_problem problem;
    lse_source source;
    const tile_list *list; /* of a varlen problem */
    int slice_columns;     /* the backward kernel's head size */
} split_lse_params;

typedef struct {
    window_problem problem;
    lse_source source;
    divisor dilation; /* horizontal */
} window_split_lse_params;

#ifdef __CUDACC__
/* Whether any row of the call was split. A whole warp must call it. */
static __device__ __forceinline__ bool has_split_rows(const attention_problem *p) {
    static_assert(SPLIT_LSE_CTAS == 32 * sizeof(uint2));
    const uint2 flags = __ldcg((const uint2 *)p->row_max_flags + threadIdx.x % 32);
    return __any_sync(~0U, flags.x | flags.y);
}
#endif
