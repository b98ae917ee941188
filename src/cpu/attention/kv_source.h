/* The KV source: finds, packs and stores rows of K and V, which may be dense, paged or in a
 * ring. With a `chunk_stride` they are chunked K, FasterTransformer's layout, in which each key
 * is cut into 16-byte chunks. An 8-bit cache has a scale for each row. */
#pragma once

#include "core/cache.h"
#include "core/cache_scales.h"
#include "core/sequence.h"
#include "cpu/lib/packing.h"

INLINE char *cache_row(const key_map *m, const view *v, int sample, int head, int key) {
    const key_place at = place_key(m, sample, key);
    return view_at(v, at.page, head, at.row, 0);
}

/* How many of these keys, from the first on, are in neighbouring rows. */
INLINE int keys_in_page(const key_map *m, range keys) {
    const int count = keys.end - keys.begin;
    return has_page_ends(m) ? min_int(count, run_length(m) - keys.begin % run_length(m)) : count;
}

/* Rows anywhere: row i starts at starts[i] + shift. */
typedef struct {
    const char *const *starts;
    int64_t shift;
} row_list;

/* K or V. */
typedef struct {
    const view *rows;
    const cache_scale *scale; /* NULL unless it is 8-bit */
    int64_t chunk_stride;
    int width;
} kv_tensor;

INLINE kv_tensor k_of(const attention_problem *p) {
    return (kv_tensor){&p->k, is_8_bit(p->k.dtype) ? &p->cache.scales.k : NULL,
                       p->cache.k_chunk_stride, p->head_size};
}

INLINE kv_tensor v_of(const attention_problem *p) {
    return (kv_tensor){&p->v, is_8_bit(p->v.dtype) ? &p->cache.scales.v : NULL, 0, p->v_head_size};
}

/* Few CPUs convert e4m3, but all convert fp16. So gather_rows moves an e4m3's bits into an fp16,
 * whose exponent has a bias that is larger by 8. */
INLINE ak_dtype gathered_dtype(ak_dtype dtype) { return dtype == AK_E4M3 ? AK_F16 : dtype; }
INLINE float gathered_scale(ak_dtype dtype) { return dtype == AK_E4M3 ? 0x1p8F : 1; }

/* After the shift the sign is in the top two bits. The sum clears the lower one, unless the code is
 * NaN: then its carry sets that bit, which fills the exponent. */
INLINE uint16_t f16_of_e4m3(int8_t code) {
    const uint16_t shifted = (uint16_t)(code * 128);
    return shifted ^ ((shifted + 128) & 0x4000);
}

INLINE void widen_e4m3(uint16_t *restrict to, const int8_t *restrict from, int width) {
    for (int column = 0; column < width; column++) to[column] = f16_of_e4m3(from[column]);
}

INLINE void gather_columns(source to, const kv_tensor *t, row_list from, int rows, int run_bytes) {
    const int bytes = dtype_bytes(t->rows->dtype);
    for (int64_t column = 0; column < t->width; column += run_bytes / bytes) {
        const int64_t shift = from.shift + column_offset(t->rows, t->chunk_stride, (int)column);
        for (int row = 0; row < rows; row++)
            if (t->rows->dtype == AK_E4M3)
                ((uint16_t *)source_from(to, row).data)[column] =
                    f16_of_e4m3((int8_t)from.starts[row][shift]);
            else
                memcpy(source_from(to, row).data + column * bytes, from.starts[row] + shift,
                       run_bytes);
    }
}

/* Copies rows of any layout into a source of their gathered_dtype. */
static void gather_rows(source to, const kv_tensor *t, row_list from, int rows) {
    const view *v = t->rows;
    const int64_t bytes = dtype_bytes(v->dtype), wide = dtype_bytes(to.dtype), width = t->width;
    for (int row = 0; row < rows && width % LANES; row++)
        memset(source_from(to, row).data + width * wide, 0, (LANES - width % LANES) * wide);
    if (v->column_stride == bytes && t->chunk_stride)
        gather_columns(to, t, from, rows, VECTOR_BYTES);
    else if (v->column_stride == bytes && v->dtype == AK_E4M3)
        for (int row = 0; row < rows; row++)
            widen_e4m3((uint16_t *)source_from(to, row).data,
                       (const int8_t *)from.starts[row] + from.shift, (int)width);
    else if (v->column_stride == bytes)
        for (int row = 0; row < rows; row++)
            memcpy(source_from(to, row).data, from.starts[row] + from.shift, width * bytes);
    else if (bytes == 4)
        gather_columns(to, t, from, rows, 4);
    else if (bytes == 2)
        gather_columns(to, t, from, rows, 2);
    else
        gather_columns(to, t, from, rows, 1);
}

/* pack_rows, for `rows` rows of one page. */
static void pack_cache_rows(matrix to, const kv_tensor *t, int head, key_place at, int rows) {
    const view *v = t->rows;
    const char *from = view_at(v, at.page, head, at.row, 0);
    if (!t->chunk_stride && !t->scale) {
        pack_rows(to, v, from, rows, t->width, 1);
        return;
    }
    const ak_dtype dtype = gathered_dtype(v->dtype);
    const view dense = {.column_stride = dtype_bytes(dtype), .dtype = dtype};
    for (int row = 0; row < rows; row++) {
        _Alignas(vec) char gathered[sizeof(float) * AK_MAX_HEAD_SIZE];
        gather_rows((source){gathered, 0, dtype}, t, (row_list){&from, row * v->row_stride}, 1);
        const float scale = t->scale ? scale_at(t->scale, at.page, head, at.row + row) : 1;
        load_row(row_of(to, row), &dense, gathered, t->width, scale * gathered_scale(v->dtype));
    }
}

/* store_row, for a row that may be chunked. */
static void store_cache_row(const view *v, int64_t chunk_stride, char *to, const float *from,
                            int width) {
    const int piece = chunk_stride ? VECTOR_BYTES / dtype_bytes(v->dtype) : width;
    for (int column = 0; column < width; column += piece)
        store_row(v, to + column_offset(v, chunk_stride, column), from + column, piece, 1);
}
