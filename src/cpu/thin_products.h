/* The two products of a few query rows with a block of keys. They read the cache in place, in its
 * own dtype, and for each line that they read they ask for one that the next product will. */
#pragma once

#include "cpu/cache_rows.h"
#include "cpu/prefetch.h"

#define THIN_SUMS (TILE_ROWS * TILE_VECTORS >= 16 ? 16 : 8) /* vectors that registers hold */

typedef struct {
    matrix rows; /* queries or sums, in whole vectors */
    matrix tile; /* a row for each key and a column for each of those rows */
    int row_count, key_count, width;
    row_list keys, next; /* listed up to a multiple of LANES */
    ak_dtype dtype;
} thin_product;

INLINE void prefetch_line(const char *at) { __builtin_prefetch(at, 0, 2); }

/* tile[key][row] = keys[key] . rows[row], LANES of them at a time. */
INLINE void score_rows(const thin_product *m, ak_dtype dtype, int first, int rows) {
    const int keys = LANES / (rows == 3 ? 4 : rows), together = min_int(keys, 4);
    const int64_t bytes = dtype_bytes(dtype);
    for (int key = 0; key < m->key_count; key += keys) {
        vec sums[LANES];
        UNROLL for (int i = 0; i < LANES; i++) sums[i] = vec_of(0);
        UNROLL for (int set = 0; set < keys; set += together) {
            for (int64_t column = 0; column < m->width; column += LANES) {
                UNROLL for (int i = set; i < set + together; i++) {
                    const vec k = load_elements(
                        m->keys.starts[key + i] + m->keys.shift + column * bytes, dtype);
                    if (column * bytes % CACHE_LINE == 0)
                        prefetch_line(m->next.starts[key + i] + m->next.shift + column * bytes);
                    UNROLL for (int j = 0; j < rows; j++) sums[i * rows + j] = vec_fma(
                        vec_load(row_of(m->rows, first + j) + column), k, sums[i * rows + j]);
                }
            }
        }
        float totals[LANES];
        vec_store(totals, vec_sums(sums));
        UNROLL for (int64_t i = 0; i < keys; i++)
            memcpy(row_of(m->tile, key + i) + first, totals + i * rows, sizeof(float) * rows);
    }
}

/* rows[row] = keep[row] * rows[row] + the sum of tile[key][row] * keys[key], for some columns. */
INLINE void sum_strip(const thin_product *m, ak_dtype dtype, const float *keep, int first, int rows,
                      int column, int vectors) {
    const int64_t bytes = dtype_bytes(dtype), start = column * bytes;
    vec sums[THIN_SUMS];
    UNROLL for (int i = 0; i < rows * vectors; i++) sums[i] = vec_of(0);
    for (int key = 0; key < m->key_count; key++) {
        const char *values = m->keys.starts[key] + m->keys.shift + start;
        const char *next = m->next.starts[key] + m->next.shift + start;
        UNROLL for (int64_t i = 0; i < vectors; i++) {
            const vec v = load_elements(values + i * LANES * bytes, dtype);
            if (i * LANES * bytes % CACHE_LINE == 0) prefetch_line(next + i * LANES * bytes);
            UNROLL for (int j = 0; j < rows; j++) sums[i * rows + j] =
                vec_fma(vec_of(row_of(m->tile, key)[first + j]), v, sums[i * rows + j]);
        }
    }
    UNROLL for (int64_t j = 0; j < rows; j++) {
        float *row = row_of(m->rows, first + j) + column;
        UNROLL for (int64_t i = 0; i < vectors; i++)
            vec_store(row + i * LANES, vec_fma(vec_load(row + i * LANES), vec_of(keep[first + j]),
                                               sums[i * rows + j]));
    }
}

INLINE void sum_rows(const thin_product *m, ak_dtype dtype, const float *keep, int first,
                     int rows) {
    const int most = min_int(THIN_SUMS / (rows == 3 ? 4 : rows), 8);
    int column = 0;
    UNROLL for (int vectors = most; vectors > 0; vectors /= 2) {
        for (; m->width - column > (vectors - 1) * LANES; column += vectors * LANES)
            sum_strip(m, dtype, keep, first, rows, column, vectors);
    }
}

INLINE void thin_product_as(const thin_product *m, ak_dtype dtype, const float *keep) {
    int first = 0;
    UNROLL for (int rows = 4; rows > 0; rows--) {
        for (; m->row_count - first >= rows; first += rows) {
            if (keep)
                sum_rows(m, dtype, keep, first, rows);
            else
                score_rows(m, dtype, first, rows);
        }
    }
}

/* Sums values if there is a `keep`, and otherwise scores keys. */
static __attribute__((noinline)) void multiply_thin(const thin_product *given, const float *keep) {
    const thin_product m = *given; /* which the stores cannot then change */
    switch (m.dtype) {
    case AK_F16: thin_product_as(&m, AK_F16, keep); break;
    case AK_BF16: thin_product_as(&m, AK_BF16, keep); break;
    default: thin_product_as(&m, AK_F32, keep);
    }
}
