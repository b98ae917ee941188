// The large GEMM: one tile of out = a b, of up to 128 x TILE_COLUMNS, by mma.sync on 4 x 2 warps.
// The including file defines TILE_COLUMNS.
//
// The mainloop is double-buffered: all warps load by cp.async, and meet at a __syncthreads before
// and after they multiply a stage. A stage holds DEPTH elements of each line (see operand_layout),
// in swizzled rows of 128 bytes. Fragments of 16 x 16 are dealt to the warps in turn, so that all
// have work at a sample's edge, and those past the edge are skipped.
#pragma once

#include "cuda/jagged/staging_tile.cuh"
#include "cuda/lib/sm80_mma.cuh"

enum {
    DEPTH = HEAD_SIZE,
    TILE_ROWS = LARGE_GEMM_ROWS,
    WARPS_DOWN = 4,
    WARPS_ACROSS = 2,
    FRAGMENTS_DOWN = TILE_ROWS / 16 / WARPS_DOWN,
    FRAGMENTS_ACROSS = TILE_COLUMNS / 16 / WARPS_ACROSS,
    PASS_ROWS = JAGGED_THREADS / ROW_LANES,
    STAGE_ROWS = TILE_ROWS + TILE_COLUMNS,
    WIDE_ELEMENTS = ELEMENT == 4,
};

struct Shared {
    Row rows[LARGE_GEMM_STAGES][STAGE_ROWS];
    uint4 tails[LARGE_GEMM_STAGES][STAGE_ROWS]; // the ninth vector of an unaligned row
    sample_matrix tile[OPERANDS];
};
static_assert(PITCH == 128 && sizeof(Shared) == large_gemm_smem_bytes(TILE_COLUMNS),
              "the host's size");
static_assert(offsetof(Shared, tile) >= TILE_ROWS * (TILE_COLUMNS * ELEMENT + 2 * VECTOR_BYTES),
              "room for out's staging tile");

// A thread's state for loading one input: a vector of a row in each pass. Its rows are a multiple
// of 32 apart and its stages 128 bytes, so they all have one misalignment.
template <int ROWS, bool K_MAJOR> struct StageLoader {
    enum { PASSES = ROWS / PASS_ROWS };
    const char *row;           // the first, in the next stage to load
    const int64_t *row_stride; // these stay in shared memory, to spare registers
    const int64_t *stride;     // within a row; only K-major rows can have gaps
    const char *last_vector;
    int lines;
    bool aligned;
};

DEVICE int thread_row() { return threadIdx.x / ROW_LANES; }
DEVICE int thread_byte() { return threadIdx.x % ROW_LANES * VECTOR_BYTES; }

// In float32, MN-major rows are interleaved, so that right_down_rows gives the same order of depth
// as the other fragment loads.
DEVICE int thread_depth() {
    return WIDE_ELEMENTS ? thread_row() & ~7 | thread_row() % 2 * 4 | thread_row() / 2 % 4
                         : thread_row();
}

template <int ROWS, bool K_MAJOR>
DEVICE StageLoader<ROWS, K_MAJOR> start_loader(const char *data, const int64_t *line_stride,
                                               const int64_t *depth_stride, int lines,
                                               const char *last_vector) {
    const int64_t *row_stride = K_MAJOR ? line_stride : depth_stride;
    return {data + (K_MAJOR ? thread_row() : thread_depth()) * *row_stride,
            row_stride,
            K_MAJOR ? depth_stride : line_stride,
            last_vector,
            lines,
            ((uintptr_t)data | *row_stride) % VECTOR_BYTES == 0};
}

// Starts to load the vector at `byte` of a row that has `left` elements of depth from here on.
// MN-major rows come in panels of DEPTH lines. Past the depth come zeros; past the last line,
// anything.
template <int ROWS, bool K_MAJOR>
DEVICE void load_vector(void *to, const StageLoader<ROWS, K_MAJOR> &l, int64_t row_stride, int pass,
                        int byte, int left) {
    const int row = pass * PASS_ROWS, at = byte - misalignment_of(l.row);
    if (K_MAJOR) {
        if (thread_row() + row < l.lines)
            copy_vector_start(to, l.row + at + row * row_stride,
                              min(max(min(left, DEPTH) * ELEMENT - at, 0), VECTOR_BYTES),
                              l.last_vector);
    } else {
        const int down = row % DEPTH, across = row / DEPTH * PITCH + at;
        const int bytes = min(l.lines * ELEMENT - across, VECTOR_BYTES);
        if (bytes > 0)
            copy_vector_start<true>(to, l.row + across + down * row_stride,
                                    thread_depth() + down < left ? bytes : 0, l.last_vector);
    }
}

