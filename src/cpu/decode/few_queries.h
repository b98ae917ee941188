/* The few-query kernel, for decode and for attention that is shaped like it. Reading the cache
 * is most of the work, so nothing is packed. For each span of keys, a panel does
 *
 *     S = scale * K Q^T,  P = online softmax of S,  O = rescale * O + P^T V
 *
 * with GEMVs that read the cache in the order of bundles.h. The panel takes the rows of several KV
 * heads, which fills the softmax's lanes. Between the products it runs the forward's own code.
 * splits.h divides the keys and the heads among tasks.
 *
 * qv adds scale * V QV^T to S. P V then finds the span's V in the L2 cache. */
#pragma once

#include "cpu/attention/forward.h"
#include "cpu/decode/chunked_k.h"
#include "cpu/decode/paired_qk.h"

/* Bundles whose rows are gathered together, or stay in the L1 cache for several passes. */
#define BATCH_BUNDLES 4

typedef struct {
    const decode_problem *d;
    kv_tensor k, v;
    split_plan plan;
    char *partials;
    size_t scratch_bytes; /* of a task */
} few_job;

/* One of a span's products. */
typedef struct {
    const kv_tensor *x;
    matrix tile; /* the scores that it makes, or the weights that it takes */
    matrix rows; /* the queries, or the sums */
    bundle_list list;
} few_product;

typedef struct {
    softmax_state state[PANEL / LANES];
    const few_job *job;
    split_task place;
    panel n;
    int heads[PANEL], head_count; /* the panel's KV heads that are chosen to run */
    few_product qk, qv, pv;       /* pv sums over one span, which keeps the chains short */
    matrix dropout;
    matrix out;               /* over the split */
    matrix repeated_q, terms; /* for chunked K */
    source buffer;            /* for rows of the cache that cannot be read in place */
    range span;               /* that qk lists */
} few_task;

INLINE void take_few_scratch(few_task *t, arena *from) {
    const attention_problem *p = &t->job->d->attention;
    const split_plan *plan = &t->job->plan;
    const int most_heads = plan->panels[plan->queries.begin].heads;
    const int most_head_rows = (plan->queries.end - 1) * p->group;
    const int rows = min_int(most_heads * most_head_rows, PANEL);
    const bool chunked = has_chunked_gemv(p);
    t->qk.x = &t->job->k;
    t->qv.x = t->pv.x = &t->job->v;
    t->qk.rows = take_rows(from, rows, QUERY_PITCH);
    t->qk.tile = take_lanes(from, SPAN_KEYS, vectors_for(rows) * LANES);
    t->dropout = take_tile(from, p->dropout_seed ? KV_BLOCK : 0);
    t->pv.rows = take_rows(from, rows, p->v_head_size);
    t->out = take_rows(from, rows, p->v_head_size);
    t->repeated_q = take_rows(from, chunked ? rows : 0, QUERY_PITCH);
    t->terms = take_rows(from, chunked ? piece_passes(most_head_rows) : 0,
                         SPAN_KEYS * chunk_size(p->k.dtype));
    const ak_dtype dtype = gathered_dtype(p->k.dtype);
    const int64_t stride = round_up(max_int(p->head_size, p->v_head_size), 16) * dtype_bytes(dtype);
    t->buffer = (source){take(from, stride * BATCH_BUNDLES * STREAMS), stride, dtype};
    /* A key takes one row of a bundle, or in pieces up to four. */
    const size_t bundles = (size_t)most_heads * SPAN_KEYS / STREAMS * (chunked ? 4 : 1) + MOST_LEAD;
    t->qk.list.bundles = take(from, bundles * sizeof(bundle));
    t->pv.list.bundles = take(from, bundles * sizeof(bundle));
    if (!has(&t->job->d->qv)) return;
    t->qv.rows = take_rows(from, rows, QUERY_PITCH);
    t->qv.tile = take_lanes(from, SPAN_KEYS, vectors_for(rows) * LANES);
    t->qv.list.bundles = take(from, bundles * sizeof(bundle));
}

