// One pass of the attention backward by mma.sync, for Ampere and later. pass.cuh has the maths.
//
// A CTA takes one resident tile, of which each warp has M_TILES m16 tiles. There are no roles: all
// threads load the streamed blocks by cp.async, one step ahead if two stages fit, and meet at a
// barrier in each step. Blocks that a mask hides entirely are skipped. The pass for dQ may
// be split-KV.
//
// Wide float32 rows leave room for only two m16 tiles, so a pair of warps shares each (PAIRED). One
// computes S and the other dP; they trade, and each accumulates half of the gradient's columns.
//
// Of a sliced head, a step loads the resident rows' other slice, and keeps it for the next step.
#include "cuda/attention/backward/sm80_steps.cuh"
#include "cuda/attention/backward/tf32_ties.cuh"
#include "cuda/attention/sm80_shape.h"

constexpr sm80_shape SHAPE = sm80_backward_shape(PASS, MATH, HEAD_SIZE, SCORE_MODS);
enum {
    THREADS = 32 * SHAPE.warps,
    M_TILES = SHAPE.m_tiles,
    TILE_ROWS = SHAPE.tile_rows,
    BLOCK_ROWS = SHAPE.block_rows,
    STAGES = SHAPE.stages,
    SCORES = BLOCK_ROWS / 2,
    PAIRED = SHAPE.paired,
    SUMS = HEAD_SIZE / 2 >> PAIRED, // a thread's accumulators for one m16 tile of a gradient
};

struct Shared {
    Row resident[1 + USES_DS][TILE_ROWS];
    Row streamed[STAGES][2][BLOCK_ROWS];
    m_tile_stats stats[STAGES][BLOCK_ROWS / WARP_ROWS];
    float traded[PAIRED ? SCORES : 1][PAIRED ? THREADS / 2 : 1];
    TileState tile;
};
static_assert(sizeof(Shared) <= SHAPE.smem_bytes && SHAPE.smem_bytes <= SM80_SMEM_LIMIT);
extern __shared__ __align__(128) char dynamic_smem[];
#define smem (*(Shared *)dynamic_smem)

DEVICE int half_of_pair() { return PAIRED ? threadIdx.x / 32 % 2 : 0; }

// The same rows, from the first column that this warp accumulates.
DEVICE Row *warp_columns(Row *rows) { return (Row *)(*rows + 32 * ELEMENT_BYTES * half_of_pair()); }

// The warps of a pair come with S and with dP in s, and each leaves with both.
DEVICE void trade(float *s, float *dp) {
    const int thread = threadIdx.x / 64 * 32 + lane_id();
    UNROLL
    for (int i = 0; i < SCORES && half_of_pair() == 0; i++) smem.traded[i][thread] = s[i];
    __syncthreads();
    UNROLL
    for (int i = 0; i < SCORES && half_of_pair() == 1; i++) {
        dp[i] = s[i];
        s[i] = smem.traded[i][thread];
        smem.traded[i][thread] = dp[i];
    }
    __syncthreads();
    UNROLL
    for (int i = 0; i < SCORES; i++) dp[i] = smem.traded[i][thread];
}

