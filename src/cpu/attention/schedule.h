/* Cuts an attention call into tasks: a block of rows of one sequence and one key head each.
 *
 * The query heads that share a key head are folded into rows: row r is query r / group of the
 * group's head r % group. Within a sequence the last block comes first, since causality gives it
 * the most work, and the key head varies fastest. */
#pragma once

#include "core/call.h"
#include "core/sequence.h"

/* Rows that are scored together. Blocks are whole panels, so their size moves no panel's edge. */
#define PANEL 32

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

/* Blocks are as long as the cache allows at `row_bytes` each. To make `wanted_tasks` they shrink,
 * down to about `least_rows`. */
int ak_choose_block_rows(const attention_problem *p, int64_t row_bytes, int wanted_tasks,
                         int least_rows);

schedule ak_reserve_schedule(const attention_problem *p, ak_call *call, int block_rows);

void ak_count_tasks(const attention_problem *p, schedule *plan);

void ak_find_block(const attention_problem *p, const schedule *plan, int64_t task,
                   row_block *block);

/* The index of the last of these ascending numbers that is at most x, as the first must be. */
INLINE int last_at_most(const int64_t *numbers, int count, int64_t x) {
    int index = 0;
    for (int left = count; left > 1; left -= left / 2)
        index += numbers[index + left / 2] <= x ? left / 2 : 0;
    return index;
}

/* The keys that any of rows [begin, end) sees. */
INLINE range keys_of_rows(const sequence *s, int group, int64_t begin, int64_t end) {
    if (begin >= end) return (range){0, 0};
    return keys_seen_by_any(s, (int)(begin / group), (int)divide_up(end, group));
}

/* Rows of all samples together. */
INLINE size_t total_rows(const attention_problem *p, const side *s) {
    return (size_t)s->rows * (s->offsets.data ? 1 : p->samples);
}
