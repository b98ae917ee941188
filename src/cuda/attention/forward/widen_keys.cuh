// How sm90.cu reads an 8-bit cache. A key's codes land in the last slabs of its row, and the last
// warpgroup widens them in place, so wgmma sees a 16-bit cache. It also gathers them, unless the
// pages suit TMA and the scales are fixed.
//
// Codes are exact in 16 bits, but their products with a scale are not. So the consumers scale the
// scores and the output. Only V's scales for each slot go into the values, where they round no more
// than the weights do.
//
// Every instruction here delays the softmax, and widening to bf16 takes four times as many as to
// fp16. So the fp16 variants also serve bf16 queries, unless V's scales need bf16's range.
#pragma once

#include "cuda/attention/forward/gather_keys.cuh"
#include "cuda/lib/fp16_range.cuh"
#include "cuda/ptx/widen.cuh"

// ---- The last warpgroup ----

enum { SLABS = slabs_for(QK_HEAD_SIZE), CODE_SLABS = (SLABS + 1) / 2 };

template <ak_dtype FORMAT, bool SCALES>
DEVICE void widen_vector(uint4 vector, uint32_t to, int offset, float scale) {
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
        *(uint4 *)((char *)__cvta_shared_to_generic(to ^ 16 * half) +
                   offset) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
}

// Widens the run that starts at `first`. Each lane has the scale of the key that it looked up.
// Reads of shared memory yield to wgmma, so several are kept on their way.
template <ak_dtype FORMAT, bool SCALES> DEVICE void widen_rows(uint32_t first, float own_scale) {
    enum { VECTORS = 4 * SLABS, IN_FLIGHT = 3 };
    // Four lanes take a row of a slab. Eight then meet in no bank, as they read or write.
    const unsigned lane = fresh_lane_id(), row = lane / 8 ^ lane / 4 % 2 * 5;
    const uint32_t codes = first + row * SLAB_ROW_BYTES + (lane % 4 ^ row) * 16;
    const uint32_t values = first + row * SLAB_ROW_BYTES + (lane % 4 * 2 ^ row) * 16;
    const auto offset = [](int i, int slab) {
        return (i / SLABS * 8 + slab * BLOCK_KEYS) * SLAB_ROW_BYTES;
    };
    uint4 vectors[VECTORS];
    UNROLL
    for (int i = 0; i < VECTORS + IN_FLIGHT; i++) {
        __syncwarp();
        if (const int old = i - IN_FLIGHT; old >= 0)
            widen_vector<FORMAT, SCALES>(
                vectors[old], values, offset(old, old % SLABS),
                SCALES ? __shfl_sync(ALL_LANES, own_scale, lane_of_key(row) + old / SLABS * 2) : 1);
        if (const int slab = i % SLABS; i < VECTORS)
            vectors[i] = *(const uint4 *)((char *)__cvta_shared_to_generic(codes ^ slab % 2 * 64) +
                                          offset(i, SLABS - CODE_SLABS + slab / 2));
    }
}

template <ak_dtype FORMAT> DEVICE void widen_rows(bool scales, uint32_t first, float own_scale) {
    scales ? widen_rows<FORMAT, true>(first, own_scale) : widen_rows<FORMAT, false>(first, 1);
}

// Ends a warp's work on a stage.
DEVICE void publish_stage(int which, unsigned item) {
    fence_proxy_async();
    __syncwarp();
    if (elect_one()) mbarrier_arrive(&smem.kv_pipeline[which].full[item % KV_STAGES]);
}

DEVICE void widen_boxes(const Params *params, int which, int half, const ForwardTile *t,
                        unsigned item, unsigned end) {
    const attention_problem *p = &params->problem;
    const float scale = scale_at(&p->cache.scales.k, 0, (unsigned)t->head / p->group, 0);
    NO_UNROLL
    for (; item != end; item++) {
        const unsigned stage = item % KV_STAGES;
        mbarrier_wait(&smem.codes_landed[which][stage], item / KV_STAGES % 2);
        if (which == K && half == 0) smem.key_scales[stage][0] = scale;
        NO_UNROLL
        for (int run = RUNS * half; run < RUNS * (half + 1); run++) {
            const uint32_t first = smem_address(kv_stage(which, stage)[0][32 * run]);
            p->k.dtype == AK_I8 ? widen_rows<AK_I8, false>(first, 1)
                                : widen_rows<AK_E4M3, false>(first, 1);
        }
        publish_stage(which, item);
    }
}

