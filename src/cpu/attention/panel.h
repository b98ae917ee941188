/* A panel is up to PANEL query rows of one sequence, which are scored together. Its products
 * with a KV block give or take a score tile, with a row for each key and a lane for each query
 * row. */
#pragma once

#include "cpu/attention/kv_loop.h"
#include "cpu/lib/dots.h"
#include "cpu/lib/gemm.h"
#include "cpu/lib/pairs.h"

typedef struct {
    const attention_problem *p;
    const sequence *s;
    const decode_problem *step; /* only if its tree or chunks hide keys */
    prefetch_list *prefetches;  /* of the KV loop that it is in */
    int rows;
    int group;                      /* rows this far apart are one head's neighbouring queries */
    int lanes;                      /* whole vectors; those past the rows repeat the last */
    range seen_by_any, seen_by_all; /* keys, before the mask */
    int query[PANEL], head[PANEL];
} panel;

/* The rows are the GQA packing of `group` heads from `first_head` on: see schedule.h. */
static void place_panel(panel *n, const attention_problem *p, const sequence *s, int first_head,
                        int group, int64_t first_row, int rows) {
    n->p = p;
    n->s = s;
    n->step = NULL;
    n->prefetches = NULL;
    n->group = group;
    n->rows = min_int(rows, PANEL);
    n->lanes = vectors_for(n->rows) * LANES;
    int query = (int)(first_row / group), member = (int)(first_row % group);
    for (int lane = 0; lane < n->lanes; lane++) {
        n->query[lane] = query;
        n->head[lane] = first_head + member;
        if (lane + 1 < n->rows && ++member == group) {
            member = 0;
            query++;
        }
    }
    n->seen_by_any = keys_seen_by_any(s, n->query[0], query + 1);
    n->seen_by_all = keys_seen_by_all(s, n->query[0], query + 1);
}

/* Puts a placed panel under a decode step's tree or attention chunks, if it has any. */
INLINE void narrow_to_step(panel *n, const decode_problem *d) {
    const sequence *s = n->s;
    const bool has_tree = s->q_length <= tree_capacity(d);
    if (!has_tree && !d->chunk.value) return;
    const int first = n->query[0], last = n->query[n->rows - 1];
    n->step = d;
    n->seen_by_any = keys_in_chunks(d, s, (range){first, last + 1}, n->seen_by_any);
    n->seen_by_all = intersection(keys_seen_in_step(d, s, first), keys_seen_in_step(d, s, last));
    if (has_tree) n->seen_by_all.end = min_int(n->seen_by_all.end, s->diagonal);
}

/* The panel of a row block that starts at its row `row`. */
INLINE void place_in_block(panel *n, const attention_problem *p, const row_block *b, int row,
                           prefetch_list *prefetches) {
    place_panel(n, p, &b->s, b->kv_head * p->group, p->group, b->first_row + row, b->rows - row);
    n->prefetches = prefetches;
    if (b->step) narrow_to_step(n, b->step);
}

/* Where a panel's row is in a tensor shaped like q or lse. */
INLINE char *panel_row(const panel *n, const view *v, int row) {
    return view_at(v, n->s->sample, n->head[row], n->s->q_start + n->query[row], 0);
}

/* Rows of one head are evenly spaced, so each head is one run to pack or prefetch. This is the
 * length of the run that starts at `row`. */
INLINE int rows_of_head(const panel *n, int row) {
    return (n->rows - row + n->group - 1) / n->group;
}

static void prefetch_columns(const panel *n, const view *v, int first_row, int column, int width) {
    for (int row = 0; row < min_int(n->rows, n->group); row++)
        queue_prefetch(n->prefetches, v,
                       view_at(v, n->s->sample, n->head[row], first_row + n->query[row], column),
                       rows_of_head(n, row), width);
}

INLINE void prefetch_panel(const panel *n, const view *v, int width) {
    prefetch_columns(n, v, n->s->q_start, 0, width);
}

INLINE matrix take_tile(arena *from, int rows) { return take_lanes(from, rows, PANEL); }

