// A staging tile: a tile in shared memory whose elements have the same addresses, modulo 16, as in
// the output. However the rows start, all but their ends then move in aligned 16-byte vectors.
#pragma once

#include "cuda/jagged/work_item.cuh"

struct StagingTile {
    char *first;
    int pitch;
};

// Rows without gaps stay so, as one run with only two ends, unless that would cause bank conflicts.
DEVICE int staging_pitch(int columns, int64_t row_stride) {
    const int bytes = columns * ELEMENT;
    if (row_stride == bytes && bytes % (2 * VECTOR_BYTES)) return bytes;
    return bytes + VECTOR_BYTES + ((int)row_stride - bytes & VECTOR_BYTES - 1);
}

// `buffer` is aligned, and has a vector more than the rows need.
DEVICE StagingTile staging_tile_for(const sample_matrix *tile, char *buffer) {
    return {buffer + misalignment_of(tile->data), staging_pitch(tile->columns, tile->row_stride)};
}

// The contiguous runs of bytes that a tile is made of.
struct Runs {
    int count, bytes;
    bool aligned;    // all of them, at both ends
    bool vectorized; // their misalignment matches the staging tile's
};

DEVICE Runs runs_of(const sample_matrix *tile, StagingTile m) {
    const int bytes = tile->columns * ELEMENT, misalignment = misalignment_of(tile->data);
    const bool joined = m.pitch == bytes;
    const bool vectorized =
        (tile->column_stride == ELEMENT) & (misalignment == misalignment_of(m.first)) &
        (joined ? tile->row_stride == bytes : (tile->row_stride - m.pitch) % VECTOR_BYTES == 0);
    if (joined & vectorized)
        return {1, tile->used_rows * bytes,
                (misalignment | tile->used_rows * bytes) % VECTOR_BYTES == 0, true};
    return {tile->used_rows, bytes, (misalignment | bytes | m.pitch) % VECTOR_BYTES == 0,
            vectorized};
}

DEVICE int log2_up(int x) { return 32 - __clz(x - 1); }

// Deals `cells` of each run to the CTA's threads, which call move(shared address, global address,
// bytes to the run's end) for each. locate(cell, the run's misalignment) gives a cell's first byte,
// or at least the run's length if there is no such cell. A thread's runs are a multiple of 8 apart,
// and so have one misalignment.
template <typename Locate, typename Move>
DEVICE void for_each_cell(const sample_matrix *tile, StagingTile m, Runs runs, int cells,
                          Locate locate, Move move) {
    const int thread_bits = log2_up(blockDim.x);
    const int lane_bits = min(log2_up(cells), thread_bits - min(log2_up(runs.count), 3));
    const int first = threadIdx.x >> lane_bits, step = blockDim.x >> lane_bits;
    char *run = tile->data + first * tile->row_stride;
    const int64_t stride = runs.vectorized ? 1 : tile->column_stride / ELEMENT;
    NO_UNROLL
    for (int cell = threadIdx.x & (1 << lane_bits) - 1; cell < cells; cell += 1 << lane_bits) {
        const int at = locate(cell, misalignment_of(run));
        if (at >= runs.bytes) continue;
        char *shared = m.first + first * m.pitch + at, *global = run + at * stride;
        _Pragma("unroll 2") for (int left = runs.count - first; left > 0; left -= step) {
            move(shared, global, runs.bytes - at);
            shared += step * m.pitch, global += step * tile->row_stride;
        }
    }
}

DEVICE int locate_element(int cell, int) { return cell * ELEMENT; }

// Starts to load a tile of any layout.
DEVICE void load_staging_tile(StagingTile m, const sample_matrix *tile, const char *last_vector) {
    const Runs runs = runs_of(tile, m);
    if (!runs.vectorized)
        return for_each_cell(tile, m, runs, tile->columns, locate_element,
                             [](char *to, char *from, int) { *(Element *)to = *(Element *)from; });
    for_each_cell(
        tile, m, runs,
        (runs.bytes + (runs.aligned ? 0 : 2 * VECTOR_BYTES - 1 - ELEMENT)) / VECTOR_BYTES,
        [](int cell, int misalignment) { return cell * VECTOR_BYTES - misalignment; },
        [=](char *to, char *from, int bytes) {
            copy_vector_start(to, from, min(bytes, VECTOR_BYTES), last_vector);
        });
}

// Stores the whole vectors, and then the runs' ends element by element.
DEVICE void store_staging_tile(const sample_matrix *tile, StagingTile m) {
    const Runs runs = runs_of(tile, m);
    const auto head_of = [=](int misalignment) {
        return min(-misalignment & VECTOR_BYTES - 1, runs.bytes);
    };
    if (runs.vectorized && runs.bytes >= VECTOR_BYTES)
        for_each_cell(
            tile, m, runs, runs.bytes / VECTOR_BYTES,
            [=](int cell, int misalignment) {
                const int at = head_of(misalignment) + cell * VECTOR_BYTES;
                return at + VECTOR_BYTES <= runs.bytes ? at : runs.bytes;
            },
            [](char *from, char *to, int) { store_global(to, *(uint4 *)from); });
    if (runs.vectorized && runs.aligned) return;
    for_each_cell(
        tile, m, runs, runs.vectorized ? 2 * VECTOR_BYTES / ELEMENT : tile->columns,
        [=](int cell, int misalignment) {
            const int at = cell * ELEMENT, head = head_of(misalignment);
            return runs.vectorized && at >= head ? at + (runs.bytes - head & -VECTOR_BYTES) : at;
        },
        [](char *from, char *to, int) { store_global(to, *(Element *)from); });
}
