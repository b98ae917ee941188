/* What the host and the window kernels agree on.
 *
 * Tokens move in patches: rectangles of the grid, PATCH_WIDTH wide. So a warp's m16 tile is two
 * rows of the grid, and each 8 columns of its scores are one row of the streamed block. */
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

/* Q or K, and dO or V too if the pass needs dP. Each gives one matrix of scores for every block. */
CONSTEXPR int window_resident_operands(window_pass pass) {
    return pass == WINDOW_FORWARD || pass == WINDOW_V ? 1 : 2;
}

/* ---- sm80: a CTA has one resident patch, and each warp two rows of it ---- */

#define SM80_WINDOW_EXTRA_BYTES 1024 /* tiles' descriptions, and two blocks' query_stats */

typedef struct {
    int warps, block_tokens, stages, smem_bytes;
} sm80_window_shape;

/* Blocks of few rows waste the fewest scores on a warp's two rows. */
CONSTEXPR sm80_window_shape sm80_window_shape_for(window_pass pass, int math, int head_size) {
    const int pitch = sm80_pitch(math, head_size), operands = window_resident_operands(pass);
    const int rows = (SM80_SMEM_LIMIT - SM80_WINDOW_EXTRA_BYTES) / pitch;
    const int warps = operands * 64 + 2 * 16 <= rows ? 4 : 2,
              resident_rows = operands * warps * WARP_ROWS;
    const int block = pitch <= 256 ? 32 : 16, stages = resident_rows + 4 * block <= rows ? 2 : 1;
    const sm80_window_shape shape = {warps, block, stages,
                                     (resident_rows + 2 * stages * block) * pitch +
                                         SM80_WINDOW_EXTRA_BYTES};
    return shape;
}

/* ---- sm90: each consumer warpgroup has a resident patch of 8 x 8, and a producer loads ---- */

#define SM90_WINDOW_SMEM_BYTES (227 * 1024)

typedef struct {
    int consumers; /* warpgroups */
    int registers, producer_registers;
} sm90_window_shape;

/* As many consumers as the registers allow: they hide each other's waits, and use the same
 * blocks. */
CONSTEXPR sm90_window_shape sm90_window_shape_for(window_pass pass, int head_size) {
    const int accumulators =
        window_outputs(pass) * head_size / 2 + window_resident_operands(pass) * 32;
    const sm90_window_shape four = {4, 112, 32}, three = {3, 152, 56}, two = {2, 232, 40};
    return accumulators <= 80 ? four : accumulators <= 96 ? three : two;
}
