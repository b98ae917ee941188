// Masking a fragment by a prepared mask (core/mask.h). Like mask.cuh, it overwrites scores.
#pragma once

#include "cuda/lib/mask.cuh"

// For up to 64 columns. Bit 0 of a row's word is the thread's first column. The thread's bits are
// gathered in one register, from which one instruction sets several predicates.
template <int COUNT> DEVICE void apply_bits(float *s, const uint64_t *words) {
    constexpr uint32_t OWN = 0x03030303;
    uint32_t bits = 0;
    UNROLL
    for (int r = 0; r < 2; r++)
        bits |= ((uint32_t)words[r] & OWN | ((uint32_t)(words[r] >> 32) & OWN) << 4) << 2 * r;
    asm("" : "+r"(bits));
    UNROLL
    for (int i = 0; i < COUNT; i++)
        if (!(bits & 1U << i % 4 + i / 4 % 4 * 8 + i / 16 * 4)) s[i] = -INFINITY;
}

// Masks 64 columns by the thread's two rows of a cell, and if asked by position too. Only then may
// the columns start within the cell, and is coord() called.
template <bool TRANSPOSED, typename Coord>
DEVICE void apply_cell(float *s, const uint64_t *rows, bool by_position, Coord coord) {
    const unsigned column = fresh_lane_id() % 4 * 2;
    uint64_t own[] = {rows[0] >> column, rows[1] >> column};
    if (by_position) {
        const FragmentCoord at = coord();
        const unsigned skipped = TRANSPOSED ? 0 : (at.key - column) % CELL;
        UNROLL
        for (int r = 0; r < 2; r++) {
            const range visible = visible_columns<TRANSPOSED>(at, r);
            own[r] = own[r] >> skipped & shifted_ones(visible.begin) & ~shifted_ones(visible.end);
        }
    }
    apply_bits<CELL / 2>(s, own);
}

// For a fragment that starts anywhere, and so may touch four cells for each 64 columns.
template <int COUNT, bool TRANSPOSED = false>
DEVICE void apply_prepared_mask(FragmentCoord at, float *s) {
    if (!has_prepared_mask(at.p)) return;
    constexpr int AXIS = TRANSPOSED ? BY_KEY : BY_QUERY, RUN = min_int(COUNT, CELL / 2);
    const prepared_mask *m = &at.p->prepared;
    const int plane = plane_of(m, at.seq->sample, at.head);
    const unsigned row = TRANSPOSED ? at.key : at.query;
    UNROLL
    for (int i = 0; i < COUNT; i += RUN) {
        const unsigned first = (TRANSPOSED ? at.query : at.key) + column_of(i);
        const unsigned last = first + column_of(RUN - 1);
        // Between them, the lanes' corners cover the warp's.
        const bool far = lane_id() % 4 == 3;
        const uint32_t corner =
            cell_at(m, plane, AXIS, (row + lane_id() / 16 * 8) / CELL, (far ? last : first) / CELL);
        if (__all_sync(ALL_LANES, corner == WHOLE_CELL)) continue;
        uint64_t words[2];
        UNROLL
        for (int r = 0; r < 2; r++)
            words[r] = cell_bits(m, plane, AXIS, row + 8 * r, first / CELL) >> first % CELL |
                       cell_bits(m, plane, AXIS, row + 8 * r, last / CELL) << 1 << ~first % CELL;
        apply_bits<RUN>(s + i, words);
    }
}
