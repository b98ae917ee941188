// What the kernels that split lse share. See split_lse.h.
#pragma once

#include "cuda/kernels/sm80/mma.cuh"
#include "cuda/kernels/softmax.cuh"
#include "cuda/kernels/split_lse.h"

// ---- Scores straight from global memory: slow, but for any head size and any set of keys ----

enum { BLOCK_KEYS = 32, SCORES = BLOCK_KEYS / 2 };

// The rows that a thread reads of a 16-row operand: lane / 4, and 8 below it.
typedef const char *RowPair[2];

enum Operand { LEFT, RIGHT };

template <Operand OPERAND>
DEVICE Square load_square(const RowPair &rows, int step, int columns, bool ties_to_even) {
    enum { WORDS = ELEMENT_BYTES }; // of a row, for each thread
    uint32_t bits[2 * WORDS];
    UNROLL
    for (int i = 0; i < 2 * WORDS; i++) {
        const int r = OPERAND == LEFT ? i % 2 : i / WORDS;
        const int word = OPERAND == LEFT ? i / 2 : i % WORDS;
        const int byte = 16 * (WORDS * step + word) + 4 * (lane_id() % 4);
        bits[i] = load_if<4>(rows[r] + byte, byte < columns * ELEMENT_BYTES);
        if (MATH == MATH_TF32 && ties_to_even && bits[i] % 0x4000 == 0x1000) bits[i] -= 0x1000;
    }
#if MATH == MATH_F16 || MATH == MATH_BF16
    return {{bits[0], bits[1], bits[2], bits[3]}};
#else
    return OPERAND == LEFT ? split<ROUNDED>(bits) : split<TRUNCATED>(bits);
#endif
}

// s = queries keys^T, in the same steps as multiply_rows and wgmma.
DEVICE void multiply_global_rows(float *s, const RowPair &queries,
                                 const RowPair (&keys)[BLOCK_KEYS / 16], int columns,
                                 bool ties_to_even = false) {
    constexpr int DEPTH = depth_for(STEPS, 1);
    UNROLL
    for (int i = 0; i < SCORES; i++) s[i] = 0;
#pragma unroll(ELEMENT_BYTES == 2 ? 2 : 1)
    for (int step = 0; 16 * step < columns; step += DEPTH) {
        Square a[DEPTH], b[DEPTH];
        UNROLL
        for (int k = 0; k < DEPTH; k++)
            a[k] = load_square<LEFT>(queries, step + k, columns, ties_to_even);
        UNROLL
        for (int n = 0; n < BLOCK_KEYS / 16; n++) {
            UNROLL
            for (int k = 0; k < DEPTH; k++)
                b[k] = load_square<RIGHT>(keys[n], step + k, columns, ties_to_even);
            multiply_add<DEPTH>(s + 8 * n, a, b);
        }
    }
}

// ---- The pass over lse ----

struct Query {
    int sample, head, row;
};

DEVICE Query query_at(const lse_source *source, int index) {
    const int line = quotient(index, source->rows);
    return {quotient(line, source->heads), modulo(line, source->heads),
            index - line * source->rows.value};
}

// The softmax of up to 16 rows, from some query on.
struct Strip {
    Softmax softmax;
    int rows;
    float sink;
};

// Splits the coarse ones among a warp's 32 rows. recompute(query) gives the Strip that starts
// there. A base becomes a row maximum when multiplied by `sign`.
template <typename Recompute>
DEVICE void split_rows(const attention_problem *p, const lse_source *source, int first, float unit,
                       float sign, Recompute recompute) {
    float *log_sum = (float *)p->lse.data + first + lane_id();
    const float lse = lane_id() < source->count - first ? *log_sum : 0;
    const bool coarse = is_coarse_lse(lse, math_dtype(MATH));
    for (unsigned left = __ballot_sync(ALL_LANES, coarse); left;) {
        const int top = __ffs(left) - 1, row = lane_id() - top;
        const Strip strip = recompute(query_at(source, first + top));
        const auto own = [&](float upper, float lower) {
            upper = __shfl_sync(ALL_LANES, upper, 4 * (row & 7));
            lower = __shfl_sync(ALL_LANES, lower, 4 * (row & 7));
            return row < 8 ? upper : lower;
        };
        const Softmax &rows = strip.softmax;
        const lse_terms terms =
            split_lse(lse, own(rows.base[0], rows.base[1]),
                      own(row_sum(rows.sum[0]), row_sum(rows.sum[1])), strip.sink, unit);
        if (coarse && row >= 0 && row < strip.rows) {
            ((float *)p->row_max.data)[first + lane_id()] = sign * terms.row_max;
            *log_sum = terms.log_sum;
        }
        left &= ~(((1U << strip.rows) - 1) << top);
    }
}

// The whole kernel.
template <typename Recompute>
DEVICE void split_all_rows(const attention_problem *p, const lse_source *source, float unit,
                           float sign, Recompute recompute) {
    enum { AT_ONCE = 8, THREADS = SPLIT_LSE_CTAS * SPLIT_LSE_THREADS };
    const unsigned thread = blockIdx.x * SPLIT_LSE_THREADS + threadIdx.x, count = source->count;
    follow_previous_kernel();
    bool coarse = false;
    NO_UNROLL
    for (unsigned first = thread; first < count; first += AT_ONCE * THREADS) {
        float lse[AT_ONCE];
        UNROLL
        for (int i = 0; i < AT_ONCE; i++) {
            const Query q = query_at(source, first + i * THREADS);
            lse[i] = __uint_as_float(load_if<4>(view_at(&source->given, q.sample, q.head, q.row, 0),
                                                first + i * THREADS < count));
        }
        UNROLL
        for (int i = 0; i < AT_ONCE && first + i * THREADS < count; i++) {
            coarse |= is_coarse_lse(lse[i], math_dtype(MATH));
            ((float *)p->row_max.data)[first + i * THREADS] = 0;
            ((float *)p->lse.data)[first + i * THREADS] = lse[i];
        }
    }
    coarse = __syncthreads_or(coarse);
    if (threadIdx.x == 0) ((uint8_t *)p->row_max_flags)[blockIdx.x] = coarse;
    NO_UNROLL
    for (unsigned first = thread - lane_id(); coarse && first < count; first += THREADS)
        split_rows(p, source, first, unit, sign, recompute);
}
