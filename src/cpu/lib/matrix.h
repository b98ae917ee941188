/* Row-major matrices, as the microkernels take them, and their place in a thread's scratch. */
#pragma once

#include "core/view.h"
#include "cpu/lib/threads.h"
#include "cpu/lib/vec.h"

typedef struct {
    float *data;
    int64_t pitch; /* floats from one row to the next */
} matrix;

INLINE float *row_of(matrix m, int64_t row) { return m.data + row * m.pitch; }
INLINE matrix rows_from(matrix m, int64_t row) { return (matrix){row_of(m, row), m.pitch}; }

/* An operand that a microkernel converts as it reads: rows of whole vectors, in any float dtype. */
typedef struct {
    char *data;
    int64_t stride; /* bytes from one row to the next */
    ak_dtype dtype;
} source;

/* Whether the rows of v can be a source in place, without packing. */
INLINE bool is_source(const view *v, int width) {
    return v->column_stride == dtype_bytes(v->dtype) && width % LANES == 0;
}

INLINE source source_of(matrix m) {
    return (source){(char *)m.data, m.pitch * (int64_t)sizeof(float), AK_F32};
}

/* `s` must be fp32, or hold pairs. */
INLINE matrix matrix_of(source s) {
    return (matrix){(float *)s.data, s.stride / (int64_t)sizeof(float)};
}

INLINE source source_from(source s, int64_t row) {
    return (source){s.data + row * s.stride, s.stride, s.dtype};
}

/* The pitch is an odd number of cache lines, so that a column spreads over the cache's sets. */
INLINE matrix take_rows(arena *from, int rows, int width) {
    const int64_t pitch = round_up(width, 16) | 16;
    return (matrix){take(from, sizeof(float) * rows * pitch), pitch};
}

/* A score tile: `rows` rows of `lanes` floats, with room for `transpose` to pad the rows. */
INLINE matrix take_lanes(arena *from, int rows, int lanes) {
    return (matrix){take(from, sizeof(float) * round_up(rows, 16) * lanes), lanes};
}

INLINE matrix lanes_from(matrix tile, int lane) { return (matrix){tile.data + lane, tile.pitch}; }

static void clear_rows(matrix m, int count) { memset(m.data, 0, sizeof(float) * m.pitch * count); }

INLINE void add_row(float *to, const float *from, int width) {
    for (int i = 0; i < width; i += LANES) vec_store(to + i, vec_load(to + i) + vec_load(from + i));
}

INLINE void add_rows(matrix to, matrix from, int rows, int width) {
    for (int row = 0; row < rows; row++) add_row(row_of(to, row), row_of(from, row), width);
}

/* LANES columns of m from `column` on, each as a vector. Lanes past `rows` repeat the last row. */
INLINE void load_columns(vec columns[LANES], matrix m, int rows, int column) {
    UNROLL
    for (int i = 0; i < LANES; i++) columns[i] = vec_load(row_of(m, min_int(i, rows - 1)) + column);
    vec_transpose(columns);
}

/* Writes whole vectors, and so pads both axes. */
static void transpose(matrix to, matrix from, int rows, int width) {
    for (int row = 0; row < rows; row += LANES) {
        for (int column = 0; column < width; column += LANES) {
            vec columns[LANES];
            load_columns(columns, rows_from(from, row), rows - row, column);
            UNROLL
            for (int i = 0; i < LANES; i++) vec_store(row_of(to, column + i) + row, columns[i]);
        }
    }
}
