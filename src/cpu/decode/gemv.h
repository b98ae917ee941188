/* The GEMV microkernels: the two products of a KV head's few query rows with a list of bundles.
 * They read the cache in place, in its own dtype, and convert each vector once for several rows. */
#pragma once

#include "cpu/decode/bundles.h"
#include "cpu/lib/packing.h"
#include "cpu/lib/prefetch.h"

/* Q K^T's sums take three quarters of the registers, and keys and a query the rest. */
#define MOST_QK_ROWS 6
#define QK_KEYS (REGISTERS / 8)
#define MOST_QK_SUMS (MOST_QK_ROWS * QK_KEYS)

/* A constant, so that one register finds every query. It has room for chunked K's repeats. */
#define QUERY_PITCH (AK_MAX_HEAD_SIZE * LANES / 4 + 16)

_Static_assert(QUERY_PITCH % 32 == 16, "take_rows gives rows of this width the same pitch");

/* The condition of an inner loop. Left to guess its count, GCC spills the loop's registers. */
#define GOES_ON(condition) __builtin_expect_with_probability(condition, 1, 0.99)

typedef struct {
    const bundle *bundles, *later; /* to read, and to prefetch */
    int count;
    int64_t apart; /* as in bundle_list */
    int64_t width; /* of a bundle's rows: at least a vector */
    ak_dtype dtype;
    int rows;           /* of a KV head */
    float scale;        /* of Q K^T */
    int64_t sums_pitch; /* of P V */
} gemv_args;

/* A row that is not whole vectors has one more, which ends with the row and so overlaps the one
 * before. In queries and sums, its match comes after the whole ones. */
INLINE int64_t whole_columns(int64_t width) { return width / LANES * LANES; }

/* Lays a query out like that. Zeros make the overlap count only once. */
INLINE void open_overlap(float *query, int width) {
    if (width < LANES || width % LANES == 0) return;
    vec last = vec_load(query + width - LANES);
    for (int lane = 0; lane < LANES - width % LANES; lane++) last[lane] = 0;
    vec_store(query + whole_columns(width), last);
}

/* Makes a row of sums contiguous again. */
INLINE void close_overlap(float *sums, int width) {
    if (width > LANES && width % LANES)
        vec_store(sums + width - LANES, vec_load(sums + whole_columns(width)));
}

/* ---- Q K^T: dot products, whose sums stay in registers ---- */

/* Stores `count` lanes of x from `first` on. Three in one piece would pass through the stack. */
INLINE void store_lanes(float *to, quad x, int64_t first, int count) {
    memcpy(to, (const float *)&x + first, sizeof(float) * (count == 3 ? 2 : count));
    if (count == 3) to[2] = x[first + 2];
}

/* tile[i][j] = scale * the sum of the lanes of sums[i * rows + j], four sums at a time. */
INLINE void store_scores(matrix tile, const vec *sums, int keys, int rows, float scale) {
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
                store_lanes(row_of(tile, key + i) + first, totals, i * width, width);
        }
    }
}

/* sums[i * rows + j] += the vector of keys[i] at `column` * that of query j */
INLINE void qk_vectors(vec *sums, const char *const *keys, const char *const *later, int count,
                       int64_t column, ak_dtype dtype, const float *queries, int rows) {
    vec k[STREAMS];
    UNROLL
    for (int i = 0; i < count; i++) {
        prefetch_soon(later[i] + column * dtype_bytes(dtype));
        k[i] = in_register(load_elements(keys[i] + column * dtype_bytes(dtype), dtype));
    }
    UNROLL
    for (int64_t j = 0; j < rows; j++) {
        const vec q = in_register(vec_load(queries + j * QUERY_PITCH));
        UNROLL
        for (int64_t i = 0; i < count; i++)
            sums[i * rows + j] = vec_fma(k[i], q, sums[i * rows + j]);
    }
}

/* tile[key][row] = scale * key . x[row], for `count` streams and `rows` rows from those given on.
 */
INLINE void qk_microtile(const gemv_args *m, int index, ak_dtype dtype, int64_t stream, int count,
                         int64_t row, int rows) {
    const bundle *b = &m->bundles[index];
    const char *const *keys = b->rows + stream, *const *later = m->later[index].rows + stream;
    const float *queries = b->x + row * QUERY_PITCH;
    const int64_t whole = whole_columns(m->width);
    vec sums[MOST_QK_SUMS];
    UNROLL
    for (int i = 0; i < count; i++) {
        UNROLL
        for (int j = 0; j < rows; j++) sums[i * rows + j] = vec_of(0);
    }
    if (__builtin_expect(whole < m->width, 0))
        qk_vectors(sums, keys, later, count, m->width - LANES, dtype, queries + whole, rows);
    int64_t column = 0;
    do qk_vectors(sums, keys, later, count, column, dtype, queries + column, rows);
    while (GOES_ON((column += LANES) < whole));
    store_scores((matrix){b->tile + stream * m->apart + row, m->apart}, sums, count, rows,
                 m->scale);
}

