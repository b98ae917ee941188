/* Q K^T for chunked K, FasterTransformer's layout, in place. There the same 16-byte chunk of all
 * keys lies together, so the streams are four chunks, and a bundle's row is one chunk of PIECE_KEYS
 * keys. A vector holds that chunk of a few keys, and meets that of a query, repeated.
 *
 * A bundle's sums stay in registers. Each four are then folded into one vector of terms,
 * which waits in the L1 cache for the next four chunks. The last chunks store the scores, so no
 * separate pass leaves memory idle. Taking all chunks of a piece at once would need no terms, but
 * reads 32 streams: from memory, that is slower on Zen 5. */
#pragma once

#include "cpu/attention/kv_source.h"
#include "cpu/decode/gemv.h"
#include "cpu/decode/splits.h"

INLINE int chunk_size(ak_dtype dtype) {
    return dtype == AK_F32 ? VECTOR_BYTES / 4 : VECTOR_BYTES / 2;
}

/* Whether a vector can hold whole chunks of neighbouring keys. Keys across a ring's end are
 * gathered, and summed in another order, so a ring's size would change their bits. */
INLINE bool has_chunked_gemv(const attention_problem *p) {
    return p->cache.k_chunk_stride && chunk_size(p->k.dtype) <= LANES &&
           p->k.column_stride == dtype_bytes(p->k.dtype) && p->k.row_stride == VECTOR_BYTES &&
           !(p->deterministic && p->cache.ring.value);
}

INLINE bool is_whole_pieces(const attention_problem *p, range keys) {
    bool whole = has_chunked_gemv(p);
    for (; whole && !is_empty(keys); keys.begin += PIECE_KEYS)
        whole = keys_in_page(&p->cache, keys) >= PIECE_KEYS;
    return whole;
}

/* Whether the products are bf16 dot products, which leave a chunk in four lanes. */
INLINE bool has_paired_chunks(ak_dtype dtype) { return BF16_DOTS && dtype == AK_BF16; }

INLINE int chunk_lanes(ak_dtype dtype) { return has_paired_chunks(dtype) ? 4 : chunk_size(dtype); }

/* A vector for each chunk, and zeros up to a multiple of STREAMS. */
INLINE void repeat_chunks(float *to, const float *query, int width, ak_dtype dtype) {
    const int chunks = width / chunk_size(dtype), bytes = chunk_lanes(dtype) * (int)sizeof(float);
    const bool paired = has_paired_chunks(dtype);
    uint16_t narrow[AK_MAX_HEAD_SIZE];
    for (int i = 0; paired && i < width; i += LANES)
        store_elements(narrow + i, AK_BF16, vec_load(query + i));
    const char *from = paired ? (const char *)narrow : (const char *)query;
    for (int i = 0; i < chunks; i++, from += bytes, to += LANES) {
        UNROLL
        for (int lane = 0; lane < LANES; lane += 4)
            memcpy(to + lane, from + (lane * sizeof(float) & (bytes - 1)), sizeof(quad));
    }
    memset(to, 0, sizeof(vec) * (-chunks & (STREAMS - 1)));
}

/* Adds one KV head's bundles to the list. A bundle's tile is its chunks of the repeated queries. */
static void list_pieces(bundle_list *list, const kv_tensor *k, row_list keys, int count,
                        float *repeated_q, matrix terms) {
    const int64_t chunks = k->width / chunk_size(k->rows->dtype);
    bundle *to = list->bundles + list->count;
    for (int64_t first = 0; first < chunks; first += STREAMS) {
        for (int key = 0; key < count; key += PIECE_KEYS, to++) {
            to->tile = repeated_q + first * LANES;
            to->x = terms.data + (int64_t)key * chunk_lanes(k->rows->dtype);
            for (int i = 0; i < STREAMS; i++)
                to->rows[i] = first + i < chunks
                                  ? keys.starts[key] + keys.shift + (first + i) * k->chunk_stride
                                  : zero_row;
        }
    }
    list->count = (int)(to - list->bundles);
}

#define PIECE_ROWS 4 /* the most in a pass: their scores fill a quad */
#define MOST_PIECE_VECTORS 4

/* Bundles that several passes take in turn. With more, memory idles during the later passes. */
#define BATCH_PIECES 4

/* Each pass has its own row of terms. */
INLINE int piece_passes(int rows) { return (rows + PIECE_ROWS - 1) / PIECE_ROWS; }

/* Bundles with the same chunks of consecutive pieces. */
typedef struct {
    const bundle *bundles, *later;
    int count;
    bool is_first, is_last; /* whether they have the keys' first chunks, or their last */
    matrix tile;            /* from their first key on */
    int64_t terms_pitch;    /* from one pass's terms to the next's */
    float scale;
} piece_run;

/* sums[v][j] += vector v of `keys` from `byte` on * that of query j */
INLINE void chunk_products(vec sums[][PIECE_ROWS], const char *keys, const char *later,
                           int64_t byte, int vectors, ak_dtype dtype, const float *queries,
                           int rows) {
    const bool paired = has_paired_chunks(dtype);
    vec k[MOST_PIECE_VECTORS];
    UNROLL
    for (int v = 0; v < vectors; v++, byte += (int64_t)LANES / chunk_lanes(dtype) * VECTOR_BYTES) {
        if (byte % CACHE_LINE == 0) prefetch_soon(later + byte);
        k[v] = in_register(paired ? vec_load(keys + byte) : load_elements(keys + byte, dtype));
    }
    UNROLL
    for (int64_t j = 0; j < rows; j++) {
        const vec q = in_register(vec_load(queries + j * QUERY_PITCH));
        UNROLL
        for (int v = 0; v < vectors; v++)
            sums[v][j] = paired ? vec_dot_pairs((uvec)k[v], (uvec)q, sums[v][j])
                                : vec_fma(k[v], q, sums[v][j]);
    }
}

