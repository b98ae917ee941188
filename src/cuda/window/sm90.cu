// One pass of window attention by wgmma; the including file defines PASS. The maths is that of
// sm80/window.cuh.
//
// A tile is a row of 8 x 8 patches, one for each computing warpgroup. One more warpgroup sends
// everything through one ring, and so runs ahead across tiles: first the tile's own patches, then
// the 8 x 8 blocks that any of them meets, row by row. A warpgroup lets pass those that it does not
// meet. The loads are cp.async, since a tensor map cannot take a grid's pitch from the device.
//
// Own patches stay in shared memory. Holding them in registers gains little, and ptxas 13.0 then
// reuses those registers inside the loop if all its wgmmas have one shape.
#include "cuda/lib/pipeline.cuh"
#include "cuda/lib/sm90_mma.cuh"

typedef uint32_t Stride;
#include "cuda/window/scores.cuh"

constexpr sm90_window_shape SHAPE = sm90_window_shape_for(PASS, HEAD_SIZE);
enum {
    GROUPS = SHAPE.groups,
    TOKENS = PATCH_WIDTH * PATCH_WIDTH,
    SCORES = TOKENS / 2,
    PRODUCTS = window_products(PASS),
    OWN_SLOTS = (GROUPS * PRODUCTS + 1) / 2,
    BATCH = 8, // tiles that are described at once
};

typedef Matrix<TOKENS, 2 * HEAD_SIZE> Pair;        // side by side
typedef Matrix<TOKENS, PRODUCTS * HEAD_SIZE> Desk; // a warpgroup's own; results leave through it
typedef Matrix<8, SLAB_COLUMNS>
    Ones; // the forward sums its rounded weights by a product with these
typedef char (*Slabs)[TOKENS][SLAB_ROW_BYTES];

// A warpgroup's part of a tile.
struct Share {
    Position corner;        // of its patch
    Position start, blocks; // the corner of the first block that it meets, and how many; 0 if idle
    int before, after;      // a head's blocks before its first, and after its last
};

struct Plan : Tile {
    Position blocks;
    Share shares[GROUPS];
};

constexpr int STATS = OVER_KEYS ? TOKENS : 2;
constexpr int SLOTS = (SM90_WINDOW_SMEM_BYTES - GROUPS * sizeof(Desk) - 2 * BATCH * sizeof(Plan) -
                       64 - (PASS == WINDOW_FORWARD ? sizeof(Ones) : 0)) /
                      (sizeof(Pair) + STATS * sizeof(query_stats) + sizeof(Pipeline<1>));

struct Shared {
    Pair slots[SLOTS];
    Desk desks[GROUPS];
    Ones ones[PASS == WINDOW_FORWARD];
    query_stats stats[SLOTS][STATS];
    Pipeline<SLOTS> ring;
    Pipeline<2> batch_pipeline;
    Plan batches[2][BATCH];
    Cursor cursor;
};
static_assert(sizeof(Shared) <= SM90_WINDOW_SMEM_BYTES && BATCH * GROUPS <= 32);
extern __shared__ __align__(1024) char dynamic_smem[];
#define smem (*(Shared *)dynamic_smem)

DEVICE Slabs half_of(Slabs pair, int which) {
    return (Slabs)(pair[which * HEAD_SIZE / SLAB_COLUMNS][0] +
                   which * HEAD_SIZE % SLAB_COLUMNS * 2);
}

DEVICE char *vector_at(Slabs matrix, int token, int vector) {
    return matrix[vector / 8][token] + (vector % 8 ^ token % 8) * 16;
}

// A place in the ring. It advances without a division, since a block is only some 200 instructions.
struct Turn {
    unsigned slot, lap;
};

DEVICE void advance(Turn *n) {
    if (++n->slot == SLOTS) *n = {0, n->lap ^ 1};
}

DEVICE void await_slot(const Turn *n) { mbarrier_wait(&smem.ring.full[n->slot], n->lap); }

// An arrival orders only its own thread's loads, so in both rings every lane arrives.
DEVICE void release_slot(Turn *n) {
    mbarrier_arrive(&smem.ring.empty[n->slot]);
    advance(n);
}

