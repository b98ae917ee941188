/* The GEMV microkernels: the two products of a few query rows with a KV block. They read the
 * cache in place, in its own dtype, and for each cache line that they read they prefetch one for
 * the next product. */
#pragma once

#include "cpu/attention/kv_source.h"
#include "cpu/attention/schedule.h"
#include "cpu/lib/prefetch.h"

#define GEMV_BLOCK 32                              /* keys */
#define GEMV_SUMS (MR * NR_VECTORS >= 16 ? 16 : 8) /* vectors that registers hold */

typedef struct {
    matrix rows; /* queries or sums, in whole vectors that match the keys': see last_vector */
    float *tile; /* a row of PANEL for each key, with a column for each of those rows */
    int row_count, key_count, width; /* none is 0 */
    row_list keys, next;             /* this product's and the next's, up to a multiple of LANES */
    ak_dtype dtype;
} gemv_args;

/* The column of a key's last vector. It ends with the key, and so may overlap the one before. */
INLINE int last_vector(int width) { return max_int(width - LANES, 0); }

/* Where a key's last vector has its match in a row of queries or sums. */
INLINE int last_slot(int width) { return (width - 1) / LANES * LANES; }

/* Lays a query out to match the keys' vectors. Zeros make the overlap count only once. */
INLINE void fit_to_keys(float *row, int width) {
    const int overlap = last_slot(width) - last_vector(width);
    vec last = vec_load(row + last_vector(width));
    for (int lane = 0; lane < overlap; lane++) last[lane] = 0;
    vec_store(row + last_slot(width), last);
}

/* Makes a row of sums contiguous again. */
INLINE void close_overlap(float *row, int width) {
    vec_store(row + last_vector(width), vec_load(row + last_slot(width)));
}

INLINE float *tile_at(const gemv_args *m, int64_t key, int row) {
    return m->tile + key * PANEL + row;
}

/* sums[i * rows + j] = keys[key + i] . rows[first + j] */
INLINE void qk_keys(const gemv_args *m, ak_dtype dtype, int key, int keys, int first, int rows,
                    vec *sums) {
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
INLINE void qk_rows(const gemv_args *m, ak_dtype dtype, int first, int rows) {
    const int keys = LANES / (rows == 3 ? 4 : rows), together = min_int(keys, 4);
    for (int key = 0; key < m->key_count; key += keys) {
        vec sums[LANES];
        UNROLL
        for (int i = 0; i < LANES; i++) sums[i] = vec_of(0);
        UNROLL
        for (int64_t i = 0; i < keys; i += together)
            qk_keys(m, dtype, key + (int)i, together, first, rows, sums + i * rows);
        float totals[LANES];
        vec_store(totals, vec_sums(sums));
        UNROLL
        for (int64_t i = 0; i < keys; i++)
            memcpy(tile_at(m, key + i, first), totals + i * rows, sizeof(float) * rows);
    }
}

/* rows[row] = rescale[row] * rows[row] + the sum of tile[key][row] * keys[key], for `vectors`
 * vectors from `column` on. */
INLINE void pv_columns(const gemv_args *m, ak_dtype dtype, const float *rescale, int first,
                       int rows, int column, int vectors) {
    const int64_t step = LANES * (int64_t)dtype_bytes(dtype), start = column / LANES * step;
    const row_list own = {m->keys.starts, m->keys.shift + start};
    const row_list next = {m->next.starts, m->next.shift + start};
    const int64_t last =
        min_i64((vectors - 1) * step, last_vector(m->width) * (int64_t)dtype_bytes(dtype) - start);
    vec sums[GEMV_SUMS];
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
            vec_store(row + i * LANES, vec_fma(vec_load(row + i * LANES),
                                               vec_of(rescale[first + j]), sums[i * rows + j]));
    }
}

INLINE void pv_rows(const gemv_args *m, ak_dtype dtype, const float *rescale, int first, int rows) {
    const int most = min_int(GEMV_SUMS / (rows == 3 ? 4 : rows), 8);
    int column = 0;
    UNROLL
    for (int vectors = most; vectors > 0; vectors /= 2) {
        for (; m->width - column > (vectors - 1) * LANES; column += vectors * LANES)
            pv_columns(m, dtype, rescale, first, rows, column, vectors);
    }
}

/* P V if there is a `rescale`, and otherwise Q K^T. */
INLINE void gemv_as(const gemv_args *given, ak_dtype dtype, const float *rescale) {
    const gemv_args m = *given; /* a copy, which the stores cannot alias */
    int first = 0;
    UNROLL
    for (int rows = 4; rows > 0; rows--) {
        for (; m.row_count - first >= rows; first += rows) {
            if (rescale)
                pv_rows(&m, dtype, rescale, first, rows);
            else
                qk_rows(&m, dtype, first, rows);
        }
    }
}

INLINE void gemv(const gemv_args *m, const float *rescale) {
    switch (m->dtype) {
    case AK_F16: gemv_as(m, AK_F16, rescale); break;
    case AK_BF16: gemv_as(m, AK_BF16, rescale); break;
    default: gemv_as(m, AK_F32, rescale);
    }
}

static __attribute__((noinline)) void gemv_qk(const gemv_args *m) { gemv(m, NULL); }

static __attribute__((noinline, nonnull)) void gemv_pv(const gemv_args *m, const float *rescale) {
    gemv(m, rescale);
}
