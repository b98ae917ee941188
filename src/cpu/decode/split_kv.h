/* Split-KV for the few-query kernel. Tasks leave a partial for each split of each query row, and a
 * second round of tasks combines each row's partials in order. A sample with one split skips that
 * round. splits.h has the plan. */
#pragma once

#include "cpu/decode/few_queries.h"

/* One row's result over one split, before the epilogue. */
typedef struct {
    float row_max, sum;
    float out[]; /* whole vectors */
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
    const int64_t first = job->plan.first_partial[s->step.s.sample] * p->heads * p->queries.rows;
    const int64_t row = (int64_t)head * p->queries.rows + query;
    return (row_partial *)(job->partials + (first + row * s->splits + split) * partial_bytes(p));
}

static void store_partials(const few_task *t, int split) {
    const panel *n = &t->n;
    for (int row = 0; row < n->rows; row++) {
        row_partial *to =
            find_partial(t->job, &t->place.sample, n->head[row], n->query[row], split);
        to->row_max = t->state[row / LANES].row_max[row % LANES];
        to->sum = t->state[row / LANES].sum[row % LANES];
        memcpy(to->out, row_of(t->out, row), vectors_for(n->p->v_head_size) * sizeof(vec));
    }
}

static void few_queries_task(const void *untyped_job, int64_t task, arena scratch) {
    few_task t;
    t.job = untyped_job;
    take_few_scratch(&t, &scratch);
    start_few_task(&t, task);
    const split_sample *s = &t.place.sample;
    for (int split = t.place.first_split; split == 0 || !is_empty(t.span); split++) {
        few_queries_mainloop(&t, min_int(t.span.begin + s->split_keys, s->keys.end));
        if (s->splits == 1)
            forward_epilogue(&t.n, t.state, t.out);
        else
            store_partials(&t, split);
    }
}

static void combine_task(const void *untyped_job, int64_t task, arena scratch) {
    (void)scratch;
    const few_job *job = untyped_job;
    const attention_problem *p = &job->d->attention;
    const int query = (int)(task % p->queries.rows),
              head = (int)(task / p->queries.rows % p->heads);
    split_sample s;
    ak_split_sample(job->d, &job->plan, job->plan.split_samples[task / p->queries.rows / p->heads],
                    &s);
    softmax_state total = softmax_start();
    for (int split = 0; split < s.splits; split++)
        total.row_max =
            vec_max(total.row_max, vec_of(find_partial(job, &s, head, query, split)->row_max));
    _Alignas(vec) float out[AK_MAX_HEAD_SIZE] = {0};
    for (int split = 0; split < s.splits; split++) {
        const row_partial *partial = find_partial(job, &s, head, query, split);
        const vec weight = vec_exp(partial->row_max - total.row_max);
        total.sum += weight * partial->sum;
        for (int i = 0; i < p->v_head_size; i += LANES)
            vec_store(out + i, vec_fma(vec_load(partial->out + i), weight, vec_load(out + i)));
    }
    panel n;
    place_panel(&n, p, &s.step.s, head, 1, query, 1);
    forward_epilogue(&n, &total, (matrix){out, 0});
}

static few_job plan_few_queries(const decode_problem *d, const cache_scales *scales, const view *q,
                                ak_call *call) {
    const attention_problem *p = &d->attention;
    few_job job = {d, q, k_of(p, scales), v_of(p, scales), .plan = ak_reserve_splits(d, call)};
    const size_t rows = size_product(job.plan.most_partials, (size_t)p->heads * p->queries.rows);
    job.partials = ak_reserve(call, size_product(rows, partial_bytes(p)));
    arena per_task = {0};
    take_few_scratch(&(few_task){.job = &job}, &per_task);
    job.workers = ak_reserve_team(call, per_task.next);
    return job;
}

static void run_few_queries(few_job *job) {
    const attention_problem *p = &job->d->attention;
    const split_plan *plan = &job->plan;
    ak_set_kernel("cpu_decode_" ISA);
    ak_count_splits(job->d, &job->plan, job->workers.threads);
    ak_run_tasks(&job->workers, few_queries_task, job, plan->tasks, plan->work);
    /* Partials come from other cores' caches, so a float takes as long as a vector's arithmetic. */
    const int64_t rows = (int64_t)p->heads * p->queries.rows;
    ak_run_tasks(&job->workers, combine_task, job, plan->split_count * rows,
                 (double)plan->partials * (double)rows * p->v_head_size * LANES);
}
