// Splits attention's coarse lse into row maximum and log-sum, before its backward. See split_lse.h.
#include "cuda/attention/backward/split_lse.cuh"
#include "cuda/attention/backward/tf32_ties.cuh"

// The last sample before `valid` that starts at or before a varlen row, or else the first.
DEVICE int sample_of_row(const side *queries, int valid, int row) {
    int low = 0;
    for (int high = valid; high - low > 1;) {
        const int middle = low + (high - low) / 2;
        (integer_at(&queries->offsets, middle) <= row ? low : high) = middle;
    }
    return low;
}

// The forward's online softmax without P V, for the tile of queries that starts at `first`.
DEVICE TileSoftmax recompute(const split_lse_params *params, float unit, Query first) {
    const attention_problem *p = &params->problem;
    const int valid = is_varlen(p) ? params->list->valid : p->samples;
    const int sample =
        p->queries.offsets.data ? sample_of_row(&p->queries, valid, first.row) : first.sample;
    sequence seq;
    find_sequence(p, valid, sample, &seq);
    const int query = first.row - seq.q_start, warp_row = threadIdx.x / 32 * WARP_ROWS;
    if (sample >= valid || query < 0 || query >= seq.q_length) return {start_softmax(), 1, 0};

    TileSoftmax tile = {start_softmax(), min_int(seq.q_length - query, TILE_ROWS),
                        sink_score(p, &seq, first.head)};
    const range seen = keys_seen_by_any(&seq, query, query + TILE_ROWS);
    const range unmasked = keys_seen_by_all(&seq, query, query + TILE_ROWS);
    if (is_empty(seen)) return tile;
    const int width = HEAD_SIZE == WIDEST_SLICE ? params->slice_columns : HEAD_SIZE;
    const int to_other_slice = HEAD_SIZE == WIDEST_SLICE && p->head_size > width ? width : 0;
    const auto load = [&](auto &to, const view *v, int head, int row, int count, int column) {
        const int end = min_int(p->head_size, column + width);
        load_rows<THREADS>(to, from_column(rows_at(v, sample, head, row, count, end), column));
    };
    const auto load_queries = [&](int column) {
        load(smem.q, &p->q, first.head, first.row, tile.rows, column);
    };
    const auto load_keys = [&](int stage, int key, int column) {
        load(smem.k[stage], &p->k, first.head / p->group, seq.k_start + key, seen.end - key,
             column);
    };
    load_queries(0);
    load_keys(0, seen.begin, 0);
    NO_UNROLL
    for (int key = seen.begin, stage = 0, column = 0; key < seen.end;
         key += BLOCK_KEYS, stage ^= 1) {
        await_loads();
        if (key + BLOCK_KEYS < seen.end)
            load_keys(stage ^ 1, key + BLOCK_KEYS, column ^ to_other_slice);
        round_as_forward<THREADS>(p, smem.q, smem.k[stage]);
        float s[1][SCORES];
        multiply_rows(s, smem.q + warp_row, smem.k[stage], p->head_size - column);
        if (to_other_slice) {
            __syncthreads();
            column ^= to_other_slice;
            load_queries(column);
            load_keys(stage, key, column);
            await_loads();
            add_slice_product(s, smem.q + warp_row, smem.k[stage], p->head_size - column);
        }
        const FragmentCoord at = fragment_coord(p, &seq, first.head, query + warp_row, key);
        finish_scores<SCORES>(at, s[0], BlockIterator{unmasked, key}, fetch_mod<SCORES>(at));
        online_softmax<SCORES, 0>(&tile.softmax, unit * LOG2_E, s[0], nullptr);
    }
    return tile;
}

KERNEL(THREADS, 4)(const __grid_constant__ split_lse_params params) {
    const float unit = SCALED_SCORES ? 1 : params.problem.scale;
    split_all_rows(&params.problem, &params.source, unit, 1,
                   [&](Query first) { return recompute(&params, unit, first); });
}
