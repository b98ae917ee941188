// The warps of sm90.cu that load a cache's K and V, following the producer's tiles. A lone warp
// runs only some 300 instructions in a block's time, so the lanes look up 32 boxes or keys at once.
#pragma once

#include "cuda/attention/forward/widen_keys.cuh"

// Waits for an item's stage to be empty, and returns the barrier that its boxes complete.
DEVICE uint64_t *acquire_landing(int which, unsigned item) {
    uint64_t *full = producer_acquire(&smem.kv_pipeline[which], item);
    return KEY_LOADS == WIDENED ? &smem.codes_landed[which][item % KV_STAGES] : full;
}

// By TMA. A block is several boxes, none across a page's end, and each has its lane.
DEVICE void load_boxes(const Params *params, int which, const ForwardTile *t, unsigned item,
                       unsigned end) {
    const attention_problem *p = &params->problem;
    const int slabs = KEY_LOADS == WIDENED ? CODE_SLABS : slabs_for(columns_of(which));
    const int first_slab = KEY_LOADS == WIDENED ? SLABS - CODE_SLABS : 0;
    const int lane_keys = params->box_keys * fresh_lane_id(),
              span = 32 * params->box_keys / BLOCK_KEYS * BLOCK_KEYS;
    NO_UNROLL
    for (int key = t->first_key + lane_keys; item != end; key += span) {
        const int kv_head = (unsigned)t->head / p->group;
        const row_run run =
            box_run(which == K ? k_source(p, &t->seq, kv_head) : v_source(p, &t->seq, kv_head), key,
                    params->box_keys);
        NO_UNROLL
        for (int first = 0; first < span && item != end; first += BLOCK_KEYS, item++) {
            ask_for_tile_if(KEY_LOADS != WIDENED && end - item == BLOCKS_AHEAD + 1);
            uint64_t *full = acquire_landing(which, item);
            if (elect_one()) mbarrier_arrive_expect_tx(full, slabs * BLOCK_KEYS * SLAB_ROW_BYTES);
            const unsigned row = lane_keys - first;
            UNROLL
            for (int slab = 0; slab < slabs && row < BLOCK_KEYS; slab++)
                tma_load(kv_stage(which, item % KV_STAGES)[first_slab + slab][row],
                         which == K ? &params->k : &params->v, run, 0, slab, full, READ_AGAIN);
            __syncwarp();
        }
    }
}

// Calls lend(item) and then load(tile, item, end) for each tile. See lend_stage for the former.
template <typename Lend, typename Load> DEVICE void follow_tiles(Lend lend, Load load) {
    pdl_wait();
    for (unsigned tiles = 0, item = 0;; tiles++, item++) {
        consumer_wait(&smem.q_pipeline, tiles);
        const ForwardTile *t = &smem.tiles[tiles % TILE_STAGES];
        if (elect_one()) lend(item);
        const unsigned end = item + uniform(t->blocks);
        if (item == end) return;
        ask_for_tile_if(KEY_LOADS != WIDENED && end - item <= BLOCKS_AHEAD);
        load(t, item, end);
        ask_for_tile_if(KEY_LOADS == WIDENED);
        item = end;
    }
}

// For a warp of the first warpgroup.
DEVICE void load_pages(const Params *params, int which) {
    follow_tiles(
        [&](unsigned item) {
            if (item > 0) mbarrier_arrive(acquire_landing(which, item - 1));
        },
        [&](const ForwardTile *t, unsigned item, unsigned end) {
            load_boxes(params, which, t, item, end);
        });
}

// For a warp of the last one, which takes a `half` of each block.
DEVICE void gather_pages(const Params *params, int which, int half) {
    follow_tiles([&](unsigned item) { lend_stage(which, item); },
                 [&](const ForwardTile *t, unsigned item, unsigned end) {
                     if (KEY_LOADS == GATHERED)
                         copy_keys(params, which, half, t, item, end);
                     else if (has_boxes(params))
                         widen_boxes(params, which, half, t, item, end);
                     else
                         widen_keys(params, which, half, t, item, end);
                 });
}