DEVICE void claim_slot(const Turn *n) {
    mbarrier_wait_watched(&smem.ring.empty[n->slot], n->lap ^ 1);
}

// The thread arrives once its copies so far have landed.
DEVICE void announce_slot(Turn *n) {
    const uint32_t full = smem_address(&smem.ring.full[n->slot]);
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(full) : "memory");
    advance(n);
}

// ---- Planning ----

DEVICE int blocks_before(const Tile &t, int axis, int position) {
    return parts_of(position - t.corner[axis], PATCH_WIDTH);
}

DEVICE void plan_share(const window_params *params, Plan *t, unsigned group) {
    const int down = t->across == 1 ? group : t->across == 2 ? group / 2 : group >= t->across;
    const int place[] = {down, (int)group - down * t->across};
    int corner[GRID_AXES], all[GRID_AXES], first[GRID_AXES], end[GRID_AXES];
    bool idle = false;
    UNROLL
    for (int axis = 0; axis < GRID_AXES; axis++) {
        const int own = corner[axis] = t->own[axis].begin + PATCH_WIDTH * place[axis];
        all[axis] = blocks_before(*t, axis, t->met[axis].end);
        first[axis] = blocks_before(*t, axis, met_on(params, *t, axis, own).begin + 1) - 1;
        end[axis] = blocks_before(*t, axis, met_on(params, *t, axis, own + PATCH_WIDTH - 1).end);
        idle |= own >= t->own[axis].end;
    }
    t->blocks = {all[AXIS_Y], all[AXIS_X]};
    t->shares[group] = {{corner[AXIS_Y], corner[AXIS_X]},
                        {t->corner[AXIS_Y] + PATCH_WIDTH * first[AXIS_Y],
                         t->corner[AXIS_X] + PATCH_WIDTH * first[AXIS_X]},
                        {idle ? 0 : end[AXIS_Y] - first[AXIS_Y], end[AXIS_X] - first[AXIS_X]},
                        first[AXIS_Y] * all[AXIS_X] + first[AXIS_X],
                        (all[AXIS_Y] - end[AXIS_Y] + 1) * all[AXIS_X] - end[AXIS_X]};
}

// Calls work(tile) for each of the CTA's tiles. The `planner` warp describes them for all.
template <typename Work>
DEVICE void for_each_tile(const window_params *params, bool planner, Work work) {
    NO_UNROLL
    for (unsigned i = 0;; i++) {
        const unsigned batch = i / BATCH;
        if (planner && i % BATCH == 0) {
            uint64_t *full = producer_acquire(&smem.batch_pipeline, batch);
            describe_tiles<GROUPS, PATCH_WIDTH>(&params->problem, &smem.cursor,
                                                smem.batches[batch % 2]);
            __syncwarp();
            Plan *t = &smem.batches[batch % 2][lane_id() % BATCH];
            if (lane_id() < BATCH * GROUPS && t->kind == Tile::REAL)
                plan_share(params, t, lane_id() / BATCH);
            mbarrier_arrive(full);
        }
        consumer_wait(&smem.batch_pipeline, batch);
        const Plan &t = smem.batches[batch % 2][i % BATCH];
        const int kind = uniform(t.kind);
        if (kind == Tile::END) return;
        if (kind == Tile::REAL) work(t);
        if (i % BATCH == BATCH - 1) consumer_release_by_lane(&smem.batch_pipeline, batch);
    }
}

// ---- The loading warpgroup ----

DEVICE void load_patch(Pair &to, int half, Head head, Spot first) {
    for_each_patch_vector<TOKENS, 128, ROW_VECTORS>(
        head, first, [&](int token, int vector, char *at, bool exists) {
            const int column = half * ROW_VECTORS + vector;
            cp_async(vector_at(to + column / 8, thread_token<128>(), column % 8 + thread_vector()) +
                         token * SLAB_ROW_BYTES,
                     at, exists);
        });
}

