/* The gradients of the bias and the sinks. They sum over samples and heads, across the main pass's
 * tasks, so each has a pass of its own in which one task owns an element and sums it in order. */
#pragma once

#include "cpu/attention/score_gradients.h"

typedef struct {
    const attention_problem *p;
    const attention_gradients *grads;
} parameter_job;

/* A task is a head. Its scratch is less than that of a task of the main pass. */
static void sinks_task(const void *untyped_job, int64_t task, arena scratch) {
    const parameter_job *job = untyped_job;
    const attention_problem *p = job->p;
    const attention_gradients *grads = job->grads;
    const int head = (int)task;
    backward_panel b;
    take_backward_panel(&b, &scratch, p);
    backward_tiles tiles = take_backward_tiles(&scratch, p);
    double sum = 0;
    for (int sample = 0; sample < p->samples; sample++) {
        sequence s;
        find_sequence(p, p->samples, sample, &s);
        for (int query = 0; query < s.q_length; query += PANEL) {
            place_panel(&b.n, p, &s, head, 1, query, s.q_length - query);
            start_backward(&b, grads, &tiles);
            for (int row = 0; row < b.n.rows; row++) {
                const lane_stats *of = &b.stats[row / LANES];
                const int lane = row % LANES;
                sum += sink_gradient(shifted_sink(sink_score(p, &s, head), of->row_max[lane], 1),
                                     of->log_sum[lane], of->delta[lane]);
            }
        }
    }
    store_float(view_at(&grads->sinks, 0, head, 0, 0), grads->sinks.dtype, (float)sum);
}

/* The width of a task's piece of the bias: enough to repay packing a panel. */
#define BIAS_COLUMNS 512

typedef struct {
    backward_panel panel;
    backward_tiles tiles;
    kv_loop kv;
    matrix sums; /* the piece, laid out as a tile */
    matrix rows; /* its transpose */
    int part;    /* of each diagonal, by distance in a grid */
} bias_scratch;

INLINE void take_bias_scratch(bias_scratch *w, arena *from, const attention_problem *p) {
    take_backward_panel(&w->panel, from, p);
    w->tiles = take_backward_tiles(from, p);
    take_kv_loop(&w->kv, from, p, SUMS_NEITHER);
    w->sums = take_tile(from, BIAS_COLUMNS);
    w->rows = take_rows(from, PANEL, BIAS_COLUMNS);
}

/* Takes a piece of one axis of the bias off a task's number. */
INLINE range next_piece(int64_t *task, int size, int piece) {
    const int64_t pieces = divide_up(size, piece);
    const int begin = (int)(*task % pieces) * piece;
    *task /= pieces;
    return (range){begin, min_int(size, begin + piece)};
}

/* The indices below `limit` that use a piece of an axis of `size`. */
INLINE range users_of(range piece, int size, int limit) {
    return size == 1 ? (range){0, limit} : (range){piece.begin, min_int(piece.end, limit)};
}

/* Adds the placed panel's terms. Lanes past its rows are left out, as they may hold NaN. */
static void add_bias_gradient(bias_scratch *w, const attention_gradients *grads, range columns) {
    const panel *n = &w->panel.n;
    const range keys =
        intersection(n->seen_by_any, users_of(columns, grads->bias_columns, n->s->k_length));
    if (is_empty(keys)) return;
    start_backward(&w->panel, grads, &w->tiles);
    for (start_kv_loop(&w->kv, n->s, n->head[0] / n->p->group, keys, n->rows);
         next_kv_block(&w->kv);) {
        kv_span span;
        if (!find_span(n, &w->kv, &span)) continue;
        find_score_gradients(&w->panel, &span, &w->tiles);
        for (int i = 0; i < span.count; i++) {
            const int column = grads->bias_columns == 1 ? 0 : span.keys.begin + i - columns.begin;
            float *sums = row_of(w->sums, column);
            const float *terms = row_of(w->tiles.grads, i);
            const divisor grid = n->p->bias_grid;
            if (grid.value) {
#pragma omp simd
                for (int row = 0; row < n->rows; row++)
                    if (part_of_pair(n->query[row], span.keys.begin + i, grid) == w->part)
                        sums[row] += terms[row];
                continue;
            }
#pragma omp simd
            for (int row = 0; row < n->rows; row++) sums[row] += terms[row];
        }
    }
}

