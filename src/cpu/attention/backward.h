/* The backward, in five products and on the forward's tasks: rows of Q are resident, and K and V
 * stream past. For each KV block, each panel recomputes P and dS (score_gradients.h) and does
 *
 *     dV += P dO,  dK += dS Q,  dQ += dS^T K
 *
 * A task owns its rows of dQ, but has only a part of dK and dV. Each SLAB of rows gives a partial,
 * and those are added from the last slab to the first. The tasks of one sequence and KV head so
 * form a chain: each computes its first partial for a block, waits until the task before it has
 * passed that block, and goes on from its sums. The order is fixed without atomic additions,
 * wherever the tasks are cut. */
#pragma once

#include "cpu/attention/parameter_gradients.h"

/* The gradient of k or v. */
typedef struct {
    view result;
    view sums; /* floats that pass along a chain; the result itself if that is fp32 */
    int width;
    float scale; /* of the result */
} key_gradient;

typedef struct {
    const attention_problem *p;
    const attention_gradients *grads;
    schedule plan;
    key_gradient k, v;
    atomic_int *progress; /* for each task, the end of the keys that it has added */
    team workers;
} backward_job;

/* dK and dV of a KV block. */
typedef struct {
    matrix k, v;
} block_gradients;

typedef struct {
    backward_panel *panels;
    backward_tiles tiles;
    kv_loop kv;
    matrix grad_q;
    block_gradients sums, partial;
} backward_scratch;

INLINE block_gradients take_block_gradients(arena *from, const attention_problem *p) {
    const matrix k = take_block_rows(from, p, p->head_size);
    return (block_gradients){k, take_block_rows(from, p, p->v_head_size)};
}

INLINE void take_backward_scratch(backward_scratch *w, arena *from, const attention_problem *p,
                                  int rows) {
    w->panels = take(from, sizeof(backward_panel) * divide_up(rows, PANEL));
    w->tiles = take_backward_tiles(from, p);
    take_kv_loop(&w->kv, from, p, SUMS_K);
    w->grad_q = take_rows(from, rows, p->head_size);
    w->sums = take_block_gradients(from, p);
    w->partial = take_block_gradients(from, p);
}

static void clear_gradients(block_gradients g, const kv_loop *kv) {
    clear_rows(g.k, length_of(kv->block));
    clear_rows(g.v, length_of(kv->block));
}

static void step_backward(const backward_panel *b, const kv_span *span, matrix grad_q,
                          block_gradients to, const backward_scratch *w) {
    const panel *n = &b->n;
    const backward_tiles *t = &w->tiles;
    find_score_gradients(b, span, t);
    apply_weight_mods(n, span, t->weights, &t->dropout);
    if (n->p->softcap != 0) multiply_elements(n, t->grads, t->cap_slopes, span->count);
    const int skipped = span->keys.begin - w->kv.block.begin;
    sum_over_rows(n, rows_from(to.v, skipped), t->weights, span->count, &b->grad_out);
    sum_over_rows(n, rows_from(to.k, skipped), t->grads, span->count, &b->q);
    sum_over_keys(n, grad_q, true, NULL, t->grads, &w->kv, span->keys, n->p->head_size);
}

static void prefetch_inputs(const panel *n, const attention_gradients *grads) {
    prefetch_panel(n, &n->p->out, n->p->v_head_size);
    prefetch_panel(n, &grads->out, n->p->v_head_size);
    prefetch_panel(n, &n->p->q, n->p->head_size);
}

INLINE bool previous_slab(range *rows) {
    if (rows->begin == 0) return false;
    *rows = (range){(rows->begin - 1) / SLAB * SLAB, rows->begin};
    return true;
}

/* Computes a slab's partial for the KV block, or returns false if it sees none of it. The first
 * block also starts each panel, and the last stores its dQ. */
static bool run_slab(const backward_job *job, backward_scratch *w, range rows, block_gradients to) {
    const attention_problem *p = job->p;
    const attention_gradients *grads = job->grads;
    bool seen = false;
    for (int index = (rows.end - 1) / PANEL; index * PANEL >= rows.begin; index--) {
        backward_panel *b = &w->panels[index];
        const matrix grad_q = rows_from(w->grad_q, (int64_t)index * PANEL);
        if (w->kv.first) {
            if (!is_empty(b->n.seen_by_any)) start_backward(b, grads, &w->tiles);
            clear_rows(grad_q, b->n.rows);
            if (index > 0) prefetch_inputs(&b[-1].n, grads);
        }
        if (w->kv.closing) prefetch_panel(&b->n, &grads->q, p->head_size);
        kv_span span;
        if (find_span(&b->n, &w->kv, &span)) {
            if (!seen) clear_gradients(to, &w->kv);
            seen = true;
            step_backward(b, &span, grad_q, to, w);
        }
        if (w->kv.last) store_panel(&b->n, &grads->q, grad_q, p->head_size, &p->scale, 0);
    }
    return seen;
}

