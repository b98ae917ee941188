// Turns a padding mask into key ranges, so that the kernels never visit the padding.
#include "cuda/attention/trim_keys.h"
#include "cuda/ptx/common.cuh"

KERNEL(TRIM_THREADS, 1)(const __grid_constant__ trim_params params) {
    __shared__ int begin_of_all, end_of_all;
    if (threadIdx.x == 0) begin_of_all = params.keys, end_of_all = 0;
    __syncthreads();
    pdl_launch_and_wait();
    int begin = params.keys, end = 0, first_hidden = params.keys;
    for (int head = 0; head < params.heads; head++) {
#pragma unroll 8
        for (int key = threadIdx.x; key < params.keys; key += TRIM_THREADS) {
            const bool keeps = *view_at(&params.mask, blockIdx.x, head, 0, key);
            begin = keeps ? min_int(begin, key) : begin;
            end = keeps ? max_int(end, key + 1) : end;
            first_hidden = keeps ? first_hidden : min_int(first_hidden, key);
        }
    }
    begin = __reduce_min_sync(ALL_LANES, begin);
    end = __reduce_max_sync(ALL_LANES, end);
    if (lane_id() == 0) atomicMin(&begin_of_all, begin), atomicMax(&end_of_all, end);
    __syncthreads();
    const int holes = __syncthreads_or(first_hidden < end_of_all);
    if (threadIdx.x == 0)
        params.kept[blockIdx.x] = {min_int(begin_of_all, end_of_all), end_of_all, holes != 0};
}
