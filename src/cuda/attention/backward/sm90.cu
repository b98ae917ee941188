// One pass of the attention backward for Hopper. pass.cuh has the maths. The passes serve the calls
// that fused.cu does not: deterministic ones, wide heads, and score mods above head size 64.
//
// One persistent CTA runs on each SM, with a resident tile of 128 rows. A step is one streamed
// block of one query head. The pass for dQ may be split-KV.
//
// One producer thread draws tiles and loads by TMA. Two consumer warpgroups take 64 resident rows
// each. They wait for the producer on resident_pipeline, and on a streamed_pipeline for each of the
// two streamed matrices, and it waits for them to release stages. They also ping-pong: while one
// runs its softmax backward, the other issues
//
//     dQ or dK += dS streamed[0]        dV += P streamed[1]              for the step before
//     dP = resident[1] streamed[1]^T    S = resident[0] streamed[0]^T    for this one
//
// A warpgroup has no registers for both dK and dV of a head over 128. The tile then has 64 rows,
// and the warpgroups have *roles*: the first does the work of PASS_V, and hands its S to the
// second, which does that of PASS_K.
//
// In the epilogue each consumer warp stores its own rows by TMA. Only the two CTAs of a sliced head
// wait for each other.
#include "cuda/attention/backward/sm90.h"

#include "cuda/attention/backward/pass.cuh"
#include "cuda/attention/backward/ping_pong.cuh"
#include "cuda/attention/split_kv.cuh"
#include "cuda/attention/tile_scheduler.cuh"
#include "cuda/lib/sm90_mma.cuh"
#include "cuda/lib/sm90_slices.cuh"

typedef sm90_pass_params Params;
constexpr sm90_pass_shape SHAPE =
    sm90_pass_shape_for(PASS, QK_HEAD_SIZE, V_HEAD_SIZE, SCORE_MODS, SLICED);
enum {
    TILE_ROWS = SHAPE.tile_rows,
    BY_ROLES = SHAPE.by_roles,
    BLOCK_ROWS = SHAPE.block_rows,
    RESIDENT_STAGES = SHAPE.resident_stages,
    STREAMED_STAGES = SHAPE.streamed_stages,
    SCORES = BLOCK_ROWS / 2,
    CONSUMER_WARPS = 8,
    HELD_LIMIT = 200, // the registers of a consumer that operands and results may fill
    PRODUCER_REGISTERS = QK_HEAD_SIZE > 128 && !SCORE_MODS ? 24 : 40,
};

// The producer's description of a resident tile, for the consumers.
struct PassTile {
    sequence seq;
    int first_head, first_row;
    int first_streamed;
    int steps; // 0 tells the consumers to stop
    row_run grad[2];
};

// Of Q, K and their gradients if `which` is 0, or else of V, dO and dV.
CONSTEXPR int columns_of(int which) { return which ? V_HEAD_SIZE : QK_HEAD_SIZE; }

// Those two matrices, side by side.
template <int ROWS> using Pair = Matrix<ROWS, QK_HEAD_SIZE + V_HEAD_SIZE>;

template <int WHICH, int SLABS, int ROWS>
DEVICE auto &part(char (&pair)[SLABS][ROWS][SLAB_ROW_BYTES]) {
    return *(Matrix<ROWS, columns_of(WHICH)> *)pair[WHICH * slabs_for(QK_HEAD_SIZE)];
}

struct Shared : Inboxes<!SLICED ? 0 : BY_ROLES ? SCORES : 2 * SCORES> {
    Pair<TILE_ROWS> resident[RESIDENT_STAGES];
    Pair<BLOCK_ROWS> streamed[STREAMED_STAGES];
    float4 handed[BY_ROLES ? SCORES / 4 : 1][BY_ROLES ? 128 : 1];
    // Statistics of streamed queries arrive with streamed[0].
    m_tile_stats stats[STREAMED_STAGES][OVER_KEYS ? BLOCK_ROWS / WARP_ROWS : 1];
    PassTile tiles[RESIDENT_STAGES];
    Pipeline<RESIDENT_STAGES> resident_pipeline;
    Pipeline<STREAMED_STAGES> streamed_pipeline[2];
    Pipeline<1> handed_pipeline;
    TradeBarriers trades;
};
static_assert(sizeof(Shared) <= SM90_PASS_SMEM_BYTES);

extern __shared__ __align__(1024) char dynamic_smem[];
#define smem (*(Shared *)dynamic_smem)

// ---- Producer ----

