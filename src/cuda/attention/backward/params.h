/* What the host and the kernels of the backward agree on. They run in this order:
 *
 *     split_lse.cu        copies lse, and repairs it where scores are huge
 *     prepare.cu          finds each query's statistics: see row_stats.h
 *     then one of
 *       fused.cu          Hopper: all three gradients from five GEMMs; sums dQ in any order
 *       sm80_fused.cu     the same for other GPUs
 *       sm90.cu, sm80.cu  deterministic passes, for dK and dV and then for dQ: see pass.cuh
 *       stored.h          Hopper, dense heads over 256: five plain GEMMs, with P and dS in memory
 *       short.cu          Hopper, short sequences: deterministic, and finds its own statistics
 *     sum_heads.cu        adds up the partials of GQA head splits or of split-KV
 *     convert_grad_bias.cu   the bias's gradient, if the main kernel has summed it
 *     bias_gradient.cu, sum_terms.cu    otherwise; and the sinks' gradient
 *
 * The other main kernels keep a tile of keys or of queries resident on the SM, stream blocks of the
 * other side past it, and recompute the weights. */
#pragma once

#include "cuda/attention/backward/row_stats.h"
#include "cuda/attention/tile_scheduler.h"

/* The gradients that a pass makes. Wide heads have no registers for two. */
typedef enum { PASS_Q, PASS_KV, PASS_K, PASS_V } backward_pass;
#define MAX_PASSES 3

/* A streamed block may read this many m16 tiles past its sequence's end, where lse is +inf. */
#define STATS_PADDING 8

/* Workspace arrays give each head of each sample whole m16 tiles, and `padding` more. */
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

    /* The query heads that a tile of keys serves. A GQA group may be divided into head splits,
     * to make more tiles. grads.k and grads.v then have a head for each split, and sum_heads.cu
     * adds them up. */
    int heads_per_split;

    view bias_sums; /* if the main kernel sums grad_bias: see lib/bias_fragment.h */
} backward_params;

INLINE m_tile_stats *stats_of(const backward_params *params, const sequence *s, int head) {
    return params->stats + first_m_tile(&params->problem, s, head, STATS_PADDING);
}

/* The keys that some query sees. prepare.cu writes the gradients of the others. */
INLINE range keys_seen(const sequence *s) {
    const range none = {0, 0};
    return s->q_length ? keys_seen_by_any(s, 0, s->q_length) : none;
}

/* A tile's resident rows, and the rows that stream past them. Either range may be empty. */
typedef struct {
    range resident, streamed;
    int first_head, kv_head;
} tile_work;

INLINE tile_work work_of_tile(const backward_params *params, const tile *t, bool over_keys) {
    tile_work work;
    work.resident = tile_rows(&params->scheduler, t);
    if (over_keys) {
        work.resident = intersection(work.resident, keys_seen(&t->seq));
        work.streamed = queries_seeing_any(&t->seq, work.resident.begin, work.resident.end);
        work.streamed.begin -= work.streamed.begin % WARP_ROWS; /* statistics come in m16 tiles */
    } else {
        work.streamed = keys_seen_by_any(&t->seq, work.resident.begin, work.resident.end);
    }
    work.first_head = over_keys ? t->head * params->heads_per_split : t->head;
    work.kv_head = (int)((unsigned)work.first_head / (unsigned)params->problem.group);
    return work;
}

/* ---- The kernels before and after the main ones ---- */

#define PREPARE_THREADS 256
#define PREPARE_ROWS 64

/* Sums of dQ that start at 0, in m16 tiles as first_m_tile numbers them. */
typedef struct {
    float *sums;
    int m_tile_floats; /* 0 if there are none */
} cleared_sums;

typedef struct {
    backward_params common;       /* with a tile scheduler over queries */
    tile_scheduler key_scheduler; /* has no tiles if the host knows that every key is seen */
    float *sink_terms;            /* (heads, all queries), if the sinks' gradient is wanted */
    float unit;                   /* of the problem's row_max: see lse_terms */
    float lse_factor;             /* of the main kernel */
    unsigned *counts;             /* dq_accum's, to clear; NULL unless fused */
    int fused_block_rows;
    tile_list *lists[MAX_PASSES]; /* the main kernels', to reset, which saves a launch if dense */
    cleared_sums cleared;
} prepare_params;

/* A CTA of bias_gradient.cu sums one slice of the terms of one tile of the bias. */
typedef struct {
    backward_params common; /* with prepare's tile scheduler */
    int row_tiles, column_tiles;
    int columns;                  /* of grad_bias */
    int first_key;                /* of the tiles: negative for a bias by distance */
    int query_blocks, key_blocks; /* to sum over: 1, unless that axis is broadcast */
    int slices;
    int element_terms; /* of each element, that are left for sum_terms.cu */
    float *terms;      /* NULL if element_terms is 1 */
} bias_gradient_params;

/* Each element of `total` is the sum of `count` neighbouring terms, and has a CTA. */
typedef struct {
    const float *terms;
    int64_t count;
    view total;
    int heads, rows, columns;
} sum_terms_params;

#define SUM_HEADS_THREADS 256

/* Head h of each total is the sum of heads [h * splits, (h + 1) * splits) of its partials. */
typedef struct {
    view partials[2], totals[2];
    int columns[2];
    int samples, heads, rows, splits;
    int row_vectors; /* 16-byte vectors in the longer of the two tensors' rows */
} sum_heads_params;
