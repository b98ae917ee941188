// Copies a bias into squares, one for each warp.
#include "cuda/kernels/tile_bias.h"

#include "cuda/kernels/corner.cuh"

KERNEL(32 * TILE_BIAS_WARPS, 8)(const __grid_constant__ tile_bias_params params) {
    unsigned sample = blockIdx.x * TILE_BIAS_WARPS + threadIdx.x / 32;
    const int column = take_digit(&sample, params.columns), row = take_digit(&sample, params.rows);
    const int head = take_digit(&sample, params.heads);
    follow_previous_kernel();
    if (sample >= params.samples) return;
    const Corner at = corner_at(nullptr, nullptr, head, WARP_ROWS * row, WARP_ROWS * column);
    uint32_t x[8];
    UNROLL
    for (int i = 0; i < 8; i++) {
        const int query = at.query + query_of<false>(i), key = at.key + key_of<false>(i);
        x[i] = load_if<2>(view_at(&params.bias, sample, head, query, key),
                          query < params.queries && key < params.keys);
    }
    bias_square *to = (bias_square *)view_at(&params.squares, sample, head, row, column);
    *(uint4 *)to->lanes[lane_id()] = {x[0] | x[1] << 16, x[2] | x[3] << 16, x[4] | x[5] << 16,
                                      x[6] | x[7] << 16};
}
