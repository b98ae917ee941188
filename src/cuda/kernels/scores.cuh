// The rules of core/ applied to a warp's scores, in the layout of corner.cuh.
#pragma once

#include "core/dropout.h"
#include "cuda/kernels/pairs.cuh"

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

// Products become scores: scaled, and capped if asked. Every rounding from here to the softmax is
// spelt out, since a huge score must have the same bits in each kernel that computes it.
template <int COUNT> DEVICE void scale_scores(const attention_problem *p, float *s) {
    if (p->softcap == 0) {
        UNROLL
        for (int i = 0; i < COUNT; i++) s[i] = __fmul_rn(s[i], p->scale);
        return;
    }
    const float inner = p->scale / p->softcap;
    UNROLL
    for (int i = 0; i < COUNT; i++)
        s[i] = __fmul_rn(p->softcap,
                         MATH == MATH_F32 ? tanhf(s[i] * inner) : tanh_approx(s[i] * inner));
}

// If so, bias_scores takes unscaled products, and one FMA does both.
DEVICE bool scales_with_bias(const attention_problem *p) {
    return has(&p->bias) && !has(&p->alibi) && p->softcap == 0;
}

// ALiBi, the bias and the mask.
template <int COUNT, bool TRANSPOSED = false> DEVICE void bias_scores(Corner at, float *s) {
    const attention_problem *p = at.p;
    if (!(p->alibi.dtype | p->bias.dtype | p->mask.dtype))
        return; // each jump may miss the code cache
    if (has(&p->alibi)) {
        const float slope = alibi_slope(p, at.seq, at.head);
        const float distance = (float)((int64_t)at.query + at.seq->diagonal - at.key);
        UNROLL
        for (int i = 0; i < COUNT; i++)
            s[i] = with_alibi(s[i], slope,
                              distance + (query_of<TRANSPOSED>(i) - key_of<TRANSPOSED>(i)));
    }
    const float scale = scales_with_bias(p) ? p->scale : 1;
    const auto add = [&](int i, float bias) { s[i] = fmaf(s[i], scale, bias); };
    const auto add_half = [&](int i, uint16_t x) { add(i, load_float(&x, math_dtype(MATH))); };
    if (math_dtype(MATH) != AK_F32 && has(&p->bias_squares))
        for_each_square<COUNT, TRANSPOSED>(at, add_half);
    else if (p->bias.dtype == AK_F32)
        for_each_pair<COUNT, TRANSPOSED, uint32_t>(
            at, &p->bias, [&](int i, uint32_t x) { add(i, __uint_as_float(x)); });
    else if (math_dtype(MATH) != AK_F32 && has(&p->bias))
        read_pairs<COUNT, TRANSPOSED, uint16_t>(at, &p->bias, add_half);
    if (has(&p->mask) && !p->mask.row_stride)
        hide_padding<COUNT, TRANSPOSED>(at, s);
    else if (has(&p->mask))
        read_pairs<COUNT, TRANSPOSED, uint8_t>(at, &p->mask, [&](int i, uint8_t keep) {
            if (!keep) s[i] = -INFINITY;
        });
}

// Calls use(i, whether dropout keeps weight i).
template <int COUNT, bool TRANSPOSED = false, typename Use>
DEVICE void draw_dropout(Corner at, Use use) {
    const dropout_stream first = dropout_stream_at(
        dropout_stream_of(__ldg(at.p->dropout_seed), at.seq->sample, at.head), at.query, at.key);
    UNROLL
    for (int i = 0; i < COUNT; i++)
        use(i,
            dropout_keeps(dropout_stream_at(first, query_of<TRANSPOSED>(i), key_of<TRANSPOSED>(i)),
                          at.p->drop_below));
}

template <int COUNT, bool TRANSPOSED = false> DEVICE void drop(Corner at, float *w) {
    if (at.p->dropout_seed)
        draw_dropout<COUNT, TRANSPOSED>(at, [&](int i, bool kept) { w[i] = kept ? w[i] : 0; });
}

// Zeroes what lies outside the upper triangle, if the problem has one.
template <int COUNT, bool TRANSPOSED = false> DEVICE void keep_triangle(Corner at, float *x) {
    if (!at.p->upper_triangle) return;
    const int first = first_kept_key(at.seq, at.query) - at.key;
    UNROLL
    for (int i = 0; i < COUNT; i++)
        if (key_of<TRANSPOSED>(i) - query_of<TRANSPOSED>(i) < first) x[i] = 0;
}

// Calls work(problem). The jumps over unused options miss the instruction cache, so dropout alone
// and a shared bias alone each get a copy of the work, in which the compiler knows the others to be
// absent.
template <typename Work> DEVICE void with_known_options(const attention_problem *p, Work work) {
    const bool usual = GENERAL && !has_rare_options(p);
    attention_problem known = {.scale = p->scale};
    if (usual && has(&p->bias_squares) && !p->dropout_seed) {
        known.bias_squares = p->bias_squares;
        known.bias.dtype = known.bias_squares.dtype = math_dtype(MATH); // both are present
        work(&known);
    } else if (usual && p->dropout_seed && !has(&p->bias)) {
        known.dropout_seed = p->dropout_seed;
        known.drop_below = p->drop_below;
        known.keep_scale = p->keep_scale;
        work(&known);
    } else {
        work(p);
    }
}

// ---- The forward ----

// Plain variants leave their products unscaled, and fold the scale into the exponent. Their lowest
// base must stay finite when multiplied by it.
constexpr float LOWEST_PRODUCT = GENERAL ? LOWEST_BASE : LOWEST_BASE * 0x1p-22F;

template <int COUNT>
DEVICE void finish_scores(Corner at, float *s, bool hide_start, bool hide_end) {
    if (GENERAL) {
        prefetch_bias<COUNT>(at, 2 * COUNT);
        if (!scales_with_bias(at.p)) scale_scores<COUNT>(at.p, s);
        bias_scores<COUNT>(at, s);
    }
    hide_scores<COUNT>(at, s, hide_start, hide_end);
}

template <int COUNT> DEVICE void drop_weights(Corner at, float *w) {
    if (!GENERAL) return;
    keep_triangle<COUNT>(at, w);
    drop<COUNT>(at, w);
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
