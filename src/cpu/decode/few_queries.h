/* The few-query kernel, for decode and for attention that is shaped like it. Reading the cache
 * is most of the work, so nothing is packed. For each block of keys, a panel does
 *
 *     S = scale * K Q^T,  P = online softmax of S,  O = rescale * O + P^T V
 *
 * with one GEMV for each KV head. The panel takes the rows of several KV heads, which fills the
 * softmax's lanes. Between the products it runs the forward's own code. Meanwhile read_ahead.h
 * prefetches the next block. splits.h divides the keys and the heads among tasks. */
#pragma once

#include "cpu/attention/forward.h"
#include "cpu/decode/gemv.h"
#include "cpu/decode/splits.h"

#define MOST_FEW_ROWS (PANEL / 2) /* for each KV head */

INLINE bool has_few_queries(const attention_problem *p) {
    const int64_t rows = (int64_t)p->queries.rows * p->group;
    return p->samples && p->heads && rows > 0 && rows <= MOST_FEW_ROWS;
}

typedef struct {
    const decode_problem *d;
    const view *q;
    kv_tensor k, v;
    split_plan plan;
    char *partials;
    team workers;
} few_job;

typedef struct {
    softmax_state state[PANEL / LANES];
    const few_job *job;
    split_task place;
    panel n;
    matrix q, out, scores, dropout;
    matrix repeated_q; /* for chunked K */
    source buffer;     /* for rows of the cache that cannot be read in place */
    piece_list *pieces;
    read_ahead ahead;
} few_task;

INLINE void take_few_scratch(few_task *t, arena *from) {
    const attention_problem *p = &t->job->d->attention;
    const int rows = t->job->plan.panel_heads * t->job->plan.head_rows;
    t->q = take_rows(from, rows, QUERY_PITCH);
    t->repeated_q = take_rows(from, p->cache.k_chunk_stride ? rows : 0, QUERY_PITCH);
    t->out = take_rows(from, rows, p->v_head_size);
    t->scores = take_tile(from, KV_BLOCK);
    t->dropout = take_tile(from, p->dropout_seed ? KV_BLOCK : 0);
    const ak_dtype dtype = gathered_dtype(p->k.dtype);
    const int64_t stride = round_up(max_int(p->head_size, p->v_head_size), 16) * dtype_bytes(dtype);
    t->buffer = (source){take(from, KV_BLOCK * stride), stride, dtype};
    t->pieces = take(from, sizeof(piece_list));
}

/* Where a key's row is in the panel's first KV head. */
INLINE const char *first_row(const few_task *t, const view *v, int key) {
    return cache_row(&t->n.p->cache, v, t->n.s->sample, t->place.first_head, key);
}

static void list_keys(const few_task *t, const kv_tensor *x, range keys) {
    const view *v = x->rows;
    const int bytes = x->width * dtype_bytes(v->dtype);
    if (v->column_stride != dtype_bytes(v->dtype)) return;
    for (int rows; !is_empty(keys); keys.begin += rows) {
        rows = keys_in_page(&t->n.p->cache, keys);
        const char *from = first_row(t, v, keys.begin);
        const stepping heads = {t->place.heads, v->head_stride}, slots = {rows, v->row_stride};
        const stepping chunks = {bytes / VECTOR_BYTES, x->chunk_stride};
        if (x->chunk_stride) /* a panel then has one head */
            list_pieces(t->pieces, from, chunks, slots, VECTOR_BYTES);
        else
            list_pieces(t->pieces, from, heads, slots, bytes);
    }
}

/* Has the products of the next lead_keys keys prefetch as many from `begin` on. */
static void read_ahead_from(few_task *t, int begin) {
    const few_job *job = t->job;
    const range keys = {begin, min_int(begin + job->plan.lead_keys, t->place.keys.end)};
    t->pieces->count = 0;
    list_keys(t, &job->k, keys);
    list_keys(t, &job->v, keys);
    const int passes = t->place.heads * count_passes(job->plan.head_rows);
    const int vectors = vectors_for(job->k.width) + vectors_for(job->v.width);
    t->ahead = start_reading(t->pieces, job->plan.lead_keys * passes * vectors, job->k.rows->dtype);
}

/* Lanes go by KV head, then query, then the head within its group. */
static void place_few_panel(few_task *t) {
    const attention_problem *p = &t->job->d->attention;
    const int head_rows = t->job->plan.head_rows;
    panel *n = &t->n;
    place_panel(n, p, &t->place.sample.step.s, t->place.first_head * p->group, p->group, 0,
                head_rows);
    n->rows = t->place.heads * head_rows;
    n->group = n->rows; /* no spacing holds across KV heads */
    n->lanes = vectors_for(n->rows) * LANES;
    for (int lane = head_rows; lane < n->lanes; lane++) {
        const bool exists = lane < n->rows;
        n->query[lane] = n->query[lane - (exists ? head_rows : 1)];
        n->head[lane] = exists ? n->head[lane - head_rows] + p->group : n->head[lane - 1];
    }
}

