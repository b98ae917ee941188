// Copies a bias into fragments. A CTA reads 16 rows along their keys, and each warp writes one.
#include "cuda/attention/tile_bias.h"

#include "cuda/ptx/common.cuh"

enum {
    KEYS = TILE_BIAS_WARPS * WARP_ROWS,
    THREADS = 32 * TILE_BIAS_WARPS,
    PASS_ROWS = THREADS / KEYS
};

typedef uint16_t MTile[WARP_ROWS][KEYS + 8]; // padded against bank conflicts

DEVICE void load_elements(const tile_bias_params *params, const char *plane, int first_query,
                          int first_key, MTile to) {
    const int key = first_key + threadIdx.x % KEYS, own_row = threadIdx.x / KEYS;
    uint32_t x[WARP_ROWS / PASS_ROWS];
    UNROLL
    for (int i = 0; i < COUNT_OF(x); i++) {
        const int query = first_query + own_row + PASS_ROWS * i;
        x[i] = load_if<2>(plane + place_of(query, params->grid) * params->bias.row_stride +
                              place_of(key, params->grid) * params->bias.column_stride,
                          query < params->queries && key < params->keys &&
                              key - query >= params->distances.begin &&
                              key - query < params->distances.end);
    }
    UNROLL
    for (int i = 0; i < COUNT_OF(x); i++) to[own_row + PASS_ROWS * i][threadIdx.x % KEYS] = x[i];
}

// Quicker, if the rows are whole aligned vectors, as no table's are. Returns false otherwise.
DEVICE bool load_vectors(const tile_bias_params *params, const char *plane, int first_query,
                         int first_key, MTile to) {
    const view *bias = &params->bias;
    if (bias->column_stride != 2 || ((uintptr_t)plane | bias->row_stride | 2 * params->keys) % 16)
        return false;
    const int row = threadIdx.x / (KEYS / 8), column = threadIdx.x % (KEYS / 8) * 8;
    const int query = first_query + row, key = first_key + column;
    uint32_t x[4];
    load_vector_if(x, plane + query * bias->row_stride + 2L * key,
                   query < params->queries && key < params->keys);
    *(uint4 *)&to[row][column] = {x[0], x[1], x[2], x[3]};
    return true;
}

DEVICE void store_rows(const tile_bias_params *params, char *first, int first_key, MTile from) {
    const int row = threadIdx.x / (KEYS / 8), column = threadIdx.x % (KEYS / 8) * 8;
    const int key = first_key + column;
    if (key / WARP_ROWS * WARP_ROWS >= params->keys) return;
    *(uint4 *)(first + row * (params->fragments.row_stride / WARP_ROWS) + 2L * key) =
        *(uint4 *)&from[row][column];
}

KERNEL(THREADS, 8)(const __grid_constant__ tile_bias_params params) {
    __shared__ __align__(16) MTile m_tile;
    unsigned sample = blockIdx.x;
    const int run = take_digit(&sample, params.runs), row = take_digit(&sample, params.rows);
    const int head = take_digit(&sample, params.heads);
    const char *plane = view_at(&params.bias, sample, head, 0, 0);
    pdl_launch_and_wait();
    if (!load_vectors(&params, plane, WARP_ROWS * row, KEYS * run, m_tile))
        load_elements(&params, plane, WARP_ROWS * row, KEYS * run, m_tile);
    __syncthreads();

    if (params.by_rows)
        return store_rows(&params, view_at(&params.fragments, sample, head, row, 0), KEYS * run,
                          m_tile);
    const int warp = threadIdx.x / 32, column = TILE_BIAS_WARPS * run + warp;
    if (WARP_ROWS * column >= params.keys) return;
    uint32_t x[4];
    ldmatrix_x4(x, &m_tile[lane_id() % 16][WARP_ROWS * warp + lane_id() / 16 * 8]);
    bias_fragment *to = (bias_fragment *)view_at(&params.fragments, sample, head, row, column);
    *(uint4 *)to->lanes[lane_id()] = {x[0], x[1], x[2], x[3]};
    if (!has(&params.sums)) return;
    bias_sums *sums = (bias_sums *)view_at(&params.sums, sample, head, row, column);
    for (auto &half : sums->halves) *(float4 *)half[lane_id()] = {};
}
