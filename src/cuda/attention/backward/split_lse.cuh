// What the kernels that split lse share. See split_lse.h.
//
// mma.sync and wgmma round a sum of products alike, so multiply_rows gives every family's bits.
#pragma once

#include "cuda/attention/backward/split_lse.h"
#include "cuda/lib/sm80_mma.cuh"
#include "cuda/lib/softmax.cuh"

enum {
    THREADS = SPLIT_LSE_THREADS,
    WARPS = THREADS / 32,
    TILE_ROWS = SPLIT_LSE_ROWS,
    BLOCK_KEYS = split_lse_block_keys(MATH, HEAD_SIZE),
    SCORES = BLOCK_KEYS / 2,
};

struct Shared {
    Row q[TILE_ROWS], k[2][BLOCK_KEYS];
    unsigned coarse[WARPS]; // a bit for each thread's row
};
static_assert(sizeof(Shared) == split_lse_smem_bytes(MATH, HEAD_SIZE));
static_assert(sizeof(Shared) <= SM80_SMEM_LIMIT);
extern __shared__ __align__(128) char dynamic_smem[];
#define smem (*(Shared *)dynamic_smem)

// TF32 keeps as many bits as fp16.
DEVICE bool is_coarse(float lse) {
    return is_coarse_lse(lse, MATH == MATH_TF32 ? AK_F16 : math_dtype(MATH));
}

struct Query {
    int sample, head, row;
};

DEVICE Query query_at(const lse_source *source, int index) {
    const int line = quotient(index, source->rows);
    return {quotient(line, source->heads), modulo(line, source->heads),
            index - line * source->rows.value};
}

// The softmax of a tile's first `rows` queries, of which a warp has 16.
struct TileSoftmax {
    Softmax softmax;
    int rows;
    float sink;
};

// Copies lse as {0, lse}. Returns whether any of the CTA's rows is coarse.
DEVICE bool copy_lse(const attention_problem *p, const lse_source *source) {
    enum { AT_ONCE = 8, STRIDE = SPLIT_LSE_CTAS * THREADS };
    const unsigned count = source->count;
    bool coarse = false;
    NO_UNROLL
    for (unsigned first = blockIdx.x * THREADS + threadIdx.x; first < count;
         first += AT_ONCE * STRIDE) {
        float lse[AT_ONCE];
        UNROLL
        for (int i = 0; i < AT_ONCE; i++) {
            const Query q = query_at(source, first + i * STRIDE);
            lse[i] = __uint_as_float(load_if<4>(view_at(&source->given, q.sample, q.head, q.row, 0),
                                                first + i * STRIDE < count));
        }
        UNROLL
        for (int i = 0; i < AT_ONCE && first + i * STRIDE < count; i++) {
            coarse |= is_coarse(lse[i]);
            ((float *)p->row_max.data)[first + i * STRIDE] = 0;
            ((float *)p->lse.data)[first + i * STRIDE] = lse[i];
        }
    }
    return __syncthreads_or(coarse);
}

// The first coarse row of the CTA's run from `row` on, or THREADS.
DEVICE int next_coarse_row(int row) {
    for (; row < THREADS; row = (row | 31) + 1)
        if (const unsigned later = smem.coarse[row / 32] >> row % 32) return row + __ffs(later) - 1;
    return THREADS;
}

// Splits the coarse rows in a run of THREADS rows.
template <typename Recompute>
DEVICE void split_run(const attention_problem *p, const lse_source *source, int first, float unit,
                      float sign, Recompute recompute) {
    float *row_max = (float *)p->row_max.data + first, *log_sum = (float *)p->lse.data + first;
    const int count = min_int(source->count - first, THREADS), warp = threadIdx.x / 32;
    const unsigned coarse =
        __ballot_sync(ALL_LANES, threadIdx.x < count && is_coarse(log_sum[threadIdx.x]));
    __syncthreads();
    if (lane_id() == 0) smem.coarse[warp] = coarse;
    __syncthreads();
    for (int top = next_coarse_row(0); top < count;) {
        const TileSoftmax tile = recompute(query_at(source, first + top));
        const int end = min_int(top + tile.rows, count);
        UNROLL
        for (int r = 0; r < 2; r++) {
            const float sum = reduce_row_sum(tile.softmax.sum[r]);
            const int row = top + WARP_ROWS * warp + 8 * r + lane_id() / 4;
            if (lane_id() % 4 || row >= end || next_coarse_row(row) != row) continue;
            const lse_terms terms = split_lse(log_sum[row], tile.softmax.row_max[r], sum, tile.sink,
                                              unit, is_sliced(p));
            row_max[row] = sign * terms.row_max;
            log_sum[row] = terms.log_sum;
        }
        __syncthreads(); // before the next tile's loads
        top = next_coarse_row(end);
    }
}

// The whole kernel. recompute(query) gives the TileSoftmax that starts at that query. Its row
// maxima are multiplied by `sign` before they are stored.
template <typename Recompute>
DEVICE void split_all_rows(const attention_problem *p, const lse_source *source, float unit,
                           float sign, Recompute recompute) {
    pdl_launch_and_wait();
    const bool coarse = copy_lse(p, source);
    if (threadIdx.x == 0) p->row_max_flags[blockIdx.x] = coarse;
    NO_UNROLL
    for (unsigned first = blockIdx.x * THREADS; coarse && first < source->count;
         first += SPLIT_LSE_CTAS * THREADS)
        split_run(p, source, first, unit, sign, recompute);
}
