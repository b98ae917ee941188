/* Packing for the jagged operations: parts of a sample's matrices, to and from rows of floats. */
#pragma once

#include "cpu/jagged/share.h"
#include "cpu/lib/packing.h"

INLINE view view_of_matrix(const sample_matrix *m, ak_dtype dtype) {
    return (view){m->data, 0, 0, m->row_stride, m->column_stride, dtype};
}

/* Whether it is the columns, and not the rows, that are contiguous. */
INLINE bool is_column_major(const sample_matrix *m, ak_dtype dtype) {
    return m->row_stride == dtype_bytes(dtype) && m->column_stride != m->row_stride;
}

/* Whether m is already rows of floats that are whole vectors long. */
INLINE bool is_float_rows(const sample_matrix *m, ak_dtype dtype) {
    return dtype == AK_F32 && m->column_stride == sizeof(float) && m->used_columns % LANES == 0;
}

INLINE matrix float_rows_of(const sample_matrix *m) {
    return (matrix){(float *)m->data, m->row_stride / (int64_t)sizeof(float)};
}

static void pack_matrix(matrix to, const sample_matrix *m, ak_dtype dtype) {
    const view v = view_of_matrix(m, dtype);
    pack_rows(to, &v, m->data, m->used_rows, m->used_columns, 1);
}

static void unpack_matrix(const sample_matrix *m, ak_dtype dtype, matrix from) {
    const view v = view_of_matrix(m, dtype);
    for (int row = 0; row < m->used_rows; row++)
        store_row(&v, element_of(m, row, 0), row_of(from, row), m->used_columns, 1);
}

/* Gives the used part of m as rows of whole vectors: in place, or packed in `to`. `transposed`
 * is scratch for a column-major m. */
static matrix read_matrix(const sample_matrix *m, ak_dtype dtype, matrix to, matrix transposed) {
    if (is_float_rows(m, dtype)) return float_rows_of(m);
    if (!is_column_major(m, dtype)) {
        pack_matrix(to, m, dtype);
        return to;
    }
    const sample_matrix stored = transpose_of(*m);
    transpose(to, read_matrix(&stored, dtype, transposed, transposed), stored.used_rows,
              stored.used_columns);
    return to;
}

/* Where to compute the used part of m, before write_matrix. */
INLINE matrix room_for(const sample_matrix *m, ak_dtype dtype, matrix scratch) {
    return is_float_rows(m, dtype) ? float_rows_of(m) : scratch;
}

static void write_matrix(const sample_matrix *m, ak_dtype dtype, matrix from, matrix transposed) {
    if (is_float_rows(m, dtype)) return;
    if (!is_column_major(m, dtype)) {
        unpack_matrix(m, dtype, from);
        return;
    }
    const sample_matrix stored = transpose_of(*m);
    transpose(transposed, from, m->used_rows, m->used_columns);
    unpack_matrix(&stored, dtype, transposed);
}

/* A stride of 0 repeats one element. */
INLINE void copy_elements_as(int bytes, char *to, int64_t to_stride, const char *from,
                             int64_t from_stride, int64_t count) {
    if (to_stride == bytes && from_stride == bytes) {
        memcpy(to, from, count * bytes);
    } else if (to_stride == bytes && from_stride == 0) {
        char element[8];
        memcpy(element, from, bytes);
        for (int64_t i = 0; i < count; i++) memcpy(to + i * bytes, element, bytes);
    } else {
        for (int64_t i = 0; i < count; i++)
            memcpy(to + i * to_stride, from + i * from_stride, bytes);
    }
}

static void copy_elements(int bytes, char *to, int64_t to_stride, const char *from,
                          int64_t from_stride, int64_t count) {
    if (count <= 0) return;
    switch (bytes) {
    case 2: copy_elements_as(2, to, to_stride, from, from_stride, count); break;
    case 4: copy_elements_as(4, to, to_stride, from, from_stride, count); break;
    default: copy_elements_as(8, to, to_stride, from, from_stride, count);
    }
}

INLINE void fill_row(const jagged_problem *p, const sample_matrix *m, int64_t row, int begin,
                     int end) {
    copy_elements(dtype_bytes(p->operands[OPERAND_OUT].values.dtype), element_of(m, row, begin),
                  m->column_stride, (const char *)&p->fill, 0, end - begin);
}