DEVICE row_run run_of(const view *v, const sequence *s, bool keys, int head, range rows) {
    return keys ? key_run(v, s, head, rows) : query_run(v, s, head, rows);
}

// Matrix `which` of (K, V) or of (Q, dO).
DEVICE const view *input(const Params *params, bool keys, int which) {
    const attention_problem *p = &params->common.problem;
    return keys ? (which ? &p->v : &p->k) : which ? &params->common.grads.out : &p->q;
}

DEVICE void load_resident(const Params *params, const tile *found, const tile_work *work, int steps,
                          unsigned n) {
    const attention_gradients *grads = &params->common.grads;
    const sequence *s = &found->seq;
    uint64_t *full = producer_acquire(&smem.resident_pipeline, n);
    smem.tiles[n % RESIDENT_STAGES] = {
        OVER_KEYS ? narrowed(*s, work->resident) : *s,
        work->first_head,
        work->resident.begin,
        work->streamed.begin,
        steps,
        {run_of(OVER_KEYS ? &grads->k : &grads->q, s, OVER_KEYS,
                OVER_KEYS ? found->head : head_of_split(found->head), work->resident),
         run_of(&grads->v, s, OVER_KEYS, found->head, work->resident)}};
    if (SCORE_MODS && is_empty(work->streamed)) forget_keys(&smem.tiles[n % RESIDENT_STAGES].seq);
    mbarrier_arrive_expect_tx(full, sizeof smem.resident[0]);
    const range used = is_empty(work->streamed) ? range{} : work->resident;
    const auto load = [&](auto &to, int which) {
        const row_run rows = run_of(input(params, OVER_KEYS, which), s, OVER_KEYS,
                                    OVER_KEYS ? work->kv_head : work->first_head, used);
        load_matrix(to, &params->resident[which], rows, 0, full, READ_ONCE);
    };
    load(part<0>(smem.resident[n % RESIDENT_STAGES]), 0);
    load(part<1>(smem.resident[n % RESIDENT_STAGES]), 1);
}

template <int WHICH>
DEVICE void load_block(const Params *params, const sequence *s, int head, range rows, unsigned n) {
    auto &to = part<WHICH>(smem.streamed[n % STREAMED_STAGES]);
    const int stats_bytes = OVER_KEYS && WHICH == 0 ? sizeof smem.stats[0] : 0;
    const row_run run = run_of(input(params, !OVER_KEYS, WHICH), s, !OVER_KEYS, head, rows);
    uint64_t *full = producer_acquire(&smem.streamed_pipeline[WHICH], n);
    mbarrier_arrive_expect_tx(full, sizeof to + stats_bytes);
    load_matrix(to, &params->streamed[WHICH], run, 0, full, READ_AGAIN);
    if (stats_bytes)
        bulk_load(smem.stats[n % STREAMED_STAGES],
                  stats_of(&params->common, s, head) + rows.begin / WARP_ROWS, stats_bytes, full);
}

// In the order of their use.
DEVICE void load_streamed(const Params *params, const sequence *s, int head, range rows,
                          unsigned n) {
    load_block<!BY_ROLES>(params, s, head, rows, n);
    load_block<BY_ROLES>(params, s, head, rows, n);
}

DEVICE void run_producer(const Params *params) {
    const backward_params *common = &params->common;
    const int heads_per_split = OVER_KEYS ? common->heads_per_split : 1;
    unsigned tiles = 0, position = 0;
    tile found;
    for (unsigned round = 0; find_tile(&common->problem, &common->scheduler,
                                       next_tile_id(&common->scheduler, round), &found);
         round++) {
        if (!OVER_KEYS) found.seq.keys = own_keys(&found.seq);
        tile_work work = work_of_tile(common, &found, OVER_KEYS);
        if (is_empty(work.resident)) continue;
        // Queries that see no keys get one block, which is all zeros and masked.
        if (is_empty(work.streamed)) work.streamed = {found.seq.keys.begin, found.seq.keys.begin};
        const int blocks =
            max_int((work.streamed.end - work.streamed.begin + BLOCK_ROWS - 1) / BLOCK_ROWS, 1);
        load_resident(params, &found, &work, blocks * heads_per_split, tiles++);
        NO_UNROLL
        do {
            NO_UNROLL
            for (int head_in_split = 0; head_in_split < heads_per_split; head_in_split++)
                load_streamed(params, &found.seq,
                              OVER_KEYS ? work.first_head + head_in_split : work.kv_head,
                              work.streamed, position++);
            work.streamed.begin += BLOCK_ROWS;
        } while (!is_empty(work.streamed));
    }
    uint64_t *full = producer_acquire(&smem.resident_pipeline, tiles);
    smem.tiles[tiles % RESIDENT_STAGES].steps = 0;
    mbarrier_arrive(full);
}

