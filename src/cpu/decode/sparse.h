/* A step with key_slots. Only a query's own heads share its keys, so each query is a sequence of
 * its own for the forward. A task first finds where the listed keys are, leaving out the skipped
 * entries, and so needs no mask. */
#pragma once

#include "cpu/attention/forward.h"

/* A task is a row block of one query's group of heads. */
typedef struct {
    const decode_problem *d;
    forward_job forward;
    int block_rows, blocks; /* of a group */
} sparse_job;

INLINE key_place *take_places(arena *from, const decode_problem *d) {
    return take(from, sizeof(key_place) * most_keys_used(d));
}

/* Narrows a sample's sequence to one query, and to the keys that it lists. */
static void list_keys(const decode_problem *d, int query, sequence *s, key_place *places) {
    int count = 0;
    for (int entry = 0; entry < s->k_length; entry++) {
        places[count] = place_listed_key(d, s->sample, query, entry);
        count += places[count].page >= 0;
    }
    s->q_start = query;
    s->q_length = 1;
    s->k_length = s->keys.end = count;
}

static void sparse_task(const void *untyped_job, int64_t task, arena scratch) {
    const sparse_job *job = untyped_job;
    const attention_problem *p = &job->d->attention;
    const int64_t group = task / job->blocks, query = group / p->kv_heads;
    const int first_row = (int)(task % job->blocks) * job->block_rows;
    decode_step step;
    find_step(job->d, (int)(query / p->queries.rows), &step);
    row_block b = {step.s, .kv_head = (int)(group % p->kv_heads), first_row,
                   min_int(job->block_rows, p->group - first_row)};
    key_place *places = take_places(&scratch, job->d);
    list_keys(job->d, (int)(query % p->queries.rows), &b.s, places);
    forward_block(&job->forward, &b, places, scratch);
}

/* Each row block reads the keys again, so a group is cut only for threads that would be idle. */
static void cut_groups(sparse_job *job, int64_t groups, int threads) {
    const int group = job->d->attention.group;
    const int64_t wanted = divide_up(threads, max_i64(groups, 1));
    job->block_rows =
        (int)min_i64(round_up(divide_up(group, wanted), PANEL), job->forward.plan.most_rows);
    job->blocks = (int)divide_up(group, job->block_rows);
}

static ak_status sparse_decode(const decode_problem *d, ak_call *call) {
    const attention_problem *p = &d->attention;
    sparse_job job = {d, .forward = plan_forward(p, &d->qv, call)};
    arena per_task = {job.forward.scratch_bytes};
    take_places(&per_task, d);
    const team workers = ak_reserve_team(call, per_task.next);
    if (!ak_may_run(call)) return call->status;
    const int64_t groups = (int64_t)total_rows(p, &p->queries) * p->kv_heads;
    const double pairs = (double)groups * p->group * most_keys_used(d);
    cut_groups(&job, groups, workers.threads);
    ak_set_kernel("cpu_sparse_" ISA);
    ak_run_tasks(&workers, sparse_task, &job, groups * job.blocks,
                 pairs * (p->head_size + p->v_head_size));
    return AK_OK;
}