// Brings what find_stats will read, and the ring does not carry, as far as the L2.
DEVICE void prefetch_stats(const window_params *params, const Tile &t, Position corner) {
    const attention_problem *p = &params->problem.attention;
    const Spot spot = spot_at(t, t.own, corner, threadIdx.x % TOKENS);
    const auto prefetch = [&](const view *v, int column) {
        asm volatile(
            "prefetch.global.L2 [%0];" ::"l"(view_at(v, t.sample, t.head, spot.token, column)));
    };
    if (!exists(spot)) return;
    prefetch(&p->out, threadIdx.x % 128 < TOKENS ? 0 : p->v_head_size - 1);
    prefetch(&p->lse, 0);
}

DEVICE void load_own(const window_params *params, const Plan &t, Turn *n) {
    const Spot origin = spot_at(t, t.own, {0, 0}, thread_token<128>());
    Head heads[PRODUCTS];
    UNROLL
    for (int i = 0; i < PRODUCTS; i++)
        heads[i] = head_of(pair_of(params, OVER_KEYS, i), t, t.head, columns_of(params, i));
    NO_UNROLL
    for (int slot = 0; slot < OWN_SLOTS; slot++) {
        claim_slot(n);
        UNROLL
        for (int half = 0; half < 2; half++) {
            const int group = (2 * slot + half) / PRODUCTS;
            if (group < GROUPS)
                load_patch(smem.slots[n->slot], half, heads[half % PRODUCTS],
                           moved(origin, t.shares[group].corner.y, t.shares[group].corner.x));
        }
        announce_slot(n);
        if (PASS == WINDOW_Q) prefetch_stats(params, t, t.shares[slot].corner);
    }
}

DEVICE void load_blocks(const window_params *params, const Plan &t, int head, Turn *n) {
    const Position blocks = t.blocks;
    const query_stats *stats = stats_of(params, t, head);
    Spot spot = spot_at(t, t.met, {t.corner[AXIS_Y], t.corner[AXIS_X]}, thread_token<128>());
    Head heads[2];
    UNROLL
    for (int i = 0; i < 2; i++)
        heads[i] = head_of(pair_of(params, !OVER_KEYS, i), t, head, columns_of(params, i));
    NO_UNROLL
    for (int rows = blocks.y; rows > 0; rows--) {
        NO_UNROLL
        for (int left = blocks.x; left > 0; left--) {
            claim_slot(n);
            UNROLL
            for (int i = 0; i < 2; i++) load_patch(smem.slots[n->slot], i, heads[i], spot);
            load_stats<TOKENS, 128>(smem.stats[n->slot], stats, spot);
            announce_slot(n);
            spot = moved(spot, 0, PATCH_WIDTH);
        }
        spot = moved(spot, PATCH_WIDTH, -PATCH_WIDTH * blocks.x);
    }
}

// ---- The computing warpgroups ----

struct Work {
    float first[HEAD_SIZE / 2], second[HEAD_SIZE / 2];
    Softmax softmax;
    MTileStats stats;
};

DEVICE void let_pass(int slots, Turn *n) {
    NO_UNROLL
    for (; slots > 0; slots--) {
        await_slot(n);
        release_slot(n);
    }
}

// Each warp moves its rows from the ring to the desk.
DEVICE void take_own(unsigned group, int row, Turn *n) {
    const int slot = group * PRODUCTS / 2;
    let_pass(slot, n);
    await_slot(n);
    uint32_t fragments[PRODUCTS * STEPS][4];
    UNROLL
    for (int i = 0; i < PRODUCTS * STEPS; i++)
        ldmatrix_x4(fragments[i],
                    lane_fragment(smem.slots[n->slot], row, group * PRODUCTS % 2 * STEPS + i));
    UNROLL
    for (int i = 0; i < PRODUCTS * STEPS; i++)
        stmatrix_x4(lane_fragment(smem.desks[group], row, i), fragments[i]);
    release_slot(n);
    fence_proxy_async();
    let_pass(OWN_SLOTS - 1 - slot, n);
    bar_sync(1 + group, 128);
}

DEVICE void issue_products(float *d, int group, int slot, int which) {
    issue_row_products<TOKENS, HEAD_SIZE>(d,
                                          operand<ALONG_COLUMNS>(half_of(smem.desks[group], which)),
                                          operand<ALONG_COLUMNS>(half_of(smem.slots[slot], which)));
}

