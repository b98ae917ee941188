// How sm90.cu loads the caches that TMA cannot: by cp.async, with a look-up for each key. Keys past
// the end repeat the last, and the append has checked the pages.
#pragma once

#include "cuda/attention/forward/tma.cuh"
#include "cuda/ptx/partial_copy.cuh"
#include "cuda/ptx/scalar.cuh"
#include "cuda/ptx/widen.cuh"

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

// Starts to copy 32 keys, or KEYS if fewer. LANES neighbours copy each row of a slab, and have the
// places of those that they copy. `to` is the lane's first vector.
template <int LANES, int KEYS>
DEVICE void gather_rows(const Gather &g, int which, key_place at, uint32_t to) {
    enum { DOWN = 32 / LANES, ROWS = min_int(KEYS, 32) / DOWN };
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

// ---- 16-bit caches ----

DEVICE void copy_keys(const Params *params, int which, const ForwardTile *t, unsigned item,
                      unsigned end) {
    const int vector = fresh_lane_id() % 8, down = fresh_lane_id() / 8;
    const Gather g = start_gather<8>(params, which, t, vector);
    int key = t->first_key + 4 * vector + down;
    key_place next = look_up(g, key);
    NO_UNROLL
    for (; item != end; item++) {
        uint64_t *full = producer_acquire(&smem.kv_pipeline[which], item);
        uint32_t to =
            smem_address(smem.kv[which][item % KV_STAGES][0][down]) + (vector ^ down) * 16;
        NO_UNROLL
        for (int row = 0; row < BLOCK_KEYS; row += 32, to += 32 * SLAB_ROW_BYTES) {
            const key_place at = next;
            next = look_up(g, key += 32);
            gather_rows<8, BLOCK_KEYS>(g, which, at, to);
        }
        cp_async_hold(full);
        __syncwarp();
        if (elect_one()) mbarrier_arrive(full);
    }
}

// ---- 8-bit caches ----
//
// A vector of codes lands where the first of its two vectors of values belongs. The lane that
// copied it then widens it in place, so the consumers see a 16-bit cache.

template <ak_dtype FORMAT> DEVICE void widen_vector(uint32_t at, float scale) {
    const uint4 vector = *(const uint4 *)__cvta_shared_to_generic(at);
    const uint32_t codes[] = {vector.x, vector.y, vector.z, vector.w};
    uint32_t pairs[8];
    UNROLL
    for (int i = 0; i < 8; i++) {
        const uint32_t two = widened<FORMAT>(codes[i / 2], i % 2);
        pairs[i] = pack_halves(float_of_f16(two) * scale, float_of_f16(two >> 16) * scale);
    }
    UNROLL
    for (int i = 0; i < 2; i++)
        *(uint4 *)__cvta_shared_to_generic(at ^ 16 * i) = {pairs[4 * i], pairs[4 * i + 1],
                                                           pairs[4 * i + 2], pairs[4 * i + 3]};
}

// Widens what gather_rows copied. The lanes have the keys' scales as they had their places.
template <ak_dtype FORMAT> DEVICE void widen_rows(int which, uint32_t first, float own_scale) {
    NO_UNROLL
    for (int i = 0; i < 4; i++, first += 8 * SLAB_ROW_BYTES) {
        const float scale = __shfl_sync(ALL_LANES, own_scale, i, 4);
        UNROLL
        for (int slab = 0; slab < slabs_for(columns_of(which)); slab++)
            widen_vector<FORMAT>(first + slab * BLOCK_KEYS * SLAB_ROW_BYTES, scale);
    }
}

// A warp takes half of each block's keys. With a third stage, it loads a block ahead of its
// widening.
DEVICE void widen_keys(const Params *params, int which, int half, const ForwardTile *t,
                       unsigned item, unsigned end) {
    enum { RUNS = max_int(BLOCK_KEYS / 64, 1), AHEAD = KV_STAGES > 2 };
    const attention_problem *p = &params->problem;
    const cache_scale *scale = which == K ? &p->cache.scales.k : &p->cache.scales.v;
    const int vector = fresh_lane_id() % 4, down = fresh_lane_id() / 4,
              first_row = 32 * RUNS * half;
    const Gather g = start_gather<16>(params, which, t, vector);
    const char *scales = view_at(&scale->view, p->cache.table.data ? 0 : t->seq.sample,
                                 (unsigned)t->head / p->group, 0, 0);
    const auto run_start = [&](unsigned n, int run) {
        return smem_address(smem.kv[which][n % KV_STAGES][0][first_row + 32 * run + down]) +
               (2 * vector ^ down) * 16;
    };
    int key = t->first_key + first_row + 8 * vector + down;
    key_place next[RUNS];
    float loading[RUNS] = {};
    UNROLL
    for (int run = 0; run < RUNS; run++) next[run] = look_up(g, key + 32 * run);
    NO_UNROLL
    for (unsigned n = item; n != end + AHEAD; n++) {
        float landed[RUNS];
        UNROLL
        for (int run = 0; run < RUNS; run++) landed[run] = loading[run];
        if (n != end) {
            producer_acquire(&smem.kv_pipeline[which], n);
            key += BLOCK_KEYS;
            UNROLL
            for (int run = 0; run < RUNS; run++) {
                const key_place at = next[run];
                gather_rows<4, 32>(g, which, at, run_start(n, run));
                loading[run] = float_of_bits(
                    load_if<4>(scales + page_of(g, at) * scale->view.sample_stride +
                                   at.row * scale->view.row_stride,
                               has(&scale->view) && g.last >= 0, bits_of_float(1)));
                next[run] = look_up(g, key + 32 * run);
            }
        }
        cp_async_commit();
        if (AHEAD && n == item) continue;
        cp_async_wait<AHEAD>();
        UNROLL
        for (int run = 0; run < RUNS; run++)
            (p->k.dtype == AK_I8 ? widen_rows<AK_I8>(which, run_start(n - AHEAD, run),
                                                     (AHEAD ? landed : loading)[run])
                                 : widen_rows<AK_E4M3>(which, run_start(n - AHEAD, run),
                                                       (AHEAD ? landed : loading)[run]));
        fence_proxy_async();
        __syncwarp();
        if (elect_one()) mbarrier_arrive(&smem.kv_pipeline[which].full[(n - AHEAD) % KV_STAGES]);
    }
}
