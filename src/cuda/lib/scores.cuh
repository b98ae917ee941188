// The score and weight rule: core/score.h and core/dropout.h applied to a fragment. In order,
//
//     products  -> scale_scores -> bias_scores -> apply_prepared_mask -> apply_mask -> scores
//     weights   -> keep_triangle -> drop                                            -> P
//
// Variants with ALL_MODS choose the steps at run time. single_mod.cuh has those of the others.
#pragma once

#include "cuda/lib/block_iterator.cuh"
#include "cuda/lib/prepared_mask.cuh"
#include "cuda/lib/single_mod.cuh"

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
        const float distance = distance_of(at);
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
    else if (BIAS_GRIDS && p->bias_grid.value)
        for_each_in_grid<COUNT, TRANSPOSED>(at, add);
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

// The score mods up to the softcap, and those after it.
template <int COUNT> DEVICE void begin_scores(const attention_problem *p, float *s) {
    if (SCORE_MODS == ALL_MODS && !scales_with_bias(p)) scale_scores<COUNT>(p, s);
    if (SCORE_MODS == ONLY_SOFTCAP) cap_products<COUNT>(p, s);
}

template <int COUNT, bool TRANSPOSED = false, int FETCHED>
DEVICE void add_terms(FragmentCoord at, const Fetched<FETCHED> &f, float *s) {
    if (SCORE_MODS == ALL_MODS) bias_scores<COUNT, TRANSPOSED>(at, s);
    add_fetched<COUNT, TRANSPOSED>(at, f, s);
    if (SCORE_MODS == ONLY_BIAS && __builtin_expect(f.holes, 0))
        apply_padding_mask<COUNT, TRANSPOSED>(at, s);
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

DEVICE bool has_dropout(const attention_problem *p) {
    return SCORE_MODS == ONLY_DROPOUT || (SCORE_MODS == ALL_MODS && p->dropout_seed);
}

// `first` is the stream at element 0.
template <bool TRANSPOSED>
DEVICE bool keeps_weight(const attention_problem *p, dropout_stream first, int i) {
    return dropout_keeps(dropout_stream_at(first, query_of<TRANSPOSED>(i), key_of<TRANSPOSED>(i)),
                         p->drop_below);
}

// Calls use(i, whether dropout keeps weight i).
template <int COUNT, bool TRANSPOSED = false, int FETCHED, typename Use>
DEVICE void draw_dropout(FragmentCoord at, const Fetched<FETCHED> &f, Use use) {
    const dropout_stream first = SCORE_MODS == ONLY_DROPOUT ? f.stream : stream_of(at);
    UNROLL
    for (int i = 0; i < COUNT; i++) use(i, keeps_weight<TRANSPOSED>(at.p, first, i));
}

template <int COUNT, bool TRANSPOSED = false, int FETCHED>
DEVICE void drop(FragmentCoord at, const Fetched<FETCHED> &f, float *w) {
    if (has_dropout(at.p))
        draw_dropout<COUNT, TRANSPOSED>(at, f, [&](int i, bool kept) { w[i] = kept ? w[i] : 0; });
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
    const bool usual = SCORE_MODS == ALL_MODS && !has_rare_options(p);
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

// Unscaled, the maximum of a row with no key must stay finite when multiplied by the scale.
constexpr float LOWEST_SCORE = SCALED_SCORES ? LOWEST_MAX : LOWEST_MAX * 0x1p-22F;

template <int COUNT, int FETCHED = COUNT>
DEVICE void finish_scores(FragmentCoord at, float *s, bool mask_start, bool mask_end,
                          const Fetched<FETCHED> &f = nothing_fetched<FETCHED>()) {
    prefetch_bias<COUNT>(at, 2 * COUNT);
    begin_scores<COUNT>(at.p, s);
    add_terms<COUNT>(at, f, s);
    apply_prepared_mask<COUNT>(at, s);
    apply_mask<COUNT>(at, s, mask_start, mask_end);
}

template <int COUNT, int FETCHED = COUNT>
DEVICE void finish_scores(FragmentCoord at, float *s, BlockIterator block,
                          const Fetched<FETCHED> &f = nothing_fetched<FETCHED>()) {
    finish_scores<COUNT>(at, s, masks_start(block), masks_end(block, 2 * COUNT), f);
}

template <int COUNT, int FETCHED = COUNT>
DEVICE void drop_weights(FragmentCoord at, float *w,
                         const Fetched<FETCHED> &f = nothing_fetched<FETCHED>()) {
    if (SCORE_MODS == ALL_MODS) keep_triangle<COUNT>(at, w);
    drop<COUNT>(at, f, w);
}
