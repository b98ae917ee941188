/* The online softmax and its gradient, on a tile of scores with a row for each key and a lane
 * for each query, so that no sum or maximum crosses lanes. */
#pragma once

#include "core/score.h"
#include "cpu/lib/matrix.h"

/* For each of LANES queries, the largest score so far and the sum of e^(score - row_max). */
typedef struct {
    vec row_max, sum;
} softmax_state;

INLINE softmax_state softmax_start(void) { return (softmax_state){vec_of(LOWEST_MAX), vec_of(0)}; }

/* Turns scores into weights, e^(score - row_max) for the new row_max. Returns the factor that
 * rescales what was summed before. */
static vec online_softmax(softmax_state *state, matrix scores, int keys) {
    vec even = state->row_max, odd = vec_load(row_of(scores, keys - 1));
    for (int key = 0; key + 1 < keys; key += 2) {
        even = vec_max(even, vec_load(row_of(scores, key)));
        odd = vec_max(odd, vec_load(row_of(scores, key + 1)));
    }
    const vec row_max = vec_max(even, odd), rescale = vec_exp(state->row_max - row_max);
    vec sum = vec_of(0);
    for (int key = 0; key < keys; key++) {
        const vec weight = vec_exp(vec_load(row_of(scores, key)) - row_max);
        vec_store(row_of(scores, key), weight);
        sum += weight;
    }
    *state = (softmax_state){row_max, vec_fma(state->sum, rescale, sum)};
    return rescale;
}

/* What the backward knows of LANES queries: see lse_terms and sink_gradient in core/score.h. */
typedef struct {
    vec row_max, log_sum, delta;
} lane_stats;

/* Sets one query's terms from its lse. `own`, the softmax over this call's keys, is read only if
 * that lse is coarse. */
INLINE void set_lse(lane_stats *stats, int lane, float lse, ak_dtype dtype,
                    const softmax_state *own, float sink) {
    const lse_terms terms = is_coarse_lse(lse, dtype)
                                ? split_lse(lse, own->row_max[lane], own->sum[lane], sink, 1, false)
                                : (lse_terms){0, backward_lse(lse)};
    stats->row_max[lane] = terms.row_max;
    stats->log_sum[lane] = terms.log_sum;
}

/* Turns scores into weights, and the weights' gradients into the scores'. */
INLINE void softmax_backward(matrix scores, matrix grads, int keys, lane_stats of) {
    for (int key = 0; key < keys; key++) {
        const vec weight = vec_exp((vec_load(row_of(scores, key)) - of.row_max) - of.log_sum);
        vec_store(row_of(scores, key), weight);
        vec_store(row_of(grads, key), weight * (vec_load(row_of(grads, key)) - of.delta));
    }
}
