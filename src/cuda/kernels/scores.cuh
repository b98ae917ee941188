// The rules of core/ applied to a warp's scores, in the accumulator layout of mma.sync and wgmma.
//
// A warp holds 16 rows. A thread has two, lane / 4 and 8 below it, and in each a pair of columns
// out of every 8, from 2 * (lane % 4). Rows are queries and columns keys, unless TRANSPOSED.
#pragma once

#include "core/dropout.h"
#include "core/score.h"
#include "cuda/kernels/ptx.cuh"

// Of a thread's element i: which of its two rows, and how many columns after its first.
CONSTEXPR int row_of(int i) { return i / 2 % 2; }
CONSTEXPR int column_of(int i) { return i / 4 * 8 + i % 2; }

// Where a thread's element 0 is.
struct Corner {
    const attention_problem *p;
    const sequence *seq;
    int head, query, key;
};

// From the warp's first query and key.
template <bool TRANSPOSED = false>
DEVICE Corner corner_at(const attention_problem *p, const sequence *seq, int head, int query,
                        int key) {
    const int row = lane_id() / 4, column = lane_id() % 4 * 2;
    return {p, seq, head, query + (TRANSPOSED ? column : row), key + (TRANSPOSED ? row : column)};
}

template <bool TRANSPOSED> CONSTEXPR int query_of(int i) {
    return TRANSPOSED ? column_of(i) : 8 * row_of(i);
}
template <bool TRANSPOSED> CONSTEXPR int key_of(int i) { return query_of<!TRANSPOSED>(i); }

// ---- Hiding by position. These overwrite, so they come after all else and remove NaN too. ----

// The columns that row r sees, counted from the thread's first.
template <bool TRANSPOSED> DEVICE range visible_columns(Corner at, int r) {
    const range seen = TRANSPOSED ? queries_seeing_any(at.seq, at.key + 8 * r, at.key + 8 * r + 1)
                                  : keys_seen_by(at.seq, at.query + 8 * r);
    const int first = TRANSPOSED ? at.query : at.key;
    return {seen.begin - first, seen.end - first};
}

// Most blocks that need hiding need it at only one end of their rows.
template <int COUNT, bool TRANSPOSED = false>
DEVICE void hide_scores(Corner at, float *s, bool at_start, bool at_end) {
    if (at_start) {
        const int begin[] = {visible_columns<TRANSPOSED>(at, 0).begin,
                             visible_columns<TRANSPOSED>(at, 1).begin};
        UNROLL
        for (int i = 0; i < COUNT; i++)
            if (column_of(i) < begin[row_of(i)]) s[i] = -INFINITY;
    }
    if (at_end) {
        const int end[] = {visible_columns<TRANSPOSED>(at, 0).end,
                           visible_columns<TRANSPOSED>(at, 1).end};
        UNROLL
        for (int i = 0; i < COUNT; i++)
            if (column_of(i) >= end[row_of(i)]) s[i] = -INFINITY;
    }
}

// ---- The options of general variants ----

// Products become scores: scaled, and capped if asked.
template <int COUNT> DEVICE void scale_scores(const attention_problem *p, float *s) {
    if (p->softcap == 0) {
        UNROLL
        for (int i = 0; i < COUNT; i++) s[i] *= p->scale;
        return;
    }
    const float inner = p->scale / p->softcap;
    UNROLL
    for (int i = 0; i < COUNT; i++)
        s[i] = p->softcap * (MATH == MATH_F32 ? tanhf(s[i] * inner) : tanh_approx(s[i] * inner));
}

// The warp's first query and key.
template <bool TRANSPOSED> DEVICE Corner warp_corner(Corner at) {
    const Corner own = corner_at<TRANSPOSED>(at.p, at.seq, at.head, 0, 0);
    return {at.p, at.seq, at.head, at.query - own.query, at.key - own.key};
}

// Reads a mask or a bias of any layout. Pairs past the sequence's queries or keys get 0.
template <int COUNT, bool TRANSPOSED, typename Element, typename Use>
DEVICE void for_each_pair(Corner at, const view *pairs, Use use) {
    const char *first = view_at(pairs, at.seq->sample, at.head, at.query, at.key);
    const int queries = at.seq->q_length - at.query, keys = at.seq->k_length - at.key;
    UNROLL
    for (int i = 0; i < COUNT; i++) {
        const int query = query_of<TRANSPOSED>(i), key = key_of<TRANSPOSED>(i);
        const char *pair = first + query * pairs->row_stride + key * pairs->column_stride;
        use(i, query < queries && key < keys ? __ldg((const Element *)pair) : Element{});
    }
}

