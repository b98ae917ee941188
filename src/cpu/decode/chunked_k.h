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

/* A vector for each chunk, and zeros up to a multiple of STREAMS. */
INLINE void repeat_chunks(float *to, const float *query, int width, ak_dtype dtype) {
    const int chunk = chunk_size(dtype);
    for (int column = 0; column < round_up(width, (int64_t)STREAMS * chunk); column += chunk)
        for (int lane = 0; lane < LANES; lane++)
            *to++ = column < width ? query[column + (lane & (chunk - 1))] : 0;
}

/* Adds one KV head's bundles to the list. A bundle's tile is its chunks of the repeated queries. */
static void list_pieces(bundle_list *list, const kv_tensor *k, row_list keys, int count,
                        float *repeated_q, matrix terms) {
    const int64_t chunk = chunk_size(k->rows->dtype), chunks = k->width / chunk;
    bundle *to = list->bundles + list->count;
    for (int64_t first = 0; first < chunks; first += STREAMS) {
        for (int key = 0; key < count; key += PIECE_KEYS, to++) {
            to->tile = repeated_q + first * LANES;
            to->x = terms.data + key * chunk;
            for (int i = 0; i < STREAMS; i++)
                to->rows[i] = first + i < chunks
                                  ? keys.starts[key] + keys.shift + (first + i) * k->chunk_stride
                                  : zero_row;
        }
    }
    list->count = (int)(to - list->bundles);
}

/* The scores of LANES keys. */
INLINE vec sum_terms(const float *terms, int chunk) {
    if (chunk == LANES) {
        vec x[LANES];
        UNROLL
        for (int64_t key = 0; key < LANES; key++) x[key] = vec_load(terms + key * LANES);
        return vec_sums(x);
    }
    float sums[LANES];
    for (int64_t key = 0; key < LANES; key++) {
        sums[key] = terms[key * chunk];
        UNROLL
        for (int i = 1; i < chunk; i++) sums[key] += terms[key * chunk + i];
    }
    return vec_load(sums);
}

INLINE void chunked_qk_as(gemv_args m, ak_dtype dtype, matrix tile, matrix terms, int count) {
    m.width = (int64_t)PIECE_KEYS * chunk_size(dtype);
    m.sums_pitch = terms.pitch;
    for (int row = 0; row < m.rows; row++)
        memset(row_of(terms, row), 0, sizeof(float) * count * chunk_size(dtype));
    pv_as(&m, dtype, true);
    for (int row = 0; row < m.rows; row++) {
        for (int64_t key = 0; key < count; key += LANES) {
            const vec scores =
                sum_terms(row_of(terms, row) + key * chunk_size(dtype), chunk_size(dtype)) *
                m.scale;
            UNROLL
            for (int i = 0; i < LANES; i++) row_of(tile, key + i)[row] = scores[i];
        }
    }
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
