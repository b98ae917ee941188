// How sm90.cu loads the caches that TMA cannot: by cp.async, with a look-up for each key. Keys past
// the end repeat the last, and the append has checked the pages.
#pragma once

#include "cuda/attention/forward/tma.cuh"
#include "cuda/ptx/partial_copy.cuh"
#include "cuda/ptx/scalar.cuh"
#include "cuda/ptx/widen.cuh"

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

// ---- 16-bit caches ----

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

// ---- 8-bit caches ----
//
// A vector of codes lands where the first of its two vectors of values belongs. The lane that
// copied it then widens it in place, so the consumers see a 16-bit cache. Codes are exact in 16
// bits, but their products with a scale are not. So the consumers scale the scores and the output,
// and only V's scales for each slot are applied here, where they round no more than the weights do.

template <ak_dtype FORMAT, bool SCALES>
DEVICE void widen_vector(uint4 vector, uint32_t to, float scale) {
    const uint32_t codes[] = {vector.x, vector.y, vector.z, vector.w};
    UNROLL
    for (int half = 0; half < 2; half++) {
        uint32_t pairs[4];
        UNROLL
        for (int i = 0; i < 4; i++) {
            const uint32_t two = widened<FORMAT>(codes[2 * half + i / 2], i % 2);
            const float low = float_of_f16(two), high = float_of_f16(two >> 16);
            pairs[i] = SCALES ? pack_halves(low * scale, high * scale)
                       : MATH == MATH_F16
                           ? two
                           : __byte_perm(bits_of_float(low), bits_of_float(high), 0x7632);
        }
        *(uint4 *)__cvta_shared_to_generic(to ^ 16 * half) = {pairs[0], pairs[1], pairs[2],
                                                              pairs[3]};
    }
}

// Widens what gather_rows copied. The lanes have the keys' scales as they had their places. Reads
// of shared memory yield to wgmma, so several are kept on their way.
template <ak_dtype FORMAT, bool SCALES> DEVICE void widen_rows(uint32_t first, float own_scale) {
    enum { SLABS = slabs_for(HEAD_SIZE), VECTORS = 4 * SLABS, IN_FLIGHT = 3 };
    const auto address = [&](int i) {
        return first + (i / SLABS * 8 + i % SLABS * BLOCK_KEYS) * SLAB_ROW_BYTES;
    };
    uint4 vectors[VECTORS];
    UNROLL
    for (int i = 0; i < VECTORS + IN_FLIGHT; i++) {
        if (const int old = i - IN_FLIGHT; old >= 0)
            widen_vector<FORMAT, SCALES>(vectors[old], address(old),
                                         SCALES ? __shfl_sync(ALL_LANES, own_scale, old / SLABS, 4)
                                                : 1);
        if (i < VECTORS) vectors[i] = *(const uint4 *)__cvta_shared_to_generic(address(i));
    }
}

template <ak_dtype FORMAT> DEVICE void widen_rows(bool scales, uint32_t first, float own_scale) {
    scales ? widen_rows<FORMAT, true>(first, own_scale) : widen_rows<FORMAT, false>(first, 1);
}

// With a third stage, a warp loads a block ahead of its widening.
DEVICE void widen_keys(const Params *params, int which, int half, const ForwardTile *t,
                       unsigned item, unsigned end) {
    enum { AHEAD = KV_STAGES > 2 };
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
                gather_rows<4>(g, which, at, run_start(n, run));
                loading[run] =
                    float_of_bits(load_if<4>(scales + page_of(g, at) * scale->view.sample_stride +
                                                 at.row * scale->view.row_stride,
                                             has(&scale->view) && g.last >= 0, bits_of_float(1)));
                next[run] = look_up(g, key + 32 * run);
            }
        }
        cp_async_commit();
        if (AHEAD && n == item) continue;
        cp_async_wait<AHEAD>();
        NO_UNROLL
        for (int run = 0; run < RUNS; run++) {
            const float *scales_of_runs = AHEAD ? landed : loading;
            const float own = run ? scales_of_runs[RUNS - 1] : scales_of_runs[0];
            const uint32_t first = run_start(n - AHEAD, run);
            const bool scales_here = which == V && scale->per_token;
            if (which == K)
                smem.key_scales[(n - AHEAD) % KV_STAGES][first_row + 32 * run + 8 * vector + down] =
                    own;
            p->k.dtype == AK_I8 ? widen_rows<AK_I8>(scales_here, first, own)
                                : widen_rows<AK_E4M3>(scales_here, first, own);
        }
        fence_proxy_async();
        __syncwarp();
        if (elect_one()) mbarrier_arrive(&smem.kv_pipeline[which].full[(n - AHEAD) % KV_STAGES]);
    }
}

// For a consumer, before it frees the stage: turns q . codes into q . k.
template <int COUNT> DEVICE void apply_key_scales(const Params *params, unsigned item, float *s) {
    const float *scales = smem.key_scales[item % KV_STAGES];
    if (params->problem.cache.scales.k.per_token) {
        UNROLL
        for (int i = 0; i < COUNT; i += 2) {
            const float2 pair = *(const float2 *)(scales + column_of(i) + lane_id() % 4 * 2);
            s[i] *= pair.x, s[i + 1] *= pair.y;
        }
    } else {
        const float scale = scales[0];
        UNROLL
        for (int i = 0; i < COUNT; i++) s[i] *= scale;
    }
    __syncwarp();
}

// The problem as the epilogue needs it, with V's fixed scale among the output's factors.
DEVICE attention_problem with_value_scale(attention_problem p, int head) {
    const cache_scale *scale = &p.cache.scales.v;
    if (!scale->per_token) p.value_scale *= scale_at(scale, 0, (unsigned)head / p.group, 0);
    return p;
}
