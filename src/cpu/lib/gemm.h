/* Matrix products on one register tile: elements of A are broadcast against vectors of B. */
#pragma once

#include "cpu/lib/packing.h"
#include "cpu/lib/prefetch.h"

/* C (rows x width) = A (rows x depth) B (depth x width). Rows of B and C are whole vectors long. */
typedef struct {
    matrix c, a;
    source b;
    int rows, width, depth;
    bool a_transposed;  /* `a` holds the transpose of A */
    bool accumulate;    /* add to C */
    const float *keep;  /* optional, with accumulate: what to multiply each row of C by first */
    const float *scale; /* optional, without accumulate: what to multiply the product by */
    wish_list *wishes;  /* optional */
} matmul;

/* Each sum starts at 0 and meets C last, so rounding errors grow with the depth of one call. */
INLINE void multiply_tile(const matmul *m, ak_dtype dtype, int row, int column, int rows,
                          int vectors) {
    const int64_t row_step = m->a_transposed ? 1 : m->a.pitch;
    const int64_t depth_step = m->a_transposed ? m->a.pitch : 1;
    const int64_t bytes = dtype_bytes(dtype);
    const float *a = m->a.data + row * row_step;
    const char *b = m->b.data + column * bytes;
    if (m->wishes) prefetch_some(m->wishes);
    vec sums[TILE_ROWS][TILE_VECTORS];
    UNROLL
    for (int i = 0; i < rows; i++) {
        UNROLL
        for (int j = 0; j < vectors; j++) sums[i][j] = vec_of(0);
    }
    for (int left = m->depth; left > 0; left--, a += depth_step, b += m->b.stride) {
        vec b_row[TILE_VECTORS];
        UNROLL
        for (int64_t j = 0; j < vectors; j++)
            b_row[j] = load_elements(b + j * LANES * bytes, dtype);
        UNROLL
        for (int i = 0; i < rows; i++) {
            const vec element = vec_of(a[i * row_step]);
            UNROLL
            for (int j = 0; j < vectors; j++) sums[i][j] = vec_fma(element, b_row[j], sums[i][j]);
        }
    }
    const matrix c = {row_of(m->c, row) + column, m->c.pitch};
    if (m->accumulate) {
        UNROLL
        for (int i = 0; i < rows; i++) {
            const vec keep = vec_of(m->keep ? m->keep[row + i] : 1);
            UNROLL
            for (int64_t j = 0; j < vectors; j++)
                sums[i][j] = vec_fma(vec_load(row_of(c, i) + j * LANES), keep, sums[i][j]);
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

/* Whole tiles, then tiles of 4, 2 and 1 rows. Two of 4 hide more latency than 6 and 2. A 16-bit B
 * suits only an A of few rows, since each tile converts it again. */
INLINE void multiply_strip(const matmul *m, ak_dtype dtype, int column, int vectors) {
    int row = 0;
    for (; dtype == AK_F32 && m->rows - row >= TILE_ROWS; row += TILE_ROWS) {
        if (TILE_ROWS < 8 && m->rows - row == 8) break;
        multiply_tile(m, dtype, row, column, TILE_ROWS, vectors);
    }
    for (; m->rows - row >= 4; row += 4) multiply_tile(m, dtype, row, column, 4, vectors);
    for (; m->rows - row >= 2; row += 2) multiply_tile(m, dtype, row, column, 2, vectors);
    if (row < m->rows) multiply_tile(m, dtype, row, column, 1, vectors);
}

/* A strip of B stays in the first-level cache while A passes by. */
INLINE void multiply_as(const matmul *m, ak_dtype dtype) {
    int column = 0;
    for (; m->width - column > (TILE_VECTORS - 1) * LANES; column += TILE_VECTORS * LANES)
        multiply_strip(m, dtype, column, TILE_VECTORS);
    for (; column < m->width; column += LANES) multiply_strip(m, dtype, column, 1);
}

static __attribute__((noinline)) void multiply(const matmul *m) {
    switch (m->b.dtype) {
    case AK_F16: multiply_as(m, AK_F16); break;
    case AK_BF16: multiply_as(m, AK_BF16); break;
    default: multiply_as(m, AK_F32);
    }
}

/* Whether `dots` beats `multiply`, which would leave most lanes idle. Summing the lanes of one dot
 * product and storing it costs about five operations. */
INLINE bool suits_dots(int width, int depth) {
    return width < LANES && width * (vectors_for(depth) + 5) < depth;
}

/* LANES dot products at a time: `columns` rows of A with LANES / columns rows of B. */
INLINE void dots_strip(const matmul *m, ak_dtype dtype, int column, int columns) {
    const int rows = LANES / columns;
    for (int row = 0; row < m->rows; row += rows) {
        const int count = min_int(rows, m->rows - row);
        vec sums[LANES];
        UNROLL
        for (int i = 0; i < LANES; i++) sums[i] = vec_of(0);
        for (int64_t k = 0; k < m->depth; k += LANES) {
            if (m->wishes) prefetch_some(m->wishes);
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

INLINE void dots_as(const matmul *m, ak_dtype dtype) {
    for (int row = 0; row < m->rows; row++) vec_store(row_of(m->c, row), vec_of(0));
    int column = 0;
    for (; m->width - column >= 4; column += 4) dots_strip(m, dtype, column, 4);
    for (; m->width - column >= 2; column += 2) dots_strip(m, dtype, column, 2);
    if (column < m->width) dots_strip(m, dtype, column, 1);
}

/* C = B A^T instead, for an A of `width` rows. Rows of A and B are padded with zeros, and so are
 * those of C. */
static __attribute__((noinline)) void dots(const matmul *m) {
    switch (m->b.dtype) {
    case AK_F16: dots_as(m, AK_F16); break;
    case AK_BF16: dots_as(m, AK_BF16); break;
    default: dots_as(m, AK_F32);
    }
}
