/* The backward, in five products and on the forward's tasks: rows of Q are resident, and K and V
 * stream past. For each KV block, each panel recomputes P and dS (score_gradients.h) and does
 *
 *     dV += P dO,  dK += dS Q,  dQ += dS^T K
 *
 * A task owns its rows of dQ, but has only a partial dK and dV. The tasks of one sequence and KV
 * head form a chain: each computes its partial for a block, waits until the task before it has
 * passed that block, and adds to the running sums. So the order is fixed without atomic
 * additions, and only the addition is serial. */
#pragma once

#include "cpu/attention/parameter_gradients.h"

/* Where tasks are cut decides how sums are grouped, so it must not depend on the thread count,
 * nor under `deterministic` on the batch. */
#define BACKWARD_TASKS 32
#define DETERMINISTIC_BACKWARD_ROWS 256

/* Adding a task's partials to the chain takes about as long as one panel's products. */
#define LEAST_BACKWARD_ROWS 128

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

typedef struct {
    backward_panel *panels;
    backward_tiles tiles;
    kv_loop kv;
    matrix grad_q;
    matrix grad_k, grad_v; /* the task's partials for the KV block */
} backward_scratch;

INLINE void take_backward_scratch(backward_scratch *w, arena *from, const attention_problem *p,
                                  int rows) {
    w->panels = take(from, sizeof(backward_panel) * divide_up(rows, PANEL));
    w->tiles = take_backward_tiles(from, p);
    take_kv_loop(&w->kv, from, p);
    w->grad_q = take_rows(from, rows, p->head_size);
    w->grad_k = take_block_rows(from, p, p->head_size);
    w->grad_v = take_block_rows(from, p, p->v_head_size);
}

/* sums[key] += the sum of tile[key][lane] * x[lane] */
static void sum_over_rows(const panel *n, matrix sums, matrix tile, int count, const operand *x) {
    gemm(&(gemm_args){sums, tile, source_of(x->rows), count, x->width, n->rows, .accumulate = true,
                      .prefetches = n->prefetches});
}

static void clear_partials(const backward_scratch *w) {
    clear_rows(w->grad_k, length_of(w->kv.block));
    clear_rows(w->grad_v, length_of(w->kv.block));
}

static void step_backward(const backward_panel *b, matrix grad_q, backward_scratch *w) {
    const panel *n = &b->n;
    const backward_tiles *t = &w->tiles;
    kv_span span;
    const bool has_partials = w->kv.packed;
    if (!find_span(n, &w->kv, &span)) return;
    if (!has_partials) clear_partials(w);
    find_score_gradients(b, &span, t);
    apply_weight_mods(n, &span, t->weights, &t->dropout);
    if (n->p->softcap != 0) multiply_elements(n, t->grads, t->cap_slopes, span.count);
    const int skipped = span.keys.begin - w->kv.block.begin;
    sum_over_rows(n, rows_from(w->grad_v, skipped), t->weights, span.count, &b->grad_out);
    sum_over_rows(n, rows_from(w->grad_k, skipped), t->grads, span.count, &b->q);
    sum_over_keys(n, grad_q, NULL, t->grads, span.k, span.count, n->p->head_size);
}

/* Computes the task's partials for the KV block, unless a mask hides it all, which leaves it not
 * packed. The first block also starts each panel, and the last stores its dQ. */
