/* A decode step: appends the new tokens of all samples, and then attends. Each sample takes the
 * few-query kernel or the forward, by its own number of queries. The two kernels' tasks share one
 * queue, in which the forward's come first, since they are the longer. A step with key_slots is
 * sparse.h's. */
#pragma once

#include "cpu/attention/forward.h"
#include "cpu/decode/append.h"
#include "cpu/decode/sparse.h"
#include "cpu/decode/split_kv.h"

typedef struct {
    few_job few;
    forward_job forward;    /* zeroed if no sample can have many queries */
    sequence *long_samples; /* the forward's */
} step_job;

static void plan_step(step_job *job, const decode_problem *d, ak_call *call) {
    const attention_problem *p = &d->attention;
    job->few = plan_few_queries(d, call);
    job->forward = (forward_job){0};
    if (are_few_queries(p, p->queries.max_length)) return;
    job->forward = plan_forward(p, &d->qv, call);
    job->long_samples = ak_reserve(call, sizeof(sequence) * p->samples);
}

static void count_forward_tasks(step_job *job, int threads) {
    const decode_problem *d = job->few.d;
    const attention_problem *p = &d->attention;
    schedule *plan = &job->forward.plan;
    plan->step = d;
    plan->listed = job->long_samples;
    plan->sequences = 0;
    for (int sample = 0; sample < p->samples; sample++) {
        decode_step step;
        find_step(d, sample, &step);
        if (step.s.q_length && !are_few_queries(p, step.s.q_length))
            job->long_samples[plan->sequences++] = step.s;
    }
    ak_count_tasks(p, plan, threads);
}

static void step_task(const void *untyped_job, int64_t task, arena scratch) {
    const step_job *job = untyped_job;
    if (task < job->forward.plan.tasks)
        forward_task(&job->forward, task, scratch);
    else
        few_queries_task(&job->few, task - job->forward.plan.tasks, scratch);
}

static void attend(step_job *job, const team *workers) {
    const schedule *forward = &job->forward.plan;
    split_plan *few = &job->few.plan;
    if (job->forward.p) count_forward_tasks(job, workers->threads);
    ak_count_splits(job->few.d, few, workers->threads);
    ak_set_kernel(!few->tasks      ? "cpu_forward_" ISA
                  : forward->tasks ? "cpu_mixed_" ISA
                                   : "cpu_decode_" ISA);
    ak_run_tasks(workers, step_task, job, forward->tasks + few->tasks, forward->work + few->work);
    combine_splits(&job->few, workers);
}

static void clear_results(const attention_problem *p, int sample, int head, range rows) {
    for (int row = rows.begin; row < rows.end; row++) {
        store_zeros(&p->out, view_at(&p->out, sample, head, row, 0), p->v_head_size);
        if (has(&p->lse)) *(float *)view_at(&p->lse, sample, head, row, 0) = -INFINITY;
    }
}

static void clear_unchosen_heads(const decode_problem *d) {
    const attention_problem *p = &d->attention;
    for (int head = 0; head < p->heads && d->chosen_count >= 0; head++) {
        if (runs_any(d, head, 1)) continue;
        for (int sample = 0; sample < p->samples; sample++)
            clear_results(p, sample, head, rows_of_sample(&p->queries, sample).used);
    }
}

/* The rows before a ragged batch's first sample, and after its last. */
static void clear_unowned_rows(const attention_problem *p) {
    for (int index = p->samples; index < sequence_count(p); index++)
        for (int head = 0; head < p->heads; head++)
            clear_results(p, 0, head, rows_of(&p->queries, p->samples, p->samples, index));
}

static ak_status decode(const decode_problem *d, ak_call *call) {
    if (has(&d->key_slots)) return sparse_decode(d, call);
    const append_job append = plan_append(d, call);
    decode_problem rotated;
    if (has(&append.rotated_q)) {
        rotated = *d;
        rotated.attention.q = append.rotated_q;
        d = &rotated;
    }
    step_job job;
    plan_step(&job, d, call);
    const size_t few = job.few.scratch_bytes, forward = job.forward.scratch_bytes;
    const team workers = ak_reserve_team(call, few > forward ? few : forward);
    if (!ak_may_run(call)) return call->status;
    run_append(&append, &workers);
    attend(&job, &workers);
    clear_unchosen_heads(d);
    clear_unowned_rows(&d->attention);
    return AK_OK;
}