/* Lanes go by KV head, then query, then the head within its group. */
static void place_few_panel(few_task *t) {
    const attention_problem *p = &t->job->d->attention;
    const int head_rows = t->place.sample.head_rows;
    panel *n = &t->n;
    place_panel(n, p, &t->place.sample.step.s, t->place.first_head * p->group, p->group, 0,
                head_rows);
    narrow_to_step(n, t->job->d);
    t->head_count = 0;
    for (int head = 0; head < t->place.heads; head++)
        if (runs_any(t->job->d, (t->place.first_head + head) * p->group, p->group))
            t->heads[t->head_count++] = head;
    n->rows = t->place.heads * head_rows;
    n->group = n->rows; /* no spacing holds across KV heads */
    n->lanes = vectors_for(n->rows) * LANES;
    for (int lane = head_rows; lane < n->lanes; lane++) {
        const bool exists = lane < n->rows;
        n->query[lane] = n->query[lane - (exists ? head_rows : 1)];
        n->head[lane] = exists ? n->head[lane - head_rows] + p->group : n->head[lane - 1];
    }
}

/* The span that starts at `begin`, which is empty at the task's end. A split's spans are equal, and
 * a ragged end of chunked K is one of its own. */
static range span_from(const few_task *t, int begin) {
    const split_sample *s = &t->place.sample;
    const int in_split = s->split_keys - (begin - s->keys.begin) % s->split_keys;
    const int left = min_int(in_split, t->place.keys.end - begin);
    const int spans = max_int((left + SPAN_KEYS - 1) / SPAN_KEYS, 1);
    int count = min_int(left, (int)round_up((left + spans - 1) / spans, PIECE_KEYS));
    if (t->job->k.chunk_stride && count > PIECE_KEYS) count -= count % PIECE_KEYS;
    return (range){begin, begin + count};
}

/* Finds each key's row in the panel's first KV head. */
static void find_rows(const few_task *t, const view *v, range keys, const char **starts) {
    const key_map *cache = &t->n.p->cache;
    const int64_t stride = v->row_stride;
    for (int rows; !is_empty(keys); keys.begin += rows) {
        rows = keys_in_page(cache, keys);
        const char *from = cache_row(cache, v, t->n.s->sample, t->place.first_head, keys.begin);
        for (int row = 0; row < rows; row++, from += stride) *starts++ = from;
    }
}

static void list_bundles(const few_task *t, few_product *product, range keys) {
    const kv_tensor *x = product->x;
    bundle_list *list = &product->list;
    const attention_problem *p = t->n.p;
    const char *starts[SPAN_KEYS];
    const int *heads = t->heads, head_count = t->head_count;
    const int count = head_count ? length_of(keys) : 0, quarter = (count + STREAMS - 1) / STREAMS;
    find_rows(t, x->rows, keys, starts);
    if (x->chunk_stride && count && is_whole_pieces(p, keys)) {
        *list = (bundle_list){list->bundles, .chunked = true};
        for (int64_t h = 0; h < head_count; h++)
            list_pieces(list, x, (row_list){starts, heads[h] * x->rows->head_stride}, count,
                        row_of(t->repeated_q, (int64_t)heads[h] * t->place.sample.head_rows),
                        t->terms);
        return;
    }
    const matrix tile = product->tile, rows = product->rows;
    *list = (bundle_list){list->bundles, head_count * quarter, quarter * tile.pitch, false};
    const bool heads_inside = t->job->plan.heads_inside;
    const int64_t step = heads_inside ? head_count : 1;
    for (int key = count; key < quarter * STREAMS; key++) starts[key] = starts[0];
    for (int64_t h = 0; h < head_count; h++) {
        const int64_t shift = heads[h] * x->rows->head_stride,
                      lane = (int64_t)heads[h] * t->place.sample.head_rows;
        bundle *to = list->bundles + (heads_inside ? h : h * quarter);
        for (int key = 0; key < quarter; key++) {
            UNROLL
            for (int i = 0; i < STREAMS; i++)
                to[key * step].rows[i] = starts[key + i * quarter] + shift;
            to[key * step].tile = row_of(tile, key) + lane;
            to[key * step].x = row_of(rows, lane);
        }
        for (int key = count; key < quarter * STREAMS; key++)
            to[key % quarter * step].rows[key / quarter] = zero_row;
    }
}