/* A vector of terms takes four sums: of one vector of keys, or with few rows of several. */
INLINE int folded_vectors(int rows) { return PIECE_ROWS / rows; }

/* Lane v * rows + j of each quad is the sum of that quad in sums[v][j]. Every row count adds in the
 * same order, so a row's bits do not depend on the others. */
INLINE vec fold_sums(vec sums[][PIECE_ROWS], int rows) {
    vec x[4];
    UNROLL
    for (int i = 0; i < 4; i++) x[i] = sums[i / rows % folded_vectors(rows)][i % rows];
    return vec_quad_sums(vec_quad_sums(x[0], x[1]), vec_quad_sums(x[2], x[3]));
}

/* tile[key][j] = scale * the sum of that key's terms for row j */
INLINE void store_terms(matrix tile, vec terms, int lanes, int rows, float scale) {
    const union {
        vec whole;
        quad parts[LANES / 4];
    } x = {terms};
    UNROLL
    for (int64_t i = 0; i < LANES / lanes; i++) {
        const quad totals = (lanes == 4 ? x.parts[i] : x.parts[2 * i] + x.parts[2 * i + 1]) * scale;
        UNROLL
        for (int64_t v = 0; v < folded_vectors(rows); v++)
            store_lanes(row_of(tile, v * LANES / lanes + i), totals, v * rows, rows);
    }
}

/* One bundle, for `rows` rows from `first` on. */
INLINE void multiply_piece(const piece_run *run, int64_t index, ak_dtype dtype, int first,
                           int rows) {
    const bundle b = run->bundles[index], later = run->later[index];
    const int lanes = chunk_lanes(dtype), vectors = rows <= 2 ? MOST_PIECE_VECTORS : REGISTERS / 8;
    const float *queries = b.tile + (int64_t)first * QUERY_PITCH;
    const matrix tile = lanes_from(rows_from(run->tile, index * PIECE_KEYS), first);
    float *at = b.x + first / PIECE_ROWS * run->terms_pitch;
    UNROLL
    for (int64_t key = 0; key < PIECE_KEYS; key += vectors * LANES / lanes) {
        vec sums[MOST_PIECE_VECTORS][PIECE_ROWS];
        UNROLL
        for (int i = 0; i < vectors * rows; i++) sums[i / rows][i % rows] = vec_of(0);
        UNROLL
        for (int64_t i = 0; i < STREAMS; i++)
            chunk_products(sums, b.rows[i], later.rows[i], key * VECTOR_BYTES, vectors, dtype,
                           queries + i * LANES, rows);
        UNROLL
        for (int v = 0; v < vectors; v += folded_vectors(rows), at += LANES) {
            vec terms = fold_sums(sums + v, rows);
            if (!run->is_first) terms += vec_load(at);
            if (run->is_last)
                store_terms(rows_from(tile, key + v * LANES / lanes), terms, lanes, rows,
                            run->scale);
            else
                vec_store(at, terms);
        }
    }
}

INLINE void piece_pass(const piece_run *given, ak_dtype dtype, int first, int rows) {
    if (chunk_size(dtype) > LANES) return; /* has_chunked_gemv leaves these out */

    const piece_run run = *given; /* a copy, which the stores cannot alias */
    for (int index = 0; index < run.count; index++) multiply_piece(&run, index, dtype, first, rows);
}

/* Each pass is a function of its own, as in gemv.h. */
#define EACH_PIECE_ROW_COUNT(X, dtype) X(dtype, 1) X(dtype, 2) X(dtype, 3) X(dtype, 4)
#define EACH_PIECE_PASS(X)                                                                         \
    EACH_PIECE_ROW_COUNT(X, AK_F32) EACH_PIECE_ROW_COUNT(X, AK_F16) EACH_PIECE_ROW_COUNT(X, AK_BF16)
#define DEFINE_PIECE_PASS(dtype, rows)                                                             \
    static void piece_##dtype##_##rows(const piece_run *run, int first) {                          \
        piece_pass(run, dtype, first, rows);                                                       \
    }
#define LIST_PIECE_PASS(dtype, rows) [dtype][rows] = piece_##dtype##_##rows,
EACH_PIECE_PASS(DEFINE_PIECE_PASS)

/* The scores of one KV head's rows, for `count` keys. */
static void gemv_qk_chunked(const gemv_args *m, matrix tile, matrix terms, int count) {
    static void (*const pass[][PIECE_ROWS + 1])(const piece_run *,
                                                int) = {EACH_PIECE_PASS(LIST_PIECE_PASS)};
    const int pieces = count / PIECE_KEYS;
    const int batch = m->rows <= PIECE_ROWS ? pieces : BATCH_PIECES;
    piece_run run = {m->bundles, m->later, .terms_pitch = terms.pitch, .scale = m->scale};
    for (int done = 0; done < m->count; done += pieces) {
        run.is_first = done == 0;
        run.is_last = done + pieces == m->count;
        for (int piece = 0; piece < pieces; piece += batch) {
            run.count = min_int(batch, pieces - piece);
            run.tile = rows_from(tile, (int64_t)piece * PIECE_KEYS);
            for (int first = 0; first < m->rows; first += PIECE_ROWS)
                pass[m->dtype][min_int(m->rows - first, PIECE_ROWS)](&run, first);
            run.bundles += run.count;
            run.later += run.count;
        }
    }
}
