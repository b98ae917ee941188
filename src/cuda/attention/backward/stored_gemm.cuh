// The GEMM of the stored backward's kernels (stored.h), each of which first defines its Task, the
// shape of B, STAGES and OUT_SLABS.
//
// One persistent CTA runs on each SM. A producer thread draws the tasks, and loads 64 terms of both
// operands for each step. Two consumer warpgroups own 64 rows of a tile each.
#pragma once

#include "cuda/attention/backward/stored.h"
#include "cuda/lib/pipeline.cuh"
#include "cuda/lib/sm90_mma.cuh"

typedef stored_params Params;

enum {
    CONSUMER_WARPS = 8,
    TASK_STAGES = 8, // more tasks than the pipeline holds
};

struct Stage {
    Matrix<STORED_TILE, SLAB_COLUMNS> a;
    Matrix<B_ROWS, B_COLUMNS> b;
};

struct Shared {
    Stage stages[STAGES];
    Matrix<WARP_ROWS, SLAB_COLUMNS> out[CONSUMER_WARPS][OUT_SLABS];
    Task tasks[TASK_STAGES]; // each arrives with its first step
    bool is_end[TASK_STAGES];
    Pipeline<STAGES> pipeline;
};
static_assert(sizeof(Shared) <= STORED_SMEM_BYTES);
extern __shared__ __align__(1024) char dynamic_smem[];
#define smem (*(Shared *)dynamic_smem)

// How far a thread has come.
struct Progress {
    unsigned tasks, steps, slabs;
};

DEVICE Task *task_of(const Progress *at) { return &smem.tasks[at->tasks % TASK_STAGES]; }

// ---- Producer ----

// A head of the section, and the keys that the section has of it.
struct SectionHead {
    sequence seq;
    int head, kv_head;
    int first_key;
    range keys;
};

DEVICE SectionHead find_head(const Params *params, unsigned index) {
    const attention_problem *p = &params->common.problem;
    SectionHead h;
    index += params->section.first_head;
    find_sequence(p, p->samples, index / p->heads, &h.seq);
    h.head = index % p->heads;
    h.kv_head = (unsigned)h.head / p->group;
    const range seen = keys_seen(&h.seq);
    h.first_key = seen.begin + params->section.first_key;
    h.keys = {h.first_key, min_int(h.first_key + params->section.keys, seen.end)};
    return h;
}

DEVICE range tile_from(int first, int end) { return {first, min_int(first + STORED_TILE, end)}; }

DEVICE row_run stored_run(const Params *params, int index, int which, int slab, range queries) {
    return rows_from(&params->scores_view, 2 * index + which, slab, queries.begin,
                     length_of(queries));
}

// Calls load(stage, barrier) once the next step's stage is free.
template <typename Load> DEVICE void load_step(Progress *at, Load load) {
    uint64_t *full = producer_acquire(&smem.pipeline, at->steps);
    mbarrier_arrive_expect_tx(full, sizeof(Stage));
    load(smem.stages[at->steps++ % STAGES], full);
}

// ---- Consumers ----

DEVICE int consumer_warp() { return threadIdx.x / 32 - 4; }

// d (64 x N) += A B, over the next `steps`.
template <int N, Direction A, Direction B> DEVICE void multiply(Progress *at, float *d, int steps) {
    pin<N / 2>(d);
    const int first_row = uniform(consumer_warp() / 4 * 64);
    int step = 0;
    NO_UNROLL
    do {
        Stage &stage = smem.stages[at->steps % STAGES];
        consumer_wait(&smem.pipeline, at->steps);
        wgmma_fence();
        UNROLL
        for (int i = 0; i < SLAB_COLUMNS / 16; i++)
            wgmma<N, A, B>(d, step_of<A>(operand<A>(stage.a, first_row), i),
                           step_of<B>(operand<B>(stage.b), i), 1);
        wgmma_commit();
        wgmma_wait<1>();
        if (step > 0) consumer_release(&smem.pipeline, at->steps - 1);
        at->steps++;
    } while (++step < steps);
    wgmma_wait<0>();
    pin<N / 2>(d);
    consumer_release(&smem.pipeline, at->steps - 1);
}

// The warp stores 64 columns of its rows, times `factor`, to a slab of a run.
DEVICE void store_slab(Progress *at, const float *x, float factor, const CUtensorMap *map,
                       row_run run, int slab) {
    auto &buffer = smem.out[consumer_warp()][at->slabs++ % OUT_SLABS];
    const float factors[] = {factor, factor};
    bulk_wait_read<OUT_SLABS - 1>();
    __syncwarp();
    UNROLL
    for (int i = 0; i < SLAB_COLUMNS / 16; i++)
        write_fragment(lane_fragment(buffer, 0, i), x + 8 * i, factors);
    fence_proxy_async();
    __syncwarp();
    if (elect_one()) {
        tma_store(buffer, map, run, WARP_ROWS * consumer_warp(), slab);
        bulk_commit();
    }
}

// ---- Both ----

// load_tasks(id, progress) describes and loads an id's tasks, if it has any, and run_task(progress)
// consumes one. The last id that is drawn leaves the counter at 0, for the next kernel.
template <typename LoadTasks, typename RunTask>
DEVICE void run_tasks(const Params *params, LoadTasks load_tasks, RunTask run_task) {
    if (threadIdx.x == 0) {
        init_pipeline(&smem.pipeline, 1, CONSUMER_WARPS);
        fence_mbarrier_init();
    }
    if (threadIdx.x < TASK_STAGES) smem.is_end[threadIdx.x] = false;
    __syncthreads();
    pdl_launch_and_wait();

    Progress at = {};
    if (uniform(threadIdx.x / 128) == 0) {
        setmaxnreg_dec<40>();
        if (uniform(threadIdx.x / 32) != 0 || !elect_one()) return;
        unsigned *drawn = &params->common.scheduler.list->drawn;
        NO_UNROLL
        for (unsigned id = blockIdx.x; id < params->task_ids;
             id = gridDim.x + atomicInc(drawn, params->task_ids - 1))
            load_tasks(id, &at);
        smem.is_end[at.tasks % TASK_STAGES] = true;
        mbarrier_arrive(producer_acquire(&smem.pipeline, at.steps));
    } else {
        setmaxnreg_inc<232>();
        NO_UNROLL
        for (;; at.tasks++) {
            consumer_wait(&smem.pipeline, at.steps);
            if (uniform(smem.is_end[at.tasks % TASK_STAGES])) break;
            run_task(&at);
        }
        bulk_wait_read();
    }
}
