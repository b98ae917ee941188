// A tile in shared memory whose elements have the same addresses, modulo 16, as in the output.
// However the rows start, all but their ends then move in aligned 16-byte granules.
#pragma once

#include "cuda/jagged/piece.cuh"

struct Mirror {
    char *first;
    int pitch;
};

// Rows without a gap stay so, as one run with two ends, unless they would share banks.
DEVICE int mirror_pitch(int columns, int64_t row_stride) {
    const int bytes = columns * ELEMENT;
    if (row_stride == bytes && bytes % (2 * GRANULE)) return bytes;
    return bytes + GRANULE + ((int)row_stride - bytes & GRANULE - 1);
}

// `place` is aligned, and has a granule more than the rows need.
DEVICE Mirror mirror_of(const sample_matrix *tile, char *place) {
    return {place + phase_of(tile->data), mirror_pitch(tile->columns, tile->row_stride)};
}

// The runs of bytes that a tile is made of.
struct Runs {
    int count, bytes;
    bool aligned;  // all of them, at both ends
    bool granular; // as the mirror has them
};

DEVICE Runs runs_of(const sample_matrix *tile, Mirror m) {
    const int bytes = tile->columns * ELEMENT, phase = phase_of(tile->data);
    const bool joined = m.pitch == bytes;
    const bool granular =
        (tile->column_stride == ELEMENT) & (phase == phase_of(m.first)) &
        (joined ? tile->row_stride == bytes : (tile->row_stride - m.pitch) % GRANULE == 0);
    if (joined & granular)
        return {1, tile->used_rows * bytes, (phase | tile->used_rows * bytes) % GRANULE == 0, true};
    return {tile->used_rows, bytes, (phase | bytes | m.pitch) % GRANULE == 0, granular};
}

DEVICE int log2_up(int x) { return 32 - __clz(x - 1); }

// Deals `cells` of each run to the CTA. place(cell, the run's phase) gives a cell's first byte, or
// at least the run's length if there is no such cell. A thread's runs are a multiple of 8 apart and
// so have one phase. It calls move(shared address, global address, bytes to the run's end) for
// each.
template <typename Place, typename Move>
DEVICE void for_each_cell(const sample_matrix *tile, Mirror m, Runs runs, int cells, Place place,
                          Move move) {
    const int thread_bits = log2_up(blockDim.x);
    const int lane_bits = min(log2_up(cells), thread_bits - min(log2_up(runs.count), 3));
    const int first = threadIdx.x >> lane_bits, step = blockDim.x >> lane_bits;
    char *run = tile->data + first * tile->row_stride;
    const int64_t stride = runs.granular ? 1 : tile->column_stride / ELEMENT;
    NO_UNROLL
    for (int cell = threadIdx.x & (1 << lane_bits) - 1; cell < cells; cell += 1 << lane_bits) {
        const int at = place(cell, phase_of(run));
        if (at >= runs.bytes) continue;
        char *shared = m.first + first * m.pitch + at, *global = run + at * stride;
        _Pragma("unroll 2") for (int left = runs.count - first; left > 0; left -= step) {
            move(shared, global, runs.bytes - at);
            shared += step * m.pitch, global += step * tile->row_stride;
        }
    }
}

DEVICE int place_element(int cell, int) { return cell * ELEMENT; }

// Starts to load a tile of any layout.
DEVICE void load_mirror(Mirror m, const sample_matrix *tile) {
    const Runs runs = runs_of(tile, m);
    if (!runs.granular)
        return for_each_cell(tile, m, runs, tile->columns, place_element,
                             [](char *to, char *from, int) { *(Element *)to = *(Element *)from; });
    for_each_cell(
        tile, m, runs, (runs.bytes + (runs.aligned ? 0 : 2 * GRANULE - 1 - ELEMENT)) / GRANULE,
        [](int cell, int phase) { return cell * GRANULE - phase; },
        [](char *to, char *from, int bytes) { cp_async_bytes(to, from, min(bytes, GRANULE)); });
}

DEVICE void store_mirror(const sample_matrix *tile, Mirror m) {
    const Runs runs = runs_of(tile, m);
    const auto head_of = [=](int phase) { return min(-phase & GRANULE - 1, runs.bytes); };
    if (runs.granular && runs.bytes >= GRANULE)
        for_each_cell(
            tile, m, runs, runs.bytes / GRANULE,
            [=](int cell, int phase) {
                const int at = head_of(phase) + cell * GRANULE;
                return at + GRANULE <= runs.bytes ? at : runs.bytes;
            },
            [](char *from, char *to, int) { store_global(to, *(uint4 *)from); });
    if (runs.granular && runs.aligned) return;
    for_each_cell(
        tile, m, runs, runs.granular ? 2 * GRANULE / ELEMENT : tile->columns,
        [=](int cell, int phase) {
            const int at = cell * ELEMENT, head = head_of(phase);
            return runs.granular && at >= head ? at + (runs.bytes - head & -GRANULE) : at;
        },
        [](char *from, char *to, int) { store_global(to, *(Element *)from); });
}
