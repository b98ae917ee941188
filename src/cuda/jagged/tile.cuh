// One tile of a product, of up to 128 x TILE_COLUMNS, on 4 x 2 warps.
//
// A step takes DEPTH elements of each line (see factor_layout) into rows of 128 bytes. Squares of
// 16 x 16 are dealt to the warps in turn, and those past the edge are skipped.
#pragma once

#include "cuda/jagged/mirror.cuh"
#include "cuda/lib/sm80_mma.cuh"

enum {
    DEPTH = HEAD_SIZE,
    TILE_ROWS = PRODUCT_TILE_ROWS,
    WARPS_DOWN = 4,
    WARPS_ACROSS = 2,
    OWN_DOWN = TILE_ROWS / 16 / WARPS_DOWN,
    OWN_ACROSS = TILE_COLUMNS / 16 / WARPS_ACROSS,
    PASS_ROWS = JAGGED_THREADS / ROW_LANES,
    STAGE_ROWS = TILE_ROWS + TILE_COLUMNS,
    WIDE_ELEMENTS = ELEMENT == 4,
};

struct Shared {
    Row rows[PRODUCT_STAGES][STAGE_ROWS];
    uint4 spills[PRODUCT_STAGES][STAGE_ROWS]; // the ninth granule of an unaligned row
    sample_matrix tile[OPERANDS];
};
static_assert(PITCH == 128 && sizeof(Shared) == product_smem_bytes(TILE_COLUMNS),
              "the host's size");
static_assert(offsetof(Shared, tile) >= TILE_ROWS * (TILE_COLUMNS * ELEMENT + 2 * GRANULE),
              "out's mirror");

// A thread's part in loading one factor: a granule of a row in each pass. Its rows are a multiple
// of 32 apart and its steps 128 bytes, so they all have one phase.
template <int ROWS, bool ALONG> struct Loader {
    enum { PASSES = ROWS / PASS_ROWS };
    const char *row;           // the first, at the next step to load
    const int64_t *row_stride; // these stay in shared memory, to spare registers
    const int64_t *stride;     // within a row; only rows along the lines can have gaps
    int lines;
    bool aligned;
};

DEVICE int own_row() { return threadIdx.x / ROW_LANES; }
DEVICE int own_byte() { return threadIdx.x % ROW_LANES * GRANULE; }

// In float32 the rows across the lines are interleaved, so that right_down_rows gives the order of
// depth that the other loaders do.
DEVICE int own_depth() {
    return WIDE_ELEMENTS ? own_row() & ~7 | own_row() % 2 * 4 | own_row() / 2 % 4 : own_row();
}

template <int ROWS, bool ALONG>
DEVICE Loader<ROWS, ALONG> start_loader(const char *data, const int64_t *line_stride,
                                        const int64_t *depth_stride, int lines) {
    const int64_t *row_stride = ALONG ? line_stride : depth_stride;
    return {data + (ALONG ? own_row() : own_depth()) * *row_stride, row_stride,
            ALONG ? depth_stride : line_stride, lines,
            ((uintptr_t)data | *row_stride) % GRANULE == 0};
}

// Starts to load the granule at `byte` of a row that has `left` elements of depth from here on.
// Rows across the lines come in panels of DEPTH. Zeros follow the depth; anything, the lines.
template <int ROWS, bool ALONG>
DEVICE void load_granule(void *to, const Loader<ROWS, ALONG> &l, int64_t row_stride, int pass,
                         int byte, int left) {
    const int row = pass * PASS_ROWS, at = byte - phase_of(l.row);
    if (ALONG) {
        if (own_row() + row < l.lines)
            cp_async_bytes(to, l.row + at + row * row_stride,
                           min(max(min(left, DEPTH) * ELEMENT - at, 0), GRANULE));
    } else {
        const int down = row % DEPTH, across = row / DEPTH * PITCH + at;
        const int bytes = min(l.lines * ELEMENT - across, GRANULE);
        if (bytes > 0)
            cp_async_bytes_of_line(to, l.row + across + down * row_stride,
                                   own_depth() + down < left ? bytes : 0);
    }
}

