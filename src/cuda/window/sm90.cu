// One pass of window attention by wgmma, warp-specialised and persistent. variants.cmake defines
// PASS. With one side resident and the other streamed, as in sm80.cu:
//
//     S = resident[0] streamed[0]^T    P = exp(scale * S - lse)    O or dV  += P streamed[1]
//     dP = resident[1] streamed[1]^T   dS = P * (dP - delta)       dQ or dK += dS streamed[0]
//
// A tile is up to four neighbouring patches of 8 x 8 tokens, and a block is 8 x 8 too.
//
// - The producer warpgroup sends everything through one pipeline, and so runs ahead across tiles:
//   first a tile's resident patches, then every block that any of them needs, row by row. It loads
//   by cp.async and not TMA, since a tensor map cannot take a grid's pitch from the device.
// - Each consumer warpgroup copies one patch to its operand buffer, and runs the mainloop over its
//   block range. A stage is free once all consumers have released it, so each also waits for and
//   releases the blocks that it skips. There is no ping-pong: consumers meet only at the pipelines.
// - The producer's first warp is also the tile scheduler. It describes BATCH tiles at a time to all
//   warps, through a second pipeline.
//
// Resident patches stay in shared memory. Holding them in registers gains little, and ptxas 13.0
// then reuses those registers inside the loop if all its wgmmas have one shape.
#include "cuda/lib/pipeline.cuh"
#include "cuda/lib/sm90_mma.cuh"

typedef uint32_t Stride;
#include "cuda/window/scores.cuh"

constexpr sm90_window_shape SHAPE = sm90_window_shape_for(PASS, HEAD_SIZE);
enum {
    CONSUMERS = SHAPE.consumers,
    TOKENS = PATCH_WIDTH * PATCH_WIDTH,
    SCORES = TOKENS / 2,
    RESIDENT_OPERANDS = window_resident_operands(PASS),
    RESIDENT_STAGES = (CONSUMERS * RESIDENT_OPERANDS + 1) / 2,
    BATCH = 8, // tiles that are described at once
};

// Two operands side by side: a streamed block's, or resident ones on their way to a consumer.
typedef Matrix<TOKENS, 2 * HEAD_SIZE> Stage;
// A consumer's resident operands. The epilogue stages its results here too.
typedef Matrix<TOKENS, RESIDENT_OPERANDS * HEAD_SIZE> OperandBuffer;
// The forward sums its rounded weights by a GEMM with ones.
typedef Matrix<8, SLAB_COLUMNS> Ones;
typedef char (*Slabs)[TOKENS][SLAB_ROW_BYTES];

// A consumer's patch, and the rectangle of the tile's blocks that it needs.
struct BlockRange {
    Position corner;        // of the patch
    Position start, blocks; // the first block's corner, and the count on each axis; 0 if idle
    int before, after;      // blocks of a head to skip before the first, and after the last
};

struct ScheduledTile : WindowTile {
    Position blocks;
    BlockRange ranges[CONSUMERS];
};

constexpr int STATS = KEYS_RESIDENT ? TOKENS : 2;
constexpr int STAGES =
    (SM90_WINDOW_SMEM_BYTES - CONSUMERS * sizeof(OperandBuffer) -
     2 * BATCH * sizeof(ScheduledTile) - 64 - (PASS == WINDOW_FORWARD ? sizeof(Ones) : 0)) /
    (sizeof(Stage) + STATS * sizeof(query_stats) + sizeof(Pipeline<1>));

struct Shared {
    Stage stages[STAGES];
    OperandBuffer resident[CONSUMERS];
    Ones ones[PASS == WINDOW_FORWARD];
    query_stats stats[STAGES][STATS];
    Pipeline<STAGES> pipeline;
    Pipeline<2> batch_pipeline;
    ScheduledTile batches[2][BATCH];
    TileScheduler scheduler;
};
static_assert(sizeof(Shared) <= SM90_WINDOW_SMEM_BYTES && BATCH * CONSUMERS <= 32);
extern __shared__ __align__(1024) char dynamic_smem[];
#define smem (*(Shared *)dynamic_smem)

DEVICE Slabs half_of(Slabs pair, int which) {
    return (Slabs)(pair[which * HEAD_SIZE / SLAB_COLUMNS][0] +
                   which * HEAD_SIZE % SLAB_COLUMNS * 2);
}

DEVICE char *vector_at(Slabs matrix, int token, int vector) {
    return matrix[vector / 8][token] + (vector % 8 ^ token % 8) * 16;
}

