/* A panel is up to PANEL rows of one sequence and key head. It meets the keys a block at a time, in
 * a tile with a row for each key and a lane for each of its own rows. */
#pragma once

#include "cpu/attention/schedule.h"
#include "cpu/lib/gemm.h"

typedef struct {
    const attention_problem *p;
    const sequence *s;
    wish_list *wishes; /* of the sweep that it is in */
    int group, rows;
    int lanes;                      /* whole vectors; those past the rows repeat the last */
    range seen_by_any, seen_by_all; /* keys, before the mask */
    int query[PANEL], head[PANEL];
} panel;

/* Rows fold `group` heads from `first_head` on, as schedule.h describes. */
static void place_panel(panel *n, const attention_problem *p, const sequence *s, int first_head,
                        int group, int64_t first_row, int rows) {
    n->p = p;
    n->s = s;
    n->wishes = NULL;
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

/* In a tensor shaped like q or lse. */
INLINE char *panel_row(const panel *n, const view *v, int row) {
    return view_at(v, n->s->sample, n->head[row], n->s->q_start + n->query[row], 0);
}

/* Rows of one head are evenly spaced, so each head of the panel is one wish. */
static void wish_for_rows(const panel *n, const view *v, int first_row, int column, int width) {
    for (int row = 0; row < min_int(n->rows, n->group); row++)
        wish_for(n->wishes, v,
                 view_at(v, n->s->sample, n->head[row], first_row + n->query[row], column),
                 (int)divide_up(n->rows - row, n->group), width);
}

INLINE void wish_for_panel(const panel *n, const view *v, int width) {
    wish_for_rows(n, v, n->s->q_start, 0, width);
}

/* Rows of PANEL lanes. */
INLINE matrix take_tile(arena *from, int rows) {
    return (matrix){take(from, sizeof(float) * round_up(rows, 16) * PANEL), PANEL};
}

INLINE matrix lanes_from(matrix tile, int lane) { return (matrix){tile.data + lane, tile.pitch}; }

/* A panel's rows of q or grad_out, in the forms that products need. */
typedef struct {
    matrix rows;
    matrix columns; /* the transpose, unless the rows are few enough for `dots` */
    int width;
} operand;

static void load_operand(const panel *n, const operand *to, const view *v, float factor) {
    for (int row = 0; row < n->rows; row++)
        load_row(row_of(to->rows, row), v, panel_row(n, v, row), to->width, factor);
    if (!suits_dots(n->rows, to->width)) transpose(to->columns, to->rows, n->rows, to->width);
}

/* tile[key][lane] = keys[key] . x[lane], times `scale` if given. Unless `dots` suits, the keys are
 * fp32. */
static void multiply_keys(const panel *n, matrix tile, source keys, int count, const operand *x,
                          const float *scale) {
    if (suits_dots(n->rows, x->width))
        dots(&(matmul){tile, x->rows, keys, count, n->rows, x->width, .scale = scale,
                       .wishes = n->wishes});
    else
        multiply(&(matmul){tile, matrix_of(keys), source_of(x->columns), count, n->rows,
                           .depth = x->width, .scale = scale, .wishes = n->wishes});
}

/* sums[lane] = keep[lane] * sums[lane] + the sum of tile[key][lane] * keys[key] */
static void sum_over_keys(const panel *n, matrix sums, const float *keep, matrix tile, source keys,
                          int count, int width) {
    multiply(&(matmul){sums, tile, keys, n->rows, width, count, .a_transposed = true,
                       .accumulate = true, .keep = keep, .wishes = n->wishes});
}
