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
#include "cuda/attention/backward/pass.cuh"
#include "cuda/attention/backward/tf32_ties.cuh"
#include "cuda/attention/sm80_shape.h"
#include "cuda/attention/split_kv.cuh"
#include "cuda/lib/block_iterator.cuh"
#include "cuda/lib/sm80_mma.cuh"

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
    sequence seq;
    tile_work work;
    int head;        // of the gradients
    bool split_rows; // has_split_rows
};
static_assert(sizeof(Shared) <= SHAPE.smem_bytes && SHAPE.smem_bytes <= SM80_SMEM_LIMIT);
extern __shared__ __align__(128) char dynamic_smem[];
#define smem (*(Shared *)dynamic_smem)

DEVICE void describe_tile(const backward_params *params) {
    tile t;
    smem.work.resident = {};
    if (!find_tile(&params->problem, &params->scheduler, blockIdx.x, &t)) return;
    if (!OVER_KEYS) t.seq.keys = own_keys(&t.seq);
    smem.work = work_of_tile(params, &t, OVER_KEYS);
    smem.seq = OVER_KEYS ? narrowed(t.seq, smem.work.resident) : t.seq;
    smem.head = OVER_KEYS ? t.head : head_of_split(t.head);
}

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
    if (threadIdx.x == 0) describe_tile(&params);
    if (threadIdx.x / 32 == 1) {
        const bool split_rows = has_split_rows(p);
        if (lane_id() == 0) smem.split_rows = split_rows;
    }
    __syncthreads();
    const tile_work &work = smem.work;
    const sequence &seq = smem.seq;
    if (is_empty(work.resident)) return;
    const int warp_row = (threadIdx.x / 32 >> PAIRED) * M_TILES * WARP_ROWS;
    const int first_row = work.resident.begin + warp_row;

    const auto rows_of = [&](const view *v, bool keys, int head, int row, int end, int columns) {
        return rows_at(v, seq.sample, head, (keys ? seq.k_start : seq.q_start) + row, end - row,
                       columns);
    };
    const auto load_pair = [&](auto &first, auto &second, bool both, bool keys, Step at, int end,
                               int column) {
        const auto load = [&](auto &to, const view *v, int columns) {
            const Rows rows = rows_of(v, keys, keys ? work.kv_head : at.head, at.row, end, columns);
            load_rows<THREADS>(to, from_column(rows, column));
        };
        load(first, keys ? &p->k : &p->q, p->head_size);
        if (both) load(second, keys ? &p->v : &grads->out, p->v_head_size);
    };
    const auto load_resident = [&](int column) {
        load_pair(smem.resident[0], smem.resident[USES_DS], USES_DS, OVER_KEYS,
                  {work.resident.begin, work.first_head}, work.resident.end, column);
    };
    const auto load_block = [&](int stage, Step at, int column) {
        if (at.row >= work.streamed.end) return;
        load_pair(smem.streamed[stage][0], smem.streamed[stage][1], true, !OVER_KEYS, at,
                  work.streamed.end, column);
        if (OVER_KEYS && threadIdx.x < sizeof smem.stats[0] / sizeof(uint4))
            cp_async((uint4 *)smem.stats[stage] + threadIdx.x,
                     (const uint4 *)(stats_of(&params, &seq, at.head) + at.row / WARP_ROWS) +
                         threadIdx.x,
                     true);
    };
    const auto after = [&](Step at) -> Step {
        if (OVER_KEYS && at.head + 1 < work.first_head + params.heads_per_split)
            return {at.row, at.head + 1};
        return {at.row + BLOCK_ROWS, work.first_head};
    };
    const auto skip_masked = [&](Step at) -> Step {
        if (has_prepared_mask(p)) // the tile's heads share a plane
            return {next_live_row(p, &seq, at.head, OVER_KEYS ? BY_KEY : BY_QUERY,
                                  work.resident.begin, at.row, work.streamed.end),
                    at.head};
        for (; at.row < work.streamed.end; at = after(at)) {
            const range block = {at.row, min_int(at.row + BLOCK_ROWS, work.streamed.end)};
            if (!mask_hides(p, &seq, at.head, OVER_KEYS ? block : work.resident,
                            OVER_KEYS ? work.resident : block))
                break;
        }
        return at;
    };

    float dq_or_dk[M_TILES][SUMS] = {}, dv[M_TILES][SUMS] = {};
    RowStats row_stats[M_TILES];
    Step step = skip_masked({work.streamed.begin, work.first_head});
    const int own_column = own_slice() * HEAD_SIZE;
    const int to_other_slice = TAKES_SLICES && is_sliced(p) ? HEAD_SIZE : 0;
    int column = 0; // of the resident rows
    if (step.row < work.streamed.end) {
        load_resident(column);
        load_block(0, step, column);
        UNROLL
        for (int m = 0; m < M_TILES * !OVER_KEYS; m++)
            row_stats[m] =
                load_row_stats(&params, &seq, work.first_head, first_row + WARP_ROWS * m);
    }

    // Mainloop.
    NO_UNROLL
    for (int stage = 0; step.row < work.streamed.end; stage ^= STAGES - 1) {
        const Step next = skip_masked(after(step));
        await_loads();
        if (STAGES == 2) load_block(stage ^ 1, next, column ^ to_other_slice);
        round_as_forward<THREADS>(p, smem.resident[0], smem.streamed[stage][0]);

        float s[M_TILES][SCORES], dp[M_TILES][SCORES];
        const auto multiply = [&](auto &product, int which, bool adds) {
            Row *own = smem.resident[which] + warp_row, *block = smem.streamed[stage][which];
            const int columns = (which ? p->v_head_size : p->head_size) - column;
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
            load_resident(column);
            load_block(stage, step, column);
            await_loads();
            multiply(s, half_of_pair(), true);
            if (USES_DS && !PAIRED) multiply(dp, USES_DS, true);
            if (column != own_column) {
                __syncthreads();
                load_block(stage, step, own_column);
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
                    &smem.stats[stage][0], s[m], dp[m], mask_start, mask_end, smem.split_rows);
            else
                softmax_backward<SCORES, false, wanted_by(PASS)>(
                    fragment_coord(p, &seq, step.head, row, step.row), params.scale_log2,
                    row_stats[m], s[m], dp[m], mask_start, mask_end, smem.split_rows);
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
            load_block(0, next, column);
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
            const Rows out = rows_of(to, OVER_KEYS, smem.head, first_row + WARP_ROWS * m,
                                     work.resident.end, columns);
            if (half_of_pair() == 0) store_m_tile(rows, from_column(out, own_column));
            if (PAIRED) __syncthreads();
        };
        if (USES_DS)
            store(dq_or_dk[m], seq.invalid ? NAN : p->product_scale,
                  OVER_KEYS ? &grads->k : &grads->q, p->head_size);
        if (MAKES_DV) store(dv[m], p->value_scale, &grads->v, p->v_head_size);
    }
}
