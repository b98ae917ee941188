/* The two numbers that the softmax backward needs for each query, and how they are stored.
 *
 *     lse                                  P = exp(S - lse)
 *     delta = rowsum(dO * O) - grad_lse    dS = P * (dP - delta)
 *
 * Each kernel loads and sums dO * O in its own way, and then stores
 *
 *     backward_lse(lse) * lse_factor()     backward_delta(lse, delta / out_scale) */
#pragma once

#include "core/score.h"
#include "cuda/variant.h"

/* Log2 units save an instruction for each weight, and cost two roundings of the whole lse. */
CONSTEXPR bool lse_in_log2(ak_dtype dtype, bool scaled_scores) {
    return dtype != AK_F32 && !scaled_scores;
}

CONSTEXPR float lse_factor(ak_dtype dtype, bool scaled_scores) {
    return lse_in_log2(dtype, scaled_scores) ? LOG2_E : 1;
}

/* A row that sees no key has delta 0, whatever gradient comes for it. */
INLINE float backward_delta(float lse, float delta) { return lse == -INFINITY ? 0 : delta; }

/* The stored statistics of an m16 tile: 16 queries of one head. */
typedef struct {
    float lse[WARP_ROWS], delta[WARP_ROWS];
} m_tile_stats;

/* A query's place in m_tile_stats. The four queries that a thread has of a 16x16 fragment of
 * transposed scores are neighbours there, so one 16-byte load fetches them. */
CONSTEXPR int stat_index(int row) { return row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2; }
