// How sm90.cu loads the caches that TMA cannot: by cp.async, with a look-up for each key. Keys past
// the end repeat the last, and the append has checked the pages.
#pragma once

#include "cuda/attention/forward/tma.cuh"
#include "cuda/ptx/partial_copy.cuh"
#include "cuda/ptx/scalar.cuh"

enum { RUNS = max_int(BLOCK_KEYS / 64, 1) }; // of 32 keys, in a warp's half of a block

// K or V of a tile, for a lane that copies the same vector of every slab that it visits.
struct Gather {
    const key_map *map;
    const slot_strides *strides;
    const char *entries, *origin;
    int last;  // key
    int bytes; // of a row, from the lane's first on, or 0 if the tile has no keys
};

DEVICE Gather start_gather(const Params *params, int which, const ForwardTile *t) {
    enum { ELEMENT_BYTES = KEY_LOADS == WIDENED ? 1 : 2 };
    const int skipped = fresh_lane_id() % 8 * VECTOR_BYTES;
    const attention_problem *p = &params->problem;
    const key_map *m = &p->cache;
    const int sample = t->seq.sample, last = t->seq.keys.end - 1;
    char *origin = view_at(which == K ? &p->k : &p->v, m->table.data ? 0 : sample,
                           (unsigned)t->head / p->group, 0, 0);
    const int bytes = (which == K ? p->head_size : p->v_head_size) * ELEMENT_BYTES - skipped;
    return {m,
            &params->slot_strides[which],
            opaque_address((char *)m->table.data + sample * m->table.stride),
            opaque_address(origin + skipped),
            last,
            last < t->first_key ? 0 : bytes};
}

// Starts to read the key's page, which is 0 without a table.
DEVICE key_place look_up(const Gather &g, int key) {
    const key_map *m = g.map;
    const int slot = modulo(max_int(min_int(key, g.last), 0), m->ring),
              entry = quotient(slot, m->page_size);
    return {(int)load_if<4>(g.entries + entry * m->entry_stride, m->table.data && g.last >= 0),
            slot - entry * m->page_size.value};
}

DEVICE int page_of(const Gather &g, key_place at) {
    return min((unsigned)at.page, g.map->pages - 1U);
}

// The key of a run that a lane looks up. Eight neighbours have those of the rows that they copy.
DEVICE int key_of_lane(unsigned lane) { return lane % 8 * 4 + lane / 8; }
DEVICE int lane_of_key(unsigned key) { return key % 4 * 8 + key / 4; }

// Where a lane's first vector of a run lands.
DEVICE uint32_t landing_offset(unsigned lane) {
    return lane / 8 * SLAB_ROW_BYTES + (lane % 8 ^ lane / 8) * 16;
}

// Starts to copy a run of keys. cp.async is several times slower unless 128 bytes stay together.
template <int SLABS> DEVICE void gather_run(const Gather &g, key_place at, uint32_t to) {
    enum { ROWS = 8 };
    const int own = page_of(g, at) * g.strides->page + at.row * g.strides->row;
    int slots[ROWS];
    UNROLL
    for (int i = 0; i < ROWS; i++) slots[i] = __shfl_sync(ALL_LANES, own, i, 8);
    UNROLL
    for (int i = 0; i < ROWS; i++) {
        const char *from = g.origin + (int64_t)slots[i] * g.strides->unit;
        char *row = (char *)__cvta_shared_to_generic(to ^ i % 2 * 64) + 4 * i * SLAB_ROW_BYTES;
        UNROLL
        for (int slab = 0; slab < SLABS; slab++)
            cp_async(row + slab * BLOCK_KEYS * SLAB_ROW_BYTES, from + slab * SLAB_ROW_BYTES,
                     slab * SLAB_ROW_BYTES < g.bytes);
    }
}

// For a 16-bit cache.
DEVICE void copy_keys(const Params *params, int which, int half, const ForwardTile *t,
                      unsigned item, unsigned end) {
    const int lane = fresh_lane_id(), first_row = 32 * RUNS * half;
    const Gather g = start_gather(params, which, t);
    int key = t->first_key + first_row + key_of_lane(lane);
    key_place next[RUNS];
    UNROLL
    for (int run = 0; run < RUNS; run++) next[run] = look_up(g, key + 32 * run);
    NO_UNROLL
    for (; item != end; item++) {
        key_place at[RUNS];
        key += BLOCK_KEYS;
        UNROLL
        for (int run = 0; run < RUNS; run++)
            at[run] = next[run], next[run] = look_up(g, key + 32 * run);
        ask_for_tile_if(end - item == BLOCKS_AHEAD + 1);
        uint64_t *full = producer_acquire(&smem.kv_pipeline[which], item);
        const uint32_t to =
            smem_address(kv_stage(which, item % KV_STAGES)[0][first_row]) + landing_offset(lane);
        UNROLL
        for (int run = 0; run < RUNS; run++)
            gather_run<slabs_for(QK_HEAD_SIZE)>(g, at[run], to + run * 32 * SLAB_ROW_BYTES);
        cp_async_hold(full);
        __syncwarp();
        if (elect_one()) mbarrier_arrive(full);
    }
}
