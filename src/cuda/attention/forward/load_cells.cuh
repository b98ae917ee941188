// The two threads that load K and V under a prepared mask, following the producer's tiles
// (tma.cuh). Each walks the tile's cells, and K's also describes them to the consumers.
#pragma once

#include "cuda/attention/forward/tma.cuh"

static_assert(!PREPARED_MASKS || (TILE_ROWS == STRIPE && BLOCK_KEYS % CELL == 0));

// Finding a tile takes several trips to memory, so it starts three blocks before the end.
enum { LOOKAHEAD_CELLS = 3 * BLOCK_CELLS };

// Finds the first keys of a block's cells, from unit n on. What is left of a tile's last block gets
// keys past the end, which load as zeros.
DEVICE void find_keys(const MaskedTile *m, WalkCursor *cursor, int n, int *keys) {
    UNROLL
    for (int i = 0; i < BLOCK_CELLS; i++)
        keys[i] = n + i < m->walk.visited
                      ? max_int(CELL * next_unit<1>(&m->walk, cursor, n + i), m->keys.begin)
                      : m->keys.end;
}

// The same by halves. The keys still hold the block before.
DEVICE void find_keys_by_halves(const MaskedTile *m, int n, int *keys) {
    UNROLL
    for (int i = 0; i < BLOCK_CELLS; i++) {
        const int cell =
            next_in_half(&m->walk, i, n == 0 ? m->walk.live.begin : (unsigned)keys[i] / CELL + 1);
        keys[i] = cell < m->walk.live.end ? max_int(CELL * cell, m->keys.begin) : m->keys.end;
    }
}

// Only blocks that need masking are described.
DEVICE void describe_block(const prepared_mask *mask, const MaskedTile *m, int n, const int *keys,
                           VisitedCell *to) {
    if (n >= m->walk.masked && n + BLOCK_CELLS <= m->walk.visited) return;
    uint32_t cells[BLOCK_CELLS][2];
    static_assert(HIDDEN_CELL == 0, "what load_if gives");
    UNROLL
    for (int i = 0; i < BLOCK_CELLS; i++) {
        const unsigned cell = (unsigned)keys[i] / CELL;
        to[i].key = keys[i];
        to[i].by_position = is_masked_by_position<1>(&m->walk, cell);
        UNROLL
        for (int r = 0; r < 2; r++)
            cells[i][r] = load_if<4>(mask->cells + (m->cell_rows[r] + cell), keys[i] < m->keys.end);
        compiler_barrier();
    }
    UNROLL
    for (int i = 0; i < BLOCK_CELLS; i++)
        to[i].cells[0] = cells[i][0], to[i].cells[1] = cells[i][1];
}

template <int WHICH>
DEVICE void load_masked_block(const Params *params, row_run run, const int *keys, unsigned item) {
    uint64_t *full = producer_acquire(&smem.kv_pipeline[WHICH], item);
    mbarrier_arrive_expect_tx(full, block_bytes(WHICH));
    UNROLL
    for (int slab = 0; slab < slabs_for(columns_of(WHICH)); slab++) {
        UNROLL
        for (int i = 0; i < BLOCK_CELLS; i++)
            tma_load(kv_stage(WHICH, item % KV_STAGES)[slab][CELL * i],
                     WHICH == K ? &params->k : &params->v, run, keys[i], slab, full, READ_AGAIN);
    }
}

template <int WHICH> DEVICE void load_cells(const Params *params) {
    pdl_wait();
    for (unsigned tiles = 0, item = 0;; tiles++, item++) {
        consumer_wait(&smem.q_pipeline, tiles);
        if (smem.tiles[tiles % TILE_STAGES].blocks == 0) return lend_stage(WHICH, item);
        const MaskedTile *m = &smem.masked_tiles[tiles % TILE_STAGES];
        WalkCursor cursor = {};
        int n = 0, keys[BLOCK_CELLS] = {};
        NO_UNROLL
        do {
            const int left = m->walk.visited - n;
            // The producer counts on exactly one arrival for each tile.
            if (left <= LOOKAHEAD_CELLS && (n == 0 || left + BLOCK_CELLS > LOOKAHEAD_CELLS))
                mbarrier_arrive(&smem.tile_wanted);
            if (BLOCK_CELLS == 2 && m->by_halves)
                find_keys_by_halves(m, n, keys);
            else
                find_keys(m, &cursor, n, keys);
            if (WHICH == K)
                describe_block(&params->problem.prepared, m, n, keys,
                               smem.visited[item % CELL_STAGES]);
            if (n == 0) lend_stage(WHICH, item);
            load_masked_block<WHICH>(params, m->runs[WHICH], keys, item++);
            n += BLOCK_CELLS;
        } while (n < m->walk.visited);
    }
}
