// Adds up partial gradients that lie in neighbouring heads: grad_k and grad_v over the GQA head
// splits, or grad_q over the split-KV splits. A thread takes one 16-byte vector of each total.
#include "cuda/attention/backward/params.h"
#include "cuda/lib/vector.cuh"

KERNEL(SUM_HEADS_THREADS, 4)(const __grid_constant__ sum_heads_params params) {
    const uint64_t id = (uint64_t)blockIdx.x * SUM_HEADS_THREADS + threadIdx.x;
    const uint64_t line = id / params.row_vectors, token = line / params.heads;
    const int column = id % params.row_vectors * VECTOR_WIDTH, head = line % params.heads;
    const int row = token % params.rows, sample = token / params.rows;
    pdl_launch_and_wait();
    UNROLL
    for (int which = 0; which < 2; which++) {
        if (sample >= params.samples || column >= params.columns[which]) continue;
        Vector sum = {};
#pragma unroll 4
        for (int split = head * params.splits; split < (head + 1) * params.splits; split++) {
            const Vector term = unpack_vector(__ldcs(
                (const uint4 *)view_at(&params.partials[which], sample, split, row, column)));
            UNROLL
            for (int i = 0; i < VECTOR_WIDTH; i++) sum.x[i] += term.x[i];
        }
        *(uint4 *)view_at(&params.totals[which], sample, head, row, column) = pack_vector(sum);
    }
}
