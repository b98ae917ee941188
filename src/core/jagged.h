/* Jagged calls after their checks, and where each sample's matrices are.
 *
 * Every element of an output belongs to one sample. Beside samples 0 to B - 1 there are two
 * padding samples, -1 and B: what lies before the first offset and after the last. A sample's
 * window is the top-left corner of its matrix that max_length lets it use. A padding sample's is
 * empty. */
#pragma once

#include "core/fault.h"
#include "core/view.h"

typedef struct {
    view values;     /* of blocks, both strides are from one element to the next */
    integers starts; /* the offsets of rows or of blocks; absent if dense */
    int64_t limit;   /* the largest valid start */
    int rows;        /* that every sample has, beyond those that its offsets give it */
    int columns;     /* 1 for blocks */
    int skip;        /* rows left out at each sample's start */
    bool blocks, transposed;
    integers heights, widths; /* the offsets of blocks' sides, if given */
} jagged;

typedef enum { JAGGED_PRODUCT, JAGGED_SOFTMAX, JAGGED_MAP } jagged_kind;

/* A softmax's a is x, and its b is grad_out. */
enum { OPERAND_OUT, OPERAND_A, OPERAND_B, OPERANDS };

typedef struct {
    jagged_kind kind;
    jagged operands[OPERANDS];
    int samples, max_length;
    bool allow_tf32;
    bool down_columns; /* of a softmax */
    ak_map map;
    uint64_t fill;        /* in out's dtype, repeated */
    integers new_offsets; /* which AK_PREPEND writes */
} jagged_problem;

typedef struct {
    char *data;
    int64_t row_stride, column_stride;
    int64_t rows; /* as stored */
    int columns;
    int used_rows, used_columns; /* the window */
} sample_matrix;

INLINE char *element_of(const sample_matrix *m, int64_t row, int64_t column) {
    return m->data + row * m->row_stride + column * m->column_stride;
}

/* The transpose of the window. */
INLINE sample_matrix transpose_of(sample_matrix m) {
    const sample_matrix t = {m.data,      m.column_stride, m.row_stride, m.used_columns,
                             m.used_rows, m.used_columns,  m.used_rows};
    return t;
}

/* Up to `rows` by `columns` elements of the window. */
INLINE sample_matrix submatrix(const sample_matrix *m, int row, int column, int rows, int columns) {
    rows = min_int(rows, m->used_rows - row);
    columns = min_int(columns, m->used_columns - column);
    const sample_matrix sub = {
        element_of(m, row, column), m->row_stride, m->column_stride, rows, columns, rows, columns};
    return sub;
}

INLINE bool is_dense(const jagged *t) { return !t->starts.data; }

INLINE int64_t element_count(const jagged_problem *p, int role) {
    const jagged *t = &p->operands[role];
    return (t->limit + (int64_t)t->rows * p->samples) * t->columns;
}

typedef struct {
    int64_t begin, end;
} offset_pair;

INLINE offset_pair offsets_at(const integers *offsets, int sample) {
    const offset_pair s = {integer_at(offsets, sample), integer_at(offsets, sample + 1)};
    return s;
}

INLINE bool is_valid(offset_pair s, int64_t limit) {
    return (uint64_t)s.begin <= (uint64_t)s.end && (uint64_t)s.end <= (uint64_t)limit;
}

/* The offset, or `limit` if it is out of bounds. */
INLINE int64_t within(int64_t offset, int64_t limit) {
    return (uint64_t)offset < (uint64_t)limit ? offset : limit;
}

/* A sample's first row, or a block's first element, for samples 0 to B. */
INLINE int64_t sample_start(const jagged *t, int sample) {
    return within(integer_at(&t->starts, sample), t->limit) + (int64_t)t->rows * sample;
}

/* Gives a block its rows and columns. `m` comes in as one column of the block's elements. */
INLINE fault shape_block(const jagged *t, int max_length, int sample, sample_matrix *m) {
    int rows, columns;
    if (t->heights.data) {
        const offset_pair height = offsets_at(&t->heights, sample),
                          width = offsets_at(&t->widths, sample);
        if (!is_valid(height, AK_MAX_LENGTH) || !is_valid(width, AK_MAX_LENGTH)) return BAD_OFFSETS;
        rows = (int)(height.end - height.begin);
        columns = (int)(width.end - width.begin);
    } else {
        rows = columns = (int)rintf(sqrtf((float)m->rows));
    }
    const int used_rows = min_int(rows, max_length), used_columns = min_int(columns, max_length);
    if (m->rows != (int64_t)rows * columns) {
        if (!t->heights.data || m->rows != (int64_t)used_rows * used_columns) return BAD_BLOCK;
        rows = used_rows;
        columns = used_columns;
    }
    m->rows = rows;
    m->columns = columns;
    m->row_stride *= columns;
    m->used_rows = used_rows;
    m->used_columns = used_columns;
    return NO_FAULT;
}

