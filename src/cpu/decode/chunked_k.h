/* Q K^T for chunked K, FasterTransformer's layout, in place. There the same 16-byte chunk of all
 * keys lies together, so the streams are four chunks, and a bundle's row is one chunk of PIECE_KEYS
 * keys. That is P V's loop: each row is multiplied by its chunk of the query, repeated, and added
 * to the keys' terms. A score is then the sum of a chunk's worth of terms. */
#pragma once

#include "cpu/attention/kv_source.h"
#include "cpu/decode/gemv.h"
#include "cpu/decode/splits.h"

INLINE int chunk_size(ak_dtype dtype) {
    return dtype == AK_F32 ? VECTOR_BYTES / 4 : VECTOR_BYTES / 2;
}

/* Whether a vector can hold whole chunks of neighbouring keys. */
INLINE bool has_chunked_gemv(const attention_problem *p) {
    return p->cache.k_chunk_stride && chunk_size(p->k.dtype) <= LANES &&
           p->k.column_stride == dtype_bytes(p->k.dtype) && p->k.row_stride == VECTOR_BYTES;
}

INLINE bool is_whole_pieces(const attention_problem *p, range keys) {
    bool whole = has_chunked_gemv(p);
    for (; whole && !is_empty(keys); keys.begin += PIECE_KEYS)
        whole = keys_in_page(&p->cache, keys) >= PIECE_KEYS;
    return whole;
}

/* A vector for each chunk, and zeros up to a multiple of STREAMS. */
INLINE void repeat_chunks(float *to, const float *query, int width, ak_dtype dtype) {
    const int chunk = chunk_size(dtype);
    for (int column = 0; column < round_up(width, (int64_t)STREAMS * chunk); column += chunk)
        for (int lane = 0; lane < LANES; lane++)
            *to++ = column < width ? query[column + (lane & (chunk - 1))] : 0;
}

/* `starts` has each key's row. A bundle's tile is its chunks of the repeated queries. */
static void list_pieces(bundle_list *list, const kv_tensor *k, const char *const *starts, int count,
                        matrix repeated_q, matrix terms) {
    const int64_t chunk = chunk_size(k->rows->dtype), chunks = k->width / chunk;
    bundle *to = list->bundles;
    for (int64_t first = 0; first < chunks; first += STREAMS) {
        for (int key = 0; key < count; key += PIECE_KEYS, to++) {
            *to = (bundle){.tile = repeated_q.data + first * LANES, .x = terms.data + key * chunk};
            for (int i = 0; i < STREAMS; i++)
                to->rows[i] =
                    first + i < chunks ? starts[key] + (first + i) * k->chunk_stride : zero_row;
        }
    }
    *list = (bundle_list){list->bundles, (int)(to - list->bundles), .chunked = true};
}

INLINE void sum_terms(matrix tile, matrix terms, int rows, int count, int chunk, float scale) {
    for (int row = 0; row < rows; row++) {
        for (int key = 0; key < count; key += PIECE_KEYS) {
            const float *term = row_of(terms, row) + (int64_t)key * chunk;
            float scores[PIECE_KEYS];
            for (int i = 0; i < PIECE_KEYS; i++) {
                float sum = term[(int64_t)i * chunk];
                UNROLL
                for (int c = 1; c < chunk; c++) sum += term[i * chunk + c];
                scores[i] = sum * scale;
            }
            for (int i = 0; i < PIECE_KEYS; i++) row_of(tile, key + i)[row] = scores[i];
        }
    }
}

INLINE void chunked_qk_as(gemv_args m, ak_dtype dtype, matrix tile, matrix terms, int count) {
    m.width = (int64_t)PIECE_KEYS * chunk_size(dtype);
    m.sums_pitch = terms.pitch;
    for (int row = 0; row < m.rows; row++)
        memset(row_of(terms, row), 0, sizeof(float) * count * chunk_size(dtype));
    pv_as(&m, dtype, true);
    sum_terms(tile, terms, m.rows, count, chunk_size(dtype), m.scale);
}

/* The scores of one KV head's rows, for `count` keys. */
static __attribute__((noinline)) void gemv_qk_chunked(const gemv_args *m, matrix tile, matrix terms,
                                                      int count) {
    switch (m->dtype) {
    case AK_F16: chunked_qk_as(*m, AK_F16, tile, terms, count); break;
    case AK_BF16: chunked_qk_as(*m, AK_BF16, tile, terms, count); break;
    default: chunked_qk_as(*m, AK_F32, tile, terms, count);
    }
}