template <int ROWS, bool ALONG>
DEVICE void load_step(Row *rows, uint4 *spills, Loader<ROWS, ALONG> &l, int left) {
    const int64_t row_stride = *l.row_stride, stride = *l.stride;
    char *own = row_byte(rows, own_row(), own_byte(), 0);
    if (ALONG && stride != ELEMENT) {
        NO_UNROLL
        for (int i = 0; i < l.PASSES * VECTOR_ELEMENTS; i++) {
            const int row = i / VECTOR_ELEMENTS * PASS_ROWS,
                      at = own_byte() / ELEMENT + i % VECTOR_ELEMENTS;
            const bool exists = own_row() + row < l.lines && at < left;
            ((Element *)(own + row * PITCH))[i % VECTOR_ELEMENTS] =
                exists ? *(const Element *)(l.row + row * row_stride + at * stride) : 0;
        }
        l.row += DEPTH * stride;
        l.aligned = true;
        return;
    }
    UNROLL
    for (int pass = 0; pass < l.PASSES; pass++)
        load_granule(own + pass * PASS_ROWS * PITCH, l, row_stride, pass, own_byte(), left);
    const int pass = threadIdx.x % ROW_LANES;
    if (!l.aligned && pass < l.PASSES)
        load_granule(spills + own_row() + pass * PASS_ROWS, l, row_stride, pass, PITCH, left);
    l.row += ALONG ? PITCH : DEPTH * row_stride;
}

// Once they have arrived, the lanes that loaded an unaligned row move it to the start of its Row.
template <int ROWS, bool ALONG>
DEVICE void align_step(Row *rows, const uint4 *spills, const Loader<ROWS, ALONG> &l) {
    if (l.aligned) return;
    const bool last = own_byte() + GRANULE == PITCH;
    uint4 *own = (uint4 *)row_byte(rows, own_row(), own_byte(), 0);
    const uint4 *next =
        last ? spills + own_row() : (uint4 *)row_byte(rows, own_row(), own_byte() + GRANULE, 0);
    __syncwarp();
    NO_UNROLL
    for (int line = 0; line < l.lines; line += 2 * PASS_ROWS) {
        uint4 moved[2];
        UNROLL
        for (int i = 0; i < 2; i++, next += last ? PASS_ROWS : JAGGED_THREADS)
            moved[i] = shifted<Element>(own[i * JAGGED_THREADS], *next, phase_of(l.row));
        __syncwarp();
        UNROLL
        for (int i = 0; i < 2; i++, own += JAGGED_THREADS) *own = moved[i];
    }
}

template <bool ALONG> DEVICE Fragment right_square(Row *rows, int square, int step) {
    if (ALONG) return right_along_columns(rows + 16 * square, step);
    return right_down_rows(rows + square / STEPS * DEPTH + 16 * step, square % STEPS);
}

// Across the lines, a left operand is the right one with its registers in another order.
template <bool ALONG> DEVICE Fragment left_square(Row *rows, int square, int step) {
    if (ALONG) return left_from_rows(rows + 16 * square, step);
    const Fragment b = right_square<false>(rows, square, step);
#if MATH == MATH_F16 || MATH == MATH_BF16
    return {{b.r[0], b.r[2], b.r[1], b.r[3]}};
#else
    Fragment a;
    UNROLL
    for (int i = 0; i < 8; i++) {
        const int from = i % 2 * 4 + i / 2;
        a.high[i] = b.high[from];
        if (MATH == MATH_F32)
            a.high[i] = bits_of_float(float_of(b.high[from]) + float_of(b.low[from]));
    }
    return MATH == MATH_F32 ? split<ROUNDED>(a.high) : a;
#endif
}

// A warp's squares of out are every WARPS_DOWN-th from `down`, and likewise across.
struct Squares {
    int down, across, down_count, across_count;
    float sums[OWN_DOWN][OWN_ACROSS][8];
};

template <bool A_ALONG, bool B_ALONG> DEVICE void multiply_step(Squares *s, Row *rows, int left) {
    enum { AHEAD = WIDE_ELEMENTS ? 1 : 2 }; // squares of b that are loaded before they are used
    NO_UNROLL
    for (int step = 0; step < STEPS && 16 * step < left; step++) {
        Fragment a[OWN_DOWN], b[AHEAD];
        UNROLL
        for (int m = 0; m < OWN_DOWN; m++)
            a[m] = left_square<A_ALONG>(rows, s->down + m * WARPS_DOWN, step);
        UNROLL
        for (int n = 0; n < OWN_ACROSS; n += AHEAD) {
            if (n > 0 && n >= s->across_count) break;
            UNROLL
            for (int i = 0; i < AHEAD; i++)
                b[i] = right_square<B_ALONG>(rows + TILE_ROWS, s->across + (n + i) * WARPS_ACROSS,
                                             step);
            UNROLL
            for (int m = 0; m < OWN_DOWN; m++) {
                if (m > 0 && m >= s->down_count) break;
                UNROLL
                for (int i = 0; i < AHEAD; i++) multiply_add(s->sums[m][n + i], a[m], b[i]);
            }
        }
    }
}