// lib/pipeline.cuh finds a stage by dividing a counter. A block here is only some 200 instructions,
// so the stage and its phase are carried along instead.
struct PipelineState {
    unsigned stage, phase;
};

DEVICE void advance(PipelineState *state) {
    if (++state->stage == STAGES) *state = {0, state->phase ^ 1};
}

DEVICE void consumer_wait(const PipelineState *state) {
    mbarrier_wait(&smem.pipeline.full[state->stage], state->phase);
}

// An arrival orders only its own thread's loads, so in both pipelines every lane arrives.
DEVICE void consumer_release(PipelineState *state) {
    mbarrier_arrive(&smem.pipeline.empty[state->stage]);
    advance(state);
}

DEVICE void producer_acquire(const PipelineState *state) {
    mbarrier_wait_watched(&smem.pipeline.empty[state->stage], state->phase ^ 1);
}

DEVICE void producer_commit(PipelineState *state) {
    cp_async_mbarrier_arrive(&smem.pipeline.full[state->stage]);
    advance(state);
}

// ---- The tile scheduler ----

DEVICE int blocks_before(const WindowTile &t, int axis, int position) {
    return ceil_div(position - t.block_origin[axis], PATCH_WIDTH);
}

DEVICE void find_block_range(const window_params *params, ScheduledTile *t, unsigned consumer) {
    const int down = t->across == 1   ? consumer
                     : t->across == 2 ? consumer / 2
                                      : consumer >= t->across;
    const int place[] = {down, (int)consumer - down * t->across};
    int corner[GRID_AXES], all[GRID_AXES], first[GRID_AXES], end[GRID_AXES];
    bool idle = false;
    UNROLL
    for (int axis = 0; axis < GRID_AXES; axis++) {
        const int resident = corner[axis] = t->resident[axis].begin + PATCH_WIDTH * place[axis];
        all[axis] = blocks_before(*t, axis, t->streamed[axis].end);
        first[axis] =
            blocks_before(*t, axis, streamed_on(params, *t, axis, resident).begin + 1) - 1;
        end[axis] =
            blocks_before(*t, axis, streamed_on(params, *t, axis, resident + PATCH_WIDTH - 1).end);
        idle |= resident >= t->resident[axis].end;
    }
    t->blocks = {all[AXIS_Y], all[AXIS_X]};
    t->ranges[consumer] = {{corner[AXIS_Y], corner[AXIS_X]},
                           {t->block_origin[AXIS_Y] + PATCH_WIDTH * first[AXIS_Y],
                            t->block_origin[AXIS_X] + PATCH_WIDTH * first[AXIS_X]},
                           {idle ? 0 : end[AXIS_Y] - first[AXIS_Y], end[AXIS_X] - first[AXIS_X]},
                           first[AXIS_Y] * all[AXIS_X] + first[AXIS_X],
                           (all[AXIS_Y] - end[AXIS_Y] + 1) * all[AXIS_X] - end[AXIS_X]};
}

// Calls visit(tile) for each of the CTA's tiles. One warp, the scheduler, describes them for all.
template <typename Visit>
DEVICE void for_each_tile(const window_params *params, bool is_scheduler, Visit visit) {
    NO_UNROLL
    for (unsigned i = 0;; i++) {
        const unsigned batch = i / BATCH;
        if (is_scheduler && i % BATCH == 0) {
            uint64_t *full = producer_acquire(&smem.batch_pipeline, batch);
            describe_tiles<CONSUMERS, PATCH_WIDTH>(&params->problem, &smem.scheduler,
                                                   smem.batches[batch % 2]);
            __syncwarp();
            ScheduledTile *t = &smem.batches[batch % 2][lane_id() % BATCH];
            if (lane_id() < BATCH * CONSUMERS && t->kind == WindowTile::VALID)
                find_block_range(params, t, lane_id() / BATCH);
            mbarrier_arrive(full);
        }
        consumer_wait(&smem.batch_pipeline, batch);
        const ScheduledTile &t = smem.batches[batch % 2][i % BATCH];
        const int kind = uniform(t.kind);
        if (kind == WindowTile::END) return;
        if (kind == WindowTile::VALID) visit(t);
        if (i % BATCH == BATCH - 1) consumer_release_by_lane(&smem.batch_pipeline, batch);
    }
}

// ---- The producer ----

DEVICE void load_patch(Stage &to, int half, HeadView head, TokenCoord first) {
    for_each_patch_vector<TOKENS, 128, ROW_VECTORS>(
        head, first, [&](int token, int vector, char *at, bool exists) {
            const int column = half * ROW_VECTORS + vector;
            cp_async(vector_at(to + column / 8, thread_token<128>(), column % 8 + thread_vector()) +
                         token * SLAB_ROW_BYTES,
                     at, exists);
        });
}

