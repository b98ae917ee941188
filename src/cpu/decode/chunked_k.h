/* The Q K^T GEMV for chunked K, FasterTransformer's layout, in place. A vector holds one 16-byte
 * chunk of a few neighbouring keys, so it meets that chunk of the query, repeated. Only for
 * 16-bit keys: fp32 ones wait for memory either way, and are a little quicker gathered first. */
#pragma once

#include "cpu/decode/gemv.h"

#define CHUNK_HALVES (VECTOR_BYTES / 2)

/* Whether the keys are a whole block, of 16 bits, and neighbours in memory. */
INLINE bool suits_chunked_gemv(const gemv_args *m) {
    bool together = m->key_count == GEMV_BLOCK && m->dtype != AK_F32 && CHUNK_HALVES <= LANES;
    for (int64_t i = 1; i < GEMV_BLOCK; i++)
        together &= m->keys.starts[i] - m->keys.starts[0] == i * VECTOR_BYTES;
    return together;
}

INLINE vec repeated(const float *x, int count) {
    vec all;
    UNROLL
    for (int i = 0; i < LANES; i++) all[i] = x[i % count];
    return all;
}

/* `vectors` vectors of keys from `key` on, against `rows` rows from `first` on. */
INLINE void chunked_qk_keys(const gemv_args *m, ak_dtype dtype, int64_t chunk_stride, int key,
                            int vectors, int first, int rows) {
    const int width = CHUNK_HALVES, keys = vectors * LANES / width;
    const int64_t step = LANES * (int64_t)dtype_bytes(dtype);
    const char *chunk = m->keys.starts[key] + m->keys.shift;
    vec sums[GEMV_SUMS];
    UNROLL
    for (int i = 0; i < rows * vectors; i++) sums[i] = vec_of(0);
    /* Over the whole head, the loop prefetches one row of the next product for each key. */
    int next_key = key, next_byte = 0;
    for (int column = 0; column < m->width; column += width, chunk += chunk_stride) {
        for (int byte = 0; byte < keys * VECTOR_BYTES && first == 0 && next_key < key + keys;
             byte += CACHE_LINE) {
            prefetch_line(m->next.starts[next_key] + m->next.shift + next_byte);
            next_byte += CACHE_LINE;
            if (next_byte >= m->width * dtype_bytes(dtype)) next_key++, next_byte = 0;
        }
        const int overlap = last_slot(m->width) - last_vector(m->width);
        const int slot = column < last_slot(m->width) ? column : column + overlap;
        vec q[4];
        UNROLL
        for (int j = 0; j < rows; j++) q[j] = repeated(row_of(m->rows, first + j) + slot, width);
        UNROLL
        for (int64_t i = 0; i < vectors; i++) {
            const vec k = load_elements(chunk + i * step, dtype);
            UNROLL
            for (int j = 0; j < rows; j++)
                sums[j * vectors + i] = vec_fma(q[j], k, sums[j * vectors + i]);
        }
    }
    float terms[GEMV_SUMS * LANES];
    UNROLL
    for (int64_t i = 0; i < (int64_t)rows * vectors; i++) vec_store(terms + i * LANES, sums[i]);
    const float *term = terms;
    for (int j = 0; j < rows; j++) {
        for (int i = 0; i < keys; i++, term += width) {
            float score = 0;
            UNROLL
            for (int c = 0; c < width; c++) score += term[c];
            *tile_at(m, key + i, first + j) = score;
        }
    }
}

/* Takes `rows` rows at a time from `first` on, and returns the first of those left. */
INLINE int chunked_qk_rows(const gemv_args *m, ak_dtype dtype, int64_t chunk_stride, int first,
                           int rows) {
    const int vectors = min_int(GEMV_SUMS / rows, 8), keys = vectors * LANES / CHUNK_HALVES;
    for (; m->row_count - first >= rows; first += rows)
        for (int key = 0; key < GEMV_BLOCK; key += keys)
            chunked_qk_keys(m, dtype, chunk_stride, key, vectors, first, rows);
    return first;
}

INLINE void gemv_qk_chunked_as(const gemv_args *given, ak_dtype dtype, int64_t chunk_stride) {
    const gemv_args m = *given; /* a copy, which the stores cannot alias */
    if (CHUNK_HALVES > LANES) return;
    chunked_qk_rows(&m, dtype, chunk_stride, chunked_qk_rows(&m, dtype, chunk_stride, 0, 4), 1);
}

/* Only if suits_chunked_gemv. */
static __attribute__((noinline)) void gemv_qk_chunked(const gemv_args *m, int64_t chunk_stride) {
    if (m->dtype == AK_F16)
        gemv_qk_chunked_as(m, AK_F16, chunk_stride);
    else
        gemv_qk_chunked_as(m, AK_BF16, chunk_stride);
}
