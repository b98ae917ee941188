// Scales and rounds the sums of sm80_fused.cu into grad_q. A warp takes an m16 tile.
#include "cuda/attention/backward/sm80_fused.h"
#include "cuda/lib/sm80_mma.cuh"

KERNEL(2 * PREPARE_ROWS, 1)(const __grid_constant__ sm80_fused_params params) {
    __shared__ __align__(128) Row rows[PREPARE_ROWS];
    const attention_problem *p = &params.common.problem;
    const tile_scheduler *scheduler = &params.common.scheduler;
    tile t;
    // Tiles go in reverse, to start with the sums that are still in the L2.
    if (!find_tile(p, scheduler, scheduler->tile_count - 1 - blockIdx.x, &t)) return;
    const int own = threadIdx.x / 32 * WARP_ROWS, first = tile_rows(scheduler, &t).begin + own;
    if (first >= t.seq.q_length) return;
    const int64_t m_tile = first_m_tile(p, &t.seq, t.head, 0) + first / WARP_ROWS;
    const float *from = params.grad_q_sums + m_tile * WARP_ROWS * HEAD_SIZE + lane_id();
    float sum[HEAD_SIZE / 2] = {};
    if (!t.seq.padding && !t.seq.invalid) {
        UNROLL
        for (int i = 0; i < HEAD_SIZE / 2; i++) sum[i] = __ldcs(from + 32 * i);
    }
    const float scale = t.seq.invalid ? NAN : p->product_scale, factors[] = {scale, scale};
    store_sum(sum, factors, rows + own,
              rows_at(&params.common.grads.q, t.seq.sample, t.head, t.seq.q_start + first,
                      t.seq.q_length - first, p->head_size));
}
