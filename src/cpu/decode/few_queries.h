/* The few-query kernel, for decode and for attention that is shaped like it. Reading the cache
 * is most of the work, so nothing is packed. For each block of GEMV_BLOCK keys, a panel does
 *
 *     S = scale * K Q^T,  P = online softmax of S,  O = rescale * O + P^T V
 *
 * with one GEMV for each KV head. The panel takes the rows of several KV heads, so that the
 * softmax fills its lanes and a task reads whole slots of the cache. Between the products it
 * runs the forward's own code. split_kv.h divides the keys among tasks. */
#pragma once

#include "core/decode.h"
#include "cpu/attention/forward.h"
#include "cpu/decode/chunked_k.h"
#include "cpu/decode/gemv.h"

#define MOST_FEW_ROWS 16 /* for each KV head */

INLINE bool has_few_queries(const attention_problem *p) {
    const int64_t rows = (int64_t)p->queries.rows * p->group;
    return p->samples && p->heads && rows > 0 && rows <= MOST_FEW_ROWS;
}

typedef struct {
    const decode_problem *d;
    const view *q;
    int head_rows;   /* query rows of each KV head */
    int panel_heads; /* KV heads in a panel */
    int panels;      /* of each sample */
    int num_splits;  /* of the longest sample that there can be */
    int panel_tasks; /* tasks that take a panel's splits in rotation */
    char *partials;  /* for each split of each panel, if there are several */
    size_t partial_bytes;
    team workers;
} few_job;

/* A panel's result over one split of the keys, before the epilogue. */
typedef struct {
    softmax_state *state;
    matrix out;
} few_partial;

/* Where a block's rows of K or V are, in the panel's first KV head. */
typedef struct {
    const char *starts[GEMV_BLOCK];
    /* Runs of a row's length that cover the block, to prefetch: `starts`, unless K is chunked. */
    const char *runs[GEMV_BLOCK];
} block_rows;

typedef struct {
    const few_job *job;
    decode_step step;
    panel n;
    int first_head, heads; /* KV heads */
    few_partial partial;
    matrix q, scores, dropout;
    matrix buffer; /* for rows of the cache that cannot be read in place */
} few_task;

INLINE few_partial take_partial(arena *from, const few_job *job) {
    softmax_state *state = take(from, sizeof(softmax_state) * (PANEL / LANES));
    const int rows = job->panel_heads * job->head_rows;
    return (few_partial){state, take_rows(from, rows, job->d->attention.v_head_size)};
}

INLINE void take_few_scratch(few_task *t, arena *from) {
    const attention_problem *p = &t->job->d->attention;
    t->partial = take_partial(from, t->job);
    t->q = take_rows(from, PANEL, p->head_size);
    t->scores = take_tile(from, GEMV_BLOCK);
    t->dropout = take_tile(from, p->dropout_seed ? GEMV_BLOCK : 0);
    t->buffer = take_rows(from, GEMV_BLOCK, max_int(p->head_size, p->v_head_size));
}

/* Lanes go by KV head, then query, then the head within its group. */
static void place_task(few_task *t, int64_t index) {
    const few_job *job = t->job;
    const attention_problem *p = &job->d->attention;
    find_step(job->d, (int)(index / job->panels), &t->step);
    t->first_head = (int)(index % job->panels) * job->panel_heads;
    t->heads = min_int(job->panel_heads, p->kv_heads - t->first_head);
    panel *n = &t->n;
    place_panel(n, p, &t->step.s, t->first_head * p->group, p->group, 0, job->head_rows);
    n->rows = t->heads * job->head_rows;
    n->lanes = vectors_for(n->rows) * LANES;
    for (int lane = job->head_rows; lane < n->lanes; lane++) {
        const bool exists = lane < n->rows;
        n->query[lane] = n->query[lane - (exists ? job->head_rows : 1)];
        n->head[lane] = exists ? n->head[lane - job->head_rows] + p->group : n->head[lane - 1];
    }
}