DEVICE void issue_sum(float *sum, uint32_t *weights, int slot, int which) {
    pin<SCORES / 2>(weights);
    pin<HEAD_SIZE / 2>(sum);
    wgmma_fence();
    issue_weighted_rows<TOKENS, HEAD_SIZE>(sum, weights, half_of(smem.slots[slot], which), true);
    wgmma_commit();
}

DEVICE void issue_rounded_sums(float *sums, const uint32_t *weights) {
    const uint32_t ones = step_of<ALONG_COLUMNS>(operand<ALONG_COLUMNS>(*(Ones *)smem.ones), 0);
    UNROLL
    for (int i = 0; i < TOKENS / 16; i++)
        wgmma<8, ALONG_COLUMNS>(sums, weights + 4 * i, ones, i > 0);
    wgmma_commit();
}

DEVICE void pack_visible(uint32_t *packed, const float *x, Visible visible) {
    UNROLL
    for (int i = 0; i < SCORES; i += 2)
        packed[i / 2] = visible.rows >> i & 1 ? pack_halves(x[i], x[i + 1]) : 0;
}

// A backward calls shift(scores) first.
template <typename Shift>
DEVICE void meet_block(const window_params *params, Work *w, int group, int slot, Visible visible,
                       Shift shift) {
    float s[SCORES], dp[SCORES];
    uint32_t weights[SCORES / 2], grads[SCORES / 2];
    issue_products(s, group, slot, 0);
    if (MAKES_FIRST) issue_products(dp, group, slot, 1);
    wgmma_wait<MAKES_FIRST>();
    pin<SCORES>(s);
    if (PASS == WINDOW_FORWARD) {
        online_softmax<SCORES>(params, &w->softmax, s, visible, w->second,
                               [&](int i, float2 pair, bool counts) {
                                   weights[i / 2] = counts ? pack_halves(pair.x, pair.y) : 0;
                               });
    } else {
        shift(s);
        recompute_weights<SCORES>(params, w->stats, smem.stats[slot], s, visible);
        wgmma_wait<0>();
        pin<SCORES>(dp);
        differentiate_weights<SCORES>(w->stats, smem.stats[slot], s, dp);
        pack_visible(grads, dp, visible);
        issue_sum(w->first, grads, slot, 0);
        if (MAKES_SECOND) pack_visible(weights, s, visible);
    }
    float sums[4];
    if (PASS == WINDOW_FORWARD) forget<4>(sums);
    if (MAKES_SECOND) issue_sum(w->second, weights, slot, 1);
    if (PASS == WINDOW_FORWARD) issue_rounded_sums(sums, weights);
    wgmma_wait<0>();
    if (PASS == WINDOW_FORWARD) {
        pin<4>(sums);
        add_rounded_sums(&w->softmax, sums);
    }
    if (MAKES_FIRST) pin<HEAD_SIZE / 2>(w->first);
    if (MAKES_SECOND) pin<HEAD_SIZE / 2>(w->second);
}

// A slab at a time, through the warp's rows of the desk.
DEVICE void store_result(const window_params *params, const Tile &t, int which, const float *sum,
                         const float *factor, Slabs desk, int row, Position m_tile) {
    constexpr int SLAB_STEPS = min_int(STEPS, 4);
    Head head = head_of(result_of(params, which), t, t.head, columns_of(params, which));
    const Spot first = spot_at(t, t.own, m_tile, thread_token<32>());
    UNROLL
    for (int step = 0; step < STEPS; step += SLAB_STEPS) {
        UNROLL
        for (int i = 0; i < SLAB_STEPS; i++)
            write_fragment(lane_fragment(desk, row, i), sum + 8 * (step + i), factor);
        __syncwarp();
        for_each_patch_vector<WARP_ROWS, 32, TOKEN_LANES>(
            head, first, [&](int token, int, char *at, bool exists) {
                const char *from = vector_at(desk, thread_token<32>() + token, thread_vector());
                store_if(exists, at, *(const uint4 *)(from + row * SLAB_ROW_BYTES));
            });
        __syncwarp();
        head.first += SLAB_ROW_BYTES;
        head.columns -= SLAB_COLUMNS;
    }
}