// Prefetches to the L2 what find_stats will read and the pipeline does not carry: O and the lse.
DEVICE void prefetch_stats(const window_params *params, const WindowTile &t, Position corner) {
    const attention_problem *p = &params->problem.attention;
    const TokenCoord coord = token_coord(t, t.resident, corner, threadIdx.x % TOKENS);
    const auto prefetch = [&](const view *v, int column) {
        prefetch_to_l2(view_at(v, t.sample, t.head, coord.token, column));
    };
    if (!exists(coord)) return;
    prefetch(&p->out, threadIdx.x % 128 < TOKENS ? 0 : p->v_head_size - 1);
    prefetch(&p->lse, 0);
}

DEVICE void load_resident(const window_params *params, const ScheduledTile &t,
                          PipelineState *state) {
    const TokenCoord origin = token_coord(t, t.resident, {0, 0}, thread_token<128>());
    HeadView heads[RESIDENT_OPERANDS];
    UNROLL
    for (int i = 0; i < RESIDENT_OPERANDS; i++)
        heads[i] =
            head_view(operand_of(params, KEYS_RESIDENT, i), t, t.head, columns_of(params, i));
    NO_UNROLL
    for (int stage = 0; stage < RESIDENT_STAGES; stage++) {
        producer_acquire(state);
        UNROLL
        for (int half = 0; half < 2; half++) {
            const int consumer = (2 * stage + half) / RESIDENT_OPERANDS;
            if (consumer < CONSUMERS)
                load_patch(
                    smem.stages[state->stage], half, heads[half % RESIDENT_OPERANDS],
                    moved_by(origin, t.ranges[consumer].corner.y, t.ranges[consumer].corner.x));
        }
        producer_commit(state);
        if (PASS == WINDOW_Q) prefetch_stats(params, t, t.ranges[stage].corner);
    }
}

DEVICE void load_streamed(const window_params *params, const ScheduledTile &t, int head,
                          PipelineState *state) {
    const Position blocks = t.blocks;
    const query_stats *stats = stats_of(params, t, head);
    TokenCoord coord = token_coord(t, t.streamed, {t.block_origin[AXIS_Y], t.block_origin[AXIS_X]},
                                   thread_token<128>());
    HeadView heads[2];
    UNROLL
    for (int i = 0; i < 2; i++)
        heads[i] = head_view(operand_of(params, !KEYS_RESIDENT, i), t, head, columns_of(params, i));
    NO_UNROLL
    for (int rows = blocks.y; rows > 0; rows--) {
        NO_UNROLL
        for (int left = blocks.x; left > 0; left--) {
            producer_acquire(state);
            UNROLL
            for (int i = 0; i < 2; i++) load_patch(smem.stages[state->stage], i, heads[i], coord);
            load_stats<TOKENS, 128>(smem.stats[state->stage], stats, coord);
            producer_commit(state);
            coord = moved_by(coord, 0, PATCH_WIDTH);
        }
        coord = moved_by(coord, PATCH_WIDTH, -PATCH_WIDTH * blocks.x);
    }
}

// ---- The consumers ----

struct Accumulators {
    float ds[HEAD_SIZE / 2], pv[HEAD_SIZE / 2]; // dQ or dK, and O or dV
    WindowSoftmax softmax;
    MTileStats stats;
};

DEVICE void skip_stages(int stages, PipelineState *state) {
    NO_UNROLL
    for (; stages > 0; stages--) {
        consumer_wait(state);
        consumer_release(state);
    }
}

// Each warp moves its rows from the pipeline to the consumer's operand buffer.
DEVICE void take_resident(unsigned consumer, int row, PipelineState *state) {
    const int stage = consumer * RESIDENT_OPERANDS / 2;
    skip_stages(stage, state);
    consumer_wait(state);
    uint32_t fragments[RESIDENT_OPERANDS * STEPS][4];
    UNROLL
    for (int i = 0; i < RESIDENT_OPERANDS * STEPS; i++)
        ldmatrix_x4(fragments[i], lane_fragment(smem.stages[state->stage], row,
                                                consumer * RESIDENT_OPERANDS % 2 * STEPS + i));
    UNROLL
    for (int i = 0; i < RESIDENT_OPERANDS * STEPS; i++)
        stmatrix_x4(lane_fragment(smem.resident[consumer], row, i), fragments[i]);
    consumer_release(state);
    fence_proxy_async();
    skip_stages(RESIDENT_STAGES - 1 - stage, state);
    bar_sync(1 + consumer, 128);
}

