// The score and weight rule: core/score.h and core/dropout.h applied to a fragment. In order,
//
//     products  -> scale_scores -> bias_scores -> apply_prepared_mask -> apply_mask -> scores
//     weights   -> keep_triangle -> drop                                            -> P
//
// Only variants with SCORE_MODS have the steps other than masking, and choose them at run time.
#pragma once

#include "core/dropout.h"
#include "cuda/lib/bias_loads.cuh"
#include "cuda/lib/block_iterator.cuh"
#include "cuda/lib/prepared_mask.cuh"

// ---- Scores ----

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

// Whether a term is computed from a score's position. Every shortcut past such terms asks here.
DEVICE bool has_position_term(const attention_problem *p) { return has(&p->alibi); }

// If so, bias_scores takes unscaled products, and one FMA does both.
DEVICE bool scales_with_bias(const attention_problem *p) {
    return has(&p->bias) && !has_position_term(p) && p->softcap == 0;
}

// ALiBi, the bias and the mask.
template <int COUNT, bool TRANSPOSED = false> DEVICE void bias_scores(FragmentCoord at, float *s) {
    const attention_problem *p = at.p;
    if (!(has_position_term(p) | p->bias.dtype | p->mask.dtype))
        return; // one jump instead of three, since each may miss the instruction cache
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
    if (math_dtype(MATH) != AK_F32 && has(&p->bias_fragments))
        for_each_fragment<COUNT, TRANSPOSED>(at, add_half);
    else if (p->bias.dtype == AK_F32)
        for_each_pair<COUNT, TRANSPOSED, uint32_t>(
            at, &p->bias, [&](int i, uint32_t x) { add(i, __uint_as_float(x)); });
    else if (math_dtype(MATH) != AK_F32 && has(&p->bias))
        read_pairs<COUNT, TRANSPOSED, uint16_t>(at, &p->bias, add_half);
    if (has(&p->mask) && !p->mask.row_stride)
        apply_padding_mask<COUNT, TRANSPOSED>(at, s);
    else if (has(&p->mask))
        read_pairs<COUNT, TRANSPOSED, uint8_t>(at, &p->mask, [&](int i, uint8_t keep) {
            if (!keep) s[i] = -INFINITY;
        });
}

// Whether bias_row_scores would change any score.
DEVICE bool biases_rows(const attention_problem *p) {
    return has_position_term(p) || has(&p->bias) || has(&p->mask);
}

// bias_scores for one of a thread's two rows, under a row map that gives each its own head. `s`
// starts at the row's first score, whose key is `key`. Only the keys `seen` are looked up.
template <int COUNT>
DEVICE void bias_row_scores(const attention_problem *p, const sequence *seq, QueryHead row,
                            range seen, int key, float *s) {
    const float slope = alibi_slope(p, seq, row.head);
    UNROLL
    for (int i = 0; i < COUNT; i++) {
        if (row_of(i)) continue;
        const int own = key + column_of(i);
        const bool visible = own >= seen.begin && own < seen.end;
        s[i] = with_alibi(s[i], slope, (float)((int64_t)row.query + seq->diagonal - own));
        if (has(&p->bias) && visible) s[i] += bias_at(p, seq, row.head, row.query, own);
        if (has(&p->mask) && visible && !mask_keeps(p, seq, row.head, row.query, own))
            s[i] = -INFINITY;
    }
}

// ---- Weights ----

// Calls use(i, whether dropout keeps weight i).
template <int COUNT, bool TRANSPOSED = false, typename Use>
DEVICE void draw_dropout(FragmentCoord at, Use use) {
    const dropout_stream first = dropout_stream_at(
        dropout_stream_of(__ldg(at.p->dropout_seed), at.seq->sample, at.head), at.query, at.key);
    UNROLL
    for (int i = 0; i < COUNT; i++)
        use(i,
            dropout_keeps(dropout_stream_at(first, query_of<TRANSPOSED>(i), key_of<TRANSPOSED>(i)),
                          at.p->drop_below));
}

template <int COUNT, bool TRANSPOSED = false> DEVICE void drop(FragmentCoord at, float *w) {
    if (at.p->dropout_seed)
        draw_dropout<COUNT, TRANSPOSED>(at, [&](int i, bool kept) { w[i] = kept ? w[i] : 0; });
}

// Zeroes what lies outside the upper triangle, if the problem has one.
template <int COUNT, bool TRANSPOSED = false>
DEVICE void keep_triangle(FragmentCoord at, float *x) {
    if (!at.p->upper_triangle) return;
    const int first = first_kept_key(at.seq, at.query) - at.key;
    UNROLL
    for (int i = 0; i < COUNT; i++)
        if (key_of<TRANSPOSED>(i) - query_of<TRANSPOSED>(i) < first) x[i] = 0;
}

// ---- Both ----

// Calls work(problem). The jumps over unused options miss the instruction cache, so dropout alone
// and a shared bias alone each get a copy of the work, in which the compiler knows the others to be
// absent.
template <typename Work> DEVICE void with_known_options(const attention_problem *p, Work work) {
    const bool usual = SCORE_MODS && !has_rare_options(p);
    attention_problem known = {.scale = p->scale};
    if (usual && has(&p->bias_fragments) && !p->dropout_seed) {
        known.bias_fragments = p->bias_fragments;
        known.bias.dtype = known.bias_fragments.dtype = math_dtype(MATH); // both are present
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

// Without score mods the products stay unscaled, and the scale goes into the exponent. The maximum
// of a row with no key must stay finite when multiplied by it.
constexpr float LOWEST_SCORE = SCORE_MODS ? LOWEST_MAX : LOWEST_MAX * 0x1p-22F;

template <int COUNT>
DEVICE void finish_scores(FragmentCoord at, float *s, bool mask_start, bool mask_end) {
    if (SCORE_MODS) {
        prefetch_bias<COUNT>(at, 2 * COUNT);
        if (!scales_with_bias(at.p)) scale_scores<COUNT>(at.p, s);
        bias_scores<COUNT>(at, s);
    }
    apply_prepared_mask<COUNT>(at, s);
    apply_mask<COUNT>(at, s, mask_start, mask_end);
}

template <int COUNT> DEVICE void finish_scores(FragmentCoord at, float *s, BlockIterator block) {
    finish_scores<COUNT>(at, s, masks_start(block), masks_end(block, 2 * COUNT));
}

template <int COUNT> DEVICE void drop_weights(FragmentCoord at, float *w) {
    if (!SCORE_MODS) return;
    keep_triangle<COUNT>(at, w);
    drop<COUNT>(at, w);
}