INLINE void qk_pass(const gemv_args *given, ak_dtype dtype, int first, int rows) {
    const gemv_args m = *given; /* a copy, which the stores cannot alias */
    const int keys = rows <= 2 ? STREAMS : QK_KEYS;
    for (int index = 0; index < m.count; index++) {
        UNROLL
        for (int stream = 0; stream < STREAMS; stream += keys)
            qk_microtile(&m, index, dtype, stream, keys, first, rows);
    }
}

/* Each pass is a function of its own. In one large function, GCC spills inside the inner loops. */
#define EACH_ROW_COUNT(X, dtype)                                                                   \
    X(dtype, 1) X(dtype, 2) X(dtype, 3) X(dtype, 4) X(dtype, 5) X(dtype, 6)
#define EACH_PASS(X)                                                                               \
    EACH_ROW_COUNT(X, AK_F32)                                                                      \
    EACH_ROW_COUNT(X, AK_F16) EACH_ROW_COUNT(X, AK_BF16) EACH_ROW_COUNT(X, AK_I8)
#define DEFINE_PASS(dtype, rows)                                                                   \
    static void qk_##dtype##_##rows(const gemv_args *m, int first) {                               \
        qk_pass(m, dtype, first, rows);                                                            \
    }
#define LIST_PASS(dtype, rows) [dtype][rows] = qk_##dtype##_##rows,
EACH_PASS(DEFINE_PASS)

INLINE void gemv_qk(const gemv_args *m) {
    static void (*const pass[][MOST_QK_ROWS + 1])(const gemv_args *, int) = {EACH_PASS(LIST_PASS)};
    for (int first = 0, rows; first < m->rows; first += rows) {
        const int left = m->rows - first; /* a last pass of one row would wait for its loads */
        rows = left == MOST_QK_ROWS + 1 ? left - 2 : min_int(left, MOST_QK_ROWS);
        pass[m->dtype][rows](m, first);
    }
}

/* ---- P V: a bundle's vectors stay in registers, while the rows' sums pass by ---- */

#define HELD_VECTORS (REGISTERS / 8) /* of each stream: they take half of the registers */

/* Adds `vectors` vectors of the bundle's rows from `column` on to each row's sums from `to` on. A
 * row's factor for a stream is one weight, or with `chunked` a vector. */
INLINE void pv_microtile(const gemv_args *m, const bundle *b, const bundle *later, ak_dtype dtype,
                         bool chunked, int64_t column, int64_t to, int vectors) {
    const int64_t bytes = dtype_bytes(dtype), row_step = chunked ? QUERY_PITCH : 1;
    vec held[STREAMS][HELD_VECTORS];
    UNROLL
    for (int i = 0; i < STREAMS; i++) {
        UNROLL
        for (int64_t v = 0; v < vectors; v++) {
            const int64_t byte = (column + v * LANES) * bytes;
            if (v * LANES * bytes % CACHE_LINE == 0) prefetch_soon(later->rows[i] + byte);
            held[i][v] = in_register(load_elements(b->rows[i] + byte, dtype));
        }
    }
    const float *factors = b->tile, *end = factors + m->rows * row_step;
    float *at = b->x + to;
    do {
        vec sums[HELD_VECTORS];
        UNROLL
        for (int64_t v = 0; v < vectors; v++) sums[v] = vec_load(at + v * LANES);
        UNROLL
        for (int64_t i = 0; i < STREAMS; i++) {
            const vec factor = in_register(chunked ? vec_load(factors + i * LANES)
                                                   : vec_of(factors[i * m->apart]));
            UNROLL
            for (int v = 0; v < vectors; v++) sums[v] = vec_fma(held[i][v], factor, sums[v]);
        }
        UNROLL
        for (int64_t v = 0; v < vectors; v++) vec_store(at + v * LANES, sums[v]);
        at += m->sums_pitch;
    } while ((factors += row_step) < end);
}

INLINE void pv_as(const gemv_args *given, ak_dtype dtype, bool chunked) {
    const gemv_args m = *given;
    const int64_t together = (int64_t)HELD_VECTORS * LANES, pair = (int64_t)2 * LANES;
    for (int index = 0; index < m.count; index++) {
        const bundle b = m.bundles[index];
        int64_t column = 0;
        for (; GOES_ON(column + together <= m.width); column += together)
            pv_microtile(&m, &b, &m.later[index], dtype, chunked, column, column, HELD_VECTORS);
        for (; HELD_VECTORS > 2 && column + pair <= m.width; column += pair)
            pv_microtile(&m, &b, &m.later[index], dtype, chunked, column, column, 2);
        for (; column < m.width; column += LANES)
            pv_microtile(&m, &b, &m.later[index], dtype, chunked, min_i64(column, m.width - LANES),
                         column, 1);
    }
}

/* x[row] += the sum of tile[key][row] * key */
static __attribute__((noinline)) void gemv_pv(const gemv_args *m) {
    switch (m->dtype) {
    case AK_I8: pv_as(m, AK_I8, false); break;
    case AK_F16: pv_as(m, AK_F16, false); break;
    case AK_BF16: pv_as(m, AK_BF16, false); break;
    default: pv_as(m, AK_F32, false);
    }
}
