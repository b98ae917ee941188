// The backward's preprocess. A CTA takes a tile of 64 queries or keys of one head.
//
// For queries it stores lse and delta (see row_stats.h) and the terms of the sinks' gradient. For
// both it writes the gradients of the rows that the main kernel will not visit.
#include "cuda/attention/backward/params.h"
#include "cuda/lib/vector.cuh"

// Eight lanes share a row, so the CTA covers its tile in ROUNDS rounds.
enum {
    ROW_LANES = 8,
    ROUND_ROWS = PREPARE_THREADS / ROW_LANES,
    ROUNDS = PREPARE_ROWS / ROUND_ROWS,
};

// Gives gradient 0, or NaN, to the rows of a tile that are not `used`.
DEVICE void blank_rows(const view *v, int columns, const tile *t, int start, range rows,
                       range used) {
    const uint32_t bits = t->seq.invalid ? 0x7fff7fff : 0; // NaN in every dtype
    for (int row = rows.begin + threadIdx.x / ROW_LANES; row < rows.end; row += ROUND_ROWS) {
        if (row >= used.begin && row < used.end) continue;
        uint4 *vectors = (uint4 *)view_at(v, t->seq.sample, t->head, start + row, 0);
        for (int i = threadIdx.x % ROW_LANES; i < columns / VECTOR_WIDTH; i += ROW_LANES)
            vectors[i] = {bits, bits, bits, bits};
    }
}

DEVICE void blank_keys(const prepare_params *params, const tile *t) {
    const attention_problem *p = &params->common.problem;
    const range rows = tile_rows(&params->key_scheduler, t), used = keys_seen(&t->seq);
    blank_rows(&params->common.grads.k, p->head_size, t, t->seq.k_start, rows, used);
    blank_rows(&params->common.grads.v, p->v_head_size, t, t->seq.k_start, rows, used);
}

// The fused kernel visits only the blocks of queries that see a key. Clears the counter of such a
// block, and the gradient of any other.
DEVICE void prepare_fused_block(const prepare_params *params, const tile *t, range rows) {
    const attention_problem *p = &params->common.problem;
    const int begin = rows.begin & -params->fused_block_rows;
    if (is_empty(keys_seen_by_any(&t->seq, begin, begin + params->fused_block_rows)))
        blank_rows(&params->common.grads.q, p->head_size, t, t->seq.q_start, rows, {});
    else if (threadIdx.x == 0)
        params->counts[first_m_tile(p, &t->seq, t->head, 0) + rows.begin / WARP_ROWS] = 0;
}

DEVICE void clear_sums(const prepare_params *params, const tile *t, range rows) {
    const int floats = params->cleared.m_tile_floats;
    if (!floats) return;
    const int64_t first =
        first_m_tile(&params->common.problem, &t->seq, t->head, 0) + rows.begin / WARP_ROWS;
    float4 *sums = (float4 *)(params->cleared.sums + first * floats);
    const int vectors = (length_of(rows) + WARP_ROWS - 1) / WARP_ROWS * floats / 4;
    NO_UNROLL
    for (int i = threadIdx.x; i < vectors; i += PREPARE_THREADS) sums[i] = {};
}

// rowsum(dO * O), for row `query` and those ROUND_ROWS apart.
DEVICE void find_dots(const backward_params *params, const tile *t, int query, float *dots) {
    const sequence *s = &t->seq;
    NO_UNROLL
    for (int column = threadIdx.x % ROW_LANES * VECTOR_WIDTH; column < params->problem.v_head_size;
         column += ROW_LANES * VECTOR_WIDTH) {
        uint4 out[ROUNDS] = {}, grad[ROUNDS] = {};
        UNROLL
        for (int i = 0; i < ROUNDS; i++) {
            const int row = s->q_start + query + i * ROUND_ROWS;
            if (row >= s->q_start + s->q_length) continue;
            out[i] = __ldcs(
                (const uint4 *)view_at(&params->problem.out, s->sample, t->head, row, column));
            grad[i] =
                __ldcg((const uint4 *)view_at(&params->grads.out, s->sample, t->head, row, column));
        }
        UNROLL
        for (int i = 0; i < ROUNDS; i++) {
            const Vector a = unpack_vector(out[i]), b = unpack_vector(grad[i]);
            UNROLL
            for (int j = 0; j < VECTOR_WIDTH; j++) dots[i] = fmaf(a.x[j], b.x[j], dots[i]);
        }
    }
    UNROLL
    for (int i = 0; i < ROUNDS; i++) UNROLL
    for (int step = ROW_LANES / 2; step > 0; step /= 2)
        dots[i] += __shfl_xor_sync(ALL_LANES, dots[i], step);
}

