// The two warps of sm90.cu that load paged K and V, following the producer's tiles. A lone warp
// runs only some 300 instructions in a block's time, so the lanes look up 32 boxes or keys at once.
#pragma once

#include "cuda/attention/forward/tma.cuh"
#include "cuda/ptx/partial_copy.cuh"
#include "cuda/ptx/scalar.cuh"

// By TMA. A block is several boxes, none across a page's end, and each has its lane.
DEVICE void load_boxes(const Params *params, int which, const ForwardTile *t, unsigned item,
                       unsigned end) {
    const attention_problem *p = &params->problem;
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
            uint64_t *full = producer_acquire(&smem.kv_pipeline[which], item);
            if (elect_one()) mbarrier_arrive_expect_tx(full, block_bytes(which));
            const unsigned row = lane_keys - first;
            UNROLL
            for (int slab = 0; slab < slabs_for(columns_of(which)) && row < BLOCK_KEYS; slab++)
                tma_load(smem.kv[which][item % KV_STAGES][slab][row],
                         which == K ? &params->k : &params->v, run, 0, slab, full, READ_AGAIN);
            __syncwarp();
        }
    }
}

// By cp.async, for pages of any size. Eight lanes copy each row of a slab, and look up eight keys
// of every 32. Keys past the end repeat the last, and the append has checked the pages.
DEVICE void copy_keys(const Params *params, int which, const ForwardTile *t, unsigned item,
                      unsigned end) {
    enum { AT_ONCE = BLOCK_KEYS % 32 ? 16 : 32 };
    const attention_problem *p = &params->problem;
    const key_map *m = &p->cache;
    const slot_strides *strides = &params->slot_strides[which];
    const int sample = uniform(t->seq.sample), last = uniform(t->seq.keys.end - 1);
    const char *entries = opaque_address((char *)m->table.data + sample * m->table.stride);
    const int vector = fresh_lane_id() % 8, down = fresh_lane_id() / 8;
    const char *origin =
        opaque_address(view_at(which == K ? &p->k : &p->v, m->table.data ? 0 : sample,
                               (unsigned)t->head / p->group, 0, 0) +
                       16 * vector);
    const int columns =
        last < t->first_key ? 0 : (which == K ? p->head_size : p->v_head_size) - 8 * vector;
    const auto look_up = [&](int key) {
        const int slot = modulo(max_int(min_int(key, last), 0), m->ring),
                  entry = quotient(slot, m->page_size);
        return key_place{
            (int)load_if<4>(entries + entry * m->entry_stride, m->table.data && last >= 0),
            slot - entry * m->page_size.value};
    };
    int key = t->first_key + 4 * vector + down;
    key_place next = look_up(key);
    NO_UNROLL
    for (; item != end; item++) {
        uint64_t *full = producer_acquire(&smem.kv_pipeline[which], item);
        uint32_t to =
            smem_address(smem.kv[which][item % KV_STAGES][0][down]) + (vector ^ down) * 16;
        NO_UNROLL
        for (int row = 0; row < BLOCK_KEYS; row += AT_ONCE, to += AT_ONCE * SLAB_ROW_BYTES) {
            const int own =
                min((unsigned)next.page, m->pages - 1U) * strides->page + next.row * strides->row;
            next = look_up(key += AT_ONCE);
            int slots[AT_ONCE / 4];
            UNROLL
            for (int i = 0; i < AT_ONCE / 4; i++) slots[i] = __shfl_sync(ALL_LANES, own, i, 8);
            UNROLL
            for (int i = 0; i < AT_ONCE / 4; i++) {
                const char *from = origin + (int64_t)slots[i] * strides->unit;
                UNROLL
                for (int slab = 0; slab < slabs_for(columns_of(which)); slab++)
                    cp_async((char *)__cvta_shared_to_generic(to ^ i % 2 * 64) +
                                 (slab * BLOCK_KEYS + 4 * i) * SLAB_ROW_BYTES,
                             from + slab * SLAB_ROW_BYTES, slab * SLAB_COLUMNS < columns);
            }
        }
        cp_async_hold(full);
        __syncwarp();
        if (elect_one()) mbarrier_arrive(full);
    }
}

DEVICE void load_pages(const Params *params, int which) {
    pdl_wait();
    for (unsigned tiles = 0, item = 0;; tiles++, item++) {
        consumer_wait(&smem.q_pipeline, tiles);
        const ForwardTile *t = &smem.tiles[tiles % TILE_STAGES];
        if (elect_one()) lend_stage(which, item);
        const unsigned end = item + uniform(t->blocks);
        if (item == end) return;
        if (GATHERS_KEYS)
            copy_keys(params, which, t, item, end);
        else
            load_boxes(params, which, t, item, end);
        item = end;
        mbarrier_arrive(&smem.tile_wanted);
    }
}