DEVICE void issue_products(float *d, int consumer, int stage, int which) {
    issue_row_products<TOKENS, HEAD_SIZE>(
        d, operand<ALONG_COLUMNS>(half_of(smem.resident[consumer], which)),
        operand<ALONG_COLUMNS>(half_of(smem.stages[stage], which)));
}

DEVICE void issue_sum(float *sum, uint32_t *weights, int stage, int which) {
    pin<SCORES / 2>(weights);
    pin<HEAD_SIZE / 2>(sum);
    wgmma_fence();
    issue_weighted_rows<TOKENS, HEAD_SIZE>(sum, weights, half_of(smem.stages[stage], which), true);
    wgmma_commit();
}

DEVICE void issue_rounded_sums(float *sums, const uint32_t *weights) {
    const uint32_t ones = step_of<ALONG_COLUMNS>(operand<ALONG_COLUMNS>(*(Ones *)smem.ones), 0);
    UNROLL
    for (int i = 0; i < TOKENS / 16; i++)
        wgmma<8, ALONG_COLUMNS>(sums, weights + 4 * i, ones, i > 0);
    wgmma_commit();
}

DEVICE void pack_visible(uint32_t *packed, const float *x, FragmentMask mask) {
    UNROLL
    for (int i = 0; i < SCORES; i += 2)
        packed[i / 2] = mask.rows >> i & 1 ? pack_halves(x[i], x[i + 1]) : 0;
}

// One iteration of the mainloop. A backward calls shift(scores) before it exponentiates them.
template <typename Shift>
DEVICE void compute_block(const window_params *params, Accumulators *acc, int consumer, int stage,
                          FragmentMask mask, Shift shift) {
    float s[SCORES], dp[SCORES];
    uint32_t weights[SCORES / 2], grads[SCORES / 2];
    issue_products(s, consumer, stage, 0);
    if (HAS_DS_GEMM) issue_products(dp, consumer, stage, 1);
    wgmma_wait<HAS_DS_GEMM>();
    pin<SCORES>(s);
    if (PASS == WINDOW_FORWARD) {
        online_softmax<SCORES>(params, &acc->softmax, s, mask, acc->pv,
                               [&](int i, float2 pair, bool visible) {
                                   weights[i / 2] = visible ? pack_halves(pair.x, pair.y) : 0;
                               });
    } else {
        shift(s);
        recompute_weights<SCORES>(params, acc->stats, smem.stats[stage], s, mask);
        wgmma_wait<0>();
        pin<SCORES>(dp);
        differentiate_weights<SCORES>(acc->stats, smem.stats[stage], s, dp);
        pack_visible(grads, dp, mask);
        issue_sum(acc->ds, grads, stage, 0);
        if (HAS_PV_GEMM) pack_visible(weights, s, mask);
    }
    float sums[4];
    if (PASS == WINDOW_FORWARD) forget<4>(sums);
    if (HAS_PV_GEMM) issue_sum(acc->pv, weights, stage, 1);
    if (PASS == WINDOW_FORWARD) issue_rounded_sums(sums, weights);
    wgmma_wait<0>();
    if (PASS == WINDOW_FORWARD) {
        pin<4>(sums);
        add_rounded_sums(&acc->softmax, sums);
    }
    if (HAS_DS_GEMM) pin<HEAD_SIZE / 2>(acc->ds);
    if (HAS_PV_GEMM) pin<HEAD_SIZE / 2>(acc->pv);
}

// The epilogue's store, a slab at a time through the warp's rows of the operand buffer.
DEVICE void store_result(const window_params *params, const WindowTile &t, int which,
                         const float *sum, const float *factor, Slabs buffer, int row,
                         Position m_tile) {
    constexpr int SLAB_STEPS = min_int(STEPS, 4);
    HeadView head = head_view(result_of(params, which), t, t.head, columns_of(params, which));
    const TokenCoord first = token_coord(t, t.resident, m_tile, thread_token<32>());
    UNROLL
    for (int step = 0; step < STEPS; step += SLAB_STEPS) {
        UNROLL
        for (int i = 0; i < SLAB_STEPS; i++)
            write_fragment(lane_fragment(buffer, row, i), sum + 8 * (step + i), factor);
        __syncwarp();
        for_each_patch_vector<WARP_ROWS, 32, TOKEN_LANES>(
            head, first, [&](int token, int, char *at, bool exists) {
                const char *from = vector_at(buffer, thread_token<32>() + token, thread_vector());
                store_streaming_if(exists, at, *(const uint4 *)(from + row * SLAB_ROW_BYTES));
            });
        __syncwarp();
        head.first += SLAB_ROW_BYTES;
        head.columns -= SLAB_COLUMNS;
    }
}

