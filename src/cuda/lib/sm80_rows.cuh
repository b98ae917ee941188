// Rows of q, k, v and their like in shared memory, and how they get there and back.
#pragma once

#include "cuda/lib/kv_source.cuh"
#include "cuda/lib/sm80_rows.h"
#include "cuda/ptx/common.cuh"
#include "cuda/slices.h"

enum {
    ELEMENT_BYTES = dtype_bytes(math_dtype(MATH)),
    VECTOR_ELEMENTS = 16 / ELEMENT_BYTES,
    ROW_VECTORS = HEAD_SIZE / VECTOR_ELEMENTS,
    PITCH = sm80_pitch(MATH, HEAD_SIZE),
    SWIZZLED = PITCH % 128 == 0,
    ROW_LANES = SWIZZLED ? 8 : 4, // threads that copy one row together
    STEPS = HEAD_SIZE / 16,
};

typedef char Row[PITCH];

// Byte `own + shared` of a row, where `own` varies by lane and `shared` is a constant whose bits it
// does not have. Written so, all of a lane's addresses come from a few registers.
DEVICE char *row_byte(Row *rows, int row, int own, int shared) {
    if (!SWIZZLED) return rows[row] + own + shared;
    return rows[0] + ((row * PITCH + (own ^ row % 8 * 16)) ^ shared % 128) + shared / 128 * 128;
}

// Some rows of a tensor. Rows from `count` on, and columns from `columns` on, do not exist.
struct Rows {
    char *first;
    int64_t stride;
    int count, columns;
};

DEVICE Rows rows_at(const view *v, int sample, int head, int first, int count, int columns) {
    return {view_at(v, sample, head, first, 0), v->row_stride, count, columns};
}

// The widest variants with score mods also take wide heads, in slices.
constexpr bool TAKES_SLICES = SCORE_MODS == ALL_MODS && HEAD_SIZE == WIDEST_SLICE;

// Whose outputs this CTA makes.
DEVICE int own_slice() { return TAKES_SLICES ? blockIdx.z : 0; }

DEVICE Rows from_column(Rows rows, int column) {
    return {rows.first + column * ELEMENT_BYTES, rows.stride, rows.count, rows.columns - column};
}

// Waits for the whole CTA's loads so far, and for its reads of shared memory.
DEVICE void await_loads() {
    cp_async_wait_all();
    __syncthreads();
}

// Calls visit(shared address, global address, whether the latter exists) for each vector of ROWS
// rows.
template <int ROWS, int THREADS, typename Visit>
DEVICE void for_each_vector(Row *shared, Rows global, Visit visit) {
    enum { PASS_ROWS = THREADS / ROW_LANES };
    const int row = threadIdx.x % THREADS / ROW_LANES, lane = threadIdx.x % ROW_LANES;
    char *at = global.first + row * global.stride + 16 * lane;
    UNROLL
    for (int down = 0; down < ROWS; down += PASS_ROWS, at += PASS_ROWS * global.stride) {
        if (ROWS % PASS_ROWS && row + down >= ROWS) break;
        UNROLL
        for (int vector = 0; vector < ROW_VECTORS; vector += ROW_LANES) {
            const bool exists =
                row + down < global.count && (vector + lane) * VECTOR_ELEMENTS < global.columns;
            visit(PASS_ROWS % 8 ? row_byte(shared, row + down, 16 * lane, 16 * vector)
                                : row_byte(shared + down, row, 16 * lane, 16 * vector),
                  at + 16 * vector, exists);
        }
    }
}

// Starts to load, by the whole CTA. What does not exist becomes 0.
template <int THREADS, int ROWS> DEVICE void load_rows(Row (&to)[ROWS], Rows from) {
    for_each_vector<ROWS, THREADS>(to, from, [](char *shared, char *global, bool exists) {
        cp_async(shared, global, exists);
    });
}

// The same for one row from anywhere, by ROW_LANES neighbouring threads.
DEVICE void load_row(Row *to, int row, const char *from, int columns) {
    const int lane = threadIdx.x % ROW_LANES;
    UNROLL
    for (int vector = 0; vector < ROW_VECTORS; vector += ROW_LANES)
        cp_async(row_byte(to, row, 16 * lane, 16 * vector), from + 16 * lane + 16 * vector,
                 (vector + lane) * VECTOR_ELEMENTS < columns);
}

// The same for the first ROWS of `keys`, from `column` on. A kernel that is never given a mapped
// source spares the registers for following it.
template <int THREADS, bool MAY_BE_MAPPED = false, int ROWS>
DEVICE void load_kv_rows(Row (&to)[ROWS], KvSource from, range keys, int column = 0) {
    const sequence *seq = from.seq;
    if (MAY_BE_MAPPED && is_mapped(from.map)) {
        UNROLL
        for (int down = 0; down < ROWS; down += THREADS / ROW_LANES) {
            const int row = down + threadIdx.x / ROW_LANES;
            const key_place at = locate_key(from.map, seq->sample, keys.begin + row, keys.end);
            if (row < ROWS)
                load_row(to, row,
                         view_at(from.tensor, at.page, from.kv_head, at.row, 0) +
                             column * ELEMENT_BYTES,
                         at.page >= 0 ? from.columns - column : 0);
        }
    } else {
        const Rows rows = rows_at(from.tensor, seq->sample, from.kv_head, seq->k_start + keys.begin,
                                  keys.end - keys.begin, from.columns);
        load_rows<THREADS>(to, from_column(rows, column));
    }
}

// A warp stores 16 rows that it has written itself.
DEVICE void store_m_tile(Row *from, Rows to) {
    __syncwarp();
    for_each_vector<WARP_ROWS, 32>(from, to, [](char *shared, char *global, bool exists) {
        if (exists) *(uint4 *)global = *(const uint4 *)shared;
    });
    __syncwarp();
}
