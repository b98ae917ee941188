/* How a product q.k becomes a score, and a row of scores becomes weights.
 *
 * Scores are in natural units. Subtract the row's maximum before multiplying by log2(e): a bias at
 * the dtype's finite minimum would overflow otherwise. */
#pragma once

#include <float.h>

#include "core/sequence.h"

/* A row's maximum before any key was seen. It is finite so that a masked score minus it is -inf. */
#define LOWEST_MAX (-FLT_MAX)

INLINE float alibi_slope(const attention_problem *p, const sequence *s, int head) {
    return has(&p->alibi) && !s->padding ? view_float(&p->alibi, s->sample, head, 0, 0) : 0;
}

/* `distance` is the query's position, i + diagonal, minus the key's. */
INLINE float with_alibi(float score, float slope, float distance) {
    return score - slope * fabsf(distance);
}

INLINE float bias_at(const attention_problem *p, const sequence *s, int head, int query, int key) {
    return view_float(&p->bias, s->sample, head, place_of(query, p->bias_grid),
                      place_of(key, p->bias_grid));
}

INLINE bool mask_keeps(const attention_problem *p, const sequence *s, int head, int query,
                       int key) {
    return *view_at(&p->mask, s->sample, head, query, key) != 0;
}

/* Under upper_triangle, a query's weights before this key are dropped after the softmax. */
INLINE int first_kept_key(const sequence *s, int query) { return query + s->diagonal; }

/* An invalid sequence gets a NaN sink, which spreads to all its results. */
INLINE float sink_score(const attention_problem *p, const sequence *s, int head) {
    if (s->invalid) return NAN;
    return has(&p->sinks) && !s->padding ? view_float(&p->sinks, 0, head, 0, 0) : -INFINITY;
}

typedef struct {
    float lse;
    float norm; /* turns the weighted sum of values into the output */
} row_result;

/* `sum` is the row's sum of e^(score - row_max), for a finite row_max. */
INLINE row_result finish_row(float row_max, float sum, float sink) {
    float rescale = 1;
    if (sink != -INFINITY) {
        const float top = fmaxf(row_max, sink);
        rescale = expf(row_max - top);
        sum = sum * rescale + expf(sink - top);
        row_max = top;
    }
    const row_result row = {row_max + logf(sum), sum == 0 ? 0 : rescale / sum};
    return row;
}

/* The backward recomputes a weight as e^(score - lse). A row with no key has lse = -inf, where
 * +inf gives each of its masked scores the weight 0 instead of NaN. */
INLINE float backward_lse(float lse) { return lse == -INFINITY ? INFINITY : lse; }

/* An lse is the row maximum plus the logarithm of a sum. From this size on, its float32 keeps too
 * little of that logarithm to recompute weights that are as accurate as the dtype. */
INLINE bool is_coarse_lse(float lse, ak_dtype dtype) {
    const float least = dtype == AK_BF16 ? 0x1p14F : dtype == AK_F16 ? 0x1p10F : 0x1p6F;
    return fabsf(lse) >= least && fabsf(lse) < INFINITY;
}

/* So the backward finds such a row's two terms again, by the arithmetic of its own scores. A weight
 * is then e^((score - row_max) * unit - log_sum), where `unit` is the scale if the scores are
 * unscaled products, and otherwise 1. */
typedef struct {
    float row_max, log_sum;
} lse_terms;

/* A sink's score, less the row maximum. */
INLINE float shifted_sink(float sink, float row_max, float unit) {
    return fmaf(-row_max, unit, sink);
}

/* `sum` is that of e^((score - row_max) * unit) over the call's keys, for a finite row_max. An lse
 * that is clearly larger than they explain was merged over more keys, and keeps its value. Tensor
 * cores truncate, so it takes more if the forward may have `reordered` a score's products. */
INLINE lse_terms split_lse(float lse, float row_max, float sum, float sink, float unit,
                           bool reordered) {
    const float own_sink = sink == -INFINITY ? sink : shifted_sink(sink, row_max, unit);
    const float own = finish_row(0, sum, own_sink).lse, given = fmaf(-row_max, unit, lse);
    const float margin = fabsf(lse) * (reordered ? 0x1p-19F : 0x1p-21F);
    const lse_terms terms = {row_max, given - own <= margin ? own : given};
    const lse_terms whole = {0, lse};
    return sum > 0 ? terms : whole;
}

/* The logarithm of a weight. Under a huge bias, a recomputed score may round to far above its lse.
 */
INLINE float log_weight(float score, float lse) {
    const float difference = score - lse;
    return difference > 0 ? 0 : difference;
}

/* The derivative of the softcap, from its result. */
INLINE float softcap_slope(float capped, float inverse_cap) {
    return 1 - (capped * inverse_cap) * (capped * inverse_cap);
}

/* With delta = grad_out . out - grad_lse for its row, a score's gradient is
 * weight * (grad_out . v - delta). A sink has no v. */
INLINE float sink_gradient(float sink, float lse, float delta) {
    return lse == -INFINITY ? 0 : -expf(sink - lse) * delta;
}
