/* The forward: FlashAttention's algorithm, with the caches in place of shared memory.
 *
 * A task is a row block (schedule.h), cut into panels whose packed Q and running O stay in the
 * L2 cache. Its KV loop packs each KV block once, and each panel in turn does
 *
 *     S = scale * K Q^T,  P = online softmax of S,  O = rescale * O + P^T V
 *
 * A decode step's qv adds scale * V QV^T to S.
 *
 * S is the transpose of FlashAttention's, so that the softmax never sums across lanes. The
 * epilogue normalises O and writes it and lse. Tasks share nothing and never wait. A panel's
 * arithmetic is the same in any task, so no bit depends on the thread count. */
#pragma once

#include "cpu/attention/scores.h"

typedef struct {
    const attention_problem *p;
    const view *qv; /* or NULL */
    schedule plan;
    size_t scratch_bytes; /* of a task */
} forward_job;

typedef struct {
    softmax_state state[PANEL / LANES];
    panel n;
    operand q, qv;
    matrix out;
    bool has_out; /* it has seen a key */
} forward_panel;

typedef struct {
    forward_panel *panels;
    kv_loop kv;
    matrix scores, qv_scores, dropout;
    matrix q_rows, qv_rows; /* shared: only the last panel can be short enough for gemm_by_dots */
} forward_scratch;

INLINE void take_forward_scratch(forward_scratch *w, arena *from, const forward_job *job,
                                 int rows) {
    const attention_problem *p = job->p;
    w->panels = take(from, sizeof(forward_panel) * divide_up(rows, PANEL));
    take_kv_loop(&w->kv, from, p, SUMS_V);
    w->scores = take_tile(from, KV_BLOCK);
    w->dropout = take_tile(from, p->dropout_seed ? KV_BLOCK : 0);
    w->q_rows = take_rows(from, PANEL, p->head_size);
    w->qv_scores = take_tile(from, job->qv ? KV_BLOCK : 0);
    w->qv_rows = take_rows(from, job->qv ? PANEL : 0, p->v_head_size);
}

INLINE void take_forward_panel(forward_panel *f, arena *from, const forward_job *job) {
    const attention_problem *p = job->p;
    const int qv_width = job->qv ? p->v_head_size : 0;
    f->q = (operand){.columns = take_tile(from, p->head_size), p->head_size};
    f->qv = (operand){.columns = take_tile(from, qv_width), qv_width};
    f->out = take_rows(from, PANEL, p->v_head_size);
}

static void start_forward(forward_panel *f, const view *qv) {
    const attention_problem *p = f->n.p;
    for (int i = 0; i < PANEL / LANES; i++) f->state[i] = softmax_start();
    f->has_out = false;
    if (is_empty(f->n.seen_by_any)) return;
    pack_operand(&f->n, &f->q, &p->q, 1);
    if (qv) pack_operand(&f->n, &f->qv, qv, 1);
}

static void step_forward(forward_panel *f, forward_scratch *w) {
    const panel *n = &f->n;
    kv_span span;
    if (!find_span(n, &w->kv, &span)) return;
    float rescale[PANEL];
    multiply_qk(n, &span, &f->q, w->scores);
    if (f->qv.width) {
        multiply_keys(n, w->qv_scores, span.v, span.count, &f->qv, &n->p->scale);
        add_rows(w->scores, w->qv_scores, span.count, n->lanes);
    }
    products_to_weights(n, &span, w->scores, &w->dropout, f->state, rescale);
    sum_over_keys(n, f->out, f->has_out, rescale, w->scores, &w->kv, span.keys, n->p->v_head_size);
    f->has_out = true;
}

INLINE row_result finish_lane(const panel *n, const softmax_state *states, int row) {
    const softmax_state *state = &states[row / LANES];
    return finish_row(state->row_max[row % LANES], state->sum[row % LANES],
                      sink_score(n->p, n->s, n->head[row]));
}

