/* Cuts an attention call, dense or varlen, into tasks: a row block of one sequence and KV head
 * each.
 *
 * Rows are in GQA packing, so that a group reads its keys once: row r is query r / group of the
 * group's head r % group. Within a sequence the last row block comes first, since causality
 * gives it the most work, and the KV head varies fastest. Each sequence's row blocks are as long as
 * leaves a task a small part of a thread's share, so a long sequence among short ones is cut finer.
 */
#pragma once

#include "core/call.h"
#include "core/decode.h"

/* The rows of a panel. Row blocks are whole panels, so their size moves no panel's edge. */
#define PANEL 32

/* KV blocks start at multiples of their size, so a row's result does not depend on its task. */
#define KV_BLOCK 64

/* A backward sums dK and dV over this many rows before it adds them to the rest. Its row blocks are
 * whole slabs, so their size changes no sum. */
#define SLAB (4 * PANEL)

typedef struct {
    int granule, most_rows; /* a row block's rows are a multiple of the one, up to the other */
    size_t most_tasks;      /* whatever the offsets hold */

    /* A decode step replaces the problem's sequences by a list of some of its samples. */
    int sequences;
    const sequence *listed;
    const decode_problem *step;

    /* Set by ak_count_tasks. */
    int threads;
    int64_t *first_block; /* of each sequence */
    int *block_rows;      /* of each sequence */
    int64_t tasks;
    double work; /* of the forward, as ak_run_tasks counts it */
} schedule;

typedef struct {
    sequence s;
    const decode_problem *step; /* optional */
    int kv_head;
    int64_t first_row;
    int rows; /* 0 in the one block of a sequence without queries */
} row_block;

/* A task keeps `row_bytes` of each row in the cache. */
schedule ak_reserve_schedule(const attention_problem *p, ak_call *call, int64_t row_bytes,
                             int granule);

void ak_count_tasks(const attention_problem *p, schedule *plan, int threads);

void ak_find_row_block(const attention_problem *p, const schedule *plan, int64_t task,
                       row_block *block);

INLINE range queries_of_rows(int group, int64_t begin, int64_t end) {
    return (range){(int)(begin / group), (int)divide_up(end, group)};
}

/* The keys that any of rows [begin, end) sees. */
INLINE range keys_of_rows(const sequence *s, int group, int64_t begin, int64_t end) {
    if (begin >= end) return (range){0, 0};
    const range queries = queries_of_rows(group, begin, end);
    return keys_seen_by_any(s, queries.begin, queries.end);
}

/* Those of `keys` that are in the attention chunk of any of the queries. `step` is optional. */
INLINE range keys_in_chunks(const decode_problem *step, const sequence *s, range queries,
                            range keys) {
    if (!step || !step->chunk.value) return keys;
    return intersection(keys, (range){chunk_around(step, s->diagonal + queries.begin).begin,
                                      chunk_around(step, s->diagonal + queries.end - 1).end});
}

INLINE range keys_of_block(const attention_problem *p, const row_block *b) {
    const int64_t end = b->first_row + b->rows;
    return keys_in_chunks(b->step, &b->s, queries_of_rows(p->group, b->first_row, end),
                          keys_of_rows(&b->s, p->group, b->first_row, end));
}

/* Rows of all samples together. */
INLINE size_t total_rows(const attention_problem *p, const side *s) {
    return (size_t)s->rows * (s->offsets.data ? 1 : p->samples);
}