DEVICE void write_stats(m_tile_stats *m_tiles, int query, float lse, float delta) {
    m_tiles[query / WARP_ROWS].lse[stat_index(query)] = lse;
    m_tiles[query / WARP_ROWS].delta[stat_index(query)] = delta;
}

DEVICE void prepare_queries(const prepare_params *params, const tile *t) {
    const backward_params *common = &params->common;
    const attention_problem *p = &common->problem;
    const sequence *s = &t->seq;
    const range rows = tile_rows(&common->scheduler, t);
    const bool real = !s->padding && !s->invalid;
    m_tile_stats *m_tiles = stats_of(common, s, t->head);

    // Of the lanes that share rows, lane i finishes the row of round i.
    const int first = rows.begin + threadIdx.x / ROW_LANES, round = threadIdx.x % ROW_LANES;
    const int query = first + round * ROUND_ROWS, row = s->q_start + query;
    const bool finishes = round < ROUNDS && query < rows.end;
    float lse = -INFINITY, delta = 0, dots[ROUNDS] = {};
    if (real && finishes) {
        lse = view_float(&p->lse, s->sample, t->head, row, 0);
        if (has(&common->grads.lse))
            delta = -view_float(&common->grads.lse, s->sample, t->head, row, 0);
    }
    if (real) find_dots(common, t, first, dots);
    UNROLL
    for (int i = 0; i < ROUNDS; i++)
        if (i == round) delta += dots[i];
    delta = backward_delta(lse, delta);

    if (real && finishes)
        write_stats(m_tiles, query, backward_lse(lse) * params->lse_factor, delta / p->out_scale);
    const int padded_end =
        (s->q_length + WARP_ROWS - 1) / WARP_ROWS * WARP_ROWS + STATS_PADDING * WARP_ROWS;
    if (real && rows.end == s->q_length && rows.end + (int)threadIdx.x < padded_end)
        write_stats(m_tiles, rows.end + threadIdx.x, INFINITY, 0);
    if (params->sink_terms && finishes) {
        const int64_t samples = p->queries.offsets.data ? 1 : p->samples;
        const int64_t line = t->head * samples + (p->queries.offsets.data ? 0 : s->sample);
        const float row_max = view_float(&p->row_max, s->sample, t->head, row, 0);
        const float sink = shifted_sink(sink_score(p, s, t->head), row_max, params->unit);
        params->sink_terms[line * p->queries.rows + row] = sink_gradient(sink, lse, delta);
    }
    if (real) clear_sums(params, t, rows);
    if (params->counts) prepare_fused_block(params, t, rows);
}

KERNEL(PREPARE_THREADS, 4)(const __grid_constant__ prepare_params params) {
    const attention_problem *p = &params.common.problem;
    const tile_scheduler *queries = &params.common.scheduler;
    tile t;
    pdl_launch_and_wait();
    if (blockIdx.x == 0 && threadIdx.x < MAX_PASSES && params.lists[threadIdx.x])
        params.lists[threadIdx.x]->drawn = 0;
    // Tiles go in reverse, so that what the main kernel needs first is still in the L2.
    if (blockIdx.x < queries->tile_count) {
        if (find_tile(p, queries, queries->tile_count - 1 - blockIdx.x, &t))
            prepare_queries(&params, &t);
    } else if (find_tile(p, &params.key_scheduler, blockIdx.x - queries->tile_count, &t)) {
        blank_keys(&params, &t);
    }
}