/* Lists a whole block from key `first` on. Entries from `end` on repeat the last key. */
static void list_rows(const few_task *t, int first, int end, block_rows *k, block_rows *v) {
    const attention_problem *p = t->n.p;
    for (int i = 0; i < GEMV_BLOCK; i++) {
        const key_place at = place_key(&p->cache, t->step.s.sample, min_int(first + i, end - 1));
        k->starts[i] = k->runs[i] = view_at(&p->k, at.page, t->first_head, at.row, 0);
        v->starts[i] = v->runs[i] = view_at(&p->v, at.page, t->first_head, at.row, 0);
    }
    /* In chunked K, the same chunk of all the block's keys lies together. */
    const int chunks = p->head_size * dtype_bytes(p->k.dtype) / VECTOR_BYTES;
    for (int i = 0; i < GEMV_BLOCK && p->cache.k_chunk_stride; i++)
        k->runs[i] =
            k->starts[i * chunks % GEMV_BLOCK] + i * chunks / GEMV_BLOCK * p->cache.k_chunk_stride;
}

/* One GEMV for each KV head: P V if there is a `rescale`, and otherwise Q K^T. The last one
 * prefetches `after`. */
static void multiply_heads(const few_task *t, const block_rows *rows, const block_rows *after,
                           int count, const float *rescale) {
    const attention_problem *p = t->n.p;
    const view *v = rescale ? &p->v : &p->k;
    const int64_t chunk_stride = rescale ? 0 : p->cache.k_chunk_stride;
    const int width = rescale ? p->v_head_size : p->head_size;
    const bool in_place =
        v->column_stride == dtype_bytes(v->dtype) && width >= LANES && !chunk_stride;
    const source buffer = {(char *)t->buffer.data, source_of(t->buffer).stride, v->dtype};
    block_rows gathered;
    for (int i = 0; i < GEMV_BLOCK && !in_place; i++)
        gathered.starts[i] = source_from(buffer, min_int(i, count - 1)).data;

    for (int head = 0, lane = 0; head < t->heads; head++, lane += t->job->head_rows) {
        if (!runs_any(t->job->d, t->n.head[lane], p->group)) continue;
        const row_list own = {rows->starts, head * v->head_stride};
        const row_list next = {rows->runs, own.shift + v->head_stride};
        gemv_args m = {rows_from(rescale ? t->partial.out : t->q, lane),
                       t->scores.data + lane,
                       t->job->head_rows,
                       count,
                       width,
                       own,
                       head + 1 < t->heads ? next : (row_list){after->runs, 0},
                       v->dtype};
        if (chunk_stride && v->column_stride == dtype_bytes(v->dtype) && suits_chunked_gemv(&m)) {
            gemv_qk_chunked(&m, chunk_stride);
            continue;
        }
        if (!in_place) {
            gather_rows(buffer, v, chunk_stride, own, count, width);
            m.keys = (row_list){gathered.starts, 0};
        }
        if (rescale)
            gemv_pv(&m, rescale + lane);
        else
            gemv_qk(&m);
    }
}

static void scale_products(const panel *n, matrix tile, int count) {
    const float scale = n->p->scale;
    for (int lane = 0; lane < n->lanes; lane += LANES) {
        for (int key = 0; key < count; key++) {
            float *at = row_of(tile, key) + lane;
            vec_store(at, vec_load(at) * scale);
        }
    }
}

static void few_queries_mainloop(few_task *t, range keys) {
    const panel *n = &t->n;
    const attention_problem *p = n->p;
    for (int i = 0; i < PANEL / LANES; i++) t->partial.state[i] = softmax_start();
    clear_rows(t->partial.out, n->rows);
    if (is_empty(keys)) return;
    clear_rows(t->scores, GEMV_BLOCK);
    for (int row = 0; row < n->rows; row++) {
        load_row(row_of(t->q, row), t->job->q, panel_row(n, t->job->q, row), p->head_size, 1);
        fit_to_keys(row_of(t->q, row), p->head_size);
    }

    block_rows k[2], v[2];
    list_rows(t, keys.begin, keys.end, &k[0], &v[0]);
    for (int key = keys.begin, now = 0; key < keys.end; key += GEMV_BLOCK, now ^= 1) {
        const int count = min_int(GEMV_BLOCK, keys.end - key);
        const kv_span span = {.keys = {key, key + count}, .count = count, .masked = has(&p->mask)};
        float rescale[PANEL];
        list_rows(t, key + GEMV_BLOCK, keys.end, &k[now ^ 1], &v[now ^ 1]);
        multiply_heads(t, &k[now], &v[now], count, NULL);
        scale_products(n, t->scores, count);
        products_to_weights(n, &span, t->scores, &t->dropout, t->partial.state, rescale);
        multiply_heads(t, &v[now], &k[now ^ 1], count, rescale);
    }
    for (int row = 0; row < n->rows; row++)
        close_overlap(row_of(t->partial.out, row), p->v_head_size);
}
