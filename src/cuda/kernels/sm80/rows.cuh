// Rows of q, k, v and their like in shared memory, and how they get there and back.
#pragma once

#include "core/cache.h"
#include "cuda/kernels/ptx.cuh"
#include "cuda/kernels/sm80/shape.h"

enum {
    ELEMENT_BYTES = dtype_bytes(math_dtype(MATH)),
    CHUNK_ELEMENTS = 16 / ELEMENT_BYTES,
    ROW_CHUNKS = HEAD_SIZE / CHUNK_ELEMENTS,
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

DEVICE void cp_async(void *to, const void *from, bool exists) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(smem_address(to)),
                 "l"(from), "r"(exists ? 16 : 0)
                 : "memory");
}

// Waits for the whole CTA's loads so far, and for its reads of shared memory.
DEVICE void await_loads() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

// Calls visit(shared address, global address, whether the latter exists) for each chunk of ROWS
// rows.
template <int ROWS, int THREADS, typename Visit>
DEVICE void for_each_chunk(Row *shared, Rows global, Visit visit) {
    enum { PASS_ROWS = THREADS / ROW_LANES };
    const int row = threadIdx.x % THREADS / ROW_LANES, lane = threadIdx.x % ROW_LANES;
    char *at = global.first + row * global.stride + 16 * lane;
    UNROLL
    for (int down = 0; down < ROWS; down += PASS_ROWS, at += PASS_ROWS * global.stride) {
        if (ROWS % PASS_ROWS && row + down >= ROWS) break;
        UNROLL
        for (int chunk = 0; chunk < ROW_CHUNKS; chunk += ROW_LANES) {
            const bool exists =
                row + down < global.count && (chunk + lane) * CHUNK_ELEMENTS < global.columns;
            visit(PASS_ROWS % 8 ? row_byte(shared, row + down, 16 * lane, 16 * chunk)
                                : row_byte(shared + down, row, 16 * lane, 16 * chunk),
                  at + 16 * chunk, exists);
        }
    }
}

// Starts to load, by the whole CTA. What does not exist becomes 0.
template <int THREADS, int ROWS> DEVICE void load_rows(Row (&to)[ROWS], Rows from) {
    for_each_chunk<ROWS, THREADS>(to, from, [](char *shared, char *global, bool exists) {
        cp_async(shared, global, exists);
    });
}

// The same for one row from anywhere, by ROW_LANES neighbouring threads.
DEVICE void load_row(Row *to, int row, const char *from, int columns) {
    const int lane = threadIdx.x % ROW_LANES;
    UNROLL
    for (int chunk = 0; chunk < ROW_CHUNKS; chunk += ROW_LANES)
        cp_async(row_byte(to, row, 16 * lane, 16 * chunk), from + 16 * lane + 16 * chunk,
                 (chunk + lane) * CHUNK_ELEMENTS < columns);
}

// The same for keys in a cache.
template <int THREADS, int ROWS>
DEVICE void load_cache_rows(Row (&to)[ROWS], const view *v, const key_map *cache, int sample,
                            int head, range keys, int columns) {
    UNROLL
    for (int down = 0; down < ROWS; down += THREADS / ROW_LANES) {
        const int row = down + threadIdx.x / ROW_LANES, key = keys.begin + row;
        const key_place at = key < keys.end ? place_key(cache, sample, key) : key_place{-1};
        if (row < ROWS)
            load_row(to, row, view_at(v, at.page, head, at.row, 0), at.page >= 0 ? columns : 0);
    }
}

// A warp stores 16 rows that it has written itself.
DEVICE void store_strip(Row *from, Rows to) {
    __syncwarp();
    for_each_chunk<WARP_ROWS, 32>(from, to, [](char *shared, char *global, bool exists) {
        if (exists) *(uint4 *)global = *(const uint4 *)shared;
    });
    __syncwarp();
}