/* The loops are apart so that a call without lse takes no logarithms. */
static void forward_epilogue(const panel *n, const softmax_state *states, matrix out) {
    const attention_problem *p = n->p;
    float norms[PANEL];
    for (int row = 0; row < n->rows; row++)
        norms[row] = finish_lane(n, states, row).norm * p->out_scale;
    store_panel(n, &p->out, out, p->v_head_size, norms, 1);
    for (int row = 0; has(&p->lse) && row < n->rows; row++)
        *(float *)panel_row(n, &p->lse, row) = finish_lane(n, states, row).lse;
}

static void finish_forward(forward_panel *f) {
    if (!f->has_out) clear_rows(f->out, f->n.rows);
    forward_epilogue(&f->n, f->state, f->out);
}

static void prefetch_next_forward(const forward_job *job, const kv_loop *kv) {
    row_block next;
    panel first;
    if (!claim_next_block(kv, &job->plan, &next)) return;
    place_in_block(&first, job->p, &next, 0, kv->prefetches);
    prefetch_panel(&first, &job->p->q, job->p->head_size);
}

/* `listed` is as in kv_loop. */
static void forward_block(const forward_job *job, const row_block *b, const key_place *listed,
                          arena scratch) {
    const attention_problem *p = job->p;
    forward_scratch w;
    take_forward_scratch(&w, &scratch, job, b->rows);
    w.kv.listed = listed;
    int panels = 0;
    for (int row = 0; row < b->rows; row += PANEL) {
        forward_panel *f = &w.panels[panels++];
        take_forward_panel(f, &scratch, job);
        f->q.rows = w.q_rows;
        f->qv.rows = w.qv_rows;
        place_in_block(&f->n, p, b, row, w.kv.prefetches);
    }
    const range keys = keys_of_block(p, b);
    for (start_kv_loop(&w.kv, &b->s, b->kv_head, keys, b->rows); next_kv_block(&w.kv);) {
        if (w.kv.closing && !listed) prefetch_next_forward(job, &w.kv);
        for (int i = 0; i < panels; i++) {
            forward_panel *f = &w.panels[i];
            if (w.kv.first) start_forward(f, job->qv);
            if (w.kv.first && i + 1 < panels) prefetch_panel(&f[1].n, &p->q, p->head_size);
            if (w.kv.closing) prefetch_panel(&f->n, &p->out, p->v_head_size);
            step_forward(f, &w);
            if (w.kv.last) finish_forward(f);
        }
    }
}

static void forward_task(const void *untyped_job, int64_t task, arena scratch) {
    const forward_job *job = untyped_job;
    row_block b;
    ak_find_row_block(job->p, &job->plan, task, &b);
    forward_block(job, &b, NULL, scratch);
}

/* `qv` may be absent. */
static forward_job plan_forward(const attention_problem *p, const view *qv, ak_call *call) {
    forward_job job = {p, .qv = has(qv) ? qv : NULL};
    arena per_panel = {0}, per_task = {0};
    take_forward_panel(&(forward_panel){0}, &per_panel, &job);
    job.plan = ak_reserve_schedule(p, call, (int64_t)per_panel.next / PANEL, PANEL);
    take_forward_scratch(&(forward_scratch){0}, &per_task, &job, job.plan.most_rows);
    job.scratch_bytes = per_task.next + per_panel.next * (job.plan.most_rows / PANEL);
    return job;
}

static ak_status attention_forward(const attention_problem *p, ak_call *call) {
    forward_job job = plan_forward(p, &(view){0}, call);
    const team workers = ak_reserve_team(call, job.scratch_bytes);
    if (!ak_may_run(call)) return call->status;
    ak_set_kernel("cpu_forward_" ISA);
    ak_count_tasks(p, &job.plan, workers.threads);
    ak_run_tasks(&workers, forward_task, &job, job.plan.tasks, job.plan.work);
    return AK_OK;
}