template <int ROWS, bool K_MAJOR>
DEVICE void load_stage(Row *rows, uint4 *tails, StageLoader<ROWS, K_MAJOR> &l, int left) {
    const int64_t row_stride = *l.row_stride, stride = *l.stride;
    char *slot = row_byte(rows, thread_row(), thread_byte(), 0);
    if (K_MAJOR && stride != ELEMENT) {
        NO_UNROLL
        for (int i = 0; i < l.PASSES * VECTOR_ELEMENTS; i++) {
            const int row = i / VECTOR_ELEMENTS * PASS_ROWS,
                      at = thread_byte() / ELEMENT + i % VECTOR_ELEMENTS;
            const bool exists = thread_row() + row < l.lines && at < left;
            ((Element *)(slot + row * PITCH))[i % VECTOR_ELEMENTS] =
                exists ? *(const Element *)(l.row + row * row_stride + at * stride) : 0;
        }
        l.row += DEPTH * stride;
        l.aligned = true;
        return;
    }
    UNROLL
    for (int pass = 0; pass < l.PASSES; pass++)
        load_vector(slot + pass * PASS_ROWS * PITCH, l, row_stride, pass, thread_byte(), left);
    const int pass = threadIdx.x % ROW_LANES;
    if (!l.aligned && pass < l.PASSES)
        load_vector(tails + thread_row() + pass * PASS_ROWS, l, row_stride, pass, PITCH, left);
    l.row += K_MAJOR ? PITCH : DEPTH * row_stride;
}

// Once the loads have landed, the lanes that loaded an unaligned row shift it to the start of its
// Row.
template <int ROWS, bool K_MAJOR>
DEVICE void align_stage(Row *rows, const uint4 *tails, const StageLoader<ROWS, K_MAJOR> &l) {
    if (l.aligned) return;
    const bool last = thread_byte() + VECTOR_BYTES == PITCH;
    uint4 *slot = (uint4 *)row_byte(rows, thread_row(), thread_byte(), 0);
    const uint4 *next =
        last ? tails + thread_row()
             : (uint4 *)row_byte(rows, thread_row(), thread_byte() + VECTOR_BYTES, 0);
    __syncwarp();
    NO_UNROLL
    for (int line = 0; line < l.lines; line += 2 * PASS_ROWS) {
        uint4 aligned[2];
        UNROLL
        for (int i = 0; i < 2; i++, next += last ? PASS_ROWS : JAGGED_THREADS)
            aligned[i] = shifted<Element>(slot[i * JAGGED_THREADS], *next, misalignment_of(l.row));
        __syncwarp();
        UNROLL
        for (int i = 0; i < 2; i++, slot += JAGGED_THREADS) *slot = aligned[i];
    }
}

template <bool K_MAJOR> DEVICE Fragment right_fragment(Row *rows, int fragment, int step) {
    if (K_MAJOR) return right_along_columns(rows + 16 * fragment, step);
    return right_down_rows(rows + fragment / STEPS * DEPTH + 16 * step, fragment % STEPS);
}