// With a third stage, a warp loads a block ahead of its widening.
DEVICE void widen_keys(const Params *params, int which, int half, const ForwardTile *t,
                       unsigned item, unsigned end) {
    enum { AHEAD = KV_STAGES > 2 };
    const attention_problem *p = &params->problem;
    const cache_scale *scale = which == K ? &p->cache.scales.k : &p->cache.scales.v;
    const int first_row = 32 * RUNS * half;
    const Gather g = start_gather(params, which, t);
    const char *scales = view_at(&scale->view, p->cache.table.data ? 0 : t->seq.sample,
                                 (unsigned)t->head / p->group, 0, 0);
    const auto run_start = [&](unsigned n, int run) {
        return smem_address(kv_stage(which, n % KV_STAGES)[0][first_row + 32 * run]);
    };
    int key = t->first_key + first_row + key_of_lane(fresh_lane_id());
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
                gather_run<CODE_SLABS>(g, at,
                                       run_start(n, run) +
                                           (SLABS - CODE_SLABS) * BLOCK_KEYS * SLAB_ROW_BYTES +
                                           landing_offset(fresh_lane_id()));
                loading[run] = float_of_bits(
                    load_if<4>(scales + page_of(g, at) * scale->view.sample_stride +
                                   at.row * scale->view.row_stride,
                               has(&scale->view) && g.last >= t->first_key, bits_of_float(1)));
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
                smem.key_scales[(n - AHEAD) % KV_STAGES]
                               [first_row + 32 * run + key_of_lane(fresh_lane_id())] = own;
            p->k.dtype == AK_I8 ? widen_rows<AK_I8>(scales_here, first, own)
                                : widen_rows<AK_E4M3>(scales_here, first, own);
        }
        publish_stage(which, n - AHEAD);
    }
}

// ---- The consumers ----

DEVICE bool narrows_queries(const Params *params) {
    return KEY_LOADS == WIDENED && MATH == MATH_F16 && params->problem.q.dtype == AK_BF16;
}

// Turns the warp's rows of q from bf16 into fp16, in place. Each then counts in its `units`, which
// is 1 if its size allows.
template <typename Queries> DEVICE void narrow_queries(Queries &q, float *units) {
    enum { COUNT = QK_HEAD_SIZE / 4 };
    const int first_row = WARP_ROWS * consumer_warp();
    uint32_t pairs[COUNT], largest[2] = {};
    UNROLL
    for (int i = 0; i < COUNT; i += 4) ldmatrix_x4(pairs + i, lane_fragment(q, first_row, i / 4));
    UNROLL
    for (int i = 0; i < COUNT; i++)
        largest[i % 2] = __vmaxu2(largest[i % 2], pairs[i] & 0x7fff7fff);
    float factors[2];
    UNROLL
    for (int r = 0; r < 2; r++) {
        uint32_t bits = max(largest[r], largest[r] << 16);
        UNROLL
        for (int step = 1; step < 4; step *= 2)
            bits = max(bits, __shfl_xor_sync(ALL_LANES, bits, step));
        const int exponent = max_int(exponent_of(bits), 14); // so that its unit is normal
        const bool fits = bits == 0 || (exponent >= 127 - 4 && exponent < 127 + 15);
        factors[r] = fits ? 1 : inverse_power_with(exponent) * HEADROOM;
        units[r] = fits ? 1 : power_with(exponent) / HEADROOM;
    }
    UNROLL
    for (int i = 0; i < COUNT; i++)
        pairs[i] = pack_halves(float_of_bits(pairs[i] << 16) * factors[i % 2],
                               float_of_bits(pairs[i] & 0xffff0000) * factors[i % 2]);
    UNROLL
    for (int i = 0; i < COUNT; i += 4) stmatrix_x4(lane_fragment(q, first_row, i / 4), pairs + i);
    fence_proxy_async();
}

// Turns products with codes into q . k, before their stage is freed. `units` are the rows'.
template <int COUNT>
DEVICE void scale_products(const Params *params, unsigned item, const float *units, float *s) {
    const float *scales = smem.key_scales[item % KV_STAGES];
    const bool per_token = params->problem.cache.scales.k.per_token;
    const float fixed = per_token ? 1 : scales[0];
    const float factors[] = {units[0] * fixed, units[1] * fixed};
    if (__any_sync(ALL_LANES, factors[0] != 1 || factors[1] != 1)) {
        UNROLL
        for (int i = 0; i < COUNT; i++) s[i] *= factors[row_of(i)];
    }
    if (per_token) {
        UNROLL
        for (int i = 0; i < COUNT; i += 2) {
            const float2 pair = *(const float2 *)(scales + column_of(i) + lane_id() % 4 * 2);
            s[i] *= pair.x, s[i + 1] *= pair.y;
        }
    }
    __syncwarp();
}

// The problem as the epilogue needs it, with V's fixed scale among the output's factors.
DEVICE attention_problem with_value_scale(attention_problem p, int head) {
    const cache_scale *scale = &p.cache.scales.v;
    if (!scale->per_token) p.value_scale *= scale_at(scale, 0, (unsigned)head / p.group, 0);
    return p;
}

// In place of write_fragment, for narrowed queries.
DEVICE void write_bf16_fragment(char *to, const float *x, const float *factor) {
    uint32_t pairs[4];
    UNROLL
    for (int i = 0; i < 4; i++)
        pairs[i] = bf16x2_of_floats(x[2 * i] * factor[i % 2], x[2 * i + 1] * factor[i % 2]);
    stmatrix_x4(to, pairs);
}
