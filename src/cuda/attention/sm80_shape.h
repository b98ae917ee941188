/* How the sm80 kernels tile, which the host and the device agree on. A CTA keeps a tile of rows in
 * shared memory and streams blocks of the other side's rows past it. */
#pragma once

#include "cuda/attention/backward/params.h"
#include "cuda/lib/epilogue.h"
#include "cuda/lib/sm80_rows.h"

#define SM80_EXTRA_BYTES 1280 /* for the tile's description and the blocks' stats */

typedef struct {
    int warps;
    int m_tiles; /* of 16 rows for each warp; a second halves the reads of streamed rows */
    int tile_rows, block_rows;
    int stages;
    int smem_bytes;
    bool paired; /* two warps share each m16 tile */
} sm80_shape;

/* The largest shape that fits the registers and shared memory. A kernel accumulates `outputs`
 * matrices, computes `scores` products for each block, and keeps one matrix for each of those. */
CONSTEXPR sm80_shape sm80_shape_for(int math, int head_size, bool score_mods, int outputs,
                                    int scores, int stages) {
    const int registers = math == MATH_F32                  ? 96
                          : score_mods || math == MATH_TF32 ? 128
                                                            : 192; /* for accumulators */
    const int rows = (SM80_SMEM_LIMIT - SM80_EXTRA_BYTES) / sm80_pitch(math, head_size);
    const int m_tile_outputs = outputs * head_size / 2;
    const int warps = scores * 64 + 2 * 16 <= rows ? 4 : 2;
    const bool two_m_tiles = math != MATH_F32 && 2 * (m_tile_outputs + scores * 16) <= registers &&
                             scores * 128 + stages * 2 * 32 <= rows;
    const int m_tiles = two_m_tiles ? 2 : 1, tile_rows = warps * m_tiles * WARP_ROWS;
    int block_rows = 64;
    while (block_rows > 16 &&
           (scores * tile_rows + stages * 2 * block_rows > rows ||
            (block_rows > 32 && m_tiles * (m_tile_outputs + scores * block_rows / 2) > registers)))
        block_rows /= 2;
    if (scores * tile_rows + stages * 2 * block_rows > rows) stages = 1;
    const int smem_rows = scores * tile_rows + stages * 2 * block_rows;
    const sm80_shape shape = {warps,     m_tiles,
                              tile_rows, block_rows,
                              stages,    smem_rows * sm80_pitch(math, head_size) + SM80_EXTRA_BYTES,
                              false};
    return shape;
}

typedef struct {
    int warps, m_tiles, tile_rows, block_rows, smem_bytes;
    int most_ctas; /* that an SM has registers for */
} sm80_forward_shape;

/* A lone warp leaves its tensor core idle during the softmax. So where an SM has room for only one
 * CTA, a `doubled` one has twice the warps and queries. */
CONSTEXPR sm80_forward_shape sm80_forward_shape_for(int math, int head_size, bool score_mods,
                                                    bool doubled) {
    const sm80_shape single = sm80_shape_for(math, head_size, score_mods, 1, 1, 1);
    const int tile_rows = single.tile_rows << doubled;
    const bool narrow = head_size <= 64 && math_dtype(math) != AK_F32 && !score_mods;
    const sm80_forward_shape shape = {
        single.warps << doubled,
        single.m_tiles,
        tile_rows,
        single.block_rows,
        (tile_rows + 2 * single.block_rows) * sm80_pitch(math, head_size) + 256,
        doubled  ? 1
        : narrow ? 3
                 : 2};
    return shape;
}

CONSTEXPR sm80_shape sm80_backward_shape(backward_pass pass, int math, int head_size,
                                         bool score_mods) {
    sm80_shape shape = sm80_shape_for(math, head_size, score_mods, pass == PASS_KV ? 2 : 1,
                                      pass == PASS_V ? 1 : 2, 2);
    if (shape.warps < 4) { /* too few to hide their waits */
        shape.paired = true;
        shape.warps *= 2;
        shape.smem_bytes = SM80_SMEM_LIMIT;
    }
    return shape;
}

/* The bias's gradient accumulates only a block of scores, so shared memory is its one limit. */
CONSTEXPR sm80_shape sm80_bias_shape(int math, int head_size) {
    const int pitch = sm80_pitch(math, head_size), rows = SM80_SMEM_LIMIT / pitch / 2;
    const int tile_rows = rows >= 96 ? 64 : 32, keys = rows >= 128 ? 64 : rows >= 96 ? 32 : 16;
    const sm80_shape shape = {tile_rows / WARP_ROWS,          1,    tile_rows, keys, 1,
                              2 * (tile_rows + keys) * pitch, false};
    return shape;
}

typedef struct {
    attention_problem problem;
    tile_scheduler scheduler;
    split_partials partials;
} sm80_forward_params;
