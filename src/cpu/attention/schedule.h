/* Cuts an attention call, dense or varlen, into tasks: a row block of one sequence and KV head
 * each.
 *
 * Rows are in GQA packing, so that a group reads its keys once: row r is query r / group of the
 * group's head r % group. Within a sequence the last row block comes first, since causality
 * gives it the most work, and the KV head varies fastest. */
#pragma once

#include "core/call.h"
#include "core/sequence.h"

/* The rows of a panel. Row blocks are whole panels, so their size moves no panel's edge. */
#define PANEL 32

/* KV blocks start at multiples of their size, so a row's result does not depend on its task. */
#define KV_BLOCK 64

typedef struct {
    int block_rows, threads;
    size_t most_tasks; /* whatever the offsets hold */

    /* Set by ak_count_tasks. */
    int64_t *first_block; /* of each sequence */
    int64_t tasks;
    double work; /* of the forward, as ak_run_tasks counts it */
} schedule;

typedef struct {
    sequence s;
    int kv_head;
    int64_t first_row;
    int rows; /* 0 in the one block of a sequence without queries */
} row_block;

/* Row blocks are as long as the cache allows at `row_bytes` each. To make `wanted_tasks` they
 * shrink, down to about `least_rows`. */
int ak_choose_block_rows(const attention_problem *p, int64_t row_bytes, int wanted_tasks,
                         int least_rows);

schedule ak_reserve_schedule(const attention_problem *p, ak_call *call, int block_rows);

void ak_count_tasks(const attention_problem *p, schedule *plan);

void ak_find_row_block(const attention_problem *p, const schedule *plan, int64_t task,
                       row_block *block);

/* The keys that any of rows [begin, end) sees. */
INLINE range keys_of_rows(const sequence *s, int group, int64_t begin, int64_t end) {
    if (begin >= end) return (range){0, 0};
    return keys_seen_by_any(s, (int)(begin / group), (int)divide_up(end, group));
}

/* Rows of all samples together. */
INLINE size_t total_rows(const attention_problem *p, const side *s) {
    return (size_t)s->rows * (s->offsets.data ? 1 : p->samples);
}
