/* Split-KV for the few-query kernel, as in Flash-Decoding. Tasks leave a partial for each split
 * of the keys, and a second round of tasks combines each panel's partials in order. A sample
 * with one split skips that round. The splits do not depend on the thread count, so no bit does. */
#pragma once

#include "cpu/decode/few_queries.h"

#define LEAST_SPLIT_KEYS 256
#define MOST_SPLITS 64
#define WANTED_TASKS 256

INLINE few_partial stored_partial(const few_job *job, int64_t index) {
    return take_partial(&(arena){(uintptr_t)(job->partials + index * job->partial_bytes)}, job);
}

/* The range is empty past the sample's last split. */
static range keys_of_split(const few_task *t, int split) {
    const range all = t->n.seen_by_any;
    if (is_empty(all)) return all;
    const int64_t even = round_up(divide_up(length_of(all), t->job->num_splits), GEMV_BLOCK);
    const int64_t size = max_i64(even, LEAST_SPLIT_KEYS);
    return (range){(int)min_i64(all.begin + split * size, all.end),
                   (int)min_i64(all.begin + (split + 1) * size, all.end)};
}

static void split_task(const void *untyped_job, int64_t task, arena scratch) {
    few_task t = {.job = untyped_job};
    const int64_t index = task / t.job->panel_tasks;
    take_few_scratch(&t, &scratch);
    place_task(&t, index);
    const bool whole = is_empty(keys_of_split(&t, 1));
    for (int split = (int)(task % t.job->panel_tasks);; split += t.job->panel_tasks) {
        const range keys = keys_of_split(&t, split);
        if (split > 0 && is_empty(keys)) return;
        if (!whole) t.partial = stored_partial(t.job, index * t.job->num_splits + split);
        few_queries_mainloop(&t, keys);
        if (whole) forward_epilogue(&t.n, t.partial.state, t.partial.out);
    }
}

static void combine_partial(const panel *n, few_partial total, few_partial partial) {
    float rescale[PANEL], weight[PANEL];
    for (int lane = 0; lane < n->lanes; lane += LANES) {
        softmax_state *a = &total.state[lane / LANES];
        const softmax_state b = partial.state[lane / LANES];
        const vec row_max = vec_max(a->row_max, b.row_max);
        const vec for_a = vec_exp(a->row_max - row_max), for_b = vec_exp(b.row_max - row_max);
        *a = (softmax_state){row_max, a->sum * for_a + b.sum * for_b};
        vec_store(rescale + lane, for_a);
        vec_store(weight + lane, for_b);
    }
    for (int row = 0; row < n->rows; row++) {
        float *to = row_of(total.out, row);
        for (int i = 0; i < n->p->v_head_size; i += LANES)
            vec_store(to + i, vec_load(to + i) * rescale[row] +
                                  vec_load(row_of(partial.out, row) + i) * weight[row]);
    }
}

static void combine_task(const void *untyped_job, int64_t task, arena scratch) {
    (void)scratch;
    few_task t = {.job = untyped_job};
    place_task(&t, task);
    const int64_t first = task * t.job->num_splits;
    const few_partial total = stored_partial(t.job, first);
    int split = 1;
    for (; !is_empty(keys_of_split(&t, split)); split++)
        combine_partial(&t.n, total, stored_partial(t.job, first + split));
    if (split > 1) forward_epilogue(&t.n, total.state, total.out);
}

static few_job plan_few_queries(const decode_problem *d, const view *q, ak_call *call) {
    const attention_problem *p = &d->attention;
    few_job job = {.d = d, .q = q, .head_rows = p->queries.rows * p->group};
    job.panels = (int)divide_up(p->kv_heads, PANEL / job.head_rows);
    job.panel_heads = (int)divide_up(p->kv_heads, job.panels);
    const int64_t panels = (int64_t)p->samples * job.panels;
    const int64_t wanted = divide_up(WANTED_TASKS, p->deterministic ? job.panels : panels);
    job.num_splits =
        clamp_int(min_i64(wanted, divide_up(most_keys_used(d), LEAST_SPLIT_KEYS)), 1, MOST_SPLITS);
    job.panel_tasks = (int)min_i64(job.num_splits, divide_up(WANTED_TASKS, panels));

    arena per_partial = {0}, per_task = {0};
    take_partial(&per_partial, &job);
    take_few_scratch(&(few_task){.job = &job}, &per_task);
    job.partial_bytes = per_partial.next;
    if (job.num_splits > 1)
        job.partials =
            ak_reserve(call, size_product(size_product(panels, job.num_splits), job.partial_bytes));
    job.workers = ak_reserve_team(call, per_task.next);
    return job;
}

static void run_few_queries(const few_job *job) {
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
    ak_run_tasks(&job->workers, split_task, job, panels * job->panel_tasks, work);
    if (job->num_splits > 1)
        ak_run_tasks(&job->workers, combine_task, job, panels, work / LEAST_SPLIT_KEYS);
}