// The same, and quicker, for elements of one or two bytes in rows that can be read two at a time:
// all are requested before any is used. Returns false for any other layout.
template <int COUNT, bool TRANSPOSED, typename Element, typename Use>
DEVICE bool for_each_two(Corner thread, const view *pairs, Use use) {
    enum { BYTES = sizeof(Element) };
    const Corner warp = warp_corner<TRANSPOSED>(thread);
    const Corner at = corner_at(warp.p, warp.seq, warp.head, warp.query, warp.key);
    const char *first = view_at(pairs, at.seq->sample, at.head, at.query, at.key);
    const int queries = at.seq->q_length - at.query, keys = at.seq->k_length - at.key;
    const bool aligned = ((uintptr_t)first | pairs->row_stride | BYTES * keys) % (2 * BYTES) == 0;
    if (!uniform(pairs->column_stride == BYTES && aligned)) return false;

    uint32_t twos[COUNT / 2];
    UNROLL
    for (int i = 0; i < COUNT; i += 2) {
        const int query = query_of<TRANSPOSED>(i), key = key_of<TRANSPOSED>(i);
        twos[i / 2] = load_if<2 * BYTES>(first + query * pairs->row_stride + BYTES * key,
                                         query < queries && key < keys);
    }
    __syncwarp();
    UNROLL
    for (int i = 0; i < COUNT; i += 2) {
        uint32_t two = twos[i / 2];
        if (TRANSPOSED) two = transposed_8x8(BYTES == 1 ? __byte_perm(two, 0, 0x4140) : two);
        use(i, (Element)two);
        use(i + 1, (Element)(two >> (TRANSPOSED ? 16 : 8 * BYTES)));
    }
    return true;
}

template <int COUNT, bool TRANSPOSED, typename Element, typename Use>
DEVICE void read_pairs(Corner at, const view *pairs, Use use) {
    if (!for_each_two<COUNT, TRANSPOSED, Element>(at, pairs, use))
        for_each_pair<COUNT, TRANSPOSED, Element>(at, pairs, use);
}

// Brings the bias of the block that is `ahead` columns on to the L2. A bias is mostly read once.
template <int COUNT, bool TRANSPOSED = false> DEVICE void prefetch_bias(Corner thread, int ahead) {
    if (!GENERAL || !has(&thread.p->bias)) return;
    const Corner at = warp_corner<TRANSPOSED>(thread);
    UNROLL
    for (int i = 0; i < (TRANSPOSED ? 2 * COUNT : 32); i += 32) {
        const int query = at.query + (TRANSPOSED ? ahead + i + lane_id() : lane_id() / 2);
        const int key = at.key + (TRANSPOSED ? 0 : ahead + lane_id() % 2 * COUNT);
        if ((unsigned)query < at.seq->q_length && key < at.seq->keys.end)
            prefetch_to_l2(view_at(&at.p->bias, at.seq->sample, at.head, query, key));
    }
}

// A padding mask is the same for every query, and mostly hides none of the warp's keys.
template <int COUNT, bool TRANSPOSED> DEVICE bool keeps_all_keys(Corner at) {
    if (at.p->mask.row_stride) return false;
    enum { KEYS = TRANSPOSED ? WARP_ROWS : 2 * COUNT };
    const int first = warp_corner<TRANSPOSED>(at).key;
    const int end = min_int(first + KEYS, at.seq->keys.end);
    bool kept = true;
    UNROLL
    for (int i = 0; i < KEYS; i += 32) {
        const int key = first + i + lane_id();
        if (key < end) kept &= mask_keeps(at.p, at.seq, at.head, 0, key);
    }
    return __all_sync(ALL_LANES, kept);
}

// ALiBi, the bias and the mask.
template <int COUNT, bool TRANSPOSED = false> DEVICE void bias_scores(Corner at, float *s) {
    const attention_problem *p = at.p;
    if (has(&p->alibi)) {
        const float slope = alibi_slope(p, at.seq, at.head);
        const float distance = (float)((int64_t)at.query + at.seq->diagonal - at.key);
        UNROLL
        for (int i = 0; i < COUNT; i++)
            s[i] = with_alibi(s[i], slope,
                              distance + (query_of<TRANSPOSED>(i) - key_of<TRANSPOSED>(i)));
    }
    if (p->bias.dtype == AK_F32)
        for_each_pair<COUNT, TRANSPOSED, float>(at, &p->bias, [&](int i, float x) { s[i] += x; });
    else if (math_dtype(MATH) != AK_F32 && has(&p->bias))
        read_pairs<COUNT, TRANSPOSED, uint16_t>(
            at, &p->bias, [&](int i, uint16_t x) { s[i] += load_float(&x, math_dtype(MATH)); });
    if (has(&p->mask) && !keeps_all_keys<COUNT, TRANSPOSED>(at))
        read_pairs<COUNT, TRANSPOSED, uint8_t>(at, &p->mask, [&](int i, uint8_t keep) {
            if (!keep) s[i] = -INFINITY;
        });
}

