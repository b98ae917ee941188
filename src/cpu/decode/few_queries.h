/* Attention for a few queries, where reading the cache is most of the work.
 *
 * A panel takes the rows of several key heads, so that the softmax fills its lanes and a task reads
 * whole slots. The keys are cut into pieces by their number alone, and the pieces' results are
 * merged in order, so no bit depends on the thread count. */
#pragma once

#include "core/decode.h"
#include "cpu/attention/forward.h"
#include "cpu/decode/chunked_k.h"

#define FEW_ROWS 16 /* for each key head */
#define LEAST_PIECE_KEYS 256
#define MOST_PIECES 64
#define WANTED_TASKS 256

typedef struct {
    const decode_problem *d;
    const view *q;
    int head_rows, panel_heads, panels; /* a key head's rows; a panel's key heads; of a sample */
    int pieces;                         /* of the longest sample that there can be */
    int panel_tasks;                    /* which take a panel's pieces in turns */
    char *parts;                        /* for each piece of each panel, if there are several */
    size_t part_bytes;
    team workers;
} few_job;

/* A panel's result over some keys. */
typedef struct {
    softmax *state;
    matrix out;
} few_part;

/* The rows of one side of the cache for a block of keys, in the panel's first key head. */
typedef struct {
    const char *starts[THIN_BLOCK];
    const char
        *runs[THIN_BLOCK]; /* to prefetch a row's length from each: for plain rows the same */
} block_rows;

typedef struct {
    const few_job *job;
    decode_step step;
    panel n;
    int first_head, heads; /* key heads */
    few_part part;
    matrix q, scores, padding;
} few_task;

INLINE few_part take_part(arena *from, const few_job *job) {
    softmax *state = take(from, sizeof(softmax) * (PANEL / LANES));
    const int rows = job->panel_heads * job->head_rows;
    return (few_part){state, take_rows(from, rows, job->d->attention.v_head_size)};
}

INLINE few_part stored_part(const few_job *job, int64_t index) {
    return take_part(&(arena){(uintptr_t)(job->parts + index * job->part_bytes)}, job);
}

INLINE void take_few_scratch(few_task *t, arena *from) {
    const attention_problem *p = &t->job->d->attention;
    t->part = take_part(from, t->job);
    t->q = take_rows(from, PANEL, p->head_size);
    t->scores = take_tile(from, THIN_BLOCK);
    t->padding = take_rows(from, THIN_BLOCK, max_int(p->head_size, p->v_head_size));
}

/* Lanes go by key head, then query, then the head within its group. */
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

/* Empty past the sample's last piece. */
static range keys_of_piece(const few_task *t, int piece) {
    const range all = t->n.seen_by_any;
    if (is_empty(all)) return all;
    const int64_t even = round_up(divide_up(length_of(all), t->job->pieces), THIN_BLOCK);
    const int64_t size = max_i64(even, LEAST_PIECE_KEYS);
    return (range){(int)min_i64(all.begin + piece * size, all.end),
                   (int)min_i64(all.begin + (piece + 1) * size, all.end)};
}

/* The last key stands in for any that are missing. */
static void list_rows(const few_task *t, int first, int end, block_rows *k, block_rows *v) {
    const attention_problem *p = t->n.p;
    for (int i = 0; i < THIN_BLOCK; i++) {
        const key_place at = place_key(&p->cache, t->step.s.sample, min_int(first + i, end - 1));
        k->starts[i] = k->runs[i] = view_at(&p->k, at.page, t->first_head, at.row, 0);
        v->starts[i] = v->runs[i] = view_at(&p->v, at.page, t->first_head, at.row, 0);
    }
    /* In a packed block, the same chunk of all keys lies together. */
    const int chunks = p->head_size * dtype_bytes(p->k.dtype) / VECTOR_BYTES;
    for (int i = 0; i < THIN_BLOCK && p->cache.k_chunk_stride; i++)
        k->runs[i] =
            k->starts[i * chunks % THIN_BLOCK] + i * chunks / THIN_BLOCK * p->cache.k_chunk_stride;
}

