// Scales and rounds the sums of a bias's gradient into grad_bias. The grid is tile_bias.cu's: a CTA
// takes 16 queries, of which each warp reads one fragment, and writes them along their keys.
#include "cuda/attention/tile_bias.h"
#include "cuda/lib/fragment.cuh"

enum { KEYS = TILE_BIAS_WARPS * WARP_ROWS, THREADS = 32 * TILE_BIAS_WARPS };

DEVICE float sum_of_pair(const view *sums, int sample, int head, unsigned query, unsigned key) {
    return ((const bias_sums *)view_at(sums, sample, head, query / WARP_ROWS, key / WARP_ROWS))
        ->halves[query / 8 % 2][key % 8 * 4 + query % 8 / 2][key / 8 % 2 * 2 + query % 2];
}

// A table's entry is the sum of one part of a diagonal (core/bias_table.h).
DEVICE void sum_entry(const convert_grad_bias_params *params, int sample, int head, int diagonal,
                      int part) {
    const tile_bias_params *tiles = &params->tiles;
    const int entry = entry_of(diagonal, part, tiles->grid);
    if (entry < 0 || entry >= params->entries) return;
    const int distance = tiles->distances.begin + diagonal;
    float sum = 0;
#pragma unroll 8
    for (int i = max_int(-distance, 0); i < min_int(tiles->queries, tiles->keys - distance); i++)
        if (part_of_pair(i, i + distance, tiles->grid) == part)
            sum += sum_of_pair(&tiles->sums, sample, head, i, i + distance);
    store_float(view_at(&params->grad_bias, sample, head, 0, entry), params->grad_bias.dtype,
                sum * params->scale);
}

KERNEL(THREADS, 6)(const __grid_constant__ convert_grad_bias_params params) {
    __shared__ float m_tile[WARP_ROWS][KEYS + 4]; // padded against bank conflicts
    const tile_bias_params *tiles = &params.tiles;
    unsigned sample = blockIdx.x;
    const int run = take_digit(&sample, tiles->runs), row = take_digit(&sample, tiles->rows);
    const int head = take_digit(&sample, tiles->heads);
    const int warp = threadIdx.x / 32, column = TILE_BIAS_WARPS * run + warp;
    pdl_launch_and_wait();
    if (params.entries) {
        const int parts = diagonal_parts(tiles->grid);
        const int sums = parts * (tiles->distances.end - tiles->distances.begin);
        for (int i = (row * tiles->runs + run) * THREADS + threadIdx.x; i < sums;
             i += tiles->rows * tiles->runs * THREADS)
            sum_entry(&params, sample, head, i / parts, i % parts);
        return;
    }

    if (WARP_ROWS * column < tiles->keys) {
        const bias_sums *sums = (const bias_sums *)view_at(&tiles->sums, sample, head, row, column);
        const float4 halves[] = {*(const float4 *)sums->halves[0][lane_id()],
                                 *(const float4 *)sums->halves[1][lane_id()]};
        const FragmentCoord at = fragment_coord<true>(nullptr, nullptr, head, 0, WARP_ROWS * warp);
        UNROLL
        for (int i = 0; i < 8; i++)
            m_tile[at.query + query_of<true>(i)][at.key + key_of<true>(i)] = (&halves[0].x)[i];
    }
    __syncthreads();

    const int key = KEYS * run + threadIdx.x % KEYS;
    UNROLL
    for (int i = 0; i < WARP_ROWS; i += THREADS / KEYS) {
        const int own_row = i + threadIdx.x / KEYS, query = WARP_ROWS * row + own_row;
        if (query < tiles->queries && key < tiles->keys)
            store_float(view_at(&params.grad_bias, sample, head, query, key),
                        params.grad_bias.dtype, m_tile[own_row][threadIdx.x % KEYS] * params.scale);
    }
}
