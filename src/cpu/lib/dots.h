/* A GEMM for a C that is narrower than a vector. Its lanes run along the depth, as dot products,
 * where the microkernel's would be mostly idle. */
#pragma once

#include "cpu/lib/gemm.h"

/* Whether gemm_by_dots beats gemm. Summing the lanes of one dot product and storing it costs
 * about five operations. */
INLINE bool suits_dots(int width, int depth) {
    return width < LANES && width * (vectors_for(depth) + 5) < depth;
}

/* LANES dot products at a time: `columns` rows of A with LANES / columns rows of B. */
INLINE void dots_columns(const gemm_args *m, ak_dtype dtype, int column, int columns) {
    const int rows = LANES / columns;
    for (int row = 0; row < m->rows; row += rows) {
        const int count = min_int(rows, m->rows - row);
        vec sums[LANES];
        UNROLL
        for (int i = 0; i < LANES; i++) sums[i] = vec_of(0);
        for (int64_t k = 0; k < m->depth; k += LANES) {
            if (m->prefetches) issue_prefetches(m->prefetches);
            const char *b = source_from(m->b, row).data + k * dtype_bytes(dtype);
            UNROLL
            for (int i = 0; i < rows; i++) {
                const vec b_part = load_elements(b, dtype);
                if (i + 1 < count) b += m->b.stride;
                UNROLL
                for (int j = 0; j < columns; j++) {
                    const vec a_part = vec_load(row_of(m->a, column + j) + k);
                    sums[i * columns + j] = vec_fma(a_part, b_part, sums[i * columns + j]);
                }
            }
        }
        float totals[LANES];
        vec_store(totals, vec_sums(sums) * (m->scale ? *m->scale : 1));
        for (int64_t i = 0; i < count; i++)
            memcpy(row_of(m->c, row + i) + column, totals + i * columns, sizeof(float) * columns);
    }
}

INLINE void gemm_by_dots_as(const gemm_args *m, ak_dtype dtype) {
    for (int row = 0; row < m->rows; row++) vec_store(row_of(m->c, row), vec_of(0));
    int column = 0;
    for (; m->width - column >= 4; column += 4) dots_columns(m, dtype, column, 4);
    for (; m->width - column >= 2; column += 2) dots_columns(m, dtype, column, 2);
    if (column < m->width) dots_columns(m, dtype, column, 1);
}

/* C = B A^T, for an A of `width` rows. Rows of A and B are padded with zeros, and so are those
 * of C. */
static __attribute__((noinline)) void gemm_by_dots(const gemm_args *m) {
    switch (m->b.dtype) {
    case AK_F16: gemm_by_dots_as(m, AK_F16); break;
    case AK_BF16: gemm_by_dots_as(m, AK_BF16); break;
    default: gemm_by_dots_as(m, AK_F32);
    }
}