static void start_few_task(few_task *t, int64_t task) {
    const few_job *job = t->job;
    const attention_problem *p = &job->d->attention;
    ak_find_split_task(job->d, &job->plan, task, &t->place);
    place_few_panel(t);
    if (is_empty(t->place.keys)) return;
    read_ahead_from(t, t->place.keys.begin);
    read_all(t->pieces);
    clear_rows(t->scores, job->plan.block_keys);
    for (int row = 0; row < t->n.rows; row++) {
        float *query = row_of(t->q, row);
        load_row(query, job->q, panel_row(&t->n, job->q, row), p->head_size, 1);
        if (p->cache.k_chunk_stride && keys_in_vector(p->k.dtype))
            repeat_chunks(row_of(t->repeated_q, row), query, p->head_size, p->k.dtype);
        fit_to_keys(query, p->head_size);
    }
}

/* Finds a block's rows in the panel's first KV head. Entries past the keys repeat the last. */
static void list_rows(const few_task *t, const view *v, range keys, const char *starts[KV_BLOCK]) {
    const int64_t stride = v->row_stride;
    int count = 0;
    for (int rows; !is_empty(keys); keys.begin += rows, count += rows) {
        rows = keys_in_page(&t->n.p->cache, keys);
        const char *from = first_row(t, v, keys.begin);
        for (int row = 0; row < rows; row++, from += stride) starts[count + row] = from;
    }
    for (; count % MOST_TOGETHER; count++) starts[count] = starts[count - 1];
}

static bool suits_chunked_gemv(const attention_problem *p, range keys) {
    return keys_in_vector(p->k.dtype) && p->k.column_stride == dtype_bytes(p->k.dtype) &&
           p->k.row_stride == VECTOR_BYTES && keys_in_page(&p->cache, keys) == KV_BLOCK;
}

/* One GEMV for each KV head: P V if there is a `rescale`, and otherwise Q K^T. */
static void multiply_heads(few_task *t, const kv_tensor *x, range keys, const float *rescale) {
    const attention_problem *p = t->n.p;
    const view *v = x->rows;
    const int rows = t->job->plan.head_rows, count = length_of(keys);
    const bool chunked = x->chunk_stride && suits_chunked_gemv(p, keys);
    const bool in_place = x->chunk_stride ? chunked
                                          : v->column_stride == dtype_bytes(v->dtype) &&
                                                x->width >= LANES && v->dtype == t->buffer.dtype;
    const char *starts[KV_BLOCK], *gathered[KV_BLOCK];
    list_rows(t, v, keys, starts);
    for (int i = 0; !in_place && i < round_up(count, MOST_TOGETHER); i++)
        gathered[i] = source_from(t->buffer, min_int(i, count - 1)).data;
    const matrix operand_rows = rescale ? t->out : chunked ? t->repeated_q : t->q;

    for (int head = 0, lane = 0; head < t->place.heads; head++, lane += rows) {
        if (!runs_any(t->job->d, t->n.head[lane], p->group)) continue;
        const row_list own = {starts, head * v->head_stride};
        if (!in_place) gather_rows(t->buffer, x, own, count);
        gemv(&(gemv_args){rows_from(operand_rows, lane), t->scores.data + lane, rows, count,
                          x->width, in_place ? own : (row_list){gathered, 0}, t->buffer.dtype,
                          chunked ? x->chunk_stride : 0, p->scale, rescale ? rescale + lane : NULL,
                          &t->ahead});
    }
}

/* Applies the scales of an 8-bit cache, which the GEMVs leave out, to the scores or the weights. */
static void scale_keys(const few_task *t, const kv_tensor *x, range keys) {
    if (!x->scales) return;
    const char *starts[KV_BLOCK];
    list_rows(t, x->scales, keys, starts);
    const float factor = gathered_scale(x->rows->dtype);
    const int rows = t->job->plan.head_rows;
    ivec lanes;
    for (int i = 0; i < LANES; i++) lanes[i] = i;
    for (int head = 0, first = 0; head < t->place.heads; head++, first += rows) {
        const int64_t shift = head * x->scales->head_stride;
        for (int lane = first / LANES * LANES; lane < first + rows; lane += LANES) {
            const ivec own = (lanes >= first - lane) & (lanes < first + rows - lane);
            float *at = t->scores.data + lane;
            for (int key = 0; key < length_of(keys); key++, at += PANEL) {
                const vec scale = vec_of(*(const float *)(starts[key] + shift)) * factor;
                vec_store(at, vec_load(at) * vec_select(own, scale, vec_of(1)));
            }
        }
    }
}

/* Leaves the result over one split's keys in t->state and t->out. */
static void few_queries_mainloop(few_task *t, range keys) {
    const panel *n = &t->n;
    const few_job *job = t->job;
    for (int i = 0; i < PANEL / LANES; i++) t->state[i] = softmax_start();
    clear_rows(t->out, n->rows);
    for (int key = keys.begin, listed = key; key < keys.end; key += job->plan.block_keys) {
        if (key == listed) {
            listed = min_int(key + job->plan.lead_keys, keys.end);
            read_ahead_from(t, listed);
        }
        const int count = min_int(job->plan.block_keys, keys.end - key);
        const kv_span span = {
            .keys = {key, key + count}, .count = count, .masked = has(&n->p->mask)};
        float rescale[PANEL];
        multiply_heads(t, &job->k, span.keys, NULL);
        scale_keys(t, &job->k, span.keys);
        products_to_weights(n, &span, t->scores, &t->dropout, t->state, rescale);
        scale_keys(t, &job->v, span.keys);
        multiply_heads(t, &job->v, span.keys, rescale);
    }
    for (int row = 0; row < n->rows; row++) close_overlap(row_of(t->out, row), n->p->v_head_size);
}
