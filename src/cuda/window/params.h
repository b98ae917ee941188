/* What the host and the window kernels agree on.
 *
 * Tokens move in patches 8 wide, so a warp's 16 rows are two rows of the grid, and each 8 columns
 * of its scores are one row of the streamed block. */
#pragma once

#include "core/window.h"
#include "cuda/attention/sm80_shape.h"
#include "cuda/fault_record.h"

#define PATCH_WIDTH 8

typedef struct {
    window_problem problem;
    attention_gradients grads;
    query_stats *stats; /* with the lse in log2 units */
    fault_record faults;
    float scale_log2;
} window_params;

CONSTEXPR int window_outputs(window_pass pass) { return pass == WINDOW_KV ? 2 : 1; }

/* The matrices that a pass keeps, each of which gives one of scores for every block. */
CONSTEXPR int window_products(window_pass pass) {
    return pass == WINDOW_FORWARD || pass == WINDOW_V ? 1 : 2;
}

/* ---- sm80: a CTA keeps one patch, two rows for each warp ---- */

#define SM80_WINDOW_EXTRA_BYTES 1024 /* tiles' descriptions, and two blocks' query_stats */

typedef struct {
    int warps, block_tokens, stages, smem_bytes;
} sm80_window_shape;

/* Low blocks waste the fewest scores on a warp's two rows. */
CONSTEXPR sm80_window_shape sm80_window_shape_for(window_pass pass, int math, int head_size) {
    const int pitch = sm80_pitch(math, head_size), kept = window_products(pass);
    const int rows = (SM80_SMEM_LIMIT - SM80_WINDOW_EXTRA_BYTES) / pitch;
    const int warps = kept * 64 + 2 * 16 <= rows ? 4 : 2, own = kept * warps * WARP_ROWS;
    const int block = pitch <= 256 ? 32 : 16, stages = own + 4 * block <= rows ? 2 : 1;
    const sm80_window_shape shape = {warps, block, stages,
                                     (own + 2 * stages * block) * pitch + SM80_WINDOW_EXTRA_BYTES};
    return shape;
}

/* ---- sm90: each warpgroup keeps a patch of 8 x 8, and one more loads ---- */

#define SM90_WINDOW_SMEM_BYTES (227 * 1024)

typedef struct {
    int groups; /* that compute */
    int registers, loader_registers;
} sm90_window_shape;

/* As many warpgroups as the registers allow: they hide each other's waits, and share blocks. */
CONSTEXPR sm90_window_shape sm90_window_shape_for(window_pass pass, int head_size) {
    const int sums = window_outputs(pass) * head_size / 2 + window_products(pass) * 32;
    const sm90_window_shape four = {4, 112, 32}, three = {3, 152, 56}, two = {2, 232, 40};
    return sums <= 80 ? four : sums <= 96 ? three : two;
}
