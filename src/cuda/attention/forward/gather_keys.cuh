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
    int last;    // key
    int columns; // from the lane's first on, or 0 if the tile has no keys
};

template <int VECTOR_COLUMNS>
DEVICE Gather start_gather(const Params *params, int which, const ForwardTile *t, int vector) {
    const attention_problem *p = &params->problem;
    const key_map *m = &p->cache;
    const int sample = t->seq.sample, last = t->seq.keys.end - 1;
    char *origin = view_at(which == K ? &p->k : &p->v, m->table.data ? 0 : sample,
                           (unsigned)t->head / p->group, 0, 0);
    const int columns = (which == K ? p->head_size : p->v_head_size) - VECTOR_COLUMNS * vector;
    return {m,
            &params->slot_strides[which],
            opaque_address((char *)m->table.data + sample * m->table.stride),
            opaque_address(origin + VECTOR_BYTES * vector),
            last,
            last < t->first_key ? 0 : columns};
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

// Starts to copy a run of keys. LANES neighbours copy each row of a slab, and have the
// places of those that they copy. `to` is the lane's first vector.
template <int LANES>
DEVICE void gather_rows(const Gather &g, int which, key_place at, uint32_t to) {
    enum { DOWN = 32 / LANES, ROWS = 32 / DOWN };
    const int own = page_of(g, at) * g.strides->page + at.row * g.strides->row;
    int slots[ROWS];
    UNROLL
    for (int i = 0; i < ROWS; i++) slots[i] = __shfl_sync(ALL_LANES, own, i, LANES);
    UNROLL
    for (int i = 0; i < ROWS; i++) {
        const char *from = g.origin + (int64_t)slots[i] * g.strides->unit;
        char *row =
            (char *)__cvta_shared_to_generic(to ^ DOWN * i % 8 * 16) + DOWN * i * SLAB_ROW_BYTES;
        UNROLL
        for (int slab = 0; slab < slabs_for(columns_of(which)); slab++)
            cp_async(row + slab * BLOCK_KEYS * SLAB_ROW_BYTES, from + slab * LANES * VECTOR_BYTES,
                     slab * SLAB_COLUMNS < g.columns);
    }
}

// For a 16-bit cache.
DEVICE void copy_keys(const Params *params, int which, int half, const ForwardTile *t,
                      unsigned item, unsigned end) {
    const int vector = fresh_lane_id() % 8, down = fresh_lane_id() / 8;
    const int first_row = 32 * RUNS * half;
    const Gather g = start_gather<8>(params, which, t, vector);
    int key = t->first_key + first_row + 4 * vector + down;
    key_place next = look_up(g, key);
    NO_UNROLL
    for (; item != end; item++) {
        uint64_t *full = producer_acquire(&smem.kv_pipeline[which], item);
        uint32_t to = smem_address(smem.kv[which][item % KV_STAGES][0][first_row + down]) +
                      (vector ^ down) * 16;
        NO_UNROLL
        for (int run = 0; run < RUNS; run++, to += 32 * SLAB_ROW_BYTES) {
            const key_place at = next;
            next = look_up(g, key += run < RUNS - 1 ? 32 : 32 + 32 * RUNS);
            gather_rows<8>(g, which, at, to);
        }
        cp_async_hold(full);
        __syncwarp();
        if (elect_one()) mbarrier_arrive(full);
    }
}
