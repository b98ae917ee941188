/* The forward pass. A task stages each block of keys once, and each of its panels then does
 *
 *     S = K Q^T,  P = softmax step on S,  O = keep * O + P^T V
 *
 * A panel's arithmetic is the same in any task, so no bit depends on the thread count. */
#pragma once

#include "cpu/attention/scores.h"
#include "cpu/lib/softmax.h"

/* Enough that the last tasks leave no thread idle for long. */
#define TASKS_PER_THREAD 8

typedef struct {
    const attention_problem *p;
    schedule plan;
    team workers;
} forward_job;

typedef struct {
    softmax state[PANEL / LANES];
    panel n;
    operand q;
    matrix out;
} forward_panel;

typedef struct {
    forward_panel *panels;
    sweep walk;
    matrix scores, dropout;
    matrix q_rows; /* shared: only the last panel can be short enough to go on using its rows */
} forward_scratch;

INLINE void take_forward_scratch(forward_scratch *w, arena *from, const attention_problem *p,
                                 int rows) {
    w->panels = take(from, sizeof(forward_panel) * divide_up(rows, PANEL));
    take_sweep(&w->walk, from, p);
    w->scores = take_tile(from, KEY_BLOCK);
    w->dropout = take_tile(from, p->dropout_seed ? KEY_BLOCK : 0);
    w->q_rows = take_rows(from, PANEL, p->head_size);
}

INLINE void take_forward_panel(forward_panel *f, arena *from, const attention_problem *p) {
    f->q.width = p->head_size;
    f->q.columns = take_tile(from, p->head_size);
    f->out = take_rows(from, PANEL, p->v_head_size);
}

static void start_forward(forward_panel *f) {
    const attention_problem *p = f->n.p;
    for (int i = 0; i < PANEL / LANES; i++) f->state[i] = softmax_start();
    clear_rows(f->out, f->n.rows);
    if (!is_empty(f->n.seen_by_any)) load_operand(&f->n, &f->q, &p->q, 1);
}

static void step_forward(forward_panel *f, forward_scratch *w) {
    const panel *n = &f->n;
    span part;
    if (!find_span(n, &w->walk, &part)) return;
    score(n, &part, &f->q, w->scores, NULL);
    float keep[PANEL];
    for (int lane = 0; lane < n->lanes; lane += LANES)
        vec_store(keep + lane,
                  softmax_step(&f->state[lane / LANES], lanes_from(w->scores, lane), part.count));
    if (n->p->dropout_seed) {
        draw_dropout(n, part.keys, w->dropout);
        scale_tile(n, w->scores, w->dropout, part.count);
    }
    keep_triangle(n, w->scores, part.keys);
    sum_over_keys(n, f->out, keep, w->scores, part.v, part.count, n->p->v_head_size);
}

static void store_results(const panel *n, const softmax *states, matrix out) {
    const attention_problem *p = n->p;
    for (int row = 0; row < n->rows; row++) {
        const softmax *state = &states[row / LANES];
        const row_result result = finish_row(state->base[row % LANES], state->sum[row % LANES],
                                             sink_score(p, n->s, n->head[row]));
        store_row(&p->out, panel_row(n, &p->out, row), row_of(out, row), p->v_head_size,
                  result.norm * p->out_scale);
        if (has(&p->lse)) *(float *)panel_row(n, &p->lse, row) = result.lse;
    }
}

static void forward_task(const void *untyped_job, int64_t task, arena scratch) {
    const forward_job *job = untyped_job;
    const attention_problem *p = job->p;
    row_block b;
    ak_find_block(p, &job->plan, task, &b);
    forward_scratch w;
    take_forward_scratch(&w, &scratch, p, b.rows);
    int panels = 0;
    for (int row = 0; row < b.rows; row += PANEL) {
        forward_panel *f = &w.panels[panels++];
        take_forward_panel(f, &scratch, p);
        f->q.rows = w.q_rows;
        place_panel(&f->n, p, &b.s, b.kv_head * p->group, p->group, b.first_row + row,
                    b.rows - row);
        f->n.wishes = w.walk.wishes;
    }
    const range keys = keys_of_rows(&b.s, p->group, b.first_row, b.first_row + b.rows);
    for (start_sweep(&w.walk, &b.s, b.kv_head, keys, b.rows); next_block(&w.walk);) {
        for (int i = 0; i < panels; i++) {
            forward_panel *f = &w.panels[i];
            if (w.walk.first) start_forward(f);
            if (w.walk.first && i + 1 < panels) wish_for_panel(&f[1].n, &p->q, p->head_size);
            if (w.walk.last) wish_for_panel(&f->n, &p->out, p->v_head_size);
            step_forward(f, &w);
            if (w.walk.last) store_results(&f->n, f->state, f->out);
        }
    }
}

static forward_job plan_forward(const attention_problem *p, ak_call *call) {
    arena per_panel = {0}, per_task = {0};
    take_forward_panel(&(forward_panel){0}, &per_panel, p);
    const int block_rows = ak_choose_block_rows(p, (int64_t)per_panel.next / PANEL,
                                                TASKS_PER_THREAD * ak_thread_count(), PANEL);
    const schedule plan = ak_reserve_schedule(p, call, block_rows);
    take_forward_scratch(&(forward_scratch){0}, &per_task, p, plan.block_rows);
    return (forward_job){
        p, plan, ak_reserve_team(call, per_task.next + per_panel.next * (plan.block_rows / PANEL))};
}

static void run_forward(forward_job *job) {
    ak_set_kernel("cpu_forward_" ISA);
    ak_count_tasks(job->p, &job->plan);
    ak_run_tasks(&job->workers, forward_task, job, job->plan.tasks, job->plan.work);
}
