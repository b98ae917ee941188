// The shared-memory layout that TMA writes and that wgmma and tcgen05.mma read.
#pragma once

#include "cuda/ptx/sm90.cuh"

// A matrix is stored as slabs of 64 columns, each one TMA box. Within a slab, 16-byte vector c of
// row r lies at vector c ^ (r % 8).
template <int ROWS, int COLUMNS> using Matrix = char[slabs_for(COLUMNS)][ROWS][SLAB_ROW_BYTES];

DEVICE unsigned lane_fragment_offset(int lane = lane_id()) {
    return lane % 16 * SLAB_ROW_BYTES + (lane / 16 ^ lane % 8) * 16;
}

// The address that this lane gives ldmatrix or stmatrix for columns 16 * step on of 16 rows.
template <int ROWS>
DEVICE char *lane_fragment(char (*matrix)[ROWS][SLAB_ROW_BYTES], int first_row, int step,
                           unsigned offset = lane_fragment_offset()) {
    return matrix[step / 4][first_row] + (offset ^ step % 4 * 32);
}

template <int SLABS, int ROWS>
DEVICE void load_matrix(char (&to)[SLABS][ROWS][SLAB_ROW_BYTES], const CUtensorMap *map,
                        row_run run, int row, uint64_t *full, Reuse reuse) {
    UNROLL
    for (int slab = 0; slab < SLABS; slab++) tma_load(to[slab], map, run, row, slab, full, reuse);
}

// Writes 16 columns of a warp's accumulator, times a factor for each of the thread's two rows.
DEVICE void write_fragment(char *to, const float *x, const float *factor) {
    uint32_t pairs[4];
    UNROLL
    for (int i = 0; i < 4; i++)
        pairs[i] = pack_halves(x[2 * i] * factor[i % 2], x[2 * i + 1] * factor[i % 2]);
    stmatrix_x4(to, pairs);
}

// A warp starts to store 16 rows of a buffer, which it has written, to row `row` of a run.
template <int COLUMNS, int ROWS>
DEVICE void send_m_tile(char (*buffer)[ROWS][SLAB_ROW_BYTES], int buffer_row,
                        const CUtensorMap *map, const row_run *run, int row) {
    fence_proxy_async();
    __syncwarp();
    if (elect_one()) {
        UNROLL
        for (int slab = 0; slab < slabs_for(COLUMNS); slab++)
            tma_store(buffer[slab][buffer_row], map, *run, row, slab);
        bulk_commit();
    }
}

// The same for its accumulator, through those rows.
template <int COLUMNS, int ROWS>
DEVICE void store_m_tile(const float *x, const float *factor, char (*buffer)[ROWS][SLAB_ROW_BYTES],
                         int buffer_row, const CUtensorMap *map, const row_run *run, int row) {
    UNROLL
    for (int i = 0; i < COLUMNS / 16; i++)
        write_fragment(lane_fragment(buffer, buffer_row, i), x + 8 * i, factor);
    send_m_tile<COLUMNS>(buffer, buffer_row, map, run, row);
}

// ---- Descriptors. Only the low word varies: the high one says 128-byte swizzle, 1024 bytes for
// each 8 rows. ----

template <int ROWS> struct Operand { uint32_t low; };

template <Direction DIRECTION, int ROWS>
DEVICE Operand<ROWS> operand(char (*matrix)[ROWS][SLAB_ROW_BYTES], int first_row = 0) {
    const int slab_step = DIRECTION == DOWN_ROWS ? ROWS * SLAB_ROW_BYTES / 16 : 1;
    // In a cluster, an address's high bits hold the CTA's rank.
    const uint32_t address = smem_address(matrix[0][first_row]) & (SLICED ? 0x3ffff : ~0U);
    return {address / 16 | slab_step << 16};
}

// The descriptor of the product's 16-wide step number `step`.
template <Direction DIRECTION, int ROWS> DEVICE uint32_t step_of(Operand<ROWS> matrix, int step) {
    const int bytes = DIRECTION == DOWN_ROWS ? step * 16 * SLAB_ROW_BYTES
                                             : step / 4 * ROWS * SLAB_ROW_BYTES + step % 4 * 32;
    return matrix.low + bytes / 16;
}
