/* The KV source: finds, packs and stores rows of K and V, which may be dense, paged or in a
 * ring. With a `chunk_stride` they are chunked K, FasterTransformer's layout, in which each key
 * is cut into 16-byte chunks. */
#pragma once

#include "core/cache.h"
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

INLINE void gather_pieces(source to, const view *v, int64_t chunk_stride, row_list from, int rows,
                          int width, int piece_bytes) {
    const int bytes = dtype_bytes(v->dtype);
    for (int64_t column = 0; column < width; column += piece_bytes / bytes) {
        const int64_t shift = from.shift + column_offset(v, chunk_stride, (int)column);
        for (int row = 0; row < rows; row++)
            memcpy(source_from(to, row).data + column * bytes, from.starts[row] + shift,
                   piece_bytes);
    }
}

/* Copies rows of any layout into a source, and keeps their dtype. */
static void gather_rows(source to, const view *v, int64_t chunk_stride, row_list from, int rows,
                        int width) {
    const int64_t bytes = dtype_bytes(v->dtype);
    for (int row = 0; row < rows && width % LANES; row++)
        memset(source_from(to, row).data + width * bytes, 0, (LANES - width % LANES) * bytes);
    if (v->column_stride == bytes && chunk_stride)
        gather_pieces(to, v, chunk_stride, from, rows, width, VECTOR_BYTES);
    else if (v->column_stride == bytes)
        for (int row = 0; row < rows; row++)
            memcpy(source_from(to, row).data, from.starts[row] + from.shift, width * bytes);
    else if (bytes == 4)
        gather_pieces(to, v, chunk_stride, from, rows, width, 4);
    else
        gather_pieces(to, v, chunk_stride, from, rows, width, 2);
}

/* pack_rows, for rows that may be chunked. */
static void pack_cache_rows(matrix to, const view *v, int64_t chunk_stride, const char *from,
                            int rows, int width) {
    if (!chunk_stride) {
        pack_rows(to, v, from, rows, width, 1);
        return;
    }
    const view dense = {.column_stride = dtype_bytes(v->dtype), .dtype = v->dtype};
    for (int row = 0; row < rows; row++) {
        _Alignas(vec) char gathered[sizeof(float) * AK_MAX_HEAD_SIZE];
        gather_rows((source){gathered, 0, v->dtype}, v, chunk_stride,
                    (row_list){&from, row * v->row_stride}, 1, width);
        load_row(row_of(to, row), &dense, gathered, width, 1);
    }
}

/* store_row, for a row that may be chunked. */
static void store_cache_row(const view *v, int64_t chunk_stride, char *to, const float *from,
                            int width) {
    const int piece = chunk_stride ? VECTOR_BYTES / dtype_bytes(v->dtype) : width;
    for (int column = 0; column < width; column += piece)
        store_row(v, to + column_offset(v, chunk_stride, column), from + column, piece, 1);
}
