// The append as a kernel of its own, for steps that decode.cu cannot do in one launch. It checks
// each sample, applies RoPE to its new keys, and writes them and the values to the cache. If an
// attention kernel follows, it also leaves that the rotated queries and each sample's key range.
//
// A warp moves some heads of one token, and waits for no other. Each CTA checks all its sample's
// pages first, so an invalid sample's cache stays as it is.
#include "cuda/attention/decode/head_subset.cuh"
#include "cuda/attention/decode/params.h"
#include "cuda/attention/decode/tokens.cuh"

// Calls store(head, its token) for some heads of one row, a few at a time so that their loads
// overlap.
template <typename Store>
DEVICE void move_heads(const rotary *r, const view *from, int sample, int row, range heads,
                       int columns, Store store) {
    enum { BATCH = 512 / HEAD_SIZE };
    NO_UNROLL
    for (int first = heads.begin; first < heads.end; first += BATCH) {
        Token rows[BATCH];
        UNROLL
        for (int i = 0; i < BATCH; i++)
            rows[i] =
                load_token(r, view_at(from, sample, min_int(first + i, heads.end - 1), row, 0),
                           from->column_stride, columns);
        UNROLL
        for (int i = 0; i < BATCH && first + i < heads.end; i++) store(first + i, rows[i]);
    }
}

// Where K or V of a new token goes.
struct Destination {
    const view *cache;
    const cache_scale *scale;
    int64_t chunk_stride;
    int columns;
    key_place at;
    const CosSin *angles; // for K
};

// Returns false if the cache cannot hold the token: int8 has no NaN, unless its scale can be one.
DEVICE bool store_codes(const rotary *r, const Destination &to, int head, const Token &t) {
    float2 x[LANE_PAIRS];
    uint32_t largest = 0;
    UNROLL
    for (int i = 0; i < LANE_PAIRS; i++) {
        x[i] = to.angles && lane_pair(i) < r->pairs ? rotated_pair(r, *to.angles, t, i)
                                                    : pair_of(t, i);
        largest = max(largest, max(bits_of_float(fabsf(x[i].x)), bits_of_float(fabsf(x[i].y))));
    }
    const ak_dtype format = to.cache->dtype;
    const float own = scale_for_largest(__reduce_max_sync(ALL_LANES, largest), format);
    const float scale = to.scale->per_token ? own : scale_at(to.scale, 0, head, 0);
    if (to.scale->per_token)
        *(float *)view_at(&to.scale->view, to.at.page, head, to.at.row, 0) = own;
    uint8_t *row = (uint8_t *)view_at(to.cache, to.at.page, head, to.at.row, 0);
    UNROLL
    for (int i = 0; i < LANE_PAIRS; i++) {
        const column_pair c = columns_of_pair(r, lane_pair(i));
        if (c.first < to.columns) row[c.first] = code_of(x[i].x, scale, format);
        if (c.second < to.columns) row[c.second] = code_of(x[i].y, scale, format);
    }
    return format != AK_I8 || to.scale->per_token || !isnan(own);
}

DEVICE bool store_in_cache(const rotary *r, const Destination &to, int head, Token t) {
    if (QUANTISES) return store_codes(r, to, head, t);
    if (to.angles) apply_rope(r, *to.angles, &t);
    char *row = view_at(to.cache, to.at.page, head, to.at.row, 0);
    store_token(
        r, t, [&](int column) { return row + column_offset(to.cache, to.chunk_stride, column); },
        to.columns);
    return true;
}

// Returns whether the cache could hold the token.
DEVICE bool append_keys(const decode_problem *d, const decode_step *step, int token, range heads) {
    const attention_problem *p = &d->attention;
    const rotary *r = &d->rotation;
    const int sample = step->s.sample, row = step->tokens.keys.begin + token;
    const key_place at = place_new_key(d, step, token);
    if (at.page < 0) return true;
    const CosSin angles = load_cos_sin(r, sample, step->at.rotary_start, token);
    bool held = true;
    const auto move = [&](const view *from, range some, const Destination &to) {
        move_heads(r, from, sample, row, some, to.columns,
                   [&](int head, const Token &t) { held &= store_in_cache(r, to, head, t); });
    };
    // With a subset of the heads, each is looked up and moved alone.
    const int together = d->chosen_count < 0 ? length_of(heads) : 1;
    NO_UNROLL
    for (int head = heads.begin; head < heads.end; head += together) {
        if (!runs_any(d, head * p->group, p->group)) continue;
        move(&d->new_k, {head, head + together},
             {&p->k, &p->cache.scales.k, p->cache.k_chunk_stride, p->head_size, at, &angles});
        move(&d->new_v, {head, head + together},
             {&p->v, &p->cache.scales.v, 0, p->v_head_size, at});
    }
    return held || step->at.cached + token < step->at.padding; // which may hold anything
}

DEVICE void rotate_queries(const append_params *a, const decode_step *step, int query,
                           range heads) {
    const attention_problem *p = &a->problem.attention;
    const rotary *r = &a->problem.rotation;
    const int sample = step->s.sample, row = step->s.q_start + query;
    const CosSin angles = load_cos_sin(r, sample, step->at.rotary_start, token_of_query(r, query));
    move_heads(r, &p->q, sample, row, heads, p->head_size, [&](int head, Token t) {
        char *to = view_at(&a->rotated_q, sample, head, row, 0);
        apply_rope(r, angles, &t);
        store_token(
            r, t, [&](int column) { return to + column * dtype_bytes(Q_DTYPE); }, p->head_size);
    });
}

