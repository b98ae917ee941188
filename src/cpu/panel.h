/* A panel is up to PANEL rows of one sequence and key head. It meets the keys a block at a time, in
 * a tile with a row for each key and a lane for each of its own rows. */
#pragma once

#include "cpu/product.h"
#include "cpu/schedule.h"
#include "cpu/threads.h"

/* Blocks start at multiples of this, so a row's result does not depend on the task that has it. */
#define KEY_BLOCK 128

typedef struct {
    const attention_problem *p;
    const sequence *s;
    int rows;
    int lanes;                      /* whole vectors; those past the rows repeat the last */
    range seen_by_any, seen_by_all; /* keys, before the mask */
    int query[PANEL], head[PANEL];
} panel;

/* Rows fold `group` heads from `first_head` on, as schedule.h describes. */
static void place_panel(panel *n, const attention_problem *p, const sequence *s, int first_head,
                        int group, int64_t first_row, int rows) {
    n->p = p;
    n->s = s;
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

/* In a tensor shaped like k. */
INLINE char *key_row(const view *v, const sequence *s, int kv_head, int key) {
    return view_at(v, s->sample, kv_head, s->k_start + key, 0);
}

INLINE int length_of(range r) { return r.end - r.begin; }
INLINE bool contains(range r, int i) { return r.begin <= i && i < r.end; }

INLINE range overlap_of(range a, range b) {
    return (range){max_int(a.begin, b.begin), min_int(a.end, b.end)};
}

/* The part of `keys` from `begin` to the end of its block. */
INLINE range key_block_at(range keys, int begin) {
    return (range){begin, min_int(keys.end, (begin / KEY_BLOCK + 1) * KEY_BLOCK)};
}

INLINE matrix take_rows(arena *from, int rows, int width) {
    return (matrix){take(from, sizeof(float) * rows * pitch_for(width)), pitch_for(width)};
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

/* tile[key][lane] = keys[key] . x[lane] */
static void multiply_keys(const panel *n, matrix tile, matrix keys, int count, const operand *x) {
    if (suits_dots(n->rows, x->width))
        dots(tile, keys, x->rows, count, n->rows, x->width);
    else
        multiply(&(matmul){tile, keys, x->columns, count, n->rows, .depth = x->width});
}

/* sums[lane] = keep[lane] * sums[lane] + the sum of tile[key][lane] * keys[key] */
static void sum_over_keys(const panel *n, matrix sums, const float *keep, matrix tile, matrix keys,
                          int count, int width) {
    multiply(&(matmul){sums, tile, keys, n->rows, width, count, .a_transposed = true,
                       .accumulate = true, .keep = keep});
}

/* A block's rows of k and v as floats. They are staged when a panel first needs them. */
typedef struct {
    matrix spare_k, spare_v;
    int kv_head;
    bool reused; /* by several panels */
    range keys;
    bool staged;
    matrix k, v;
} key_block;

INLINE key_block take_key_block(arena *from, const attention_problem *p) {
    const int keys = min_int(KEY_BLOCK, p->keys.max_length);
    key_block block = {.spare_k = take_rows(from, keys, p->head_size)};
    block.spare_v = take_rows(from, keys, p->v_head_size);
    return block;
}

INLINE void move_key_block(key_block *block, range keys) {
    block->keys = keys;
    block->staged = false;
}

static void stage_key_block(key_block *b, const attention_problem *p, const sequence *s) {
    if (b->staged) return;
    b->staged = true;
    b->k = stage_rows(b->spare_k, &p->k, key_row(&p->k, s, b->kv_head, b->keys.begin),
                      length_of(b->keys), p->head_size, b->reused);
    b->v = stage_rows(b->spare_v, &p->v, key_row(&p->v, s, b->kv_head, b->keys.begin),
                      length_of(b->keys), p->v_head_size, b->reused);
}