// ---- Consumers ----

struct Consumer {
    float dq_or_dk[QK_HEAD_SIZE / 2], dv[V_HEAD_SIZE / 2];
    float s[SCORES], dp[SCORES];
    uint32_t p[SCORES / 2], ds[SCORES / 2];
    uint32_t held[QK_HEAD_SIZE / 4]; // see held_steps
    RowStats row_stats;
    range unmasked;           // streamed rows that need no mask
    int row, head_in_split;   // of the step
    unsigned tiles, position; // in resident_pipeline and in streamed_pipeline
    int warpgroup;
    bool split_rows; // has_split_rows
};

DEVICE int consumer_warp() { return threadIdx.x / 32 - 4; }

// In the tile.
DEVICE int warp_row() { return WARP_ROWS * consumer_warp() % TILE_ROWS; }
DEVICE int warpgroup_row(const Consumer *c) { return BY_ROLES ? 0 : 64 * c->warpgroup; }

DEVICE const PassTile *tile_of(const Consumer *c) {
    return &smem.tiles[c->tiles % RESIDENT_STAGES];
}

// Narrow blocks make S and dP wait for shared memory. So spare registers hold the first steps of
// the resident matrix of a role's first product.
CONSTEXPR int held_steps(backward_pass role) {
    if (V_HEAD_SIZE <= 128 || SCORE_MODS) return 0;
    const int scores = uses_ds(role) ? 2 * SCORES : 3 * SCORES / 2;
    return min_int((HELD_LIMIT - V_HEAD_SIZE / 2 - scores) / 4, V_HEAD_SIZE / 16);
}

template <backward_pass ROLE> DEVICE void hold_resident(Consumer *c) {
    auto &matrix = part<uses_ds(ROLE)>(smem.resident[c->tiles % RESIDENT_STAGES]);
    UNROLL
    for (int i = 0; i < held_steps(ROLE); i++)
        ldmatrix_x4(c->held + 4 * i, lane_fragment(matrix, warp_row(), i));
}

// Issues S if WHICH is 0, or dP if it is 1.
template <backward_pass ROLE, int WHICH> DEVICE void issue_scores(Consumer *c) {
    consumer_wait(&smem.streamed_pipeline[WHICH], c->position);
    issue_row_products<BLOCK_ROWS, columns_of(WHICH),
                       WHICH == uses_ds(ROLE) ? held_steps(ROLE) : 0>(
        WHICH ? c->dp : c->s,
        operand<ALONG_COLUMNS>(part<WHICH>(smem.resident[c->tiles % RESIDENT_STAGES]),
                               warpgroup_row(c)),
        operand<ALONG_COLUMNS>(part<WHICH>(smem.streamed[c->position % STREAMED_STAGES])), c->held);
}

CONSTEXPR bool is_handed_s(backward_pass role) { return BY_ROLES && role == PASS_K; }

template <int COUNT = SCORES> DEVICE void hand_over_s(Consumer *c) {
    uint64_t *full = producer_acquire(&smem.handed_pipeline, c->position);
    UNROLL
    for (int i = 0; i < COUNT / 4; i++)
        store_shared_if(true, &smem.handed[i][threadIdx.x % 128], c->s + 4 * i);
    mbarrier_arrive(full);
}

template <int COUNT = SCORES> DEVICE void take_over_s(Consumer *c) {
    consumer_wait(&smem.streamed_pipeline[0], c->position);
    consumer_wait(&smem.handed_pipeline, c->position);
    UNROLL
    for (int i = 0; i < COUNT / 4; i++) {
        const float4 x = load_shared(&smem.handed[i][threadIdx.x % 128]);
        c->s[4 * i] = x.x, c->s[4 * i + 1] = x.y, c->s[4 * i + 2] = x.z, c->s[4 * i + 3] = x.w;
    }
    consumer_release_by_lane(&smem.handed_pipeline, c->position);
}

// Issues the gradients' GEMMs for the step before c->position.
template <backward_pass ROLE> DEVICE void issue_gradients(Consumer *c, bool accumulate) {
    const unsigned stage = (c->position - 1) % STREAMED_STAGES;
    if (!uses_ds(ROLE)) consumer_wait(&smem.streamed_pipeline[1], c->position - 1);
    wgmma_fence();
    if (uses_ds(ROLE))
        issue_weighted_rows<BLOCK_ROWS, QK_HEAD_SIZE>(c->dq_or_dk, c->ds,
                                                      part<0>(smem.streamed[stage]), accumulate);
    if (makes_dv(ROLE))
        issue_weighted_rows<BLOCK_ROWS, V_HEAD_SIZE>(c->dv, c->p, part<1>(smem.streamed[stage]),
                                                     accumulate);
    wgmma_commit();
}

