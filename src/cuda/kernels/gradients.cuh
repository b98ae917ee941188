// The step between a backward pass's products: from S and dP = dO V^T to P and dS.
#pragma once

#include "cuda/kernels/backward.h"
#include "cuda/kernels/scores.cuh"
#include "cuda/kernels/split_lse.h"

enum Stat { LSE, DELTA };

// For scores with a row for each query: a thread needs two rows' for the whole tile.
struct RowStats {
    float values[2][2];
};

DEVICE RowStats row_stats_of(const strip_stats *strip) {
    const int upper = stat_index(lane_id() / 4), lower = stat_index(lane_id() / 4 + 8);
    return {{{strip->lse[upper], strip->lse[lower]}, {strip->delta[upper], strip->delta[lower]}}};
}

DEVICE RowStats load_row_stats(const backward_params *params, const sequence *s, int head,
                               int first_query) {
    if (s->spare || s->faulty) return {{{INFINITY, INFINITY}, {0, 0}}};
    return row_stats_of(stats_of(params, s, head) + first_query / WARP_ROWS);
}

DEVICE float stat_of(const RowStats &stats, Stat which, int i) {
    return stats.values[which][row_of(i)];
}

// For transposed scores, from the block's strips.
DEVICE const float4 *column_stats(const strip_stats *strip, Stat which) {
    return (const float4 *)(which == LSE ? strip->lse : strip->delta) + lane_id() % 4;
}

DEVICE float stat_of(float4 four, int i) {
    return i & 4 ? (i & 1 ? four.w : four.z) : (i & 1 ? four.y : four.x);
}

DEVICE float stat_of(const strip_stats *strips, Stat which, int i) {
    return stat_of(*column_stats(strips + i / 8, which), i);
}

// For the rare call in which has_split_rows holds. It changes nothing in the other rows.
template <int COUNT, bool TRANSPOSED> DEVICE void subtract_row_max(Corner at, float *s) {
    const float *row_max = (const float *)view_at(&at.p->row_max, at.seq->sample, at.head, 0, 0) +
                           at.seq->q_start + at.query;
    const int queries = at.seq->q_length - at.query;
    UNROLL
    for (int i = 0; i < COUNT; i++) {
        const int query = query_of<TRANSPOSED>(i);
        s[i] -= query < queries ? row_max[query] : 0;
    }
}

enum Wanted { WEIGHTS_ONLY, PRODUCT_GRADIENTS, SCORE_GRADIENTS };

// s holds products, and becomes the weights after dropout. dp becomes the gradient of the scores,
// or of the scaled products, which differ by the softcap. The factors product_scale and value_scale
// are left for the end of the tile. AHEAD says that the next block has the next columns.
template <int COUNT, bool TRANSPOSED, Wanted WANTED, bool AHEAD = true, typename Stats>
DEVICE void differentiate(Corner at, float scale_log2, const Stats &stats, float *s, float *dp,
                          bool hide_start, bool hide_end, bool split) {
    const attention_problem *p = at.p;
    const bool capped = GENERAL && WANTED == PRODUCT_GRADIENTS && p->softcap != 0;
    if (AHEAD) prefetch_bias<COUNT, TRANSPOSED>(at, 2 * COUNT);
    if (GENERAL && WANTED != WEIGHTS_ONLY) keep_triangle<COUNT, TRANSPOSED>(at, dp);
    if (GENERAL && !scales_with_bias(p)) scale_scores<COUNT>(p, s);
    if (capped) { // its slope needs the scores as they are now
        const float inverse_cap = 1 / p->softcap;
        drop<COUNT, TRANSPOSED>(at, dp);
        UNROLL
        for (int i = 0; i < COUNT; i++)
            dp[i] = fmaf(dp[i], p->keep_scale, -stat_of(stats, DELTA, i)) *
                    softcap_slope(s[i], inverse_cap);
    }
    if (GENERAL) bias_scores<COUNT, TRANSPOSED>(at, s);
    if (__builtin_expect(split, 0)) subtract_row_max<COUNT, TRANSPOSED>(at, s);
    hide_scores<COUNT, TRANSPOSED>(at, s, hide_start, hide_end);
    UNROLL
    for (int i = 0; i < COUNT; i++) {
        const float lse = stat_of(stats, LSE, i);
        if (lse_in_log2(math_dtype(MATH), GENERAL))
            s[i] = ex2(fmaf(s[i], scale_log2, -lse));
        else
            s[i] = ex2((GENERAL ? log_weight(s[i], lse) : fmaf(s[i], p->scale, -lse)) * LOG2_E);
    }
    if (WANTED == WEIGHTS_ONLY || capped) {
        UNROLL
        for (int i = 0; i < COUNT && capped; i++) dp[i] *= s[i];
        if (GENERAL) drop<COUNT, TRANSPOSED>(at, s);
    } else if (GENERAL && p->dropout_seed) {
        draw_dropout<COUNT, TRANSPOSED>(at, [&](int i, bool kept) {
            dp[i] = s[i] * fmaf(kept ? dp[i] : 0, p->keep_scale, -stat_of(stats, DELTA, i));
            s[i] = kept ? s[i] : 0;
        });
    } else {
        UNROLL
        for (int i = 0; i < COUNT; i++) dp[i] = s[i] * (dp[i] - stat_of(stats, DELTA, i));
    }
    if (GENERAL) keep_triangle<COUNT, TRANSPOSED>(at, s);
}

// As with_known_options, but calls work(problem, split). General variants keep the code for split
// rows in a copy of its own, which the others need not jump over.
template <typename Work>
DEVICE void with_known_split(const attention_problem *p, bool split, Work work) {
    if (GENERAL && split) return work(p, true);
    with_known_options(p, [&](const attention_problem *known) { work(known, !GENERAL && split); });
}

// The streamed rows that need no hiding for own rows [begin, end). Queries past the sequence's end
// have an infinite lse instead, but keys past the tile's are zeros with weights of their own.
template <bool TRANSPOSED> DEVICE range clear_rows(const sequence *s, int begin, int end) {
    if (!TRANSPOSED) return keys_seen_by_all(s, begin, end);
    range clear = queries_seeing_all(s, begin, end);
    if (clear.end == s->q_length) clear.end = INT32_MAX;
    return clear;
}

// The sequence as a tile of keys sees it: no other keys are in use.
DEVICE sequence narrowed(sequence s, range keys) {
    s.keys = keys;
    return s;
}