static void run_panels(const backward_job *job, backward_scratch *w, int rows) {
    const attention_problem *p = job->p;
    const attention_gradients *grads = job->grads;
    for (int row = 0; row < rows; row += PANEL) {
        backward_panel *b = &w->panels[row / PANEL];
        const matrix grad_q = rows_from(w->grad_q, row);
        if (w->kv.first) {
            if (!is_empty(b->n.seen_by_any)) start_backward(b, grads, &w->tiles);
            clear_rows(grad_q, b->n.rows);
        }
        if (w->kv.first && row + PANEL < rows) {
            prefetch_panel(&b[1].n, &p->out, p->v_head_size);
            prefetch_panel(&b[1].n, &grads->out, p->v_head_size);
            prefetch_panel(&b[1].n, &p->q, p->head_size);
        }
        if (w->kv.last) prefetch_panel(&b->n, &grads->q, p->head_size);
        step_backward(b, grad_q, w);
        for (int i = 0; w->kv.last && i < b->n.rows; i++)
            store_row(&grads->q, panel_row(&b->n, &grads->q, i), row_of(grad_q, i), p->head_size,
                      p->scale);
    }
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

/* The first task to reach a key starts its sum, and the last writes the result. */
static void add_to_chain(const key_gradient *g, const kv_loop *kv, chain others, matrix partial) {
    for (int key = kv->block.begin; key < kv->block.end; key++) {
        float *row = row_of(partial, key - kv->block.begin);
        if (contains(others.before, key)) {
            _Alignas(vec) float sum[AK_MAX_HEAD_SIZE];
            load_row(sum, &g->sums, key_row(kv, &g->sums, key), g->width, 1);
            add_row(row, sum, g->width);
        }
        const bool is_last = !contains(others.after, key);
        const view *to = is_last ? &g->result : &g->sums;
        store_row(to, key_row(kv, to, key), row, g->width, is_last ? g->scale : 1);
    }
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
        place_panel(&next->n, p, &b.s, b.kv_head * p->group, p->group, b.first_row + row,
                    b.rows - row);
        next->n.prefetches = w.kv.prefetches;
    }
    const int64_t end_row = b.first_row + b.rows, all_rows = (int64_t)b.s.q_length * p->group;
    const range keys = keys_of_rows(&b.s, p->group, b.first_row, end_row);
    const chain others = {keys_of_rows(&b.s, p->group, end_row, all_rows),
                          keys_of_rows(&b.s, p->group, 0, b.first_row)};
    for (start_kv_loop(&w.kv, &b.s, b.kv_head, keys, b.rows); next_kv_block(&w.kv);) {
        prefetch_sums(&job->v, &w.kv, others);
        prefetch_sums(&job->k, &w.kv, others);
        run_panels(job, &w, b.rows);
        const range shared = intersection(w.kv.block, others.before);
        if (!is_empty(shared)) ak_wait_for(&job->progress[task - p->kv_heads], shared.end);
        /* Within the chain, a hidden block's sums pass on untouched. */
        if (w.kv.packed || length_of(intersection(shared, others.after)) < length_of(w.kv.block)) {
            if (!w.kv.packed) clear_partials(&w);
            add_to_chain(&job->k, &w.kv, others, w.grad_k);
            add_to_chain(&job->v, &w.kv, others, w.grad_v);
        }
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
    const bool chained = (int64_t)p->queries.max_length * p->group > job->plan.block_rows;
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
    const int block_rows =
        p->deterministic ? DETERMINISTIC_BACKWARD_ROWS
                         : ak_choose_block_rows(p, row_bytes, BACKWARD_TASKS, LEAST_BACKWARD_ROWS);
    backward_job job = {p, grads, .plan = ak_reserve_schedule(p, call, block_rows)};
    job.k = reserve_key_gradient(&job, call, grads->k, p->head_size, p->scale);
    job.v = reserve_key_gradient(&job, call, grads->v, p->v_head_size, 1);
    job.progress = ak_reserve(call, size_product(job.plan.most_tasks, sizeof(atomic_int)));
    take_backward_scratch(&(backward_scratch){0}, &per_task, p, job.plan.block_rows);
    per_task.next += per_panel.next * (job.plan.block_rows / PANEL);
    if (has(&grads->bias)) take_bias_scratch(&(bias_scratch){0}, &per_bias_task, p);
    job.workers =
        ak_reserve_team(call, max_i64((int64_t)per_task.next, (int64_t)per_bias_task.next));
    return job;
}

static void run_backward(backward_job *job) {
    const attention_problem *p = job->p;
    const attention_gradients *grads = job->grads;
    ak_set_kernel("cpu_backward_" ISA);
    ak_count_tasks(p, &job->plan);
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
