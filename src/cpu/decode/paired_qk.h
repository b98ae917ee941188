/* Q K^T of a bf16 cache, by dot-product instructions. Both operands are bf16 already, so none is
 * rounded, though the instructions read a subnormal as 0.
 *
 * With half as many products as gemv.h has, summing each one's lanes would take most of the time.
 * So a vector holds the same 16-byte chunk of several queries, and meets that chunk of a key,
 * repeated. Then only four lanes make a score. */
#pragma once

#include "cpu/attention/kv_source.h"
#include "cpu/decode/gemv.h"

#define CHUNK_ROWS (LANES / 4) /* the queries in a vector */
#define MOST_PAIRED_ROWS (LANES == 4 ? 4 : 8)

/* A row below LANES is read from a padded copy, and so is left to gemv.h. */
INLINE bool has_paired_qk(const kv_tensor *x) {
    return BF16_DOTS && x->rows->dtype == AK_BF16 && x->width % (VECTOR_BYTES / 2) == 0 &&
           x->width >= LANES;
}

/* Moves the floats in q's first row, which is row `row` of a KV head, to their place as bf16.
 * The first of each CHUNK_ROWS rows then holds them all, in a vector for each chunk. */
INLINE void pair_query(matrix q, int row, int width) {
    uint16_t narrow[AK_MAX_HEAD_SIZE];
    for (int i = 0; i < width; i += LANES)
        store_elements(narrow + i, AK_BF16, vec_load(q.data + i));
    const int64_t place = row % CHUNK_ROWS;
    float *to = row_of(q, -place);
    for (int i = 0; i < width; i += VECTOR_BYTES / 2, to += LANES) {
        if (place == 0) vec_store(to, vec_of(0));
        memcpy(to + place * 4, narrow + i, VECTOR_BYTES);
    }
}

/* sums[v][i] += the chunk of key i at `byte` . that chunk of the queries in vector v */
INLINE void paired_chunk(vec sums[][STREAMS], const bundle *b, int64_t byte, const float *queries,
                         int vectors) {
    uvec k[STREAMS];
    UNROLL
    for (int i = 0; i < STREAMS; i++) k[i] = (uvec)in_register(vec_of_chunk(b->rows[i] + byte));
    queries += byte * LANES / VECTOR_BYTES;
    UNROLL
    for (int64_t v = 0; v < vectors; v++) {
        const vec q = in_register(vec_load(queries + v * CHUNK_ROWS * QUERY_PITCH));
        UNROLL
        for (int i = 0; i < STREAMS; i++) sums[v][i] = vec_dot_pairs(k[i], (uvec)q, sums[v][i]);
    }
}

/* tile[i][j] = scale * the sum of query j's four lanes in sums[i] */
INLINE void store_paired_scores(matrix tile, const vec sums[STREAMS], int rows, float scale) {
    const union {
        vec whole;
        quad parts[LANES / 4];
    } scores = {scale * vec_neighbour_sums(vec_neighbour_sums(sums[0], sums[1]),
                                           vec_neighbour_sums(sums[2], sums[3]))};
    UNROLL
    for (int64_t i = 0; i < STREAMS; i++)
        store_lanes(row_of(tile, i), scores.parts[i * CHUNK_ROWS / 4], i * CHUNK_ROWS % 4, rows);
}

INLINE void paired_pass(const gemv_args *given, int64_t first, int rows) {
    const gemv_args m = *given; /* a copy, which the stores cannot alias */
    const int vectors = (rows + CHUNK_ROWS - 1) / CHUNK_ROWS;
    const int64_t bytes = m.width * 2;
    for (int index = 0; index < m.count; index++) {
        const bundle b = m.bundles[index], *later = &m.later[index];
        const float *queries = b.x + first * QUERY_PITCH;
        vec sums[MOST_PAIRED_ROWS / CHUNK_ROWS][STREAMS];
        UNROLL
        for (int i = 0; i < vectors * STREAMS; i++) sums[i / STREAMS][i % STREAMS] = vec_of(0);
        int64_t byte = 0;
        for (; GOES_ON(byte + CACHE_LINE <= bytes); byte += CACHE_LINE) {
            /* A cache line has as many chunks as there are streams. */
            UNROLL
            for (int64_t i = 0; i < STREAMS; i++) {
                prefetch_soon(later->rows[i] + byte);
                paired_chunk(sums, &b, byte + i * VECTOR_BYTES, queries, vectors);
            }
        }
        if (byte < bytes)
            for (int i = 0; i < STREAMS; i++) prefetch_soon(later->rows[i] + byte);
        for (; byte < bytes; byte += VECTOR_BYTES) paired_chunk(sums, &b, byte, queries, vectors);
        UNROLL
        for (int row = 0; row < rows; row += CHUNK_ROWS)
            store_paired_scores((matrix){b.tile + first + row, m.apart}, sums[row / CHUNK_ROWS],
                                min_int(rows - row, CHUNK_ROWS), m.scale);
    }
}

/* Each pass is a function of its own, as in gemv.h. */
#if MOST_PAIRED_ROWS == 4
#define EACH_PAIRED_PASS(X) X(1) X(2) X(3) X(4)
#else
#define EACH_PAIRED_PASS(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8)
#endif
#define DEFINE_PAIRED_PASS(rows)                                                                   \
    static void qk_paired_##rows(const gemv_args *m, int first) { paired_pass(m, first, rows); }
#define LIST_PAIRED_PASS(rows) [rows] = qk_paired_##rows,
EACH_PAIRED_PASS(DEFINE_PAIRED_PASS)

INLINE void gemv_qk_paired(const gemv_args *m) {
    static void (*const pass[])(const gemv_args *, int) = {EACH_PAIRED_PASS(LIST_PAIRED_PASS)};
    for (int first = 0; first < m->rows; first += MOST_PAIRED_ROWS)
        pass[min_int(m->rows - first, MOST_PAIRED_ROWS)](m, first);
}