DEVICE void compute_tile(const window_params *params, const ScheduledTile &t, unsigned warp,
                         bool has_row_max, PipelineState *state) {
    const int consumer = warp / 4, row = warp % 4 * WARP_ROWS;
    const BlockRange &needed = t.ranges[consumer];
    const Position blocks = {uniform(needed.blocks.y), uniform(needed.blocks.x)};
    if (blocks.y == 0)
        return skip_stages(
            uniform(RESIDENT_STAGES + streamed_heads(params) * t.blocks.y * t.blocks.x), state);
    const auto m_tile = [&]() -> Position {
        return {needed.corner.y + row / PATCH_WIDTH, needed.corner.x};
    };

    Accumulators acc;
    if (PASS == WINDOW_Q) acc.stats = find_stats(params, t, m_tile());
    MaskBounds bounds = mask_bounds(params, t, m_tile(), needed.start);
    take_resident(consumer, row, state);
    UNROLL
    for (int i = 0; i < HEAD_SIZE / 2; i++) acc.ds[i] = acc.pv[i] = 0;
    int skipped = uniform(needed.before);
    const int gap = uniform(t.blocks.x) - blocks.x;
    NO_UNROLL
    for (int heads = streamed_heads(params); heads > 0; heads--) {
        NO_UNROLL
        for (int y = 0; y < blocks.y; y++, skipped = gap, bounds.y += PATCH_WIDTH) {
            skip_stages(skipped, state);
            NO_UNROLL
            for (int x = 0; x < PATCH_WIDTH * blocks.x; x += PATCH_WIDTH) {
                consumer_wait(state);
                compute_block(params, &acc, consumer, state->stage, mask_at(bounds, 0, x),
                              [&](float *s) {
                                  if (__builtin_expect(!has_row_max, 1)) return;
                                  subtract_row_max<SCORES>(
                                      params, t, streamed_heads(params) - heads, m_tile(),
                                      {needed.start.y + PATCH_WIDTH * y, needed.start.x + x}, s);
                              });
                consumer_release(state);
            }
        }
        skipped = uniform(needed.after + needed.before);
        bounds.y -= PATCH_WIDTH * blocks.y;
    }

    const float scale = params->problem.attention.scale, scales[] = {scale, scale};
    float norm[] = {1, 1};
    if (PASS == WINDOW_FORWARD) finish_softmax(params, t, m_tile(), acc.softmax, norm);
    if (HAS_DS_GEMM)
        store_result(params, t, 0, acc.ds, scales, smem.resident[consumer], row, m_tile());
    if (HAS_PV_GEMM)
        store_result(params, t, 1, acc.pv, norm, smem.resident[consumer], row, m_tile());
    skip_stages(uniform(needed.after), state);
}

KERNEL(128 * (CONSUMERS + 1), 1)(const __grid_constant__ window_params params) {
    const int warp = uniform(threadIdx.x / 32);
    if (threadIdx.x == 0) {
        init_pipeline(&smem.pipeline, 128, 128 * CONSUMERS);
        init_pipeline(&smem.batch_pipeline, 32, 128 * (CONSUMERS + 1));
        smem.scheduler = start_scheduler();
    }
    if (PASS == WINDOW_FORWARD && threadIdx.x < sizeof(Ones) / 4) {
        ((uint32_t *)smem.ones)[threadIdx.x] = pack_halves(1, 1);
        fence_proxy_async();
    }
    __syncthreads();
    if (PASS == WINDOW_Q) pdl_launch_dependents();
    if (PASS != WINDOW_FORWARD) pdl_wait();
    PipelineState state = {};
    if (warp >= 4 * CONSUMERS) {
        setmaxnreg_dec<SHAPE.producer_registers>();
        for_each_tile(&params, warp == 4 * CONSUMERS, [&](const ScheduledTile &t) {
            load_resident(&params, t, &state);
            NO_UNROLL
            for (int i = 0; i < streamed_heads(&params); i++)
                load_streamed(&params, t, t.streamed_head + i, &state);
        });
        cp_async_wait_all();
    } else {
        setmaxnreg_inc<SHAPE.registers>();
        const bool has_row_max =
            PASS != WINDOW_FORWARD && has_split_rows(&params.problem.attention);
        for_each_tile(&params, false, [&](const ScheduledTile &t) {
            compute_tile(&params, t, warp, has_row_max, &state);
        });
        fill_padding(&params, warp, 4 * CONSUMERS);
    }
}