/* A panel's rows of q or grad_out, packed for the products. */
typedef struct {
    matrix rows;
    matrix columns; /* the transpose, unless the rows are few enough for gemm_by_dots */
    int width;
    matrix row_pairs; /* only in a backward that uses_pairs */
} operand;

static void pack_operand(const panel *n, const operand *to, const view *v, float factor) {
    for (int row = 0; row < min_int(n->rows, n->group); row++)
        pack_rows((matrix){row_of(to->rows, row), to->rows.pitch * n->group}, v,
                  panel_row(n, v, row), rows_of_head(n, row), to->width, factor);
    if (uses_pairs(n->p) && to->row_pairs.pitch)
        pair_rows(to->row_pairs, source_of(to->rows), n->rows, to->width, false);
    if (suits_dots(n->rows, to->width)) return;
    transpose(to->columns, to->rows, n->rows, to->width);
    if (uses_pairs(n->p)) pair_rows(to->columns, source_of(to->columns), to->width, n->rows, false);
}

/* Stores a panel's rows, row i times factors[i * factor_step]. */
static void store_panel(const panel *n, const view *v, matrix from, int width, const float *factors,
                        int factor_step) {
    for (int row = 0; row < min_int(n->rows, n->group); row++)
        store_rows(v, panel_row(n, v, row), (matrix){row_of(from, row), from.pitch * n->group},
                   rows_of_head(n, row), width, factors + (int64_t)row * factor_step,
                   factor_step * n->group);
}

/* tile[key][lane] = keys[key] . x[lane], times `scale` if given. The keys are as the KV loop packs
 * them. */
static void multiply_keys(const panel *n, matrix tile, source keys, int count, const operand *x,
                          const float *scale) {
    const bool paired = uses_pairs(n->p);
    if (suits_dots(n->rows, x->width))
        gemm_by_dots(&(gemm_args){tile, x->rows, keys, count, n->rows, x->width, .scale = scale,
                                  .prefetches = n->prefetches});
    else
        gemm(&(gemm_args){tile, matrix_of(keys), source_of(x->columns), count, n->rows,
                          .depth = paired ? pairs_for(x->width) : x->width, .scale = scale,
                          .prefetches = n->prefetches, .paired = paired});
}

/* sums[lane] = rescale[lane] * sums[lane] + the sum of tile[key][lane] * the KV loop's summed rows.
 * Without `accumulate`, the sums start at 0. */
static void sum_over_keys(const panel *n, matrix sums, bool accumulate, const float *rescale,
                          matrix tile, const kv_loop *kv, range keys, int width) {
    gemm_args m = {sums,
                   tile,
                   summed_rows(kv, keys.begin),
                   n->rows,
                   width,
                   length_of(keys),
                   .a_transposed = true,
                   .accumulate = accumulate,
                   .rescale = rescale,
                   .prefetches = n->prefetches,
                   .paired = uses_pairs(n->p)};
    _Alignas(vec) float pairs[KV_BLOCK / 2 * PANEL];
    if (m.paired) {
        m.a = (matrix){pairs, PANEL};
        pair_rows(m.a, source_of(tile), m.depth, n->rows, keys.begin % 2);
        m.depth = pairs_for(keys.begin % 2 + m.depth);
    }
    gemm(&m);
}

/* sums[key] += the sum of tile[key][lane] * x[lane] */
static void sum_over_rows(const panel *n, matrix sums, matrix tile, int count, const operand *x) {
    gemm_args m = {sums,
                   tile,
                   source_of(x->rows),
                   count,
                   x->width,
                   n->rows,
                   .accumulate = true,
                   .prefetches = n->prefetches,
                   .paired = uses_pairs(n->p)};
    _Alignas(vec) float pairs[KV_BLOCK * PANEL / 2];
    if (m.paired) {
        m.a = matrix_of(pair_columns((matrix){pairs, PANEL / 2}, tile, count, n->rows));
        m.b = source_of(x->row_pairs);
        m.depth = pairs_for(n->rows);
    }
    gemm(&m);
}