/* The keys to which the tasks before and after this one in its chain add. */
typedef struct {
    range before, after;
} chain;

static void prefetch_sums(const key_gradient *g, const kv_loop *kv, chain others) {
    if (is_empty(kv->block)) return;
    if (contains(others.before, kv->block.begin) || contains(others.after, kv->block.begin))
        prefetch_keys(kv, &g->sums, kv->block, g->width);
    else
        prefetch_keys(kv, &g->result, kv->block, g->width);
}

static void add_earlier_sums(const key_gradient *g, const kv_loop *kv, range keys, matrix sums) {
    for (int key = keys.begin; key < keys.end; key++) {
        _Alignas(vec) float earlier[AK_MAX_HEAD_SIZE];
        load_row(earlier, &g->sums, key_row(kv, &g->sums, key), g->width, 1);
        add_row(row_of(sums, key - kv->block.begin), earlier, g->width);
    }
}

/* The last task to reach a key writes the result. */
static void pass_sums_on(const key_gradient *g, const kv_loop *kv, chain others, matrix sums) {
    for (int key = kv->block.begin; key < kv->block.end; key++) {
        const bool is_last = !contains(others.after, key);
        const view *to = is_last ? &g->result : &g->sums;
        store_row(to, key_row(kv, to, key), row_of(sums, key - kv->block.begin), g->width,
                  is_last ? g->scale : 1);
    }
}

static void run_block(const backward_job *job, backward_scratch *w, int64_t task, int rows,
                      chain others) {
    const attention_problem *p = job->p;
    const kv_loop *kv = &w->kv;
    const range shared = intersection(kv->block, others.before);
    range slab = {rows, rows};
    bool seen = false;
    while (!seen && previous_slab(&slab)) seen = run_slab(job, w, slab, w->sums);
    if (!is_empty(shared)) ak_wait_for(&job->progress[task - p->kv_heads], shared.end);
    if (!seen) {
        /* Within the chain, a hidden block's sums pass on untouched. */
        if (length_of(intersection(shared, others.after)) == length_of(kv->block)) return;
        clear_gradients(w->sums, kv);
    }
    add_earlier_sums(&job->k, kv, shared, w->sums.k);
    add_earlier_sums(&job->v, kv, shared, w->sums.v);
    while (previous_slab(&slab)) {
        if (!run_slab(job, w, slab, w->partial)) continue;
        for (int key = 0; key < length_of(kv->block); key++) {
            add_row(row_of(w->sums.k, key), row_of(w->partial.k, key), p->head_size);
            add_row(row_of(w->sums.v, key), row_of(w->partial.v, key), p->v_head_size);
        }
    }
    pass_sums_on(&job->k, kv, others, w->sums.k);
    pass_sums_on(&job->v, kv, others, w->sums.v);
}

static void prefetch_next_backward(const backward_job *job, const kv_loop *kv) {
    row_block next;
    panel last;
    if (!claim_next_block(kv, &job->plan, &next)) return;
    place_in_block(&last, job->p, &next, (next.rows - 1) / PANEL * PANEL, kv->prefetches);
    prefetch_inputs(&last, job->grads);
}

static void clear_unseen_keys(const key_gradient *g, const kv_loop *kv, range seen) {
    for (int key = 0; key < kv->s->k_length; key++)
        if (!contains(seen, key)) store_zeros(&g->result, key_row(kv, &g->result, key), g->width);
}

