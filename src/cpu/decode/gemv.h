/* The GEMV microkernels: the two products of a few query rows with a KV block. They read the
 * cache in place, in its own dtype, and prefetch later keys as they go. */
#pragma once

#include "cpu/attention/kv_source.h"
#include "cpu/attention/schedule.h"
#include "cpu/decode/read_ahead.h"

#define GEMV_ROWS 6     /* that share each load of the cache */
#define MOST_TOGETHER 8 /* vectors of the cache that meet those rows at a time */

#define MOST_SUMS 12

/* A constant, so that one register finds every query. It has room for repeat_chunks. */
#define QUERY_PITCH (AK_MAX_HEAD_SIZE * LANES / 4 + 16)

/* The condition of an inner loop. Left to guess its count, GCC spills the loop's registers. */
#define GOES_ON(condition) __builtin_expect_with_probability(condition, 1, 0.99)

typedef struct {
    matrix rows; /* queries or sums, in whole vectors that match the keys': see last_vector */
    float *tile; /* a row of PANEL for each key, with a column for each of those rows */
    int row_count, key_count, width; /* none is 0 */
    row_list keys;                   /* up to a multiple of MOST_TOGETHER */
    ak_dtype dtype;
    int64_t chunk_stride; /* of chunked K, or 0 */
    float scale;          /* of Q K^T */
    const float *rescale; /* for P V, a factor for each row of sums; NULL for Q K^T */
    read_ahead *ahead;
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

/* Enough sums to hide the FMAs' latency, and few enough for 16 registers. */
INLINE int vectors_together(int rows) { return rows == 1 ? 8 : rows == 2 ? 4 : 2; }

/* Row j's factor in an outer product: a vector of a query, or one weight. */
INLINE vec factor_of(const float *x, int64_t j, bool weights) {
    return in_register(weights ? vec_of(x[j]) : vec_load(x + j * QUERY_PITCH));
}

/* sums[i * rows + j] += the vector at cache[i] * row j's factor. The shorter side is held in
 * registers while the other passes by. */
INLINE void outer_product(vec *sums, const char *const *cache, int vectors, ak_dtype dtype,
                          const float *x, int rows, bool weights) {
    vec held[GEMV_ROWS];
    const bool by_rows = vectors < rows;
    const int shorter = min_int(vectors, rows), longer = max_int(vectors, rows);
    UNROLL
    for (int a = 0; a < shorter; a++)
        held[a] = by_rows ? in_register(load_elements(cache[a], dtype)) : factor_of(x, a, weights);
    UNROLL
    for (int b = 0; b < longer; b++) {
        const vec passing =
            by_rows ? factor_of(x, b, weights) : in_register(load_elements(cache[b], dtype));
        UNROLL
        for (int a = 0; a < shorter; a++) {
            vec *sum = by_rows ? &sums[a * rows + b] : &sums[b * rows + a];
            *sum = vec_fma(held[a], passing, *sum);
        }
    }
}

INLINE void qk_step(vec *sums, const char *const *starts, int keys, int64_t byte, ak_dtype dtype,
                    const float *queries, int rows) {
    const char *cache[MOST_TOGETHER];
    UNROLL
    for (int i = 0; i < keys; i++) cache[i] = starts[i] + byte;
    outer_product(sums, cache, keys, dtype, queries, rows, false);
}

/* tile[i][j] = scale * the sum of the lanes of sums[i * rows + j], four sums at a time. */
INLINE void store_scores(float *tile, const vec *sums, int keys, int rows, float scale) {
    UNROLL
    for (int first = 0; first < rows; first += 4) {
        const int width = min_int(rows - first, 4), together = 4 / width;
        UNROLL
        for (int key = 0; key < keys; key += together) {
            const int count = min_int(together, keys - key);
            vec x[4];
            UNROLL
            for (int i = 0; i < 4; i++)
                x[i] = sums[(key + i / width % count) * rows + first + i % width];
            const quad totals = vec_four_sums(x) * scale;
            UNROLL
            for (int64_t i = 0; i < count; i++)
                memcpy(tile + (key + i) * PANEL + first, (const float *)&totals + i * width,
                       sizeof(float) * width);
        }
    }
}

/* tile[key][row] = scale * keys[key] . rows[row], for `rows` rows from `first` on. */
INLINE void qk_pass(const gemv_args *m, ak_dtype dtype, int first, int rows) {
    const int keys = vectors_together(rows);
    const float *queries = row_of(m->rows, first);
    read_ahead ahead = *m->ahead;
    for (int key = 0; key < m->key_count; key += keys) {
        const char *starts[MOST_TOGETHER];
        UNROLL
        for (int i = 0; i < keys; i++) starts[i] = m->keys.starts[key + i] + m->keys.shift;
        vec sums[MOST_SUMS];
        UNROLL
        for (int i = 0; i < keys * rows; i++) sums[i] = vec_of(0);
        const int64_t last = last_slot(m->width), bytes = dtype_bytes(dtype);
        keep_reading(&ahead, keys, dtype);
        qk_step(sums, starts, keys, last_vector(m->width) * bytes, dtype, queries + last, rows);
        for (int64_t column = 0; GOES_ON(column < last); column += LANES) {
            keep_reading(&ahead, keys, dtype);
            qk_step(sums, starts, keys, column * bytes, dtype, queries + column, rows);
        }
        store_scores(m->tile + (int64_t)key * PANEL + first, sums, keys, rows, m->scale);
    }
    m->ahead->at = ahead.at;
}

/* The keys of chunked K whose chunks share a vector, or 0 if a chunk is longer than that. */
INLINE int keys_in_vector(ak_dtype dtype) { return LANES * dtype_bytes(dtype) / VECTOR_BYTES; }

/* Lays a query out to match those vectors. */
INLINE void repeat_chunks(float *to, const float *query, int width, ak_dtype dtype) {
    const int chunk = VECTOR_BYTES / dtype_bytes(dtype);
    for (int column = 0; column < width; column += chunk)
        for (int lane = 0; lane < LANES; lane++) *to++ = query[column + (lane & (chunk - 1))];
}

/* qk_pass for chunked K, whose keys must be neighbours in memory and fill the last microtile. */
INLINE void chunked_qk_pass(const gemv_args *m, ak_dtype dtype, int first, int rows) {
    const int each = keys_in_vector(dtype), chunk = VECTOR_BYTES / dtype_bytes(dtype);
    const int vectors = vectors_together(rows), count = vectors * rows;
    const float *queries = row_of(m->rows, first),
                *end = queries + m->width / chunk * (int64_t)LANES;
    const int64_t stride = m->chunk_stride;
    read_ahead ahead = *m->ahead;
    for (int key = 0; each && key < m->key_count; key += vectors * each) {
        vec sums[MOST_SUMS + LANES];
        UNROLL
        for (int i = 0; i < vectors_for(count) * LANES; i++) sums[i] = vec_of(0);
        const char *from = m->keys.starts[key] + m->keys.shift;
        for (const float *q = queries; GOES_ON(q < end); q += LANES, from += stride) {
            const char *starts[MOST_TOGETHER];
            UNROLL
            for (int64_t i = 0; i < vectors; i++) starts[i] = from + i * each * VECTOR_BYTES;
            keep_reading(&ahead, vectors, dtype);
            qk_step(sums, starts, vectors, 0, dtype, q, rows);
        }
        float totals[LANES / 4][MOST_SUMS + LANES]; /* for each key of a vector */
        UNROLL
        for (int i = 0; i < count; i += LANES) {
            vec_transpose(sums + i);
            UNROLL
            for (int k = 0; k < each; k++) {
                vec *terms = sums + i + (int64_t)k * chunk;
                UNROLL
                for (int c = chunk - 1; c > 0; c--) terms[(c - 1) / 2] += terms[c];
                vec_store(totals[k] + i, terms[0] * m->scale);
            }
        }
        UNROLL
        for (int64_t i = 0; i < vectors; i++) {
            UNROLL
            for (int64_t k = 0; k < each; k++)
                memcpy(m->tile + (key + i * each + k) * PANEL + first, totals[k] + i * rows,
                       sizeof(float) * rows);
        }
    }
    m->ahead->at = ahead.at;
}

INLINE void pv_step(vec *sums, const char *start, int vectors, ak_dtype dtype, const float *weights,
                    int rows) {
    const char *cache[MOST_TOGETHER];
    UNROLL
    for (int64_t i = 0; i < vectors; i++) cache[i] = start + i * LANES * dtype_bytes(dtype);
    outer_product(sums, cache, vectors, dtype, weights, rows, true);
}

/* `vectors` vectors of the keys from `column` on, into those of the sums from `slot` on. */
INLINE void pv_columns(const gemv_args *m, ak_dtype dtype, int first, int rows, int64_t column,
                       int slot, int vectors) {
    const int64_t bytes = dtype_bytes(dtype), shift = m->keys.shift + column * bytes;
    const char *const *starts = m->keys.starts, *const *end = starts + m->key_count;
    const float *weights = m->tile + first;
    read_ahead ahead = *m->ahead;
    vec sums[MOST_SUMS];
    UNROLL
    for (int i = 0; i < rows * vectors; i++) sums[i] = vec_of(0);
    do {
        keep_reading(&ahead, vectors, dtype);
        pv_step(sums, *starts + shift, vectors, dtype, weights, rows);
        weights += PANEL;
    } while (GOES_ON(++starts < end));
    m->ahead->at = ahead.at;
    float *row = row_of(m->rows, first) + slot;
    const int64_t pitch = m->rows.pitch;
    const float *rescale = m->rescale + first;
    UNROLL
    for (int j = 0; j < rows; j++, row += pitch) {
        const vec factor = vec_of(rescale[j]);
        UNROLL
        for (int64_t i = 0; i < vectors; i++)
            vec_store(row + i * LANES,
                      vec_fma(vec_load(row + i * LANES), factor, sums[i * rows + j]));
    }
}

/* rows[row] = rescale[row] * rows[row] + the sum of tile[key][row] * keys[key] */
INLINE void pv_pass(const gemv_args *m, ak_dtype dtype, int first, int rows) {
    int slot = 0;
    const int most = vectors_together(rows);
    for (; m->width - slot >= most * LANES; slot += most * LANES)
        pv_columns(m, dtype, first, rows, slot, slot, most);
    for (; most > 2 && m->width - slot >= 2 * LANES; slot += 2 * LANES)
        pv_columns(m, dtype, first, rows, slot, slot, 2);
    for (; slot < m->width; slot += LANES)
        pv_columns(m, dtype, first, rows, min_int(slot, last_vector(m->width)), slot, 1);
}

/* Each pass is a function of its own. In one large function, GCC spills inside the inner loops. */
#define EACH_ROW_COUNT(X, dtype)                                                                   \
    X(dtype, 1) X(dtype, 2) X(dtype, 3) X(dtype, 4) X(dtype, 5) X(dtype, 6)
#define EACH_PASS(X)                                                                               \
    EACH_ROW_COUNT(X, AK_F32)                                                                      \
    EACH_ROW_COUNT(X, AK_F16) EACH_ROW_COUNT(X, AK_BF16) EACH_ROW_COUNT(X, AK_I8)
#define DEFINE_PASS(dtype, rows)                                                                   \
    static void gemv_##dtype##_##rows(const gemv_args *m, int first) {                             \
        if (m->rescale)                                                                            \
            pv_pass(m, dtype, first, rows);                                                        \
        else if (dtype != AK_I8 && m->chunk_stride)                                                \
            chunked_qk_pass(m, dtype, first, rows);                                                \
        else                                                                                       \
            qk_pass(m, dtype, first, rows);                                                        \
    }
#define LIST_PASS(dtype, rows) [dtype][rows] = gemv_##dtype##_##rows,
EACH_PASS(DEFINE_PASS)

INLINE int count_passes(int rows) { return (rows + GEMV_ROWS - 1) / GEMV_ROWS; }

INLINE void gemv(const gemv_args *m) {
    static void (*const pass[][GEMV_ROWS + 1])(const gemv_args *, int) = {EACH_PASS(LIST_PASS)};
    for (int first = 0; first < m->row_count; first += GEMV_ROWS)
        pass[m->dtype][min_int(m->row_count - first, GEMV_ROWS)](m, first);
}
