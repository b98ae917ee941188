/* A map is an elementwise operation on two matrices, whose sizes may differ. It cuts each
 * sample's output into up to 3 x 3 regions: rectangles that an input covers wholly or not at
 * all. */
#pragma once

#include "core/jagged.h"

enum { MAP_BANDS = 3, MAP_REGIONS = MAP_BANDS * MAP_BANDS };

/* Where a band starts along one axis. An input starts at 0, or where the other ends. */
INLINE int band_start(int band, int a_end, int b_end, int end) {
    const int cut = band == 1 ? min_int(a_end, b_end) : max_int(a_end, b_end);
    return band == 0 ? 0 : band == MAP_BANDS ? end : min_int(cut, end);
}

INLINE bool is_one_run(const sample_matrix *m, int columns) {
    return (m->used_rows == 0) |
           ((m->used_columns == columns) & (m->row_stride == columns * m->column_stride));
}

INLINE void join_rows(sample_matrix *m, int most_rows) {
    m->used_columns *= min_int(m->used_rows, most_rows);
    m->used_rows = 1;
}

/* Gives each operand's submatrix for a region, with no rows for an input that does not cover it.
 * Returns false if the region is empty. */
INLINE bool find_region(const jagged_problem *p, const sample_matrix *m, int index,
                        sample_matrix *region) {
    sample_matrix out = m[OPERAND_OUT], a = m[OPERAND_A], b = m[OPERAND_B];
    int top = p->map == AK_PREPEND ? a.used_rows : 0, left = 0; /* where b starts */
    const int height = out.used_rows, width = out.used_columns;
    if ((int64_t)height * width <= AK_MAX_LENGTH && is_one_run(&out, width) &&
        is_one_run(&a, width) && is_one_run(&b, width)) { /* short rows are slow */
        join_rows(&out, height), join_rows(&a, height), join_rows(&b, height);
        left = top * width;
        top = 0;
    }
    const int down = index / MAP_BANDS, across = index % MAP_BANDS, bottom = top + b.used_rows;
    const int row = band_start(down, a.used_rows, bottom, out.used_rows);
    const int rows = band_start(down + 1, a.used_rows, bottom, out.used_rows) - row;
    const int a_end = row < a.used_rows ? a.used_columns : 0;
    const int b_end = row >= top && row < bottom ? left + b.used_columns : 0;
    const int column = band_start(across, a_end, b_end, out.used_columns);
    const int columns = band_start(across + 1, a_end, b_end, out.used_columns) - column;
    bool in_a = column < a_end, in_b = column >= left && column < b_end;
    if (p->map == AK_SUBTRACT || p->map == AK_MULTIPLY) in_a = in_b = in_a && in_b;
    region[OPERAND_OUT] = submatrix(&out, row, column, rows, columns);
    region[OPERAND_A] = submatrix(&a, row, column, rows, columns);
    region[OPERAND_B] = submatrix(&b, row - top, column - left, rows, columns);
    region[OPERAND_A].used_rows = in_a ? rows : 0;
    region[OPERAND_B].used_rows = in_b ? rows : 0;
    return rows > 0 && columns > 0;
}

/* For any type with arithmetic. Unsigned integers wrap as torch's signed ones do. */
#define MAPPED(map, x, y)                                                                          \
    ((map) == AK_MULTIPLY ? (x) * (y) : (map) == AK_SUBTRACT ? (x) - (y) : (x) + (y))