static void backward_task(const void *untyped_job, int64_t task, arena scratch) {
    const backward_job *job = untyped_job;
    const attention_problem *p = job->p;
    row_block b;
    ak_find_row_block(p, &job->plan, task, &b);
    backward_scratch w;
    take_backward_scratch(&w, &scratch, p, b.rows);
    for (int row = 0; row < b.rows; row += PANEL) {
        backward_panel *next = &w.panels[row / PANEL];
        take_backward_panel(next, &scratch, p);
        place_in_block(&next->n, p, &b, row, w.kv.prefetches);
    }
    const int64_t end_row = b.first_row + b.rows, all_rows = (int64_t)b.s.q_length * p->group;
    const range keys = keys_of_rows(&b.s, p->group, b.first_row, end_row);
    const chain others = {keys_of_rows(&b.s, p->group, end_row, all_rows),
                          keys_of_rows(&b.s, p->group, 0, b.first_row)};
    for (start_kv_loop(&w.kv, &b.s, b.kv_head, keys, b.rows); next_kv_block(&w.kv);) {
        if (w.kv.closing) prefetch_next_backward(job, &w.kv);
        prefetch_sums(&job->v, &w.kv, others);
        prefetch_sums(&job->k, &w.kv, others);
        run_block(job, &w, task, b.rows, others);
        if (b.first_row > 0)
            atomic_store_explicit(&job->progress[task], w.kv.block.end, memory_order_release);
    }
    if (end_row == all_rows) {
        const range seen = keys_of_rows(&b.s, p->group, 0, all_rows);
        clear_unseen_keys(&job->k, &w.kv, seen);
        clear_unseen_keys(&job->v, &w.kv, seen);
    }
}

static key_gradient reserve_key_gradient(const backward_job *job, ak_call *call, view result,
                                         int width, float scale) {
    const attention_problem *p = job->p;
    const bool chained = (int64_t)p->queries.max_length * p->group > job->plan.granule;
    if (!chained || result.dtype == AK_F32) return (key_gradient){result, result, width, scale};
    const size_t row_bytes = sizeof(float) * width;
    const size_t head_bytes = size_product(total_rows(p, &p->keys), row_bytes);
    const view sums = {.data = ak_reserve(call, size_product(head_bytes, p->kv_heads)),
                       .sample_stride =
                           p->keys.offsets.data ? 0 : (int64_t)row_bytes * p->keys.rows,
                       .head_stride = (int64_t)head_bytes,
                       .row_stride = (int64_t)row_bytes,
                       .column_stride = sizeof(float),
                       .dtype = AK_F32};
    return (key_gradient){result, sums, width, scale};
}

static backward_job plan_backward(const attention_problem *p, const attention_gradients *grads,
                                  ak_call *call) {
    arena per_panel = {0}, per_task = {0}, per_bias_task = {0};
    take_backward_panel(&(backward_panel){0}, &per_panel, p);
    const int64_t row_bytes = (int64_t)(per_panel.next / PANEL + sizeof(float) * p->head_size);
    backward_job job = {p, grads, .plan = ak_reserve_schedule(p, call, row_bytes, SLAB)};
    /* Enough short sequences are not cut, which saves the chains' sums. */
    if ((int64_t)p->queries.max_length * p->group <= job.plan.most_rows &&
        (int64_t)p->samples * p->kv_heads >= (int64_t)TASKS_PER_THREAD * ak_thread_count())
        job.plan.granule = job.plan.most_rows;
    job.k = reserve_key_gradient(&job, call, grads->k, p->head_size, p->scale);
    job.v = reserve_key_gradient(&job, call, grads->v, p->v_head_size, 1);
    job.progress = ak_reserve(call, size_product(job.plan.most_tasks, sizeof(atomic_int)));
    take_backward_scratch(&(backward_scratch){0}, &per_task, p, job.plan.most_rows);
    per_task.next += per_panel.next * (job.plan.most_rows / PANEL);
    if (has(&grads->bias)) take_bias_scratch(&(bias_scratch){0}, &per_bias_task, p);
    job.workers =
        ak_reserve_team(call, max_i64((int64_t)per_task.next, (int64_t)per_bias_task.next));
    return job;
}

static void run_backward(backward_job *job) {
    const attention_problem *p = job->p;
    const attention_gradients *grads = job->grads;
    ak_set_kernel("cpu_backward_" ISA);
    ak_count_tasks(p, &job->plan, job->workers.threads);
    for (int64_t task = 0; task < job->plan.tasks; task++) atomic_init(&job->progress[task], 0);
    const double work = job->plan.work;
    ak_run_tasks(&job->workers, backward_task, job, job->plan.tasks, 2.5 * work);
    const parameter_job parameters = {p, grads};
    if (has(&grads->bias))
        ak_run_tasks(&job->workers, p->bias_by_distance ? table_task : bias_task, &parameters,
                     count_bias_tasks(p, grads), work);
    if (has(&grads->sinks)) ak_run_tasks(&job->workers, sinks_task, &parameters, p->heads, work);
}

static ak_status attention_backward(const attention_problem *p, const attention_gradients *grads,
                                    ak_call *call) {
    backward_job job = plan_backward(p, grads, call);
    if (ak_may_run(call)) run_backward(&job);
    return call->status;
}
