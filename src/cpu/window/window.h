/* Window attention over 2D grids: the forward, and the backward as a pass over queries (dQ) and
 * one over keys (dK and dV).
 *
 * In each pass one side is resident, and the other streams past. A side is a pair of tensors:
 * (q, grad_out) or (k, v). A task takes a tile of resident tokens, one strip of 4 columns at a
 * time. The streamed tokens that a strip meets form a rectangle, its halo, which is packed in
 * blocks, row after row, as if it were a sequence. Each patch of 4 x 4 resident tokens then
 * meets one run of that sequence, with a lane for each of its tokens:
 *
 *     S = streamed[0] resident[0]^T    dP = streamed[1] resident[1]^T
 *     dQ or dK += dS^T streamed[0]     O or dV += P^T streamed[1]
 *
 * A task owns its results and never waits, so no bit depends on the thread count. The pass over
 * keys reads the statistics that the pass over queries leaves. */
#pragma once

#include "cpu/window/mainloop.h"
#include "cpu/window/wide.h"

static void fill_padding(const window_job *job, grid g, int sample, int head) {
    const attention_problem *p = &job->w->attention;
    if (g.size[AXIS_Y] * g.size[AXIS_X] == p->queries.rows) return;
    for (int token = 0; token < p->queries.rows; token++) {
        if (!is_padding(g, token)) continue;
        if (job->pass == WINDOW_FORWARD && has(&p->lse))
            *(float *)view_at(&p->lse, sample, head, token, 0) = -INFINITY;
        for (int i = 0; i < 2; i++)
            if (job->results[i])
                store_zeros(job->results[i], view_at(job->results[i], sample, head, token, 0),
                            job->widths[i]);
    }
}

INLINE grid_tiling task_tiling(const window_job *job, grid g) {
    return tiling_of(job->w, g, job->heads, STRIP_PATCHES * PATCH_SIDE, TASK_WIDTH);
}

static void window_task(const void *untyped_job, int64_t task, arena scratch) {
    const window_job *job = untyped_job;
    const int sample = last_at_most(job->first_task, job->w->attention.samples, task);
    const int64_t index = task - job->first_task[sample];
    const grid g = find_grid(job->w, sample);
    const grid_tiling tiling = task_tiling(job, g);
    strip s = {.job = job, .tile.sample = sample};
    if (index < job->heads) {
        fill_padding(job, g, sample, (int)index);
    } else if (find_grid_tile(g, &tiling, (unsigned)(index - job->heads), &s.tile)) {
        take_strip(&s, &scratch, job, false);
        const range columns = s.tile.resident[AXIS_X];
        for (int x = columns.begin; x < columns.end; x += PATCH_SIDE) {
            s.columns = (range){x, min_int(x + PATCH_SIDE, columns.end)};
            if (job->pass == WINDOW_Q && strip_has_coarse_lse(&s)) recompute_strip_softmax(s);
            run_strip(&s);
        }
    }
}

static void run_window_pass(window_job job, window_pass pass, const team *workers) {
    const attention_problem *p = &job.w->attention;
    const attention_gradients *grads = job.grads;
    const view *queries[] = {&p->q, grads ? &grads->out : NULL}, *keys[] = {&p->k, &p->v};
    job.pass = pass;
    job.heads = has_resident_keys(pass) ? p->kv_heads : p->heads;
    memcpy(job.resident, has_resident_keys(pass) ? keys : queries, sizeof job.resident);
    memcpy(job.streamed, has_resident_keys(pass) ? queries : keys, sizeof job.streamed);
    job.results[0] = !grads ? NULL : pass == WINDOW_Q ? &grads->q : &grads->k;
    job.results[1] = !grads ? &p->out : pass == WINDOW_Q ? NULL : &grads->v;
    int64_t tasks = 0;
    for (int sample = 0; sample < p->samples; sample++) {
        const grid_tiling tiling = task_tiling(&job, find_grid(job.w, sample));
        job.first_task[sample] = tasks;
        tasks += job.heads + (int64_t)tile_count(&tiling);
    }
    /* As if each token met one block, which is about what the smallest windows cost. */
    const double work = (double)first_stats(p, p->samples, 0) * WINDOW_BLOCK;
    ak_run_tasks(workers, window_task, &job, tasks, work * (p->head_size + p->v_head_size));
}

static ak_status window_attention(const window_problem *w, const attention_gradients *grads,
                                  ak_call *call) {
    const attention_problem *p = &w->attention;
    window_job job = {.w = w, .grads = grads, .widths = {p->head_size, p->v_head_size}};
    job.first_task = ak_reserve(call, sizeof(int64_t) * p->samples);
    if (grads)
        job.stats =
            ak_reserve(call, size_product(first_stats(p, p->samples, 0), sizeof *job.stats));
    arena per_task = {0};
    take_strip(&(strip){0}, &per_task, &job, true);
    const team workers = ak_reserve_team(call, per_task.next);
    masked_backward masked;
    const bool may_mask = grads && plan_masked(w, grads, call, &masked);
    if (!ak_may_run(call)) return call->status;

    if (may_mask && has_wide_windows(w)) {
        run_masked(w, &masked);
        return AK_OK;
    }
    ak_set_kernel(grads ? "cpu_window_backward_" ISA : "cpu_window_forward_" ISA);
    run_window_pass(job, grads ? WINDOW_Q : WINDOW_FORWARD, &workers);
    if (grads) run_window_pass(job, WINDOW_KV, &workers);
    return AK_OK;
}
