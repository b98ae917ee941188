/* Cuts the few-query kernel's work into tasks. Each sample's keys are cut into splits, as in
 * Flash-Decoding, and its KV heads into panels. A task takes one panel through a few splits in a
 * row. Samples without few queries get no tasks.
 *
 * Splits decide how sums are grouped, so they depend on neither the thread count nor the
 * strides, nor under `deterministic` on the batch. Panels and tasks change no bit. */
#pragma once

#include "core/call.h"
#include "core/decode.h"
#include "cpu/attention/schedule.h"

#define SPAN_KEYS 256 /* the most under one step of the online softmax */
#define PIECE_KEYS 16 /* splits and spans are multiples of this, but for a sample's last */

#define MOST_FEW_ROWS (PANEL / 2) /* for each KV head */

INLINE bool are_few_queries(const attention_problem *p, int queries) {
    const int64_t rows = (int64_t)queries * p->group;
    return p->samples && p->heads && rows > 0 && rows <= MOST_FEW_ROWS;
}

typedef struct {
    int heads; /* KV heads in a panel */
    int count; /* of a sample's panels */
} panel_shape;

typedef struct {
    range queries; /* the numbers of them that a sample of this kernel may have; may be empty */
    panel_shape panels[MOST_FEW_ROWS + 1]; /* by that number; ak_count_splits may shrink them */
    bool heads_inside;                     /* the heads of a key are neighbours in memory */
    int most_splits; /* into which the batch's keys are cut, or under `deterministic` a sample's */
    size_t most_partials; /* whatever the tensors hold; one for each split of a split query */

    /* Set by ak_count_splits. */
    int64_t batch_keys;
    int task_splits;                     /* the most in a task: a power of two */
    int64_t *first_task, *first_partial; /* of each sample */
    int *split_samples, split_count;     /* those with several splits */
    int64_t tasks, partials;
    double work; /* as ak_run_tasks counts it */
} split_plan;

typedef struct {
    decode_step step;
    range keys;
    int head_rows;  /* query rows of each KV head */
    int split_keys; /* of each split but the last */
    int splits;     /* at least 1 */
} split_sample;

typedef struct {
    split_sample sample;
    int first_head, heads; /* KV heads */
    int first_split;
    range keys;
} split_task;

split_plan ak_reserve_splits(const decode_problem *d, int lanes, ak_call *call);

void ak_count_splits(const decode_problem *d, split_plan *plan, int threads);

void ak_split_sample(const decode_problem *d, const split_plan *plan, int sample, split_sample *to);

void ak_find_split_task(const decode_problem *d, const split_plan *plan, int64_t task,
                        split_task *to);
