// A kernel with too few tiles of queries for the SMs divides the keys into parts, one for each row
// of the grid. Each part has results of its own, which a later kernel combines.
#pragma once

#include "cuda/kernels/scores.cuh"

DEVICE bool is_split_kv() { return gridDim.y > 1; }

DEVICE range own_keys(const sequence *s) {
    enum { GRAIN = 64 };
    const range seen = keys_seen_by_any(s, 0, s->q_length);
    if (!is_split_kv() || is_empty(seen)) return s->keys;
    const int size = ((unsigned)(seen.end - seen.begin - 1) / (GRAIN * gridDim.y) + 1) * GRAIN;
    const int begin = min_int(seen.begin + blockIdx.y * size, seen.end);
    return {begin, min_int(begin + size, seen.end)};
}

// In a forward the parts follow each other along the rows of out and lse, for join_parts.cu. So
// this is the sequence for the keys and the results, while the queries are still found by the whole
// one.
DEVICE sequence own_part(sequence s) {
    s.keys = own_keys(&s);
    s.q_start += blockIdx.y * s.q_length;
    return s;
}

// In place of close_rows and the output's store. Rounding a partial to 16 bits, or adding a huge
// maximum to its log-sum, would show in the result. So neither is done.
DEVICE void store_partial(Corner at, const float *base, const float *sum, const float *o) {
    const attention_problem *p = at.p;
    const int lane = fresh_lane_id() % 4;
    UNROLL
    for (int r = 0; r < 2; r++) {
        const row_result row = finish_row(0, row_sum(sum[r]), sink_score(p, at.seq, at.head));
        const int query = at.query + 8 * r;
        if (query >= at.seq->q_length) continue;
        const auto start_of = [&](const view *v) {
            return (float *)view_at(v, at.seq->sample, at.head, at.seq->q_start + query, 0);
        };
        if (lane == 0) *start_of(&p->lse) = row.lse, *start_of(&p->row_max) = base[r];
        const float norm = row.norm * p->value_scale;
        float *out = start_of(&p->out) + 2 * lane;
        UNROLL
        for (int i = 2 * r; i < HEAD_SIZE / 2; i += 4)
            if (column_of(i) + 2 * lane < p->v_head_size)
                *(float2 *)(out + column_of(i)) = {o[i] * norm, o[i + 1] * norm};
    }
}

// In a backward they are neighbouring heads of grad_q, for sum_heads.cu.
DEVICE int head_of_part(int head) { return head * gridDim.y + blockIdx.y; }
