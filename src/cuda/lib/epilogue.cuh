// How a forward ends a warp's 16 rows: with the final result, or with a split-KV partial for the
// combine kernel. `row_max` is in the units of finish_scores, and `sum` has only this thread's
// weights.
#pragma once

#include "core/score.h"
#include "cuda/lib/epilogue.h"
#include "cuda/lib/fragment.cuh"

// Stores the lse, and gives the factors that turn the accumulated P V into the output.
DEVICE void finish_rows(FragmentCoord at, const float *row_max, const float *sum, float *norm) {
    const attention_problem *p = at.p;
    const float sink = sink_score(p, at.seq, at.head);
    UNROLL
    for (int r = 0; r < 2; r++) {
        const int query = at.query + 8 * r;
        const row_result row = finish_row(SCALED_SCORES ? row_max[r] : row_max[r] * p->scale,
                                          reduce_row_sum(sum[r]), sink);
        if (has(&p->lse) && lane_id() % 4 == 0 && query < at.seq->q_length)
            *(float *)view_at(&p->lse, at.seq->sample, at.head, at.seq->q_start + query, 0) =
                row.lse;
        norm[r] = row.norm * p->value_scale;
    }
}

// In place of finish_rows and the output's store. Rounding a partial to 16 bits, or adding a huge
// maximum to its log-sum, would show in the result. So neither is done.
DEVICE void store_partial(FragmentCoord at, const split_partials *to, int split,
                          const float *row_max, const float *sum, const float *o,
                          int first_column = 0) {
    const attention_problem *p = at.p;
    const int lane = fresh_lane_id() % 4;
    UNROLL
    for (int r = 0; r < 2; r++) {
        const row_result row =
            finish_row(0, reduce_row_sum(sum[r]), sink_score(p, at.seq, at.head));
        const int query = at.query + 8 * r;
        if (query >= at.seq->q_length) continue;
        const auto start_of = [&](const view *v) {
            return (float *)view_at(v, at.seq->sample, at.head, split * at.seq->q_length + query,
                                    0);
        };
        if (lane == 0) *start_of(&to->log_sum) = row.lse, *start_of(&to->row_max) = row_max[r];
        const float norm = row.norm * p->value_scale;
        float *out = start_of(&to->out) + first_column + 2 * lane;
        UNROLL
        for (int i = 2 * r; i < V_HEAD_SIZE / 2; i += 4)
            if (first_column + column_of(i) + 2 * lane < p->v_head_size)
                *(float2 *)(out + column_of(i)) = {o[i] * norm, o[i + 1] * norm};
    }
}