// Calls visit(row, column, x, y) for the thread's sums, in pairs of neighbouring columns.
template <typename Visit> DEVICE void for_each_pair(const Squares *s, Visit visit) {
    const int row = 16 * s->down + lane_id() / 4, column = 16 * s->across + lane_id() % 4 * 2;
    UNROLL
    for (int n = 0; n < OWN_ACROSS; n++) {
        UNROLL
        for (int m = 0; m < OWN_DOWN; m++) {
            if (n >= s->across_count || m >= s->down_count) break;
            UNROLL
            for (int i = 0; i < 8; i += 2)
                visit(row + 16 * WARPS_DOWN * m + 8 * row_of(i),
                      column + 16 * WARPS_ACROSS * n + column_of(i), s->sums[m][n][i],
                      s->sums[m][n][i + 1]);
        }
    }
}

template <bool A_ALONG, bool B_ALONG> DEVICE void sum_tile(Squares *s) {
    Shared *shared = (Shared *)room();
    const sample_matrix *left = &shared->tile[OPERAND_A], *right = &shared->tile[OPERAND_B];
    auto a = start_loader<TILE_ROWS, A_ALONG>(left->data, &left->row_stride, &left->column_stride,
                                              left->used_rows);
    auto b = start_loader<TILE_COLUMNS, B_ALONG>(right->data, &right->column_stride,
                                                 &right->row_stride, right->used_columns);
    const auto load = [&](int stage, int depth) {
        Row *rows = shared->rows[stage];
        uint4 *spills = shared->spills[stage];
        if (depth > 0) {
            load_step(rows, spills, a, depth);
            load_step(rows + TILE_ROWS, spills + TILE_ROWS, b, depth);
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    };
    int depth = left->used_columns;
    NO_UNROLL
    for (int stage = 0; stage < PRODUCT_STAGES; stage++) load(stage, depth - stage * DEPTH);
    NO_UNROLL
    for (int stage = 0; depth > 0; depth -= DEPTH) {
        Row *rows = shared->rows[stage];
        asm volatile("cp.async.wait_group %0;" ::"n"(PRODUCT_STAGES - 1) : "memory");
        align_step(rows, shared->spills[stage], a);
        align_step(rows + TILE_ROWS, shared->spills[stage] + TILE_ROWS, b);
        __syncthreads();
        if (s->down_count) multiply_step<A_ALONG, B_ALONG>(s, rows, depth);
        if (depth > PRODUCT_STAGES * DEPTH) __syncthreads();
        load(stage, depth - PRODUCT_STAGES * DEPTH);
        stage = stage + 1 == PRODUCT_STAGES ? 0 : stage + 1;
    }
}

// Multiplies the matrices that `tile` describes.
DEVICE Squares multiply_tile() {
    const sample_matrix *all = ((Shared *)room())->tile;
    const sample_matrix *a = &all[OPERAND_A], *b = &all[OPERAND_B];
    const bool a_along = a->column_stride == ELEMENT || a->row_stride != ELEMENT;
    const bool b_along = b->row_stride == ELEMENT || b->column_stride != ELEMENT;
    const int warp = uniform(threadIdx.x / 32);
    const unsigned rows = a->used_rows;
    const unsigned columns = b->used_columns;
    Squares s = {warp / WARPS_ACROSS, warp % WARPS_ACROSS};
    s.down_count = (rows + 16 * (WARPS_DOWN - s.down) - 1) / (16 * WARPS_DOWN);
    s.across_count = (columns + 16 * (WARPS_ACROSS - s.across) - 1) / (16 * WARPS_ACROSS);
    if (a_along)
        (b_along ? sum_tile<true, true>(&s) : sum_tile<true, false>(&s));
    else
        (b_along ? sum_tile<false, true>(&s) : sum_tile<false, false>(&s));
    return s;
}

// By a thread for each operand: its part in the tile at this row of a panel of columns.
DEVICE void describe_tile(const sample_matrix *m, int row, int panel) {
    const int role = threadIdx.x;
    const bool is_a = role == OPERAND_A, is_b = role == OPERAND_B;
    ((Shared *)room())->tile[role] =
        part_of(m, is_b ? 0 : row, is_a ? 0 : panel * TILE_COLUMNS,
                is_b ? AK_MAX_LENGTH : TILE_ROWS, is_a ? AK_MAX_LENGTH : TILE_COLUMNS);
}
