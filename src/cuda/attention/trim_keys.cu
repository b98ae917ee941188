// Turns a padding mask into key ranges, so that the kernels never visit the padding.
#include "cuda/attention/trim_keys.h"
#include "cuda/ptx/common.cuh"

KERNEL(TRIM_THREADS, 1)(const __grid_constant__ trim_params params) {
    __shared__ int kept[2];
    if (threadIdx.x < 2) kept[threadIdx.x] = threadIdx.x ? 0 : params.keys;
    __syncthreads();
    pdl_launch_and_wait();
    int begin = params.keys, end = 0;
    for (int head = 0; head < params.heads; head++) {
#pragma unroll 8
        for (int key = threadIdx.x; key < params.keys; key += TRIM_THREADS) {
            const bool keeps = *view_at(&params.mask, blockIdx.x, head, 0, key);
            begin = keeps ? min_int(begin, key) : begin;
            end = keeps ? max_int(end, key + 1) : end;
        }
    }
    begin = __reduce_min_sync(ALL_LANES, begin);
    end = __reduce_max_sync(ALL_LANES, end);
    if (lane_id() == 0) atomicMin(&kept[0], begin), atomicMax(&kept[1], end);
    __syncthreads();
    if (threadIdx.x < 2)
        params.ranges[blockIdx.x][threadIdx.x] = min_int(kept[threadIdx.x], kept[1]);
}
