/* Split-KV for the few-query kernel. Each split gives a partial for each query row, and a row's
 * partials are merged in a binary tree. A task has a whole subtree, and a second round of tasks
 * does the levels above. So no bit depends on the size of the tasks, and few partials pass between
 * cores. A sample with one split skips all that. splits.h has the plan. */
#pragma once

#include "cpu/decode/few_queries.h"

/* One row's result over one split, before the epilogue. */
typedef struct {
    float row_max, sum;
    _Alignas(vec) float out[]; /* whole vectors */
} row_partial;

INLINE size_t partial_bytes(const attention_problem *p) {
    return round_up((int64_t)sizeof(row_partial) +
                        vectors_for(p->v_head_size) * (int64_t)sizeof(vec),
                    CACHE_LINE);
}

/* A sample's partials go by row, so that each row's are neighbours. */
INLINE row_partial *find_partial(const few_job *job, const split_sample *s, int head, int query,
                                 int split) {
    const attention_problem *p = &job->d->attention;
    const int64_t first = job->plan.first_partial[s->step.s.sample] * p->heads;
    const int64_t row = (int64_t)head * s->step.s.q_length + query;
    return (row_partial *)(job->partials + (first + row * s->splits + split) * partial_bytes(p));
}

/* The partial that is `count` splits after `first`. */
INLINE row_partial *partial_after(const attention_problem *p, row_partial *first, int count) {
    return (row_partial *)((char *)first + count * (int64_t)partial_bytes(p));
}

/* One node of the tree. */
static void merge_partials(row_partial *to, const row_partial *from, int width) {
    const vec row_max = vec_max(vec_of(to->row_max), vec_of(from->row_max));
    const vec kept = vec_exp(to->row_max - row_max), added = vec_exp(from->row_max - row_max);
    to->row_max = row_max[0];
    to->sum = vec_fma(vec_of(to->sum), kept, from->sum * added)[0];
    for (int i = 0; i < width; i += LANES)
        vec_store(to->out + i,
                  vec_fma(vec_load(to->out + i), kept, vec_load(from->out + i) * added));
}

/* Takes the result of the task's split `index` into the tree. The task's first few partials are a
 * stack, with a subtree for each bit of `index`, and so stay in the cache. After the last split
 * only the first is left. */
static void push_partials(const few_task *t, int index, bool is_last) {
    const panel *n = &t->n;
    const int top = __builtin_popcount(index), merges = is_last ? top : __builtin_ctz(~index);
    for (int row = 0; row < n->rows; row++) {
        row_partial *to = find_partial(t->job, &t->place.sample, n->head[row], n->query[row],
                                       t->place.first_split + top);
        to->row_max = t->state[row / LANES].row_max[row % LANES];
        to->sum = t->state[row / LANES].sum[row % LANES];
        for (int i = 0; i < n->p->v_head_size; i += LANES)
            vec_store(to->out + i, vec_load(row_of(t->out, row) + i));
        for (int i = 0; i < merges; i++)
            merge_partials(partial_after(n->p, to, -i - 1), partial_after(n->p, to, -i),
                           n->p->v_head_size);
    }
}

static void few_queries_task(const void *untyped_job, int64_t task, arena scratch) {
    few_task t;
    t.job = untyped_job;
    take_few_scratch(&t, &scratch);
    start_few_task(&t, task);
    const split_sample *s = &t.place.sample;
    for (int index = 0; index == 0 || !is_empty(t.span); index++) {
        few_queries_mainloop(&t, min_int(t.span.begin + s->split_keys, s->keys.end));
        if (s->splits == 1)
            forward_epilogue(&t.n, t.state, t.out);
        else
            push_partials(&t, index, is_empty(t.span));
    }
}

static void combine_task(const void *untyped_job, int64_t task, arena scratch) {
    (void)scratch;
    const few_job *job = untyped_job;
    const attention_problem *p = &job->d->attention;
    const int queries = job->plan.queries.end - 1;
    const int query = (int)(task % queries), head = (int)(task / queries % p->heads);
    split_sample s;
    ak_split_sample(job->d, &job->plan, job->plan.split_samples[task / queries / p->heads], &s);
    if (query >= s.step.s.q_length) return;
    row_partial *total = find_partial(job, &s, head, query, 0);
    for (int apart = job->plan.task_splits; apart < s.splits; apart *= 2)
        for (int split = 0; split + apart < s.splits; split += 2 * apart)
            merge_partials(partial_after(p, total, split), partial_after(p, total, split + apart),
                           p->v_head_size);
    panel n;
    place_panel(&n, p, &s.step.s, head, 1, query, 1);
    forward_epilogue(&n, &(softmax_state){vec_of(total->row_max), vec_of(total->sum)},
                     (matrix){total->out, 0});
}

static few_job plan_few_queries(const decode_problem *d, ak_call *call) {
    const attention_problem *p = &d->attention;
    few_job job = {d, k_of(p), v_of(p), .plan = ak_reserve_splits(d, LANES, call)};
    if (is_empty(job.plan.queries)) return job;
    const size_t rows = size_product(job.plan.most_partials, p->heads);
    job.partials = ak_reserve(call, size_product(rows, partial_bytes(p)));
    arena per_task = {0};
    take_few_scratch(&(few_task){.job = &job}, &per_task);
    job.scratch_bytes = per_task.next;
    return job;
}

static void combine_splits(const few_job *job, const team *workers) {
    const attention_problem *p = &job->d->attention;
    const split_plan *plan = &job->plan;
    if (!plan->split_count) return;
    const int64_t rows = (int64_t)plan->split_count * p->heads * (plan->queries.end - 1);
    /* Partials come from other cores' caches, so a float takes as long as a vector's arithmetic. */
    const int64_t partials = max_i64(plan->partials / plan->task_splits * p->heads, rows);
    ak_run_tasks(workers, combine_task, job, rows, (double)partials * p->v_head_size * LANES);
}