DEVICE void compute_tile(const window_params *params, const Plan &t, unsigned warp, bool split,
                         Turn *n) {
    const int group = warp / 4, row = warp % 4 * WARP_ROWS;
    const Share &share = t.shares[group];
    const Position blocks = {uniform(share.blocks.y), uniform(share.blocks.x)};
    if (blocks.y == 0)
        return let_pass(uniform(OWN_SLOTS + other_heads(params) * t.blocks.y * t.blocks.x), n);
    const auto m_tile = [&]() -> Position {
        return {share.corner.y + row / PATCH_WIDTH, share.corner.x};
    };

    Work w;
    if (PASS == WINDOW_Q) w.stats = find_stats(params, t, m_tile());
    Reach reach = reach_at(params, t, m_tile(), share.start);
    take_own(group, row, n);
    UNROLL
    for (int i = 0; i < HEAD_SIZE / 2; i++) w.first[i] = w.second[i] = 0;
    int unmet = uniform(share.before);
    const int gap = uniform(t.blocks.x) - blocks.x;
    NO_UNROLL
    for (int heads = other_heads(params); heads > 0; heads--) {
        NO_UNROLL
        for (int y = 0; y < blocks.y; y++, unmet = gap, reach.y += PATCH_WIDTH) {
            let_pass(unmet, n);
            NO_UNROLL
            for (int x = 0; x < PATCH_WIDTH * blocks.x; x += PATCH_WIDTH) {
                await_slot(n);
                meet_block(params, &w, group, n->slot, visible_at(reach, 0, x), [&](float *s) {
                    if (__builtin_expect(!split, 1)) return;
                    subtract_row_max<SCORES>(params, t, other_heads(params) - heads, m_tile(),
                                             {share.start.y + PATCH_WIDTH * y, share.start.x + x},
                                             s);
                });
                release_slot(n);
            }
        }
        unmet = uniform(share.after + share.before);
        reach.y -= PATCH_WIDTH * blocks.y;
    }

    const float scale = params->problem.attention.scale, scales[] = {scale, scale};
    float norm[] = {1, 1};
    if (PASS == WINDOW_FORWARD) close_m_tile(params, t, m_tile(), w.softmax, norm);
    if (MAKES_FIRST) store_result(params, t, 0, w.first, scales, smem.desks[group], row, m_tile());
    if (MAKES_SECOND) store_result(params, t, 1, w.second, norm, smem.desks[group], row, m_tile());
    let_pass(uniform(share.after), n);
}

KERNEL(128 * (GROUPS + 1), 1)(const __grid_constant__ window_params params) {
    const int warp = uniform(threadIdx.x / 32);
    if (threadIdx.x == 0) {
        init_pipeline(&smem.ring, 128, 128 * GROUPS);
        init_pipeline(&smem.batch_pipeline, 32, 128 * (GROUPS + 1));
        smem.cursor = first_cursor();
    }
    if (PASS == WINDOW_FORWARD && threadIdx.x < sizeof(Ones) / 4) {
        ((uint32_t *)smem.ones)[threadIdx.x] = pack_halves(1, 1);
        fence_proxy_async();
    }
    __syncthreads();
    if (PASS == WINDOW_Q) pdl_launch_dependents();
    if (PASS != WINDOW_FORWARD) pdl_wait();
    Turn n = {};
    if (warp >= 4 * GROUPS) {
        setmaxnreg_dec<SHAPE.loader_registers>();
        for_each_tile(&params, warp == 4 * GROUPS, [&](const Plan &t) {
            load_own(&params, t, &n);
            NO_UNROLL
            for (int i = 0; i < other_heads(&params); i++)
                load_blocks(&params, t, t.other_head + i, &n);
        });
        asm volatile("cp.async.wait_all;" ::: "memory");
    } else {
        setmaxnreg_inc<SHAPE.registers>();
        const bool split = PASS != WINDOW_FORWARD && has_split_rows(&params.problem.attention);
        for_each_tile(&params, false,
                      [&](const Plan &t) { compute_tile(&params, t, warp, split, &n); });
        fill_padding(&params, warp, 4 * GROUPS);
    }
}
