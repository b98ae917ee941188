#include "cpu/lib/threads.h"

#include <omp.h>
#include <pthread.h>
#include <sched.h>

/* Multiply-adds that take about as long as waking a team. */
#define PARALLEL_WORK 4e5

static bool has_lost_threads;

#ifndef KMP_VERSION_MAJOR /* LLVM's runtime looks after forks itself */
static _Thread_local bool has_pool;

static void end_pool(void) { has_pool = omp_pause_resource_all(omp_pause_soft) != 0; }
static void note_fork(void) { has_lost_threads |= has_pool; }

/* A forked child would have libgomp's record of a pool but not its threads, and wait for them for
 * ever. So the pool ends before a fork, which fails only within a parallel region, and each process
 * makes a new one. Any library may have made the pool, so the handlers are set at load time. */
__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(end_pool, NULL, note_fork);
}
#endif

int ak_thread_count(void) { return has_lost_threads ? 1 : omp_get_max_threads(); }

team ak_reserve_team(ak_call *call, size_t scratch_bytes) {
    const int threads = ak_thread_count();
    return (team){threads, ak_reserve(call, size_product(threads, scratch_bytes)), scratch_bytes};
}

static arena scratch_of(const team *workers, int thread) {
    return (arena){(uintptr_t)(workers->scratch + thread * workers->scratch_bytes)};
}

#define UNCLAIMED INT64_MIN

typedef struct {
    _Alignas(64) _Atomic int64_t next;
    int64_t count;
} task_queue;

/* Of the calling thread, while it runs tasks. */
static _Thread_local struct {
    task_queue *queue;
    int64_t claimed;
} worker;

int64_t ak_claim_next_task(void) {
    if (worker.claimed == UNCLAIMED) worker.claimed = worker.queue->next++;
    return worker.claimed < worker.queue->count ? worker.claimed : NO_TASK;
}

static void work_through(task_queue *queue, task_function *run, const void *job, arena scratch) {
    worker.queue = queue;
    worker.claimed = UNCLAIMED;
    for (int64_t task; (task = ak_claim_next_task()) != NO_TASK;) {
        worker.claimed = UNCLAIMED;
        run(job, task, scratch);
    }
    worker.queue = NULL;
}

void ak_run_tasks(const team *workers, task_function *run, const void *job, int64_t tasks,
                  double work) {
    task_queue queue = {0, tasks};
    if (workers->threads == 1 || tasks <= 1 || work < PARALLEL_WORK) {
        work_through(&queue, run, job, scratch_of(workers, 0));
        return;
    }
    /* Always the whole team: libgomp ends the threads that a smaller one leaves out. */
#pragma omp parallel num_threads(workers->threads)
    work_through(&queue, run, job, scratch_of(workers, omp_get_thread_num()));
}

void ak_wait_for(const atomic_int *progress, int goal) {
    while (atomic_load_explicit(progress, memory_order_acquire) < goal) sched_yield();
}