/* By distance, a piece has this many diagonals, which reach a panel's height further right. */
#define DIAGONALS (BIAS_COLUMNS - PANEL)

INLINE int diagonal_count(const attention_gradients *grads) {
    return grads->bias_rows + grads->bias_columns - 1;
}

static int64_t count_bias_tasks(const attention_problem *p, const attention_gradients *grads) {
    if (p->bias_by_distance)
        return (int64_t)grads->bias_samples * grads->bias_heads *
               divide_up(diagonal_count(grads), DIAGONALS) * diagonal_parts(p->bias_grid);
    return (int64_t)grads->bias_samples * grads->bias_heads * divide_up(grads->bias_rows, PANEL) *
           divide_up(grads->bias_columns, BIAS_COLUMNS);
}

/* Takes the sample and the head off a task's number, and sums the terms of all that use them. By
 * distance, the columns move on with each panel. Returns that sample's and head's gradient. */
static char *sum_piece(const parameter_job *job, bias_scratch *w, int64_t task, range rows,
                       range columns) {
    const attention_problem *p = job->p;
    const attention_gradients *grads = job->grads;
    const range head = next_piece(&task, grads->bias_heads, 1);
    const range sample = next_piece(&task, grads->bias_samples, 1);
    const range heads = users_of(head, grads->bias_heads, p->heads);
    const range samples = users_of(sample, grads->bias_samples, p->samples);
    clear_rows(w->sums, length_of(columns));
    for (int index = samples.begin; index < samples.end; index++) {
        sequence s;
        find_sequence(p, p->samples, index, &s);
        const range queries = users_of(rows, grads->bias_rows, s.q_length);
        for (int h = heads.begin; h < heads.end; h++) {
            for (int query = queries.begin; query < queries.end; query += PANEL) {
                const int shift = p->bias_by_distance ? query : 0;
                place_panel(&w->panel.n, p, &s, h, 1, query, queries.end - query);
                w->panel.n.prefetches = w->kv.prefetches;
                add_bias_gradient(w, grads, (range){columns.begin + shift, columns.end + shift});
            }
        }
    }
    return view_at(&grads->bias, sample.begin, head.begin, 0, 0);
}

/* A task is a piece of the bias. */
static void bias_task(const void *untyped_job, int64_t task, arena scratch) {
    const parameter_job *job = untyped_job;
    const attention_gradients *grads = job->grads;
    const range rows = next_piece(&task, grads->bias_rows, PANEL);
    const range columns = next_piece(&task, grads->bias_columns, BIAS_COLUMNS);
    bias_scratch w;
    take_bias_scratch(&w, &scratch, job->p);
    char *piece =
        sum_piece(job, &w, task, rows, columns) + columns.begin * grads->bias.column_stride;
    transpose(w.rows, w.sums, length_of(columns), PANEL);
    for (int row = 1; grads->bias_rows == 1 && row < PANEL; row++)
        add_row(w.rows.data, row_of(w.rows, row), length_of(columns));
    for (int row = 0; row < length_of(rows); row++)
        store_row(&grads->bias, piece + (rows.begin + row) * grads->bias.row_stride,
                  row_of(w.rows, row), length_of(columns), 1);
}

/* A task is one part of some diagonals of a table by distance. */
static void table_task(const void *untyped_job, int64_t task, arena scratch) {
    const parameter_job *job = untyped_job;
    const attention_gradients *grads = job->grads;
    const divisor grid = job->p->bias_grid;
    bias_scratch w;
    take_bias_scratch(&w, &scratch, job->p);
    w.part = next_piece(&task, diagonal_parts(grid), 1).begin;
    const range diagonals = next_piece(&task, diagonal_count(grads), DIAGONALS);
    const int first = diagonals.begin - (grads->bias_rows - 1), count = length_of(diagonals);
    char *table = sum_piece(job, &w, task, (range){0, grads->bias_rows},
                            (range){first, first + count + PANEL - 1});
    for (int i = 0; i < count; i++) {
        const int entry = entry_of(diagonals.begin + i, w.part, grid);
        float sum = 0;
        for (int lane = 0; lane < PANEL; lane++) sum += row_of(w.sums, i + lane)[lane];
        if (entry >= 0 && entry < table_entries(grads->bias_rows, grads->bias_columns, grid))
            store_float(table + entry * grads->bias.column_stride, grads->bias.dtype, sum);
    }
}