/* The matrix of a padding sample, or of one with bad offsets: in bounds, with an empty window. */
INLINE void find_unused(const jagged *t, int samples, int sample, sample_matrix *m) {
    const int64_t begin = sample < 0 ? 0 : sample_start(t, sample);
    const int64_t end =
        sample < samples ? sample_start(t, sample + 1) : t->limit + (int64_t)t->rows * samples;
    m->data += begin * m->row_stride;
    m->rows = max_i64(end - begin, 0);
}

/* One operand's matrix for a sample. A GPU cannot load anything until it has that, so the usual
 * case has few steps. */
INLINE fault find_matrix(const jagged_problem *p, int role, int sample, sample_matrix *found) {
    const jagged *t = &p->operands[role];
    sample_matrix m = {
        t->values.data, t->values.row_stride, t->values.column_stride, 0, t->columns, 0, 0};
    const bool is_padding = (unsigned)sample >= (unsigned)p->samples;
    offset_pair offsets = {0, 0};
    if (!is_padding && !is_dense(t)) offsets = offsets_at(&t->starts, sample);
    fault problem = is_valid(offsets, t->limit) ? NO_FAULT : BAD_OFFSETS;
    if (is_padding || problem) {
        if (!is_dense(t)) find_unused(t, p->samples, sample, &m);
    } else {
        m.data += sample * t->values.sample_stride + (offsets.begin + t->skip) * m.row_stride;
        m.rows = offsets.end - offsets.begin;
        if (t->blocks) {
            problem = shape_block(t, p->max_length, sample, &m);
        } else {
            const int rows = max_int((int)m.rows - t->skip, 0);
            m.rows = t->rows + rows;
            m.used_rows = t->rows + min_int(rows, p->max_length);
            m.used_columns = m.columns;
        }
    }
    *found = t->transposed ? transpose_of(m) : m;
    return problem;
}

INLINE bool can_multiply(const sample_matrix *m) {
    return m[OPERAND_A].used_rows == m[OPERAND_OUT].used_rows &&
           m[OPERAND_A].used_columns == m[OPERAND_B].used_rows &&
           m[OPERAND_B].used_columns == m[OPERAND_OUT].used_columns;
}

INLINE fault lengths_fault(const jagged_problem *p, int sample, const sample_matrix *m) {
    const bool checked = p->kind == JAGGED_PRODUCT && sample >= 0 && sample < p->samples;
    return checked && !can_multiply(m) ? UNEQUAL_LENGTHS : NO_FAULT;
}

INLINE fault find_matrices(const jagged_problem *p, int sample, sample_matrix *m) {
    for (int role = 0; role < OPERANDS; role++) {
        const fault problem = find_matrix(p, role, sample, &m[role]);
        if (problem) return problem;
    }
    return lengths_fault(p, sample, m);
}

/* ---- Offsets from lengths ---- */

typedef struct {
    integers offsets, lengths, widths;
    int samples;
} offsets_problem;

/* A sample's length times its width, or -1 if either is invalid. */
INLINE int64_t sample_size(const offsets_problem *p, int sample) {
    const uint64_t length = (uint64_t)integer_at(&p->lengths, sample);
    const uint64_t width = p->widths.data ? (uint64_t)integer_at(&p->widths, sample) : 1;
    return length <= AK_MAX_LENGTH && width <= AK_MAX_LENGTH ? (int64_t)(length * width) : -1;
}

/* The largest offset allowed. A sample's size is at most 10^18, so the first sum past the limit
 * has not yet wrapped. */
INLINE int64_t largest_offset(const integers *list) {
    return list->wide ? INT64_MAX / 2 : INT32_MAX;
}

INLINE void store_integer(const integers *list, int index, int64_t value) {
    char *at = (char *)list->data + index * list->stride;
    if (list->wide)
        *(int64_t *)at = value;
    else
        *(int32_t *)at = (int32_t)value;
}