template <backward_pass ROLE, int PENDING> DEVICE void await_gradients(Consumer *c) {
    wgmma_wait<PENDING>();
    if (uses_ds(ROLE)) pin<QK_HEAD_SIZE / 2>(c->dq_or_dk);
    if (makes_dv(ROLE)) pin<V_HEAD_SIZE / 2>(c->dv);
    if (uses_ds(ROLE)) consumer_release_by_lane(&smem.streamed_pipeline[0], c->position - 1);
    if (makes_dv(ROLE)) consumer_release(&smem.streamed_pipeline[1], c->position - 1);
}

// Awaits S and dP, turns them into the A operands c->p and c->ds, and moves on to the next step.
template <backward_pass ROLE, typename Work>
DEVICE void softmax_backward_step(const Params *params, Consumer *c, Work while_trading) {
    if constexpr (is_handed_s(ROLE) && !SLICED) take_over_s(c);
    wgmma_wait<0>();
    if (!is_handed_s(ROLE)) pin<SCORES>(c->s);
    if (uses_ds(ROLE)) pin<SCORES>(c->dp);
    if (!makes_dv(ROLE)) consumer_release(&smem.streamed_pipeline[1], c->position);
    if constexpr (BY_ROLES)
        trade_products<SCORES>(&smem, &smem.trades, consumer_warp(), c->position,
                               {uses_ds(ROLE) ? c->dp : c->s}, while_trading);
    else
        trade_products<SCORES>(&smem, &smem.trades, consumer_warp(), c->position, {c->s, c->dp},
                               while_trading);
    if constexpr (BY_ROLES && ROLE == PASS_V) hand_over_s(c);
    if constexpr (is_handed_s(ROLE) && SLICED) take_over_s(c);

    const PassTile *t = tile_of(c);
    const int own_row = t->first_row + warp_row();
    const int head = t->first_head + c->head_in_split;
    const bool mask_start = c->row < c->unmasked.begin,
               mask_end = c->unmasked.end < c->row + BLOCK_ROWS;
    with_known_split_rows(
        &params->common.problem, c->split_rows, [&](const attention_problem *p, bool split_rows) {
            if (OVER_KEYS)
                softmax_backward<SCORES, true, wanted_by(ROLE)>(
                    fragment_coord<true>(p, &t->seq, head, c->row, own_row),
                    params->common.scale_log2, &smem.stats[c->position % STREAMED_STAGES][0], c->s,
                    c->dp, mask_start, mask_end, split_rows);
            else
                softmax_backward<SCORES, false, wanted_by(ROLE)>(
                    fragment_coord(p, &t->seq, head, own_row, c->row), params->common.scale_log2,
                    c->row_stats, c->s, c->dp, mask_start, mask_end, split_rows);
        });
    if (uses_ds(ROLE)) {
        pack_operand<SCORES>(c->ds, c->dp);
        pin<SCORES / 2>(c->ds);
    }
    if (makes_dv(ROLE)) {
        pack_operand<SCORES>(c->p, c->s);
        pin<SCORES / 2>(c->p);
    }
    if (!uses_ds(ROLE)) consumer_release_by_lane(&smem.streamed_pipeline[0], c->position);
    c->position++;
    if (!OVER_KEYS || ++c->head_in_split == params->common.heads_per_split) {
        c->head_in_split = 0;
        c->row += BLOCK_ROWS;
    }
}

// Each warp stores its gradients through its own resident rows, which no wgmma reads any more.
template <backward_pass ROLE> DEVICE void epilogue(const Params *params, const Consumer *c) {
    const attention_problem *p = &params->common.problem;
    const PassTile *t = tile_of(c);
    const int row = uniform(warp_row());
    auto &resident = smem.resident[c->tiles % RESIDENT_STAGES];
    const float scale = t->seq.invalid ? NAN : p->product_scale;
    const float factors[2][2] = {{scale, scale}, {p->value_scale, p->value_scale}};
    if (uses_ds(ROLE))
        store_m_tile<QK_HEAD_SIZE>(c->dq_or_dk, factors[0], part<BY_ROLES>(resident), row,
                                   &params->grad[0], &t->grad[0], row);
    if (makes_dv(ROLE))
        store_m_tile<V_HEAD_SIZE>(c->dv, factors[1], part<uses_ds(ROLE)>(resident), row,
                                  &params->grad[1], &t->grad[1], row);
    bulk_wait_read();
    consumer_release_by_lane(&smem.resident_pipeline, c->tiles);
}

