/* GEMM: BLIS's two loops around the microkernel, over micropanels of B and then microtiles of C.
 * Callers block for the caches, and pack the operands that need it. */
#pragma once

#include "cpu/lib/microkernel.h"
#include "cpu/lib/prefetch.h"

/* C (rows x width) = A (rows x depth) B (depth x width). Rows of B and C are whole vectors long. */
typedef struct {
    matrix c, a;
    source b;
    int rows, width, depth;
    bool a_transposed;    /* `a` holds the transpose of A */
    bool accumulate;      /* add to C */
    const float *rescale; /* optional, with accumulate: what to multiply each row of C by first */
    const float *scale;   /* optional, without accumulate: what to multiply the product by */
    prefetch_list *prefetches; /* optional */
    bool paired; /* A and B are matrices of pairs, which `depth` counts: see pairs.h */
} gemm_args;

/* Each sum starts at 0 and meets C last, so rounding errors grow with the depth of one call. */
INLINE void gemm_microtile(const gemm_args *m, ak_dtype dtype, bool paired, int row, int column,
                           int rows, int vectors) {
    const int64_t row_step = m->a_transposed ? 1 : m->a.pitch;
    const int64_t depth_step = m->a_transposed ? m->a.pitch : 1;
    const float *a = m->a.data + row * row_step;
    const char *b = m->b.data + column * (int64_t)dtype_bytes(dtype);
    if (m->prefetches) issue_prefetches(m->prefetches);
    vec sums[MR][NR_VECTORS];
    MICROKERNEL(sums, rows, vectors, m->depth, a, row_step, depth_step, b, m->b.stride, dtype,
                paired);
    const matrix c = {row_of(m->c, row) + column, m->c.pitch};
    if (m->accumulate) {
        UNROLL
        for (int i = 0; i < rows; i++) {
            const vec rescale = vec_of(m->rescale ? m->rescale[row + i] : 1);
            UNROLL
            for (int64_t j = 0; j < vectors; j++)
                sums[i][j] = vec_fma(vec_load(row_of(c, i) + j * LANES), rescale, sums[i][j]);
        }
    } else if (m->scale) {
        UNROLL
        for (int i = 0; i < rows; i++) {
            UNROLL
            for (int j = 0; j < vectors; j++) sums[i][j] *= *m->scale;
        }
    }
    UNROLL
    for (int i = 0; i < rows; i++) {
        UNROLL
        for (int64_t j = 0; j < vectors; j++) vec_store(row_of(c, i) + j * LANES, sums[i][j]);
    }
}

/* Whole microtiles, then edges of 4, 2 and 1 rows. Two of 4 hide more latency than 6 and 2. A
 * 16-bit B suits only an A of few rows, since each microtile converts it again. */
INLINE void gemm_micropanel(const gemm_args *m, ak_dtype dtype, bool paired, int column,
                            int vectors) {
    int row = 0;
    for (; dtype == AK_F32 && m->rows - row >= MR; row += MR) {
        if (MR < 8 && m->rows - row == 8) break;
        gemm_microtile(m, dtype, paired, row, column, MR, vectors);
    }
    for (; m->rows - row >= 4; row += 4) gemm_microtile(m, dtype, paired, row, column, 4, vectors);
    for (; m->rows - row >= 2; row += 2) gemm_microtile(m, dtype, paired, row, column, 2, vectors);
    if (row < m->rows) gemm_microtile(m, dtype, paired, row, column, 1, vectors);
}

/* A micropanel of B stays in the L1 cache while A passes by. */
INLINE void gemm_as(const gemm_args *m, ak_dtype dtype, bool paired) {
    int column = 0;
    for (; m->width - column > (NR_VECTORS - 1) * LANES; column += NR_VECTORS * LANES)
        gemm_micropanel(m, dtype, paired, column, NR_VECTORS);
    for (; column < m->width; column += LANES) gemm_micropanel(m, dtype, paired, column, 1);
}

static __attribute__((noinline)) void gemm(const gemm_args *m) {
    if (BF16_DOTS && m->paired) {
        gemm_as(m, AK_F32, true);
        return;
    }
    switch (m->b.dtype) {
    case AK_F16: gemm_as(m, AK_F16, false); break;
    case AK_BF16: gemm_as(m, AK_BF16, false); break;
    default: gemm_as(m, AK_F32, false);
    }
}