KERNEL(THREADS, 2)(const __grid_constant__ backward_params params) {
    const attention_problem *p = &params.problem;
    const attention_gradients *grads = &params.grads;
    const TileState *t = &smem.tile;
    if (!start_tile(&params, &smem.tile)) return;
    const tile_work &work = t->work;
    const sequence &seq = t->seq;
    const int warp_row = (threadIdx.x / 32 >> PAIRED) * M_TILES * WARP_ROWS;
    const int first_row = work.resident.begin + warp_row;

    const auto load_tile = [&](int column) {
        UNROLL
        for (int i = 0; i <= USES_DS; i++)
            load_resident<THREADS>(&params, t, i, smem.resident[i], column);
    };
    const auto load_step = [&](int stage, Step at, int column) {
        load_block<THREADS>(&params, t, at, smem.streamed[stage], smem.stats[stage], column);
    };

    float dq_or_dk[M_TILES][SUMS] = {}, dv[M_TILES][SUMS] = {};
    RowStats row_stats[M_TILES];
    Step step = first_step<BLOCK_ROWS>(&params, t);
    const int own_column = own_slice() * HEAD_SIZE;
    const int to_other_slice = TAKES_SLICES && is_sliced(p) ? HEAD_SIZE : 0;
    int column = 0; // of the resident rows
    if (step.row < work.streamed.end) {
        load_tile(column);
        load_step(0, step, column);
        UNROLL
        for (int m = 0; m < M_TILES * !OVER_KEYS; m++)
            row_stats[m] =
                load_row_stats(&params, &seq, work.first_head, first_row + WARP_ROWS * m);
    }

    // Mainloop.
    NO_UNROLL
    for (int stage = 0; step.row < work.streamed.end; stage ^= STAGES - 1) {
        const Step next = next_step<BLOCK_ROWS>(&params, t, step);
        await_loads();
        if (STAGES == 2) load_step(stage ^ 1, next, column ^ to_other_slice);
        round_as_forward<THREADS>(p, smem.resident[0], smem.streamed[stage][0]);

        float s[M_TILES][SCORES], dp[M_TILES][SCORES];
        const auto multiply = [&](auto &product, int which, bool adds) {
            Row *own = smem.resident[which] + warp_row, *block = smem.streamed[stage][which];
            const int columns = columns_of(&params, which) - column;
            if (adds)
                add_slice_product<OVER_KEYS>(product, own, block, columns);
            else
                multiply_rows<OVER_KEYS>(product, own, block, columns);
        };
        multiply(s, half_of_pair(), false);
        if (USES_DS && !PAIRED) multiply(dp, USES_DS, false);
        if (to_other_slice) {
            __syncthreads();
            column ^= to_other_slice;
            load_tile(column);
            load_step(stage, step, column);
            await_loads();
            multiply(s, half_of_pair(), true);
            if (USES_DS && !PAIRED) multiply(dp, USES_DS, true);
            if (column != own_column) {
                __syncthreads();
                load_step(stage, step, own_column);
                await_loads();
            }
        }
        if (PAIRED) trade(s[0], dp[0]);
        const range unmasked =
            unmasked_rows<OVER_KEYS>(&seq, first_row, first_row + M_TILES * WARP_ROWS);
        UNROLL
        for (int m = 0; m < M_TILES; m++) {
            const bool mask_start = step.row < unmasked.begin,
                       mask_end = unmasked.end < step.row + BLOCK_ROWS;
            const int row = first_row + WARP_ROWS * m;
            if (OVER_KEYS)
                softmax_backward<SCORES, true, wanted_by(PASS)>(
                    fragment_coord<true>(p, &seq, step.head, step.row, row), params.scale_log2,
                    &smem.stats[stage][0], s[m], dp[m], mask_start, mask_end, t->split_rows);
            else
                softmax_backward<SCORES, false, wanted_by(PASS)>(
                    fragment_coord(p, &seq, step.head, row, step.row), params.scale_log2,
                    row_stats[m], s[m], dp[m], mask_start, mask_end, t->split_rows);
        }
        const int skipped = own_column + 32 * half_of_pair();
        if (MAKES_DV)
            add_weighted_rows(dv, s, warp_columns(smem.streamed[stage][1]),
                              p->v_head_size - skipped);
        if (USES_DS)
            add_weighted_rows(dq_or_dk, dp, warp_columns(smem.streamed[stage][0]),
                              p->head_size - skipped);

        if (STAGES == 1) {
            __syncthreads();
            load_step(0, next, column);
        }
        step = next;
    }

    // Epilogue: the gradients leave through the resident rows.
    UNROLL
    for (int m = 0; m < M_TILES; m++) {
        const auto store = [&](const float *sum, float factor, const view *to, int columns) {
            const float factors[] = {factor, factor};
            Row *rows = smem.resident[0] + warp_row + WARP_ROWS * m;
            write_sum<SUMS>(sum, factors, warp_columns(rows));
            if (PAIRED) __syncthreads();
            const Rows out = rows_of(t, to, OVER_KEYS, t->head,
                                     {first_row + WARP_ROWS * m, work.resident.end}, columns);
            if (half_of_pair() == 0) store_m_tile(rows, from_column(out, own_column));
            if (PAIRED) __syncthreads();
        };
        if (USES_DS)
            store(dq_or_dk[m], seq.invalid ? NAN : p->product_scale,
                  OVER_KEYS ? &grads->k : &grads->q, p->head_size);
        if (MAKES_DV) store(dv[m], p->value_scale, &grads->v, p->v_head_size);
    }
}
