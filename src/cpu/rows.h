/* Rows of a tensor, in any dtype and with any strides, to and from rows of floats. */
#pragma once

#include "core/view.h"
#include "cpu/threads.h"
#include "cpu/vec.h"

typedef struct {
    float *data;
    int64_t pitch; /* floats from one row to the next */
} matrix;

INLINE float *row_of(matrix m, int64_t row) { return m.data + row * m.pitch; }
INLINE matrix rows_from(matrix m, int64_t row) { return (matrix){row_of(m, row), m.pitch}; }

/* The pitch is an odd number of cache lines, so that a column spreads over the cache's sets. */
INLINE matrix take_rows(arena *from, int rows, int width) {
    const int64_t pitch = round_up(width, 16) | 16;
    return (matrix){take(from, sizeof(float) * rows * pitch), pitch};
}

/* A boolean becomes 0 if true and -inf if false, as a mask acts on a score. */
INLINE vec load_elements(const void *at, ak_dtype dtype) {
    if (dtype == AK_BOOL) return vec_select(vec_load_u8(at) == 0, vec_of(-INFINITY), vec_of(0));
    if (dtype == AK_BF16) return (vec)(vec_load_u16(at) << 16);
    return dtype == AK_F16 ? vec_load_f16(at) : vec_load(at);
}

INLINE void store_elements(void *at, ak_dtype dtype, vec x) {
    if (dtype == AK_BF16) {
        const uvec bits = (uvec)x, is_nan = (uvec)((ivec)(bits & 0x7fffffff) > 0x7f800000);
        const uvec nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        vec_store_u16(at, (nearest & ~is_nan) | is_nan >> 17);
    } else if (dtype == AK_F16) {
        vec_store_f16(at, x);
    } else {
        vec_store(at, x);
    }
}

INLINE void load_row_as(ak_dtype dtype, float *to, const char *from, int64_t stride, int width,
                        float factor) {
    const int64_t bytes = dtype_bytes(dtype);
    if (stride == bytes && width >= LANES) {
        const int last = width - LANES; /* this vector may overlap the one before */
        if (width % LANES) vec_store(to + width - width % LANES, vec_of(0));
        for (int i = 0; i < last; i += LANES)
            vec_store(to + i, load_elements(from + i * bytes, dtype) * factor);
        vec_store(to + last, load_elements(from + last * bytes, dtype) * factor);
        return;
    }
    for (int i = 0; i < width; i += LANES) {
        char gathered[sizeof(vec)] = {0};
        for (int lane = 0; lane < min_int(LANES, width - i); lane++)
            memcpy(gathered + lane * bytes, from + (i + lane) * stride, bytes);
        vec_store(to + i, load_elements(gathered, dtype) * factor);
    }
}

/* Reads `width` elements of v from `from` on, times `factor`, and pads them to whole vectors. */
static void load_row(float *to, const view *v, const char *from, int width, float factor) {
    switch (v->dtype) {
    case AK_BOOL: load_row_as(AK_BOOL, to, from, v->column_stride, width, factor); break;
    case AK_F16: load_row_as(AK_F16, to, from, v->column_stride, width, factor); break;
    case AK_BF16: load_row_as(AK_BF16, to, from, v->column_stride, width, factor); break;
    default: load_row_as(AK_F32, to, from, v->column_stride, width, factor);
    }
}

INLINE void store_row_as(ak_dtype dtype, char *to, int64_t stride, const float *from, int width,
                         float factor) {
    const int64_t bytes = dtype_bytes(dtype);
    if (stride == bytes && width >= LANES) {
        const int last = width - LANES;
        for (int i = 0; i < last; i += LANES)
            store_elements(to + i * bytes, dtype, vec_load(from + i) * factor);
        store_elements(to + last * bytes, dtype, vec_load(from + last) * factor);
        return;
    }
    for (int i = 0; i < width; i += LANES) {
        _Alignas(vec) char converted[sizeof(vec)];
        store_elements(converted, dtype, vec_load(from + i) * factor);
        for (int lane = 0; lane < min_int(LANES, width - i); lane++)
            memcpy(to + (i + lane) * stride, converted + lane * bytes, bytes);
    }
}

/* The inverse of load_row. */
static void store_row(const view *v, char *to, const float *from, int width, float factor) {
    switch (v->dtype) {
    case AK_F16: store_row_as(AK_F16, to, v->column_stride, from, width, factor); break;
    case AK_BF16: store_row_as(AK_BF16, to, v->column_stride, from, width, factor); break;
    default: store_row_as(AK_F32, to, v->column_stride, from, width, factor);
    }
}

/* `count` rows of v as floats. Rows that are `reused` repay a copy with a good pitch; others are
 * read where they are if they can be. */
static matrix stage_rows(matrix spare, const view *v, char *from, int count, int width,
                         bool reused) {
    if (!reused && v->dtype == AK_F32 && v->column_stride == sizeof(float) && width % LANES == 0)
        return (matrix){(float *)from, v->row_stride / (int64_t)sizeof(float)};
    for (int i = 0; i < count; i++)
        load_row(row_of(spare, i), v, from + i * v->row_stride, width, 1);
    return spare;
}

static void clear_rows(matrix m, int count) { memset(m.data, 0, sizeof(float) * m.pitch * count); }

INLINE void add_row(float *to, const float *from, int width) {
    for (int i = 0; i < width; i += LANES) vec_store(to + i, vec_load(to + i) + vec_load(from + i));
}

/* LANES columns of m from `column` on, each as a vector. The last row stands in for any missing. */
INLINE void load_columns(vec columns[LANES], matrix m, int rows, int column) {
    UNROLL for (int i = 0; i < LANES; i++) columns[i] =
        vec_load(row_of(m, min_int(i, rows - 1)) + column);
    vec_transpose(columns);
}

/* Writes whole vectors, and so pads both axes. */
static void transpose(matrix to, matrix from, int rows, int width) {
    for (int row = 0; row < rows; row += LANES) {
        for (int column = 0; column < width; column += LANES) {
            vec columns[LANES];
            load_columns(columns, rows_from(from, row), rows - row, column);
            UNROLL for (int i = 0; i < LANES; i++)
                vec_store(row_of(to, column + i) + row, columns[i]);
        }
    }
}