template <backward_pass ROLE>
DEVICE void consume_tile(const Params *params, Consumer *c, int steps) {
    const PassTile *t = tile_of(c);
    const int row = t->first_row + warpgroup_row(c);
    const range unmasked = unmasked_rows<OVER_KEYS>(&t->seq, row, row + 64);
    c->unmasked = {uniform(unmasked.begin), uniform(unmasked.end)};
    c->row = uniform(t->first_streamed);
    c->head_in_split = 0;
    if (!OVER_KEYS)
        c->row_stats =
            load_row_stats(&params->common, &t->seq, t->first_head, t->first_row + warp_row());

    hold_resident<ROLE>(c);

    ping_pong_wait(c->warpgroup);
    if (uses_ds(ROLE)) issue_scores<ROLE, 1>(c);
    if (!is_handed_s(ROLE)) issue_scores<ROLE, 0>(c);
    ping_pong_signal_other(c->warpgroup);
    softmax_backward_step<ROLE>(params, c, [] {});

    // Mainloop.
    NO_UNROLL
    for (int step = 1; step < steps; step++) {
        ping_pong_wait(c->warpgroup);
        if constexpr (SLICED &&
                      BY_ROLES) { // a third stage lets the gradients fill the trade's wait
            issue_scores<ROLE, uses_ds(ROLE)>(c);
            ping_pong_signal_other(c->warpgroup);
            softmax_backward_step<ROLE>(params, c, [&] {
                issue_gradients<ROLE>(c, step > 1);
                await_gradients<ROLE, 0>(c);
            });
            continue;
        }
        issue_gradients<ROLE>(c, step > 1);
        if (uses_ds(ROLE)) {
            // S takes the registers of P and dS.
            issue_scores<ROLE, 1>(c);
            await_gradients<ROLE, 1>(c);
        }
        if (!is_handed_s(ROLE)) issue_scores<ROLE, 0>(c);
        ping_pong_signal_other(c->warpgroup);
        if (!uses_ds(ROLE)) await_gradients<ROLE, 1>(c);
        softmax_backward_step<ROLE>(params, c, [] {});
    }
    issue_gradients<ROLE>(c, steps > 1);
    await_gradients<ROLE, 0>(c);
    epilogue<ROLE>(params, c);
}

template <backward_pass ROLE> DEVICE void run_consumer(const Params *params, int warpgroup) {
    Consumer state, *c = &state;
    c->position = 0;
    c->warpgroup = warpgroup;
    c->split_rows = has_split_rows(&params->common.problem);
    if (warpgroup == 1) ping_pong_signal_other(c->warpgroup);
    for (c->tiles = 0;; c->tiles++) {
        consumer_wait(&smem.resident_pipeline, c->tiles);
        const int steps = uniform(tile_of(c)->steps);
        if (steps == 0) break;
        consume_tile<ROLE>(params, c, steps);
    }
    await_twin(&smem.trades, consumer_warp(), c->position);
}

KERNEL(SM90_PASS_THREADS, 1)(const __grid_constant__ Params params) {
    if (threadIdx.x == 0) {
        init_pipeline(&smem.resident_pipeline, 1, 32 * CONSUMER_WARPS);
        init_pipeline(&smem.streamed_pipeline[0], 1, 32 * CONSUMER_WARPS);
        init_pipeline(&smem.streamed_pipeline[1], 1, CONSUMER_WARPS);
        if (BY_ROLES) init_pipeline(&smem.handed_pipeline, 128, 128);
        init_trades(&smem.trades);
        fence_mbarrier_init();
    }
    sync_slices();
    pdl_launch_and_wait();

    const int warpgroup = uniform(threadIdx.x / 128);
    if (warpgroup == 0) {
        setmaxnreg_dec<PRODUCER_REGISTERS>();
        if (uniform(threadIdx.x / 32) == 0 && elect_one()) run_producer(&params);
    } else {
        setmaxnreg_inc<(504 - PRODUCER_REGISTERS) / 2>();
        if constexpr (!BY_ROLES)
            run_consumer<PASS>(&params, warpgroup - 1);
        else if (warpgroup == 1)
            run_consumer<PASS_V>(&params, 0);
        else
            run_consumer<PASS_K>(&params, 1);
    }
}