struct Dropout {
    dropout_key key;
    uint32_t first_counter, drop_below;
};

DEVICE Dropout dropout_at(Corner at) {
    const dropout_key key = dropout_key_of(__ldg(at.p->dropout_seed), at.seq->sample, at.head);
    return {key, dropout_counter(key, at.query, at.key), at.p->drop_below};
}

template <bool TRANSPOSED = false> DEVICE bool keeps(Dropout d, int i) {
    const uint32_t step = dropout_counter({}, query_of<TRANSPOSED>(i), key_of<TRANSPOSED>(i));
    return dropout_keeps(d.key, d.first_counter + step, d.drop_below);
}

// Zeroes what lies outside the upper triangle, if the problem has one.
template <int COUNT, bool TRANSPOSED = false> DEVICE void keep_triangle(Corner at, float *x) {
    if (!at.p->upper_triangle) return;
    const int first = first_kept_key(at.seq, at.query) - at.key;
    UNROLL
    for (int i = 0; i < COUNT; i++)
        if (key_of<TRANSPOSED>(i) - query_of<TRANSPOSED>(i) < first) x[i] = 0;
}

// ---- The forward ----

// Plain variants leave their products unscaled, and fold the scale into the exponent. Their lowest
// base must stay finite when multiplied by it.
constexpr float LOWEST_PRODUCT = GENERAL ? LOWEST_BASE : LOWEST_BASE * 0x1p-22F;

template <int COUNT>
DEVICE void finish_scores(Corner at, float *s, bool hide_start, bool hide_end) {
    if (GENERAL) {
        prefetch_bias<COUNT>(at, 2 * COUNT);
        scale_scores<COUNT>(at.p, s);
        bias_scores<COUNT>(at, s);
    }
    hide_scores<COUNT>(at, s, hide_start, hide_end);
}

template <int COUNT> DEVICE void drop_weights(Corner at, float *w) {
    if (GENERAL) keep_triangle<COUNT>(at, w);
    if (!GENERAL || !at.p->dropout_seed) return;
    const Dropout dropout = dropout_at(at);
    UNROLL
    for (int i = 0; i < COUNT; i++)
        if (!keeps(dropout, i)) w[i] = 0;
}

// ---- Rows. The four threads of a row get the same result. ----

template <int COUNT> DEVICE float row_max(const float *s, int r) {
    float even = s[2 * r], odd = s[2 * r + 1];
    UNROLL
    for (int i = 4 + 2 * r; i < COUNT; i += 4) {
        even = fmaxf(even, s[i]);
        odd = fmaxf(odd, s[i + 1]);
    }
    float top = fmaxf(even, odd);
    top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
    return fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
}

DEVICE float row_sum(float own) {
    own += __shfl_xor_sync(ALL_LANES, own, 1);
    return own + __shfl_xor_sync(ALL_LANES, own, 2);
}

// Stores the lse of the thread's rows, and gives the factors that turn their sums of values into
// the output. `base` is in the units of finish_scores, and `sum` has only this thread's weights.
DEVICE void close_rows(Corner at, const float *base, const float *sum, float *norm) {
    const attention_problem *p = at.p;
    const float sink = sink_score(p, at.seq, at.head);
    UNROLL
    for (int r = 0; r < 2; r++) {
        const int query = at.query + 8 * r;
        const row_result row =
            finish_row(GENERAL ? base[r] : base[r] * p->scale, row_sum(sum[r]), sink);
        if (has(&p->lse) && lane_id() % 4 == 0 && query < at.seq->q_length)
            *(float *)view_at(&p->lse, at.seq->sample, at.head, at.seq->q_start + query, 0) =
                row.lse;
        norm[r] = row.norm * p->value_scale;
    }
}

// Two 8-column accumulators become the A operand of one 16-wide step.
template <int COUNT> DEVICE void pack_operand(uint32_t *a, const float *x) {
    UNROLL
    for (int i = 0; i < COUNT / 2; i++) a[i] = pack_halves(x[2 * i], x[2 * i + 1]);
}