/* Copies a bundle's rows to `buffer`, and returns the bundle of the copies. */
static bundle gather_bundle(source buffer, const kv_tensor *x, bundle b) {
    int count = STREAMS;
    while (b.rows[count - 1] == zero_row) count--;
    gather_rows(buffer, x, (row_list){b.rows, 0}, count);
    for (int i = 0; i < count; i++) b.rows[i] = source_from(buffer, i).data;
    return b;
}

/* A product's last bundles prefetch the first of the next. */
static void multiply_span(const few_task *t, const few_product *product, const few_product *next) {
    const kv_tensor *x = product->x;
    const bundle_list *list = &product->list;
    const view *v = x->rows;
    const ak_dtype dtype = t->buffer.dtype;
    const bool makes_scores = product != &t->pv;
    const bool in_place =
        list->chunked || (v->column_stride == dtype_bytes(v->dtype) && x->width >= LANES &&
                          !x->chunk_stride && v->dtype == dtype);
    const int row_bytes =
        list->chunked ? PIECE_KEYS * VECTOR_BYTES : x->width * dtype_bytes(v->dtype);
    const int lead = max_int(lead_for(row_bytes), in_place ? 1 : 2 * BATCH_BUNDLES);
    if (!list->count) return;
    link_lists(list, &next->list, lead);
    gemv_args m = {list->bundles,
                   list->bundles + lead,
                   list->count,
                   list->apart,
                   max_int(x->width, LANES),
                   dtype,
                   t->place.sample.head_rows,
                   t->n.p->scale,
                   t->pv.rows.pitch};
    if (list->chunked) {
        m.count /= t->head_count;
        for (int h = 0; h < t->head_count; h++, m.bundles += m.count, m.later += m.count)
            gemv_qk_chunked(&m, lanes_from(product->tile, t->heads[h] * m.rows), t->terms,
                            length_of(t->span));
        return;
    }
    const bool paired = makes_scores && has_paired_qk(x);
    const bool one_pass = !makes_scores || m.rows <= (paired ? MOST_PAIRED_ROWS : MOST_QK_ROWS);
    const int batch = in_place && one_pass ? list->count : BATCH_BUNDLES;
    for (int first = 0; first < list->count; first += batch, m.later += batch) {
        bundle gathered[BATCH_BUNDLES];
        m.count = min_int(batch, list->count - first);
        m.bundles = in_place ? list->bundles + first : gathered;
        for (int64_t i = 0; !in_place && i < m.count; i++)
            gathered[i] =
                gather_bundle(source_from(t->buffer, i * STREAMS), x, list->bundles[first + i]);
        if (paired)
            gemv_qk_paired(&m);
        else if (makes_scores)
            gemv_qk(&m);
        else
            gemv_pv(&m);
    }
}

/* Applies the scales of an 8-bit cache, which the GEMVs leave out, to the scores or the weights. */
static void scale_keys(const few_task *t, const few_product *product) {
    const kv_tensor *x = product->x;
    static const float one = 1;
    static const view absent = {.data = (char *)&one};
    if (!x->scale) return;
    const view *scales = has(&x->scale->view) ? &x->scale->view : &absent;
    const char *starts[SPAN_KEYS];
    find_rows(t, scales, t->span, starts);
    const float factor = gathered_scale(x->rows->dtype);
    const int rows = t->place.sample.head_rows, count = length_of(t->span);
    const matrix tile = product->tile;
    ivec lanes;
    for (int i = 0; i < LANES; i++) lanes[i] = i;
    for (int head = 0, first = 0; head < t->place.heads; head++, first += rows) {
        const int64_t shift = head * scales->head_stride;
        for (int lane = first / LANES * LANES; lane < first + rows; lane += LANES) {
            const ivec own = (lanes >= first - lane) & (lanes < first + rows - lane);
            for (int key = 0; key < count; key++) {
                float *at = row_of(tile, key) + lane;
                const vec scale = vec_of(*(const float *)(starts[key] + shift)),
                          x_key = vec_load(at);
                vec_store(at, vec_select(own, x_key * factor * scale, x_key));
            }
        }
    }
}

