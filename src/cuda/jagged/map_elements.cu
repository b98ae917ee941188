// A map of small samples, element by element. The host has checked that out has no gaps, and that
// byte offsets within a sample fit an int.
#include "cuda/jagged/map_ops.cuh"

enum { PER_THREAD = 4 }; // elements that a thread has in flight

struct Input {
    const char *data;
    int row_stride, stride;
    int rows, columns; // that are used
};

DEVICE Input input_of(const sample_matrix *in, int rows, int columns) {
    return {in->data, (int)in->row_stride, (int)in->column_stride, min(in->used_rows, rows),
            min(in->used_columns, columns)};
}

template <typename Bits> DEVICE Bits map_element(ak_map map, Bits a, Bits b) {
    uint4 x = {}, y = {};
    memcpy(&x, &a, sizeof a), memcpy(&y, &b, sizeof b);
    x = map_vector<Bits>(map, x, y);
    memcpy(&a, &x, sizeof a);
    return a;
}

// b's elements are `Other`, which may be bytes of bool, or it has none.
template <typename Bits, typename Other, bool HAS_B>
DEVICE void map_elements(const jagged_params *params) {
    const jagged_problem *p = &params->problem;
    const WorkItem *item = work_item();
    const sample_matrix *out = &item->m[OPERAND_OUT];
    const unsigned columns = out->columns, first = item->index * params->item_size;
    const unsigned end = min(first + params->item_size, (unsigned)out->rows * columns);
    unsigned index = first + threadIdx.x;
    if (index >= end) return;

    Input a = input_of(&item->m[OPERAND_A], out->used_rows, out->used_columns);
    Input b = input_of(&item->m[OPERAND_B], out->used_rows, out->used_columns);
    if (HAS_B && p->map != AK_ADD)
        a.rows = b.rows = min(a.rows, b.rows), a.columns = b.columns = min(a.columns, b.columns);
    const Bits fill = fill_of(p);
    Bits *to = (Bits *)out->data;
    const int row_step = blockDim.x / columns, column_step = blockDim.x % columns;
    int row = index / columns, column = index % columns;
    NO_UNROLL
    for (; index < end; index += PER_THREAD * blockDim.x) {
        Bits x[PER_THREAD];
        Other y[PER_THREAD] = {};
        bool in_a[PER_THREAD], in_b[PER_THREAD];
        UNROLL
        for (int i = 0; i < PER_THREAD; i++) {
            in_a[i] = (row < a.rows) & (column < a.columns);
            in_b[i] = HAS_B && (row < b.rows) & (column < b.columns);
            x[i] = fill;
            if (in_a[i])
                x[i] = __ldg((const Bits *)(a.data + (row * a.row_stride + column * a.stride)));
            if (in_b[i])
                y[i] = __ldg((const Other *)(b.data + (row * b.row_stride + column * b.stride)));
            row += row_step, column += column_step;
            if (column >= columns) column -= columns, row++;
        }
        UNROLL
        for (int i = 0; i < PER_THREAD; i++) {
            const Bits other = sizeof(Other) > 1 ? y[i] : y[i] ? element_from(1) : 0;
            if (in_b[i]) x[i] = in_a[i] ? map_element<Bits>(p->map, x[i], other) : other;
            if (index + i * blockDim.x < end) store_global(to + (index + i * blockDim.x), x[i]);
        }
    }
}

template <typename Bits> DEVICE void map(const jagged_params *params) {
    const ak_dtype other = params->problem.operands[OPERAND_B].values.dtype;
    if (MATH != MATH_ANY && other == AK_BOOL)
        map_elements<Bits, uint8_t, true>(params);
    else
        other ? map_elements<Bits, Bits, true>(params) : map_elements<Bits, Bits, false>(params);
}

KERNEL(JAGGED_THREADS, 5)(const __grid_constant__ jagged_params params) {
    if (find_work_item(&params)) map_by_dtype(&params);
}
