// The softmax backward, on a warp's fragments: from S = Q K^T and dP = dO V^T to
//
//     P = exp(score(S) - lse)     dS = P * (dP - delta)
//
// with the mask, the score mods and their derivatives. mma.sync and wgmma have the same accumulator
// layout, so every backward kernel uses it. TRANSPOSED scores have a row for each key.
#pragma once

#include "cuda/attention/backward/params.h"
#include "cuda/attention/backward/split_lse.h"
#include "cuda/lib/scores.cuh"

enum Stat { LSE, DELTA };

// With resident queries, a thread keeps the statistics of its two rows for the whole tile.
struct RowStats {
    float values[2][2]; // by Stat and row
};

DEVICE RowStats row_stats_of(const m_tile_stats *m_tile) {
    const int upper = stat_index(lane_id() / 4), lower = stat_index(lane_id() / 4 + 8);
    return {
        {{m_tile->lse[upper], m_tile->lse[lower]}, {m_tile->delta[upper], m_tile->delta[lower]}}};
}

DEVICE RowStats load_row_stats(const backward_params *params, const sequence *s, int head,
                               int first_query) {
    if (s->padding || s->invalid) return {{{INFINITY, INFINITY}, {0, 0}}};
    return row_stats_of(stats_of(params, s, head) + first_query / WARP_ROWS);
}

// Each stat_of gives a statistic of the query of a thread's element i.
DEVICE float stat_of(const RowStats &stats, Stat which, int i) {
    return stats.values[which][row_of(i)];
}

// With streamed queries, a thread reads four columns' statistics for each m16 tile of the block.
DEVICE const float4 *column_stats(const m_tile_stats *m_tile, Stat which) {
    return (const float4 *)(which == LSE ? m_tile->lse : m_tile->delta) + lane_id() % 4;
}

DEVICE float stat_of(float4 four, int i) {
    return i & 4 ? (i & 1 ? four.w : four.z) : (i & 1 ? four.y : four.x);
}

DEVICE float stat_of(const m_tile_stats *m_tiles, Stat which, int i) {
    return stat_of(*column_stats(m_tiles + i / 8, which), i);
}

// Subtracts the row maxima of split_lse.h, in the rare call that has split rows. The other rows'
// are 0.
template <int COUNT, bool TRANSPOSED> DEVICE void subtract_row_max(FragmentCoord at, float *s) {
    const float *row_max = (const float *)view_at(&at.p->row_max, at.seq->sample, at.head, 0, 0) +
                           at.seq->q_start + at.query;
    const int queries = at.seq->q_length - at.query;
    UNROLL
    for (int i = 0; i < COUNT; i++) {
        const int query = query_of<TRANSPOSED>(i);
        s[i] -= query < queries ? row_max[query] : 0;
    }
}

DEVICE float weight_of(const attention_problem *p, float scale_log2, float score, float lse) {
    if (lse_in_log2(math_dtype(MATH), SCALED_SCORES)) return ex2(fmaf(score, scale_log2, -lse));
    return ex2((SCALED_SCORES ? log_weight(score, lse) : fmaf(score, p->scale, -lse)) * LOG2_E);
}

// What softmax_backward leaves in dp: nothing of use, the gradient of the scaled products, or that
// of the scores. The last two differ by the slope of the softcap.
enum Wanted { WEIGHTS_ONLY, PRODUCT_GRADIENTS, SCORE_GRADIENTS };

// Turns s from products into weights after dropout, and dp into dS. The factors product_scale and
// value_scale are left to the epilogue. mask_start and mask_end are apply_mask's. AHEAD prefetches
// the bias of the next COUNT scores along the rows.
template <int COUNT, bool TRANSPOSED, Wanted WANTED, bool AHEAD = true, typename Stats>
DEVICE void softmax_backward(FragmentCoord at, float scale_log2, const Stats &stats, float *s,
                             float *dp, bool mask_start, bool mask_end, bool split_rows,
                             const Fetched<COUNT> &f = nothing_fetched<COUNT>()) {
    const attention_problem *p = at.p;
    constexpr bool ALL = SCORE_MODS == ALL_MODS;
    const bool capped = ALL && WANTED == PRODUCT_GRADIENTS && p->softcap != 0;
    if (AHEAD) prefetch_bias<COUNT, TRANSPOSED>(at, 2 * COUNT);
    if (ALL && WANTED != WEIGHTS_ONLY) keep_triangle<COUNT, TRANSPOSED>(at, dp);
    begin_scores<COUNT>(p, s);
    if (capped) { // the softcap's slope needs the scores before the bias
        const float inverse = inverse_cap(p);
        drop<COUNT, TRANSPOSED>(at, f, dp);
        UNROLL
        for (int i = 0; i < COUNT; i++)
            dp[i] = fmaf(dp[i], p->keep_scale, -stat_of(stats, DELTA, i)) *
                    softcap_slope(s[i], inverse);
    }
    add_terms<COUNT, TRANSPOSED>(at, f, s);
    if (__builtin_expect(split_rows, 0)) subtract_row_max<COUNT, TRANSPOSED>(at, s);
    apply_prepared_mask<COUNT, TRANSPOSED>(at, s);
    apply_mask<COUNT, TRANSPOSED>(at, s, mask_start, mask_end);
    UNROLL
    for (int i = 0; i < COUNT; i++) s[i] = weight_of(p, scale_log2, s[i], stat_of(stats, LSE, i));
    if (WANTED == WEIGHTS_ONLY || capped) {
        UNROLL
        for (int i = 0; i < COUNT && capped; i++) dp[i] *= s[i];
        drop<COUNT, TRANSPOSED>(at, f, s);
    } else if (has_dropout(p)) {
        draw_dropout<COUNT, TRANSPOSED>(at, f, [&](int i, bool kept) {
            dp[i] = s[i] * fmaf(kept ? dp[i] : 0, p->keep_scale, -stat_of(stats, DELTA, i));
            s[i] = kept ? s[i] : 0;
        });
    } else {
        UNROLL
        for (int i = 0; i < COUNT; i++) dp[i] = s[i] * (dp[i] - stat_of(stats, DELTA, i));
    }
    if (ALL) keep_triangle<COUNT, TRANSPOSED>(at, s);
}

// As with_known_options, but calls work(problem, split_rows). With score mods, the code for split
// rows is in a copy of its own, which the usual calls need not jump over.
template <typename Work>
DEVICE void with_known_split_rows(const attention_problem *p, bool split_rows, Work work) {
    if (SCORE_MODS && split_rows) return work(p, true);
    with_known_options(
        p, [&](const attention_problem *known) { work(known, !SCORE_MODS && split_rows); });
}
