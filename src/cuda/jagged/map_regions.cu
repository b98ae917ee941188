// A map of any layout, region by region: see core/jagged_map.h. The first warp finds the regions,
// and the CTA then does its work item's fraction of each.
//
// Wherever a row of out starts, a thread stores aligned vectors of it, and shifts its inputs to
// match. The few elements at a row's ends are made singly, and so are layouts that vectors do not
// suit.
#include "cuda/jagged/map_ops.cuh"

struct Regions {
    sample_matrix m[MAP_REGIONS][OPERANDS];
    unsigned in_use; // a bit for each
};
static_assert(sizeof(Regions) <= MAP_SMEM_BYTES, "the host's size");

// ---- Reading ----

// An input of a region whose strides fit an int.
struct Input {
    const char *data;
    const char *last_vector; // a fetch from any later address would pass the tensor's end
    int row_stride, stride;
    bool is_bool;
};

// An input's elements for one vector of out, while their loads are in flight.
struct Fetch {
    uint4 low, high;
    int misalignment;
};

template <typename Bits> DEVICE Fetch start_fetch(const Input &in, int row, int column) {
    const char *at = in.data + (int64_t)row * in.row_stride + (int64_t)column * in.stride;
    if (in.stride == sizeof(Bits) && !in.is_bool && at <= in.last_vector) {
        const uint4 *vector = (const uint4 *)(at - misalignment_of(at));
        return {__ldg(vector), __ldg(vector + (misalignment_of(at) > 0)), misalignment_of(at)};
    }
    Bits elements[VECTOR_BYTES / sizeof(Bits)];
    if (MATH != MATH_ANY && in.is_bool) {
        UNROLL
        for (int i = 0; i < COUNT_OF(elements); i++, at += in.stride)
            elements[i] = __ldg(at) ? element_from(1) : 0;
    } else if (in.stride == 0) {
        const Bits only = __ldg((const Bits *)at);
        UNROLL
        for (int i = 0; i < COUNT_OF(elements); i++) elements[i] = only;
    } else {
        UNROLL
        for (int i = 0; i < COUNT_OF(elements); i++, at += in.stride)
            elements[i] = __ldg((const Bits *)at);
    }
    Fetch f = {};
    memcpy(&f.low, elements, VECTOR_BYTES);
    return f;
}

template <typename Bits> DEVICE uint4 fetched(const Fetch &f) {
    return f.misalignment ? shifted<Bits>(f.low, f.high, f.misalignment) : f.low;
}

// While the regions are found, prefetches the item's range of an input without gaps to the L2.
template <typename Bits> DEVICE void prefetch_input(const WorkItem *item, int role) {
    enum { LINE = 128 };
    const sample_matrix *in = &item->m[role], *out = &item->m[OPERAND_OUT];
    const int64_t row_bytes = min(in->used_columns, out->used_columns) * sizeof(Bits);
    if (in->column_stride != sizeof(Bits) || in->row_stride != row_bytes) return;
    const offset_pair portion = item_range(item, min(in->used_rows, out->used_rows) * row_bytes);
    NO_UNROLL
    for (int64_t at = portion.begin + threadIdx.x * LINE; at < portion.end; at += blockDim.x * LINE)
        prefetch_to_l2(in->data + at);
}

// ---- Writing ----

// Calls visit(row, column) for the item's range of a grid of cells.
template <typename Visit>
DEVICE void for_each_cell(const WorkItem *item, int rows, unsigned columns, Visit visit) {
    const offset_pair portion = item_range(item, (int64_t)rows * columns);
    const uint64_t first = portion.begin + threadIdx.x;
    int left = portion.end - first;
    if (left <= 0) return;
    const unsigned row_step = blockDim.x / columns, column_step = blockDim.x % columns;
    unsigned row = first / columns, column = first - (uint64_t)row * columns;
    NO_UNROLL
    for (; left > 0; left -= blockDim.x) {
        visit(row, column);
        row += row_step, column += column_step;
        if (column >= columns) column -= columns, row++;
    }
}

// The count of elements before a row's first whole vector.
template <typename Bits> DEVICE int head_of(const char *row) {
    return (-misalignment_of(row) & VECTOR_BYTES - 1) / sizeof(Bits);
}

template <typename Bits, typename Make>
DEVICE void write_vectors(const WorkItem *item, const sample_matrix *out, Make make) {
    enum { WIDTH = VECTOR_BYTES / sizeof(Bits) };
    char *data = out->data;
    const int row_stride = out->row_stride, columns = out->columns;
    for_each_cell(item, out->used_rows, columns / WIDTH, [&](int row, int cell) {
        char *first = data + (int64_t)row * row_stride;
        const int column = head_of<Bits>(first) + cell * WIDTH;
        if (column + WIDTH <= columns) store_global((Bits *)first + column, make(row, column));
    });
}