/* Lays a query out for each form of the product that may read it. */
static void load_query(const few_task *t, const few_product *product, const view *q, int row) {
    const kv_tensor *x = product->x;
    float *query = row_of(product->rows, row);
    load_row(query, q, panel_row(&t->n, q, row), x->width, 1);
    if (x->chunk_stride && has_chunked_gemv(t->n.p))
        repeat_chunks(row_of(t->repeated_q, row), query, x->width, x->rows->dtype);
    if (has_paired_qk(x))
        pair_query(rows_from(product->rows, row), row % t->place.sample.head_rows, x->width);
    else
        open_overlap(query, x->width);
}

static void start_scores(const few_task *t, const few_product *product, const view *q) {
    clear_rows(product->tile, min_int(SPAN_KEYS, length_of(t->place.keys)));
    for (int row = 0; row < t->n.rows; row++) load_query(t, product, q, row);
}

static void start_few_task(few_task *t, int64_t task) {
    const decode_problem *d = t->job->d;
    ak_find_split_task(d, &t->job->plan, task, &t->place);
    place_few_panel(t);
    t->span = span_from(t, t->place.keys.begin);
    if (is_empty(t->span)) return;
    t->qk.tile.pitch = t->qv.tile.pitch = t->n.lanes;
    t->pv.tile = t->qk.tile;
    list_bundles(t, &t->qk, t->span);
    clear_rows(t->pv.rows, t->n.rows);
    start_scores(t, &t->qk, &d->attention.q);
    if (has(&d->qv)) start_scores(t, &t->qv, &d->qv);
}

/* Leaves the span's scaled products in the tile that qk and pv share. */
static void score_span(few_task *t) {
    list_bundles(t, &t->pv, t->span);
    multiply_span(t, &t->qk, &t->pv);
    scale_keys(t, &t->qk);
    if (!has(&t->job->d->qv)) return;
    list_bundles(t, &t->qv, t->span);
    multiply_span(t, &t->qv, &t->pv);
    scale_keys(t, &t->qv);
    add_rows(t->qk.tile, t->qv.tile, length_of(t->span), t->n.lanes);
}

/* Attends to t->span, and moves it on. */
static void step_few_queries(few_task *t) {
    const few_job *job = t->job;
    const panel *n = &t->n;
    const kv_span span = {.keys = t->span, .count = length_of(t->span), .masked = has(&n->p->mask)};
    const range next = span_from(t, t->span.end);
    float rescale[PANEL];
    score_span(t);
    products_to_weights(n, &span, t->pv.tile, &t->dropout, t->state, rescale);
    scale_keys(t, &t->pv);
    clear_rows(rows_from(t->pv.tile, span.count), -span.count & (STREAMS - 1));
    list_bundles(t, &t->qk, next);
    multiply_span(t, &t->pv, &t->qk);
    for (int row = 0; row < n->rows; row++) {
        float *out = row_of(t->out, row), *added = row_of(t->pv.rows, row);
        for (int i = 0; i < job->v.width; i += LANES) {
            vec_store(out + i,
                      vec_fma(vec_load(out + i), vec_of(rescale[row]), vec_load(added + i)));
            vec_store(added + i, vec_of(0)); /* for the next span's P V */
        }
    }
    t->span = next;
}

/* Leaves the result over the keys up to `end` in t->state and t->out. */
static void few_queries_mainloop(few_task *t, int end) {
    for (int i = 0; i < PANEL / LANES; i++) t->state[i] = softmax_start();
    clear_rows(t->out, t->n.rows);
    while (t->span.begin < end) step_few_queries(t);
    for (int row = 0; row < t->n.rows; row++) close_overlap(row_of(t->out, row), t->job->v.width);
}
