// Copies a bias into fragments. A CTA reads 16 rows along their keys, and each warp writes one.
#include "cuda/attention/tile_bias.h"

#include "cuda/ptx/common.cuh"

enum {
    KEYS = TILE_BIAS_WARPS * WARP_ROWS,
    THREADS = 32 * TILE_BIAS_WARPS,
    PASS_ROWS = THREADS / KEYS
};

KERNEL(THREADS, 8)(const __grid_constant__ tile_bias_params params) {
    __shared__ __align__(16) uint16_t m_tile[WARP_ROWS][KEYS + 8]; // padded against bank conflicts
    unsigned sample = blockIdx.x;
    const int run = take_digit(&sample, params.runs), row = take_digit(&sample, params.rows);
    const int head = take_digit(&sample, params.heads);
    const int key = KEYS * run + threadIdx.x % KEYS, own_row = threadIdx.x / KEYS;
    pdl_launch_and_wait();

    uint32_t x[WARP_ROWS / PASS_ROWS];
    UNROLL
    for (int i = 0; i < COUNT_OF(x); i++) {
        const int query = WARP_ROWS * row + own_row + PASS_ROWS * i;
        x[i] = load_if<2>(view_at(&params.bias, sample, head, place_of(query, params.grid),
                                  place_of(key, params.grid)),
                          query < params.queries && key < params.keys &&
                              key - query >= params.distances.begin &&
                              key - query < params.distances.end);
    }
    UNROLL
    for (int i = 0; i < COUNT_OF(x); i++)
        m_tile[own_row + PASS_ROWS * i][threadIdx.x % KEYS] = x[i];
    __syncthreads();

    const int warp = threadIdx.x / 32, column = TILE_BIAS_WARPS * run + warp;
    if (WARP_ROWS * column >= params.keys) return;
    ldmatrix_x4(x, &m_tile[lane_id() % 16][WARP_ROWS * warp + lane_id() / 16 * 8]);
    bias_fragment *to = (bias_fragment *)view_at(&params.fragments, sample, head, row, column);
    *(uint4 *)to->lanes[lane_id()] = {x[0], x[1], x[2], x[3]};
    if (!has(&params.sums)) return;
    bias_sums *sums = (bias_sums *)view_at(&params.sums, sample, head, row, column);
    for (auto &half : sums->halves) *(float4 *)half[lane_id()] = {};
}
