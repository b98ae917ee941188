/* The two products of a few query rows with a block of keys. They read the cache in place, in its
 * own dtype, and for each line that they read they ask for one that the next product will. */
#pragma once

#include "cpu/attention/kv_source.h"
#include "cpu/attention/schedule.h"
#include "cpu/lib/prefetch.h"

#define THIN_BLOCK 32                                       /* keys */
#define THIN_SUMS (TILE_ROWS * TILE_VECTORS >= 16 ? 16 : 8) /* vectors that registers hold */

typedef struct {
    matrix rows; /* queries or sums, in whole vectors that match the keys': see last_vector */
    float *tile; /* a row of PANEL for each key, with a column for each of those rows */
    int row_count, key_count, width; /* none is 0 */
    row_list keys, next;             /* listed up to a multiple of LANES */
    ak_dtype dtype;
} thin_product;

/* The column of a key's last vector. It ends with the key, and so may overlap the one before. */
INLINE int last_vector(int width) { return max_int(width - LANES, 0); }

/* Where that vector is in a row of queries or sums. */
INLINE int last_slot(int width) { return (width - 1) / LANES * LANES; }

/* From a plain row of a query. The overlap must count only once. */
INLINE void fit_to_keys(float *row, int width) {
    const int overlap = last_slot(width) - last_vector(width);
    vec last = vec_load(row + last_vector(width));
    for (int lane = 0; lane < overlap; lane++) last[lane] = 0;
    vec_store(row + last_slot(width), last);
}

/* To a plain row of sums. */
INLINE void close_overlap(float *row, int width) {
    vec_store(row + last_vector(width), vec_load(row + last_slot(width)));
}

INLINE void prefetch_line(const char *at) { __builtin_prefetch(at, 0, 2); }

INLINE float *tile_at(const thin_product *m, int64_t key, int row) {
    return m->tile + key * PANEL + row;
}

/* sums[i * rows + j] = keys[key + i] . rows[first + j] */
INLINE void score_keys(const thin_product *m, ak_dtype dtype, int key, int keys, int first,
                       int rows, vec *sums) {
    const int64_t bytes = dtype_bytes(dtype);
    const char *starts[4];
    UNROLL
    for (int i = 0; i < keys; i++) starts[i] = m->keys.starts[key + i] + m->keys.shift;
    for (int64_t byte = 0; byte < m->width * bytes && first == 0; byte += CACHE_LINE) {
        UNROLL
        for (int i = 0; i < keys; i++)
            prefetch_line(m->next.starts[key + i] + m->next.shift + byte);
    }
    int64_t column = 0;
    do {
        const int64_t byte = min_i64(column, last_vector(m->width)) * bytes;
        UNROLL
        for (int i = 0; i < keys; i++) {
            const vec k = load_elements(starts[i] + byte, dtype);
            UNROLL
            for (int j = 0; j < rows; j++)
                sums[i * rows + j] =
                    vec_fma(vec_load(row_of(m->rows, first + j) + column), k, sums[i * rows + j]);
        }
    } while ((column += LANES) < m->width);
}

/* tile[key][row] = keys[key] . rows[row], LANES of them at a time. */
INLINE void score_rows(const thin_product *m, ak_dtype dtype, int first, int rows) {
    const int keys = LANES / (rows == 3 ? 4 : rows), together = min_int(keys, 4);
    for (int key = 0; key < m->key_count; key += keys) {
        vec sums[LANES];
        UNROLL
        for (int i = 0; i < LANES; i++) sums[i] = vec_of(0);
        UNROLL
        for (int64_t i = 0; i < keys; i += together)
            score_keys(m, dtype, key + (int)i, together, first, rows, sums + i * rows);
        float totals[LANES];
        vec_store(totals, vec_sums(sums));
        UNROLL
        for (int64_t i = 0; i < keys; i++)
            memcpy(tile_at(m, key + i, first), totals + i * rows, sizeof(float) * rows);
    }
}

/* rows[row] = keep[row] * rows[row] + the sum of tile[key][row] * keys[key], for some columns. */
INLINE void sum_strip(const thin_product *m, ak_dtype dtype, const float *keep, int first, int rows,
                      int column, int vectors) {
    const int64_t step = LANES * (int64_t)dtype_bytes(dtype), start = column / LANES * step;
    const row_list own = {m->keys.starts, m->keys.shift + start};
    const row_list next = {m->next.starts, m->next.shift + start};
    const int64_t last =
        min_i64((vectors - 1) * step, last_vector(m->width) * (int64_t)dtype_bytes(dtype) - start);
    vec sums[THIN_SUMS];
    UNROLL
    for (int i = 0; i < rows * vectors; i++) sums[i] = vec_of(0);
    int64_t key = 0;
    do {
        const float *weights = tile_at(m, key, first);
        UNROLL
        for (int64_t i = 0; i < vectors; i++) {
            const vec v = load_elements(
                own.starts[key] + own.shift + (i + 1 < vectors ? i * step : last), dtype);
            if (i * step % CACHE_LINE == 0) prefetch_line(next.starts[key] + next.shift + i * step);
            UNROLL
            for (int j = 0; j < rows; j++)
                sums[i * rows + j] = vec_fma(vec_of(weights[j]), v, sums[i * rows + j]);
        }
    } while (++key < m->key_count);
    UNROLL
    for (int64_t j = 0; j < rows; j++) {
        float *row = row_of(m->rows, first + j) + column;
        UNROLL
        for (int64_t i = 0; i < vectors; i++)
            vec_store(row + i * LANES, vec_fma(vec_load(row + i * LANES), vec_of(keep[first + j]),
                                               sums[i * rows + j]));
    }
}

INLINE void sum_rows(const thin_product *m, ak_dtype dtype, const float *keep, int first,
                     int rows) {
    const int most = min_int(THIN_SUMS / (rows == 3 ? 4 : rows), 8);
    int column = 0;
    UNROLL
    for (int vectors = most; vectors > 0; vectors /= 2) {
        for (; m->width - column > (vectors - 1) * LANES; column += vectors * LANES)
            sum_strip(m, dtype, keep, first, rows, column, vectors);
    }
}

/* Sums values if there is a `keep`, and otherwise scores keys. */
INLINE void multiply_thin_as(const thin_product *given, ak_dtype dtype, const float *keep) {
    const thin_product m = *given; /* which the stores cannot then change */
    int first = 0;
    UNROLL
    for (int rows = 4; rows > 0; rows--) {
        for (; m.row_count - first >= rows; first += rows) {
            if (keep)
                sum_rows(&m, dtype, keep, first, rows);
            else
                score_rows(&m, dtype, first, rows);
        }
    }
}

INLINE void multiply_thin(const thin_product *m, const float *keep) {
    switch (m->dtype) {
    case AK_F16: multiply_thin_as(m, AK_F16, keep); break;
    case AK_BF16: multiply_thin_as(m, AK_BF16, keep); break;
    default: multiply_thin_as(m, AK_F32, keep);
    }
}

static __attribute__((noinline)) void score_thin(const thin_product *m) { multiply_thin(m, NULL); }

static __attribute__((noinline, nonnull)) void sum_thin(const thin_product *m, const float *keep) {
    multiply_thin(m, keep);
}