// The CTA's sample, and which of that sample's CTAs it is.
struct Rank {
    int sample;
    int64_t index;
};

// The whole CTA searches the valid samples' offsets. The index is negative if there is no sample.
DEVICE Rank find_ragged_rank(const append_params *a) {
    const decode_problem *d = &a->problem;
    const auto first_cta = [&](int sample) {
        const int k_row = rows_of_sample(&d->new_keys, sample).used.begin;
        return first_append_cta(a, sample, integer_at(&d->attention.queries.offsets, sample),
                                k_row);
    };
    range left = {0, a->schedule->valid};
    if (is_empty(left)) return {0, -1};
    while (length_of(left) > 1) {
        const int step = (length_of(left) - 1) / blockDim.x + 1;
        const int probe = left.begin + threadIdx.x * step;
        const int passed = __syncthreads_count(probe < left.end && first_cta(probe) <= blockIdx.x);
        left.begin += max_int(passed - 1, 0) * step;
        left.end = min_int(left.begin + step, left.end);
    }
    return {left.begin, blockIdx.x - first_cta(left.begin)};
}

// A thread's share of pages_are_valid. Tiny pages are many, so it has several loads on their way.
DEVICE bool own_pages_are_valid(const key_map *m, int sample, range keys) {
    enum { AT_ONCE = 8 };
    if (!m->table.data || is_empty(keys)) return true;
    const int run = run_length(m), last = (keys.end - 1) / run;
    bool valid = true;
    NO_UNROLL
    for (int first = keys.begin / run; first <= last; first += AT_ONCE * blockDim.x) {
        uint32_t low[AT_ONCE], high[AT_ONCE];
        UNROLL
        for (int i = 0, page = first + threadIdx.x; i < AT_ONCE; i++, page += blockDim.x) {
            const int entry = quotient(modulo(min_int(page, last) * run, m->ring), m->page_size);
            const char *at = m->table.data + sample * m->table.stride + entry * m->entry_stride;
            low[i] = load_if<4>(at, page <= last);
            high[i] = load_if<4>(at + 4, page <= last && m->table.wide);
        }
        UNROLL
        for (int i = 0; i < AT_ONCE; i++) valid &= (low[i] < (unsigned)m->pages) & !high[i];
    }
    return valid;
}

// The checks that take the whole CTA.
DEVICE fault check_places(const decode_problem *d, const decode_step *step) {
    const attention_problem *p = &d->attention;
    if (!__syncthreads_and(own_pages_are_valid(&p->cache, step->s.sample, step->at.used)))
        return BAD_PAGE;
    if (has(&d->slots) && !__syncthreads_and(slots_are_valid(d, step, threadIdx.x, blockDim.x)))
        return BAD_SLOT;
    bool valid = true;
    for (int head = threadIdx.x; QUANTISES && head < p->kv_heads; head += blockDim.x)
        valid &=
            is_scale_valid(&p->cache.scales.k, head) && is_scale_valid(&p->cache.scales.v, head);
    return QUANTISES && !__syncthreads_and(valid) ? BAD_SCALE : NO_FAULT;
}

KERNEL(32 * APPEND_WARPS, HEAD_SIZE <= 256 ? 5 : 2)(const __grid_constant__ append_params a) {
    const decode_problem *d = &a.problem;
    pdl_launch_and_wait();
    const Rank rank =
        is_ragged(d) ? find_ragged_rank(&a)
                     : Rank{(int)(blockIdx.x / a.ctas_per_sample), blockIdx.x % a.ctas_per_sample};
    if (rank.index < 0) return;
    decode_step step;
    fault found = find_step(d, rank.sample, &step);
    const bool rotates = has(&a.rotated_q) && !step.tokens.padded; // padding has no positions
    const int tokens = max_int(length_of(step.tokens.keys), rotates ? step.s.q_length : 0);
    if (rank.index > 0 && rank.index * APPEND_WARPS >= (int64_t)tokens * a.token_warps) return;
    if (!found) found = check_places(d, &step);
    if (!chosen_are_valid(d)) found = BAD_HEAD;
    const auto fail = [&](fault kind) {
        record_fault(&a.faults, kind, rank.sample);
        if (a.samples) a.samples[rank.sample].key_end = -1;
    };
    if (rank.index == 0 && threadIdx.x == 0) {
        if (a.samples && !a.only_faults) a.samples[rank.sample] = prefill_sample_of(&step.s, true);
        if (found) fail(found);
    }
    if (found || !tokens || !a.token_warps) return;

    const unsigned warp = rank.index * APPEND_WARPS + threadIdx.x / 32;
    const int token = warp / a.token_warps, in_token = warp % a.token_warps;
    const auto heads_of = [](int index, int size, int count) {
        return range{index * size, min_int((index + 1) * size, count)};
    };
    if (in_token < a.kv_warps && token < length_of(step.tokens.keys) &&
        !append_keys(d, &step, token, heads_of(in_token, a.warp_heads / 2, d->attention.kv_heads)))
        fail(BAD_INT8_TOKEN);
    if (in_token >= a.kv_warps && token < step.s.q_length)
        rotate_queries(&a, &step, token,
                       heads_of(in_token - a.kv_warps, a.warp_heads, d->attention.heads));
}
