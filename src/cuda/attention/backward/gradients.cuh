// The step between a backward pass's products: from S and dP = dO V^T to P and dS.
#pragma once

#include "cuda/attention/backward/params.h"
#include "cuda/attention/backward/split_lse.h"
#include "cuda/lib/scores.cuh"

enum Stat { LSE, DELTA };

// For scores with a row for each query: a thread needs two rows' for the whole tile.
struct RowStats {
    float values[2][2];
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

DEVICE float stat_of(const RowStats &stats, Stat which, int i) {
    return stats.values[which][row_of(i)];
}

// For transposed scores, from the block's strips.
DEVICE const float4 *column_stats(const m_tile_stats *m_tile, Stat which) {
    return (const float4 *)(which == LSE ? m_tile->lse : m_tile->delta) + lane_id() % 4;
}

DEVICE float stat_of(float4 four, int i) {
    return i & 4 ? (i & 1 ? four.w : four.z) : (i & 1 ? four.y : four.x);
}

DEVICE float stat_of(const m_tile_stats *m_tiles, Stat which, int i) {
    return stat_of(*column_stats(m_tiles + i / 8, which), i);
}

// For the rare call in which has_split_rows holds. It changes nothing in the other rows.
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

enum Wanted { WEIGHTS_ONLY, PRODUCT_GRADIENTS, SCORE_GRADIENTS };

// s holds products, and becomes the weights after dropout. dp becomes the gradient of the scores,
// or of the scaled products, which differ by the softcap. The factors product_scale and value_scale
// are left for the end of the tile. AHEAD says that the next block has the next columns.
template <int COUNT, bool TRANSPOSED, Wanted WANTED, bool AHEAD = true, typename Stats>
DEVICE void differentiate(FragmentCoord at, float scale_log2, const Stats &stats, float *s,
                          float *dp, bool mask_start, bool mask_end, bool split) {
    const attention_problem *p = at.p;
    const bool capped = SCORE_MODS && WANTED == PRODUCT_GRADIENTS && p->softcap != 0;
    if (AHEAD) prefetch_bias<COUNT, TRANSPOSED>(at, 2 * COUNT);
    if (SCORE_MODS && WANTED != WEIGHTS_ONLY) keep_triangle<COUNT, TRANSPOSED>(at, dp);
    if (SCORE_MODS && !scales_with_bias(p)) scale_scores<COUNT>(p, s);
    if (capped) { // its slope needs the scores as they are now
        const float inverse_cap = 1 / p->softcap;
        drop<COUNT, TRANSPOSED>(at, dp);
        UNROLL
        for (int i = 0; i < COUNT; i++)
            dp[i] = fmaf(dp[i], p->keep_scale, -stat_of(stats, DELTA, i)) *
                    softcap_slope(s[i], inverse_cap);
    }
    if (SCORE_MODS) bias_scores<COUNT, TRANSPOSED>(at, s);
    if (__builtin_expect(split, 0)) subtract_row_max<COUNT, TRANSPOSED>(at, s);
    apply_mask<COUNT, TRANSPOSED>(at, s, mask_start, mask_end);
    UNROLL
    for (int i = 0; i < COUNT; i++) {
        const float lse = stat_of(stats, LSE, i);
        if (lse_in_log2(math_dtype(MATH), SCORE_MODS))
            s[i] = ex2(fmaf(s[i], scale_log2, -lse));
        else
            s[i] = ex2((SCORE_MODS ? log_weight(s[i], lse) : fmaf(s[i], p->scale, -lse)) * LOG2_E);
    }
    if (WANTED == WEIGHTS_ONLY || capped) {
        UNROLL
        for (int i = 0; i < COUNT && capped; i++) dp[i] *= s[i];
        if (SCORE_MODS) drop<COUNT, TRANSPOSED>(at, s);
    } else if (SCORE_MODS && p->dropout_seed) {
        draw_dropout<COUNT, TRANSPOSED>(at, [&](int i, bool kept) {
            dp[i] = s[i] * fmaf(kept ? dp[i] : 0, p->keep_scale, -stat_of(stats, DELTA, i));
            s[i] = kept ? s[i] : 0;
        });
    } else {
        UNROLL
        for (int i = 0; i < COUNT; i++) dp[i] = s[i] * (dp[i] - stat_of(stats, DELTA, i));
    }
    if (SCORE_MODS) keep_triangle<COUNT, TRANSPOSED>(at, s);
}

// As with_known_options, but calls work(problem, split). General variants keep the code for split
// rows in a copy of its own, which the others need not jump over.
template <typename Work>
DEVICE void with_known_split(const attention_problem *p, bool split, Work work) {
    if (SCORE_MODS && split) return work(p, true);
    with_known_options(p,
                       [&](const attention_problem *known) { work(known, !SCORE_MODS && split); });
}

// The streamed rows that need no hiding for own rows [begin, end). Queries past the sequence's end
// have an infinite lse instead, but keys past the tile's are zeros with weights of their own.
template <bool TRANSPOSED> DEVICE range unmasked_rows(const sequence *s, int begin, int end) {
    if (!TRANSPOSED) return keys_seen_by_all(s, begin, end);
    range unmasked = queries_seeing_all(s, begin, end);
    if (unmasked.end == s->q_length) unmasked.end = INT32_MAX;
    return unmasked;
}

// The sequence as a tile of keys sees it: no other keys are in use.
DEVICE sequence narrowed(sequence s, range keys) {
    s.keys = keys;
    return s;
}