// Writes all of a region, or only the `ends` of its rows, where a thread has an element of each
// end.
template <typename Bits>
DEVICE void write_elements(const jagged_problem *p, const WorkItem *item, const sample_matrix *m,
                           bool ends) {
    enum { WIDTH = VECTOR_BYTES / sizeof(Bits) };
    const sample_matrix *out = &m[OPERAND_OUT], *a = &m[OPERAND_A], *b = &m[OPERAND_B];
    const bool in_a = a->used_rows, in_b = b->used_rows;
    const int columns = out->columns;
    for_each_cell(item, out->used_rows, ends ? WIDTH : columns, [&](int row, int cell) {
        const int head = ends ? min(head_of<Bits>(element_of(out, row, 0)), columns) : columns;
        const int at[] = {cell, cell + head + (columns - head & -WIDTH)};
        const bool exists[] = {cell < head, at[1] < columns};
        decltype(value_at<Bits>(0, AK_F32)) x[2] = {}, y[2] = {};
        UNROLL
        for (int i = 0; i < 2; i++) {
            if (exists[i] && in_a)
                x[i] = value_at<Bits>(element_of(a, row, at[i]), math_dtype(MATH));
        }
        UNROLL
        for (int i = 0; i < 2; i++) {
            if (exists[i] && in_b)
                y[i] =
                    value_at<Bits>(element_of(b, row, at[i]), p->operands[OPERAND_B].values.dtype);
        }
        UNROLL
        for (int i = 0; i < 2; i++) {
            const Bits bits = bits_of(in_a && in_b ? MAPPED(p->map, x[i], y[i])
                                      : in_a       ? x[i]
                                                   : y[i]);
            if (exists[i])
                store_global(element_of(out, row, at[i]), in_a || in_b ? bits : (Bits)p->fill);
        }
    });
}

template <typename Bits>
DEVICE void map_region(const jagged_params *params, const WorkItem *item, const sample_matrix *m) {
    const jagged_problem *p = &params->problem;
    const sample_matrix *out = &m[OPERAND_OUT];
    const bool in_a = m[OPERAND_A].used_rows, in_b = m[OPERAND_B].used_rows;
    const auto input = [&](int role) {
        return Input{m[role].data, params->last_vectors[role], (int)m[role].row_stride,
                     (int)m[role].column_stride, p->operands[role].values.dtype == AK_BOOL};
    };
    if (!params->by_vectors) {
    } else if (in_a && in_b) {
        Input a = input(OPERAND_A), b = input(OPERAND_B);
        a.is_bool = false;
        write_vectors<Bits>(item, out, [&](int row, int column) {
            const Fetch y = start_fetch<Bits>(b, row, column),
                        x = start_fetch<Bits>(a, row, column);
            return map_vector<Bits>(p->map, fetched<Bits>(x), fetched<Bits>(y));
        });
    } else if (in_a || in_b) {
        const Input only = input(in_a ? OPERAND_A : OPERAND_B);
        write_vectors<Bits>(item, out, [&](int row, int column) {
            return fetched<Bits>(start_fetch<Bits>(only, row, column));
        });
    } else {
        const uint32_t low = p->fill, high = p->fill >> 32;
        write_vectors<Bits>(item, out, [=](int, int) { return uint4{low, high, low, high}; });
    }
    const int misalignments = misalignment_of(out->data) | out->row_stride * (out->used_rows > 1) |
                              out->columns * sizeof(Bits);
    if (!params->by_vectors || misalignments % VECTOR_BYTES)
        write_elements<Bits>(p, item, m, params->by_vectors);
}

template <typename Bits> DEVICE void map(const jagged_params *params) {
    Regions *regions = (Regions *)scratch();
    if (!begin_work_item<Bits>(params)) return;
    const WorkItem *item = work_item();
    NO_UNROLL
    for (int role = OPERAND_A; role < OPERANDS; role++) prefetch_input<Bits>(item, role);
    if (threadIdx.x < 32) {
        const bool used =
            threadIdx.x < MAP_REGIONS &&
            find_region(&params->problem, item->m, threadIdx.x, regions->m[threadIdx.x]);
        regions->in_use = __ballot_sync(ALL_LANES, used);
    }
    __syncthreads();
    for (unsigned left = regions->in_use; left; left &= left - 1)
        map_region<Bits>(params, item, regions->m[__ffs(left) - 1]);
}

KERNEL(JAGGED_THREADS, MATH == MATH_ANY ? 4 : 5)(const __grid_constant__ jagged_params params) {
    map_by_dtype(&params);
}