/* One product for each key head: with the values if there is a `keep`, or else with the keys. */
static void multiply_heads(const few_task *t, const block_rows *rows, const block_rows *after,
                           int count, const float *keep) {
    const attention_problem *p = t->n.p;
    const view *v = keep ? &p->v : &p->k;
    const int64_t chunk_stride = keep ? 0 : p->cache.k_chunk_stride;
    const int width = keep ? p->v_head_size : p->head_size;
    const bool in_place =
        v->column_stride == dtype_bytes(v->dtype) && width >= LANES && !chunk_stride;
    const source padding = {(char *)t->padding.data, source_of(t->padding).stride, v->dtype};
    block_rows gathered;
    for (int i = 0; i < THIN_BLOCK && !in_place; i++)
        gathered.starts[i] = source_from(padding, min_int(i, count - 1)).data;

    for (int head = 0, lane = 0; head < t->heads; head++, lane += t->job->head_rows) {
        if (!runs_any(t->job->d, t->n.head[lane], p->group)) continue;
        const row_list own = {rows->starts, head * v->head_stride};
        const row_list next = {rows->runs, own.shift + v->head_stride};
        thin_product m = {rows_from(keep ? t->part.out : t->q, lane),
                          t->scores.data + lane,
                          t->job->head_rows,
                          count,
                          width,
                          own,
                          head + 1 < t->heads ? next : (row_list){after->runs, 0},
                          v->dtype};
        if (chunk_stride && v->column_stride == dtype_bytes(v->dtype) && lie_together(&m)) {
            score_packed(&m, chunk_stride);
            continue;
        }
        if (!in_place) {
            gather_rows(padding, v, chunk_stride, own, count, width);
            m.keys = (row_list){gathered.starts, 0};
        }
        if (keep)
            sum_thin(&m, keep + lane);
        else
            score_thin(&m);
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

static void attend_to_piece(few_task *t, range keys) {
    const panel *n = &t->n;
    const attention_problem *p = n->p;
    for (int i = 0; i < PANEL / LANES; i++) t->part.state[i] = softmax_start();
    clear_rows(t->part.out, n->rows);
    if (is_empty(keys)) return;
    clear_rows(t->scores, THIN_BLOCK);
    for (int row = 0; row < n->rows; row++) {
        load_row(row_of(t->q, row), t->job->q, panel_row(n, t->job->q, row), p->head_size, 1);
        fit_to_keys(row_of(t->q, row), p->head_size);
    }

    block_rows k[2], v[2];
    list_rows(t, keys.begin, keys.end, &k[0], &v[0]);
    for (int key = keys.begin, now = 0; key < keys.end; key += THIN_BLOCK, now ^= 1) {
        const int count = min_int(THIN_BLOCK, keys.end - key);
        const span block = {.keys = {key, key + count}, .count = count, .masked = has(&p->mask)};
        float keep[PANEL];
        list_rows(t, key + THIN_BLOCK, keys.end, &k[now ^ 1], &v[now ^ 1]);
        multiply_heads(t, &k[now], &v[now], count, NULL);
        scale_products(n, t->scores, count);
        finish_scores(n, &block, t->scores, NULL);
        for (int lane = 0; lane < n->lanes; lane += LANES)
            vec_store(keep + lane, softmax_step(&t->part.state[lane / LANES],
                                                lanes_from(t->scores, lane), count));
        multiply_heads(t, &v[now], &k[now ^ 1], count, keep);
    }
    for (int row = 0; row < n->rows; row++) close_overlap(row_of(t->part.out, row), p->v_head_size);
}

static void piece_task(const void *untyped_job, int64_t task, arena scratch) {
    few_task t = {.job = untyped_job};
    const int64_t index = task / t.job->panel_tasks;
    take_few_scratch(&t, &scratch);
    place_task(&t, index);
    const bool whole = is_empty(keys_of_piece(&t, 1));
    for (int piece = (int)(task % t.job->panel_tasks);; piece += t.job->panel_tasks) {
        const range keys = keys_of_piece(&t, piece);
        if (piece > 0 && is_empty(keys)) return;
        if (!whole) t.part = stored_part(t.job, index * t.job->pieces + piece);
        attend_to_piece(&t, keys);
        if (whole) store_results(&t.n, t.part.state, t.part.out);
    }
}

static void add_part(const panel *n, few_part total, few_part part) {
    float keep[PANEL], share[PANEL];
    for (int lane = 0; lane < n->lanes; lane += LANES) {
        softmax *a = &total.state[lane / LANES];
        const softmax b = part.state[lane / LANES];
        const vec base = vec_max(a->base, b.base);
        const vec for_a = vec_exp(a->base - base), for_b = vec_exp(b.base - base);
        *a = (softmax){base, a->sum * for_a + b.sum * for_b};
        vec_store(keep + lane, for_a);
        vec_store(share + lane, for_b);
    }
    for (int row = 0; row < n->rows; row++) {
        float *to = row_of(total.out, row);
        for (int i = 0; i < n->p->v_head_size; i += LANES)
            vec_store(to + i, vec_load(to + i) * keep[row] +
                                  vec_load(row_of(part.out, row) + i) * share[row]);
    }
}

static void merge_pieces_task(const void *untyped_job, int64_t task, arena scratch) {
    (void)scratch;
    few_task t = {.job = untyped_job};
    place_task(&t, task);
    const int64_t first = task * t.job->pieces;
    const few_part total = stored_part(t.job, first);
    int piece = 1;
    for (; !is_empty(keys_of_piece(&t, piece)); piece++)
        add_part(&t.n, total, stored_part(t.job, first + piece));
    if (piece > 1) store_results(&t.n, total.state, total.out);
}

INLINE bool has_few_queries(const attention_problem *p) {
    const int64_t rows = (int64_t)p->queries.rows * p->group;
    return p->samples && p->heads && rows > 0 && rows <= FEW_ROWS;
}

static few_job plan_few(const decode_problem *d, const view *q, ak_call *call) {
    const attention_problem *p = &d->attention;
    few_job job = {.d = d, .q = q, .head_rows = p->queries.rows * p->group};
    job.panels = (int)divide_up(p->kv_heads, PANEL / job.head_rows);
    job.panel_heads = (int)divide_up(p->kv_heads, job.panels);
    const int64_t panels = (int64_t)p->samples * job.panels;
    const int64_t wanted = divide_up(WANTED_TASKS, p->deterministic ? job.panels : panels);
    job.pieces =
        clamp_int(min_i64(wanted, divide_up(most_keys_used(d), LEAST_PIECE_KEYS)), 1, MOST_PIECES);
    job.panel_tasks = (int)min_i64(job.pieces, divide_up(WANTED_TASKS, panels));

    arena per_part = {0}, per_task = {0};
    take_part(&per_part, &job);
    take_few_scratch(&(few_task){.job = &job}, &per_task);
    job.part_bytes = per_part.next;
    if (job.pieces > 1)
        job.parts =
            ak_reserve(call, size_product(size_product(panels, job.pieces), job.part_bytes));
    job.workers = ak_reserve_team(call, per_task.next);
    return job;
}

static void run_few(const few_job *job) {
    const attention_problem *p = &job->d->attention;
    const int64_t panels = (int64_t)p->samples * job->panels;
    double keys = 0;
    for (int sample = 0; sample < p->samples; sample++) {
        decode_step step;
        find_step(job->d, sample, &step);
        keys += length_of(step.at.used) + LANES;
    }
    /* Reading a key takes about as long as eight rows' arithmetic with it. */
    const double work = keys * p->kv_heads * (job->head_rows + 8) * (p->head_size + p->v_head_size);
    ak_set_kernel("cpu_decode_" ISA);
    ak_run_tasks(&job->workers, piece_task, job, panels * job->panel_tasks, work);
    if (job->pieces > 1)
        ak_run_tasks(&job->workers, merge_pieces_task, job, panels, work / LEAST_PIECE_KEYS);
}
