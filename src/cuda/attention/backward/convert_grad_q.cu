// Scales and rounds dq_accum into grad_q, after a fused backward that did not finish dQ itself.
// Each warp takes what one consumer warp wrote, and puts it in row order through shared memory.
#include "cuda/attention/backward/fused.h"
#include "cuda/lib/sm90_mma.cuh"

enum { M_TILES = PREPARE_ROWS / WARP_ROWS, BLOCK_ROWS = fused_block_rows(HEAD_SIZE) };

KERNEL(convert_threads(HEAD_SIZE), 4)(const __grid_constant__ convert_params params) {
    __shared__ __align__(1024) Matrix<PREPARE_ROWS, HEAD_SIZE> rows;
    const attention_problem *p = &params.common.problem;
    const tile_scheduler *scheduler = &params.common.scheduler;
    tile t;
    pdl_launch_and_wait();
    // Tiles go in reverse, to start with the sums that are still in the L2.
    if (!find_tile(p, scheduler, scheduler->tile_count - 1 - blockIdx.x, &t)) return;
    const int slab = threadIdx.x / 32 / M_TILES, warp_row = threadIdx.x / 32 % M_TILES * WARP_ROWS;
    const int first = tile_rows(scheduler, &t).begin + warp_row, block_start = first & -BLOCK_ROWS;
    if (first >= t.seq.q_length ||
        is_empty(keys_seen_by_any(&t.seq, block_start, block_start + BLOCK_ROWS)))
        return;

    const int64_t m_tile = first_m_tile(p, &t.seq, t.head, 0);
    const m_tile_accum *accum = params.accum.m_tiles + (size_t)slab * params.accum.slab_m_tiles +
                                m_tile + first / WARP_ROWS;
    // A prepared mask may hide the block from every tile.
    const bool hidden =
        has_prepared_mask(p) && !params.accum.counts[m_tile + block_start / WARP_ROWS];
    float4 x[8];
    UNROLL
    for (int i = 0; i < 8; i++) x[i] = __ldcs((const float4 *)accum->x[i][lane_id()]);
    UNROLL
    for (int i = 0; i < 8 && hidden; i++) x[i] = {};
    const float scale[] = {p->product_scale, p->product_scale};
    UNROLL
    for (int i = 0; i < 4; i++)
        write_fragment(lane_fragment(&rows[slab], warp_row, i), &x[2 * i].x, scale);
    __syncwarp();
    UNROLL
    for (int i = 0; i < 4; i++) {
        const int row = 4 * i + lane_id() / 8, vector = lane_id() % 8,
                  column = slab * SLAB_COLUMNS + 8 * vector;
        char *to = view_at(&params.common.grads.q, t.seq.sample, t.head,
                           t.seq.q_start + first + row, column);
        if (first + row < t.seq.q_length && column < p->head_size)
            *(uint4 *)to = *(const uint4 *)&rows[slab][warp_row + row][(vector ^ row % 8) * 16];
    }
}
