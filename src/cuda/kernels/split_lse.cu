// Splits the lse of attention, before its backward. See split_lse.h.
#include "cuda/kernels/split_lse.cuh"

// The last sample before `sound` that starts at or before a packed row, or else the first.
DEVICE int sample_of_row(const side *queries, int sound, int row) {
    int low = 0;
    for (int high = sound; high - low > 1;) {
        const int middle = low + (high - low) / 2;
        (integer_at(&queries->offsets, middle) <= row ? low : high) = middle;
    }
    return low;
}

DEVICE Strip recompute(const split_lse_params *params, float unit, Query first) {
    const attention_problem *p = &params->problem;
    const int sound = is_packed(p) ? params->list->sound : p->samples;
    const int sample =
        p->queries.offsets.data ? sample_of_row(&p->queries, sound, first.row) : first.sample;
    sequence seq;
    find_sequence(p, sound, sample, &seq);
    const int query = first.row - seq.q_start, kv_head = first.head / p->group;
    if (sample >= sound || query < 0 || query >= seq.q_length) return {start_softmax(), 1, 0};

    Strip strip = {start_softmax(), min_int(seq.q_length - query, WARP_ROWS),
                   sink_score(p, &seq, first.head)};
    const range seen = keys_seen_by_any(&seq, query, query + WARP_ROWS);
    RowPair queries, keys[BLOCK_KEYS / 16];
    UNROLL
    for (int r = 0; r < 2; r++)
        queries[r] = view_at(&p->q, sample, first.head,
                             first.row + min_int(8 * r + lane_id() / 4, strip.rows - 1), 0);
    NO_UNROLL
    for (int key = seen.begin; key < seen.end; key += BLOCK_KEYS) {
        UNROLL
        for (int i = 0; i < BLOCK_KEYS / 8; i++)
            keys[i / 2][i % 2] =
                view_at(&p->k, sample, kv_head,
                        seq.k_start + min_int(key + 8 * i + lane_id() / 4, seen.end - 1), 0);
        float s[SCORES];
        multiply_global_rows(s, queries, keys, p->head_size, params->ties_to_even);
        finish_scores<SCORES>(corner_at(p, &seq, first.head, query, key), s, true, true);
        weigh<SCORES, 0>(&strip.softmax, unit * LOG2_E, s, nullptr);
    }
    return strip;
}

KERNEL(SPLIT_LSE_THREADS, 1)(const __grid_constant__ split_lse_params params) {
    const float unit = GENERAL ? 1 : params.problem.scale;
    split_all_rows(&params.problem, &params.source, unit, 1,
                   [&](Query first) { return recompute(&params, unit, first); });
}
