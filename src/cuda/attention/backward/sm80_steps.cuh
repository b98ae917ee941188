// How a CTA of the sm80 backwards finds its tile, and steps through the streamed blocks.
#pragma once

#include "cuda/attention/backward/pass.cuh"
#include "cuda/attention/split_kv.cuh"
#include "cuda/lib/block_iterator.cuh"
#include "cuda/lib/sm80_mma.cuh"

struct TileState {
    sequence seq;
    tile_work work;
    int head;        // of the gradients
    bool split_rows; // has_split_rows
    // Of the first head's row 0, since finding them takes as long as a step's loads.
    char *streamed[2];
    const m_tile_stats *stats;
};

// Matrix `which` of (K, V) or of (Q, dO).
DEVICE const view *input(const backward_params *params, bool keys, int which) {
    const attention_problem *p = &params->problem;
    return keys ? (which ? &p->v : &p->k) : which ? &params->grads.out : &p->q;
}

DEVICE int columns_of(const backward_params *params, int which) {
    return which ? params->problem.v_head_size : params->problem.head_size;
}

DEVICE Rows rows_of(const TileState *t, const view *v, bool keys, int head, range rows,
                    int columns) {
    return rows_at(v, t->seq.sample, head, (keys ? t->seq.k_start : t->seq.q_start) + rows.begin,
                   length_of(rows), columns);
}

DEVICE Rows input_rows(const backward_params *params, const TileState *t, bool keys, int which,
                       range rows) {
    return rows_of(t, input(params, keys, which), keys, keys ? t->work.kv_head : t->work.first_head,
                   rows, columns_of(params, which));
}

DEVICE void describe_tile(const backward_params *params, TileState *to) {
    tile t;
    to->work.resident = {};
    if (!find_tile(&params->problem, &params->scheduler, blockIdx.x, &t)) return;
    if (!OVER_KEYS) t.seq.keys = own_keys(&t.seq);
    to->work = work_of_tile(params, &t, OVER_KEYS);
    to->seq = OVER_KEYS ? narrowed(t.seq, to->work.resident) : t.seq;
    to->head = OVER_KEYS ? t.head : head_of_split(t.head);
    UNROLL
    for (int i = 0; i < 2; i++) to->streamed[i] = input_rows(params, to, !OVER_KEYS, i, {}).first;
    to->stats = stats_of(params, &t.seq, to->work.first_head);
}

// For the whole CTA. False if it has no rows.
DEVICE bool start_tile(const backward_params *params, TileState *t) {
    if (threadIdx.x == 0) describe_tile(params, t);
    if (threadIdx.x / 32 == 1) {
        const bool split_rows = has_split_rows(&params->problem);
        if (lane_id() == 0) t->split_rows = split_rows;
    }
    __syncthreads();
    return !is_empty(t->work.resident);
}

template <int THREADS, int ROWS>
DEVICE void load_resident(const backward_params *params, const TileState *t, int which,
                          Row (&to)[ROWS], int column = 0) {
    load_rows<THREADS>(
        to, from_column(input_rows(params, t, OVER_KEYS, which, t->work.resident), column));
}

// Both streamed matrices of a step, if there is one, and the statistics of streamed queries.
template <int THREADS, int ROWS>
DEVICE void load_block(const backward_params *params, const TileState *t, Step at,
                       Row (&to)[2][ROWS], m_tile_stats *stats, int column = 0) {
    const int count = t->work.streamed.end - at.row;
    if (count <= 0) return;
    const unsigned heads = OVER_KEYS ? at.head - t->work.first_head : 0;
    UNROLL
    for (int i = 0; i < 2; i++) {
        const view *v = input(params, !OVER_KEYS, i);
        char *first = t->streamed[i] + heads * v->head_stride + (unsigned)at.row * v->row_stride;
        load_rows<THREADS>(
            to[i], from_column({first, v->row_stride, count, columns_of(params, i)}, column));
    }
    if (OVER_KEYS && threadIdx.x < ROWS / WARP_ROWS * sizeof *stats / sizeof(uint4)) {
        const m_tile_stats *from = t->stats + (unsigned)at.row / WARP_ROWS +
                                   heads * m_tiles_per_head(&params->problem, STATS_PADDING);
        cp_async((uint4 *)stats + threadIdx.x, (const uint4 *)from + threadIdx.x, true);
    }
}

template <int ROWS>
DEVICE Step step_after(const backward_params *params, const TileState *t, Step at) {
    if (OVER_KEYS && at.head + 1 < t->work.first_head + params->heads_per_split)
        return {at.row, at.head + 1};
    return {at.row + ROWS, t->work.first_head};
}

// The first step from `at` on that a mask does not hide. The whole CTA must ask together.
template <int ROWS>
DEVICE Step skip_masked(const backward_params *params, const TileState *t, Step at) {
    const attention_problem *p = &params->problem;
    const tile_work &work = t->work;
    if (has_prepared_mask(p)) // the tile's heads share a plane
        return {next_live_row(p, &t->seq, at.head, OVER_KEYS ? BY_KEY : BY_QUERY,
                              work.resident.begin, at.row, work.streamed.end),
                at.head};
    for (; SCORE_MODS && at.row < work.streamed.end; at = step_after<ROWS>(params, t, at)) {
        const range block = {at.row, min_int(at.row + ROWS, work.streamed.end)};
        if (!mask_hides(p, &t->seq, at.head, OVER_KEYS ? block : work.resident,
                        OVER_KEYS ? work.resident : block))
            break;
    }
    return at;
}

template <int ROWS> DEVICE Step first_step(const backward_params *params, const TileState *t) {
    return skip_masked<ROWS>(params, t, {t->work.streamed.begin, t->work.first_head});
}

template <int ROWS>
DEVICE Step next_step(const backward_params *params, const TileState *t, Step at) {
    return skip_masked<ROWS>(params, t, step_after<ROWS>(params, t, at));
}
