// Adds up the terms of the gradients of the bias and the sinks, in a fixed order.
#include "cuda/attention/backward/params.h"
#include "cuda/ptx/common.cuh"

DEVICE double warp_sum(double x) {
    UNROLL
    for (int step = 16; step > 0; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
    return x;
}

KERNEL(1024, 1)(const __grid_constant__ sum_terms_params params) {
    __shared__ double warp_sums[32];
    const float *terms = params.terms + blockIdx.x * params.count;
    double sum = 0;
    for (int64_t i = threadIdx.x; i < params.count; i += blockDim.x) sum += terms[i];
    warp_sums[threadIdx.x / 32] = warp_sum(sum);
    __syncthreads();
    if (threadIdx.x >= 32) return;
    sum = warp_sum(threadIdx.x < blockDim.x / 32 ? warp_sums[threadIdx.x] : 0);

    const unsigned line = blockIdx.x / params.columns, pair = line / params.rows;
    char *total = view_at(&params.total, pair / params.heads, pair % params.heads,
                          line % params.rows, blockIdx.x % params.columns);
    if (threadIdx.x == 0) store_float(total, params.total.dtype, (float)sum);
}