// An MN-major left fragment is a right one with its registers in another order.
template <bool K_MAJOR> DEVICE Fragment left_fragment(Row *rows, int fragment, int step) {
    if (K_MAJOR) return left_from_rows(rows + 16 * fragment, step);
    const Fragment b = right_fragment<false>(rows, fragment, step);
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

// A warp's fragments of out are every WARPS_DOWN-th from `down`, and likewise across.
struct Accumulators {
    int down, across, down_count, across_count;
    float sums[FRAGMENTS_DOWN][FRAGMENTS_ACROSS][8];
};

template <bool A_K_MAJOR, bool B_K_MAJOR>
DEVICE void multiply_stage(Accumulators *s, Row *rows, int left) {
    enum { AHEAD = WIDE_ELEMENTS ? 1 : 2 }; // fragments of b that are loaded before they are used
    NO_UNROLL
    for (int step = 0; step < STEPS && 16 * step < left; step++) {
        Fragment a[FRAGMENTS_DOWN], b[AHEAD];
        UNROLL
        for (int m = 0; m < FRAGMENTS_DOWN; m++)
            a[m] = left_fragment<A_K_MAJOR>(rows, s->down + m * WARPS_DOWN, step);
        UNROLL
        for (int n = 0; n < FRAGMENTS_ACROSS; n += AHEAD) {
            if (n > 0 && n >= s->across_count) break;
            UNROLL
            for (int i = 0; i < AHEAD; i++)
                b[i] = right_fragment<B_K_MAJOR>(rows + TILE_ROWS,
                                                 s->across + (n + i) * WARPS_ACROSS, step);
            UNROLL
            for (int m = 0; m < FRAGMENTS_DOWN; m++) {
                if (m > 0 && m >= s->down_count) break;
                UNROLL
                for (int i = 0; i < AHEAD; i++) multiply_add(s->sums[m][n + i], a[m], b[i]);
            }
        }
    }
}

// Calls visit(row, column, x, y) for the thread's sums, in pairs of neighbouring columns.
template <typename Visit> DEVICE void for_each_pair(const Accumulators *s, Visit visit) {
    const int row = 16 * s->down + lane_id() / 4, column = 16 * s->across + lane_id() % 4 * 2;
    UNROLL
    for (int n = 0; n < FRAGMENTS_ACROSS; n++) {
        UNROLL
        for (int m = 0; m < FRAGMENTS_DOWN; m++) {
            if (n >= s->across_count || m >= s->down_count) break;
            UNROLL
            for (int i = 0; i < 8; i += 2)
                visit(row + 16 * WARPS_DOWN * m + 8 * row_of(i),
                      column + 16 * WARPS_ACROSS * n + column_of(i), s->sums[m][n][i],
                      s->sums[m][n][i + 1]);
        }
    }
}

template <bool A_K_MAJOR, bool B_K_MAJOR>
DEVICE void mainloop(Accumulators *s, const char *const *last_vectors) {
    Shared *shared = (Shared *)scratch();
    const sample_matrix *left = &shared->tile[OPERAND_A], *right = &shared->tile[OPERAND_B];
    auto a = start_loader<TILE_ROWS, A_K_MAJOR>(left->data, &left->row_stride, &left->column_stride,
                                                left->used_rows, last_vectors[OPERAND_A]);
    auto b = start_loader<TILE_COLUMNS, B_K_MAJOR>(right->data, &right->column_stride,
                                                   &right->row_stride, right->used_columns,
                                                   last_vectors[OPERAND_B]);
    const auto load = [&](int stage, int depth) {
        Row *rows = shared->rows[stage];
        uint4 *tails = shared->tails[stage];
        if (depth > 0) {
            load_stage(rows, tails, a, depth);
            load_stage(rows + TILE_ROWS, tails + TILE_ROWS, b, depth);
        }
        cp_async_commit();
    };
    int depth = left->used_columns;
    NO_UNROLL
    for (int stage = 0; stage < LARGE_GEMM_STAGES; stage++) load(stage, depth - stage * DEPTH);
    NO_UNROLL
    for (int stage = 0; depth > 0; depth -= DEPTH) {
        Row *rows = shared->rows[stage];
        cp_async_wait<LARGE_GEMM_STAGES - 1>();
        align_stage(rows, shared->tails[stage], a);
        align_stage(rows + TILE_ROWS, shared->tails[stage] + TILE_ROWS, b);
        __syncthreads();
        if (s->down_count) multiply_stage<A_K_MAJOR, B_K_MAJOR>(s, rows, depth);
        if (depth > LARGE_GEMM_STAGES * DEPTH) __syncthreads();
        load(stage, depth - LARGE_GEMM_STAGES * DEPTH);
        stage = stage + 1 == LARGE_GEMM_STAGES ? 0 : stage + 1;
    }
}

// Multiplies the matrices that describe_tile has left in shared memory.
DEVICE Accumulators multiply_tile(const char *const *last_vectors) {
    const sample_matrix *all = ((Shared *)scratch())->tile;
    const sample_matrix *a = &all[OPERAND_A], *b = &all[OPERAND_B];
    const bool a_k_major = a->column_stride == ELEMENT || a->row_stride != ELEMENT;
    const bool b_k_major = b->row_stride == ELEMENT || b->column_stride != ELEMENT;
    const int warp = uniform(threadIdx.x / 32);
    const unsigned rows = a->used_rows;
    const unsigned columns = b->used_columns;
    Accumulators s = {warp / WARPS_ACROSS, warp % WARPS_ACROSS};
    s.down_count = (rows + 16 * (WARPS_DOWN - s.down) - 1) / (16 * WARPS_DOWN);
    s.across_count = (columns + 16 * (WARPS_ACROSS - s.across) - 1) / (16 * WARPS_ACROSS);
    if (a_k_major)
        (b_k_major ? mainloop<true, true>(&s, last_vectors)
                   : mainloop<true, false>(&s, last_vectors));
    else
        (b_k_major ? mainloop<false, true>(&s, last_vectors)
                   : mainloop<false, false>(&s, last_vectors));
    return s;
}

// Called by a thread for each operand: notes its submatrix for the tile at this row of a panel of
// columns.
DEVICE void describe_tile(const sample_matrix *m, int row, int panel) {
    const int role = threadIdx.x;
    const bool is_a = role == OPERAND_A, is_b = role == OPERAND_B;
    ((Shared *)scratch())->tile[role] =
        submatrix(m, is_b ? 0 : row, is_a ? 0 : panel * TILE_COLUMNS,
                  is_b ? AK_MAX_LENGTH : TILE_ROWS, is_a ? AK_MAX_LENGTH : TILE_COLUMNS);
}
