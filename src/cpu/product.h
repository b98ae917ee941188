/* Matrix products on one register tile: elements of A are broadcast against vectors of B. */
#pragma once

#include "cpu/prefetch.h"
#include "cpu/rows.h"

/* C (rows x width) = A (rows x depth) B (depth x width). Rows of B and C are whole vectors long. */
typedef struct {
    matrix c, a, b;
    int rows, width, depth;
    bool a_transposed; /* `a` holds the transpose of A */
    bool accumulate;   /* add to C */
    const float *keep; /* optional, with accumulate: what to multiply each row of C by first */
    wish_list *wishes; /* optional */
} matmul;

/* Each sum starts at 0 and meets C last, so rounding errors grow with the depth of one call. */
INLINE void multiply_tile(const matmul *m, int row, int column, int rows, int vectors) {
    const int64_t row_step = m->a_transposed ? 1 : m->a.pitch;
    const int64_t depth_step = m->a_transposed ? m->a.pitch : 1;
    const float *a = m->a.data + row * row_step, *b = m->b.data + column;
    if (m->wishes) prefetch_some(m->wishes);
    vec sums[TILE_ROWS][TILE_VECTORS];
    UNROLL for (int i = 0; i < rows; i++) {
        UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = vec_of(0);
    }
    for (int left = m->depth; left > 0; left--, a += depth_step, b += m->b.pitch) {
        vec b_row[TILE_VECTORS];
        UNROLL for (int64_t j = 0; j < vectors; j++) b_row[j] = vec_load(b + j * LANES);
        UNROLL for (int i = 0; i < rows; i++) {
            const vec element = vec_of(a[i * row_step]);
            UNROLL for (int j = 0; j < vectors; j++) sums[i][j] =
                vec_fma(element, b_row[j], sums[i][j]);
        }
    }
    const matrix c = {row_of(m->c, row) + column, m->c.pitch};
    if (m->accumulate) {
        UNROLL for (int i = 0; i < rows; i++) {
            const vec keep = vec_of(m->keep ? m->keep[row + i] : 1);
            UNROLL for (int64_t j = 0; j < vectors; j++) sums[i][j] =
                vec_fma(vec_load(row_of(c, i) + j * LANES), keep, sums[i][j]);
        }
    }
    UNROLL for (int i = 0; i < rows; i++) {
        UNROLL for (int64_t j = 0; j < vectors; j++)
            vec_store(row_of(c, i) + j * LANES, sums[i][j]);
    }
}

/* Whole tiles, then tiles of 4, 2 and 1 rows. Two of 4 hide more latency than 6 and 2. */
INLINE void multiply_strip(const matmul *m, int column, int vectors) {
    int row = 0;
    for (; m->rows - row >= TILE_ROWS && (TILE_ROWS == 8 || m->rows - row != 8); row += TILE_ROWS)
        multiply_tile(m, row, column, TILE_ROWS, vectors);
    for (; m->rows - row >= 4; row += 4) multiply_tile(m, row, column, 4, vectors);
    for (; m->rows - row >= 2; row += 2) multiply_tile(m, row, column, 2, vectors);
    if (row < m->rows) multiply_tile(m, row, column, 1, vectors);
}

/* A strip of B stays in the first-level cache while A passes by. */
static __attribute__((noinline)) void multiply(const matmul *m) {
    int column = 0;
    for (; m->width - column > (TILE_VECTORS - 1) * LANES; column += TILE_VECTORS * LANES)
        multiply_strip(m, column, TILE_VECTORS);
    for (; column < m->width; column += LANES) multiply_strip(m, column, 1);
}

/* Whether `dots` beats `multiply`, which would leave most lanes idle. Summing the lanes of one dot
 * product and storing it costs about five operations. */
INLINE bool suits_dots(int width, int depth) {
    return width < LANES && width * (vectors_for(depth) + 5) < depth;
}

/* C = A B^T, for a B of few rows. Rows of A and B are padded with zeros, and so are those of C. */
static void dots(const matmul *m) {
    const matrix a = m->a, b = m->b, c = m->c;
    const int rows = m->rows, width = m->width, depth = m->depth;
    for (int row = 0; row < rows; row += LANES) {
        const int count = min_int(LANES, rows - row);
        for (int i = 0; i < count; i++) vec_store(row_of(c, row + i), vec_of(0));
        for (int column = 0; column < width; column++) {
            vec sums[LANES];
            UNROLL for (int i = 0; i < LANES; i++) sums[i] = vec_of(0);
            for (int k = 0; k < depth; k += LANES) {
                if (m->wishes) prefetch_some(m->wishes);
                const vec b_part = vec_load(row_of(b, column) + k);
                UNROLL for (int i = 0; i < LANES; i++) {
                    const float *a_row = row_of(a, row + min_int(i, count - 1));
                    sums[i] = vec_fma(vec_load(a_row + k), b_part, sums[i]);
                }
            }
            const vec totals = vec_sums(sums);
            for (int i = 0; i < count; i++) row_of(c, row + i)[column] = totals[i];
        }
    }
}
