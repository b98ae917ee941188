/* Recomputes a panel's weights P for one KV block, and from them the scores' gradients:
 *
 *     P = e^(S - lse),  dS = P * (dropout * V dO^T - delta),  delta = dO . O - grad_lse */
#pragma once

#include "cpu/attention/scores.h"

typedef struct {
    lane_stats stats[PANEL / LANES];
    panel n;
    operand q, grad_out;
} backward_panel;

typedef struct {
    matrix weights, grads;
    matrix dropout, cap_slopes; /* only with those options */
    kv_loop rescan;             /* for a panel with a coarse lse */
} backward_tiles;

INLINE operand take_operand(arena *from, const attention_problem *p, int width) {
    const matrix rows = take_rows(from, PANEL, width), columns = take_tile(from, width);
    return (operand){rows, columns, width, take_rows(from, uses_pairs(p) ? PANEL / 2 : 0, width)};
}

INLINE void take_backward_panel(backward_panel *b, arena *from, const attention_problem *p) {
    b->q = take_operand(from, p, p->head_size);
    b->grad_out = take_operand(from, p, p->v_head_size);
}

INLINE backward_tiles take_backward_tiles(arena *from, const attention_problem *p) {
    backward_tiles t = {.weights = take_tile(from, KV_BLOCK)};
    t.grads = take_tile(from, KV_BLOCK);
    t.dropout = take_tile(from, p->dropout_seed ? KV_BLOCK : 0);
    t.cap_slopes = take_tile(from, p->softcap != 0 ? KV_BLOCK : 0);
    take_kv_loop(&t.rescan, from, p, SUMS_NEITHER);
    return t;
}

static void score(const panel *n, const kv_span *span, const operand *q, matrix tile,
                  const matrix *cap_slopes) {
    multiply_qk(n, span, q, tile);
    apply_score_mods(n, span, tile, cap_slopes);
}

INLINE float lse_of(const panel *n, int row) { return *(float *)panel_row(n, &n->p->lse, row); }

/* `grad_out` is the row as load_row gives it, times out_scale. */
static float delta_of(const panel *n, const attention_gradients *grads, int row,
                      const float *grad_out) {
    const attention_problem *p = n->p;
    if (lse_of(n, row) == -INFINITY) return 0;
    return dot_with_row(grad_out, &p->out, panel_row(n, &p->out, row), p->v_head_size) /
               p->out_scale -
           (has(&grads->lse) ? *(float *)panel_row(n, &grads->lse, row) : 0);
}

static bool has_coarse_lse(const panel *n) {
    bool found = false;
    for (int row = 0; row < n->rows; row++) found |= is_coarse_lse(lse_of(n, row), n->p->q.dtype);
    return found;
}

/* The forward's softmax again, from the very scores that find_score_gradients will see. */
static void recompute_softmax(panel n, const operand *q, backward_tiles *t, softmax_state *states) {
    n.prefetches = t->rescan.prefetches;
    for (start_kv_loop(&t->rescan, n.s, n.head[0] / n.p->group, n.seen_by_any, n.rows);
         next_kv_block(&t->rescan);) {
        kv_span span;
        if (!find_span(&n, &t->rescan, &span)) continue;
        score(&n, &span, q, t->weights, NULL);
        for (int lane = 0; lane < n.lanes; lane += LANES)
            online_softmax(&states[lane / LANES], lanes_from(t->weights, lane), span.count);
    }
}

/* Packs the placed panel's operands and finds its rows' statistics. */
static void start_backward(backward_panel *b, const attention_gradients *grads, backward_tiles *t) {
    const panel *n = &b->n;
    const attention_problem *p = n->p;
    softmax_state own[PANEL / LANES];
    for (int i = 0; i < PANEL / LANES; i++) own[i] = softmax_start();
    pack_operand(n, &b->q, &p->q, 1);
    pack_operand(n, &b->grad_out, &grads->out, p->out_scale);
    if (has_coarse_lse(n)) recompute_softmax(*n, &b->q, t, own);
    for (int lane = 0; lane < n->lanes; lane++) {
        const bool used = lane < n->rows;
        lane_stats *stats = &b->stats[lane / LANES];
        set_lse(stats, lane % LANES, used ? lse_of(n, lane) : -INFINITY, p->q.dtype,
                &own[lane / LANES], sink_score(p, n->s, n->head[lane]));
        stats->delta[lane % LANES] =
            used ? delta_of(n, grads, lane, row_of(b->grad_out.rows, lane)) : 0;
    }
}

/* Leaves in `t` the weights before the weight mods, and the gradients of the scores after the
 * softcap. */
static void find_score_gradients(const backward_panel *b, const kv_span *span,
                                 const backward_tiles *t) {
    const panel *n = &b->n;
    score(n, span, &b->q, t->weights, &t->cap_slopes);
    multiply_keys(n, t->grads, span->v, span->count, &b->grad_out, NULL);
    if (n->p->dropout_seed) draw_dropout(n, span->keys, t->dropout);
    apply_weight_mods(n, span, t->grads, &t->dropout);
    for (int lane = 0; lane < n->lanes; lane += LANES)
        softmax_backward(lanes_from(t->weights, lane), lanes_from(t->grads, lane), span->count,
                         b->stats[lane / LANES]);
}
