// Offsets from lengths, by one CTA: a thread sums a few samples, then the warps scan those sums.
#include "cuda/jagged/params.h"
#include "cuda/ptx/common.cuh"

enum { PER_THREAD = 4, WARPS = OFFSETS_THREADS / 32 };

KERNEL(OFFSETS_THREADS, 1)(const __grid_constant__ offsets_params params) {
    const offsets_problem *p = &params.problem;
    __shared__ uint64_t warp_sums[WARPS];
    uint64_t total = 0;
    if (threadIdx.x == 0) store_integer(&p->offsets, 0, 0);
    for (int start = 0; start < p->samples; start += OFFSETS_THREADS * PER_THREAD) {
        const int first = start + threadIdx.x * PER_THREAD;
        int64_t sizes[PER_THREAD];
        uint64_t thread_sum = 0;
        UNROLL
        for (int i = 0; i < PER_THREAD; i++) {
            sizes[i] = first + i < p->samples ? sample_size(p, first + i) : 0;
            thread_sum += max_i64(sizes[i], 0);
        }
        const uint64_t through = warp_prefix_sum(thread_sum);
        __syncthreads();
        if (lane_id() == 31) warp_sums[threadIdx.x / 32] = through;
        __syncthreads();
        const uint64_t of_warp = warp_sums[lane_id()], warps = warp_prefix_sum(of_warp);
        uint64_t sum = total + __shfl_sync(ALL_LANES, warps - of_warp, threadIdx.x / 32) + through -
                       thread_sum;
        total += __shfl_sync(ALL_LANES, warps, WARPS - 1);
        UNROLL
        for (int i = 0; i < PER_THREAD && first + i < p->samples; i++) {
            sum += max_i64(sizes[i], 0);
            if (sizes[i] < 0 || sum > largest_offset(&p->offsets))
                record_fault(&params.faults, BAD_SUM, first + i);
            store_integer(&p->offsets, first + i + 1, sum);
        }
    }
}
