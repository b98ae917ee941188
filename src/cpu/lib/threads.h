/* Runs numbered tasks on OpenMP's threads, each with scratch memory of its own. */
#pragma once

#include <stdatomic.h>

#include "core/call.h"
#include "core/portable.h"

/* Enough that the last tasks leave no thread idle for long. */
#define TASKS_PER_THREAD 8

/* OpenMP's limit, or 1 in a child that was forked within a parallel region. */
int ak_thread_count(void);

typedef struct {
    int threads;
    char *scratch;
    size_t scratch_bytes; /* of each thread */
} team;

team ak_reserve_team(ak_call *call, size_t scratch_bytes);

/* Divides a thread's scratch. An arena that starts at 0 measures it instead. */
typedef struct {
    uintptr_t next;
} arena;

INLINE void *take(arena *from, size_t bytes) {
    const uintptr_t start = from->next;
    from->next += round_up((int64_t)bytes, 64);
    return (void *)start; /* NOLINT(performance-no-int-to-ptr) */
}

typedef void task_function(const void *job, int64_t task, arena scratch);

/* Tasks start in order, so one may wait for an earlier one. `work` is a rough count of all their
 * multiply-adds; with little of it the calling thread works alone. */
void ak_run_tasks(const team *workers, task_function *run, const void *job, int64_t tasks,
                  double work);

/* For a task that is near its end: takes the one that its thread runs next, so that it can prefetch
 * that one's inputs. */
#define NO_TASK (-1)
int64_t ak_claim_next_task(void);

/* Returns once another task has stored at least `goal`, with release order. */
void ak_wait_for(const atomic_int *progress, int goal);

/* Finds the owner of task x from each owner's first task: the index of the last of the ascending
 * `numbers` that is at most x. The first one must be. */
INLINE int last_at_most(const int64_t *numbers, int count, int64_t x) {
    int index = 0;
    for (int left = count; left > 1; left -= left / 2)
        index += numbers[index + left / 2] <= x ? left / 2 : 0;
    return index;
}
