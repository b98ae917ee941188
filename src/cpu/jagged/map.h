/* One share of a sample's map: a run of each region's elements, taken row by row. */
#pragma once

#include "core/jagged_map.h"
#include "cpu/jagged/packing.h"

enum { MAP_RUN = 512 };

static void read_run(float *to, const sample_matrix *in, ak_dtype dtype, int row, int column,
                     int count) {
    const view v = view_of_matrix(in, dtype);
    const bool repeats = in->column_stride == 0;
    load_row(to, &v, element_of(in, row, column), repeats ? 1 : count, 1);
    const vec first = vec_of(to[0]);
    for (int i = 0; repeats && i < count; i += LANES) vec_store(to + i, first);
    /* Booleans load as a mask does, as 0 and -inf. */
    for (int i = 0; dtype == AK_BOOL && i < count; i += LANES)
        vec_store(to + i, vec_select(vec_load(to + i) == 0, vec_of(1), vec_of(0)));
}

INLINE integers integers_in(const sample_matrix *m, ak_dtype dtype, int row) {
    return (integers){element_of(m, row, 0), m->column_stride, dtype == AK_I64};
}

/* out = map(a, b), or just b where the region has no a. */
static void binary_run(const jagged_problem *p, const sample_matrix *m, int row, int begin,
                       int end) {
    const ak_dtype dtype = p->operands[OPERAND_OUT].values.dtype;
    const bool with_a = m[OPERAND_A].used_rows > 0;
    if (dtype == AK_I32 || dtype == AK_I64) {
        const integers out = integers_in(&m[OPERAND_OUT], dtype, row);
        const integers a = integers_in(&m[OPERAND_A], dtype, row);
        const integers b = integers_in(&m[OPERAND_B], dtype, row);
        for (int j = begin; j < end; j++) {
            const uint64_t x = with_a ? integer_at(&a, j) : 0, y = integer_at(&b, j);
            store_integer(&out, j, (int64_t)MAPPED(p->map, x, y));
        }
        return;
    }
    const view out = view_of_matrix(&m[OPERAND_OUT], dtype);
    for (int j = begin; j < end; j += MAP_RUN) {
        _Alignas(64) float x[MAP_RUN], y[MAP_RUN];
        const int count = min_int(MAP_RUN, end - j);
        if (with_a) read_run(x, &m[OPERAND_A], dtype, row, j, count);
        read_run(y, &m[OPERAND_B], p->operands[OPERAND_B].values.dtype, row, j, count);
        for (int i = 0; with_a && i < count; i += LANES)
            vec_store(y + i, MAPPED(p->map, vec_load(x + i), vec_load(y + i)));
        store_row(&out, element_of(&m[OPERAND_OUT], row, j), y, count, 1);
    }
}

static void map_run(const jagged_problem *p, const sample_matrix *m, int row, int begin, int end) {
    const sample_matrix *out = &m[OPERAND_OUT], *a = &m[OPERAND_A];
    if (m[OPERAND_B].used_rows)
        binary_run(p, m, row, begin, end);
    else if (a->used_rows)
        copy_elements(dtype_bytes(p->operands[OPERAND_OUT].values.dtype),
                      element_of(out, row, begin), out->column_stride, element_of(a, row, begin),
                      a->column_stride, end - begin);
    else
        fill_row(p, out, row, begin, end);
}

static void map_share(const jagged_problem *p, const work_share *own) {
    for (int index = 0; index < MAP_REGIONS; index++) {
        sample_matrix m[OPERANDS];
        if (!find_region(p, own->m, index, m)) continue;
        const int width = m[OPERAND_OUT].columns;
        const offset_pair part = share_of(own, m[OPERAND_OUT].rows * width);
        for (int64_t row = part.begin / width; row * width < part.end; row++)
            map_run(p, m, (int)row, clamp_int(part.begin - row * width, 0, width),
                    clamp_int(part.end - row * width, 0, width));
    }
}
