/* What the host and the kernels of the backward agree on.
 *
 * prepare_backward.cu finds each row's statistics. Then the gradients come from passes, each of
 * which keeps a tile of one side's rows, streams the other side's and recomputes the weights. A
 * pass alone writes its outputs, so passes are deterministic. sm90/fused_backward.cu is quicker,
 * since it makes all three gradients from one recomputation, but it sums grad_q in any order. */
#pragma once

#include "cuda/attention/tile_scheduler.h"
#include "cuda/variant.h"

/* The gradients that a pass makes. Wide heads have no registers for two. */
typedef enum { PASS_Q, PASS_KV, PASS_K, PASS_V } backward_pass;
#define MAX_PASSES 3

/* A strip is 16 queries of one head. Its lse is in log2 units if lse_in_log2 says so, and its
 * delta is divided by out_scale. */
typedef struct {
    float lse[WARP_ROWS], delta[WARP_ROWS];
} m_tile_stats;

/* Log2 units save an instruction for each weight, and cost two roundings of the whole lse. */
CONSTEXPR bool lse_in_log2(ak_dtype dtype, bool score_mods) {
    return dtype != AK_F32 && !score_mods;
}

/* A block that starts within a sequence may read this many strips past its end, where lse is +inf.
 */
#define STATS_PADDING 8

/* Rows are ordered so that the four columns a thread has of 16 transposed scores are one vector. */
CONSTEXPR int stat_index(int row) { return row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2; }

/* Workspace arrays give each head of each sample whole strips, and `padding` more. */
INLINE int64_t m_tiles_before(const attention_problem *p, int sample, int q_start, int padding) {
    if (p->queries.offsets.data) return q_start / WARP_ROWS + (int64_t)sample * (padding + 1);
    return (int64_t)sample * ((p->queries.rows + WARP_ROWS - 1) / WARP_ROWS + padding);
}

INLINE int64_t m_tiles_per_head(const attention_problem *p, int padding) {
    return m_tiles_before(p, p->samples, p->queries.rows, padding);
}

INLINE int64_t first_m_tile(const attention_problem *p, const sequence *s, int head, int padding) {
    return head * m_tiles_per_head(p, padding) + m_tiles_before(p, s->sample, s->q_start, padding);
}

typedef struct {
    attention_problem problem;
    attention_gradients grads;
    tile_scheduler scheduler;
    m_tile_stats *stats;
    float scale_log2;

    /* Query heads that a tile of keys serves. If that is less than the group, to make more tiles,
     * grads.k and grads.v have a head for each share, and sum_heads.cu adds them up. */
    int heads_per_split;
} backward_params;

INLINE m_tile_stats *stats_of(const backward_params *params, const sequence *s, int head) {
    return params->stats + first_m_tile(&params->problem, s, head, STATS_PADDING);
}

/* The keys that take part. prepare_backward.cu writes the gradients of the others. */
INLINE range keys_seen(const sequence *s) {
    const range none = {0, 0};
    return s->q_length ? keys_seen_by_any(s, 0, s->q_length) : none;
}

/* What a pass does with one tile. Either range may be empty. */
typedef struct {
    range own, streamed;
    int first_head, kv_head;
} pass_tile;

INLINE pass_tile pass_tile_of(const backward_params *params, const tile *t, bool over_keys) {
    pass_tile work;
    work.own = tile_rows(&params->scheduler, t);
    if (over_keys) {
        work.own = intersection(work.own, keys_seen(&t->seq));
        work.streamed = queries_seeing_any(&t->seq, work.own.begin, work.own.end);
        work.streamed.begin -= work.streamed.begin % WARP_ROWS; /* to start at a strip's stats */
    } else {
        work.streamed = keys_seen_by_any(&t->seq, work.own.begin, work.own.end);
    }
    work.first_head = over_keys ? t->head * params->heads_per_split : t->head;
    work.kv_head = (int)((unsigned)work.first_head / (unsigned)params->problem.group);
    return work;
}

/* ---- The kernels around the passes ---- */

#define PREPARE_THREADS 256
#define PREPARE_ROWS 64

typedef struct {
    backward_params common;       /* its order is over queries */
    tile_scheduler key_scheduler; /* has no tickets if the host knows that every key is seen */
    float *sink_terms;            /* (heads, all queries), if the sinks' gradient is wanted */
    float unit;                   /* of the problem's row_max: see lse_terms */
    unsigned *counts;             /* the fused kernel's, to clear; see sm90/fused_backward.h */
    int fused_block_rows;
    tile_list *lists[MAX_PASSES]; /* to reset, which saves dense problems a launch */
} prepare_params;

/* A CTA of sm80/bias_gradient.cu sums a slice of the terms of one tile of the bias. */
typedef struct {
    backward_params common; /* its order is prepare's */
    int row_tiles, column_tiles;
    int query_blocks, key_blocks; /* to sum over: 1, unless that axis is broadcast */
    int slices;
    int element_terms; /* that are left for sum_terms.cu */
    float *terms;      /* NULL if there is only one */
} bias_gradient_params;

/* Each element of `total` is the sum of `count` neighbouring terms. A CTA does one. */
typedef struct {
    const float *terms;
    int64_t count;
    view total;
    int heads, rows, columns;
} sum_terms_params;

#define SUM_HEADS_THREADS 256

/* Head h of each total is the sum of heads [h * shares, (h + 1) * shares) of its parts. */
typedef struct {
    view parts[2], totals[2];
    int columns[2];
    int samples, heads, rows, shares;
    int row_vectors; /* the larger of the two */
} sum_heads_params;
