// One pass of the backward for Hopper; the including file defines PASS. See ../backward.h.
//
// One persistent CTA runs on each SM. It keeps a tile of (Q, dO) and streams blocks of (K, V), or
// the reverse, in which case the scores come out transposed. A producer thread loads both by TMA.
// Two consumer warpgroups own 64 rows each and take turns at the tensor cores. With `own` and
// `block` for the two pairs, a turn issues
//
//     dQ or dK += dS block[0]     dV += P block[1]         for the block before
//     dP = own[1] block[1]^T      S = own[0] block[0]^T    for this one
//
// and P and dS are computed during the other warpgroup's turn.
#include "cuda/attention/backward/sm90.h"

#include "cuda/attention/backward/gradients.cuh"
#include "cuda/attention/split_kv.cuh"
#include "cuda/attention/tile_scheduler.cuh"
#include "cuda/lib/pipeline.cuh"
#include "cuda/lib/sm90_mma.cuh"

typedef sm90_pass_params Params;
constexpr sm90_pass_shape SHAPE = sm90_pass_shape_for(PASS, HEAD_SIZE, SCORE_MODS);
enum {
    TILE_ROWS = SM90_PASS_ROWS,
    BLOCK_ROWS = SHAPE.block_rows,
    OWN_SLOTS = SHAPE.own_slots,
    BLOCK_SLOTS = SHAPE.block_slots,
    SCORES = BLOCK_ROWS / 2,
    CONSUMER_WARPS = 8,
};
constexpr bool OVER_KEYS = PASS != PASS_Q, USES_DS = PASS != PASS_V;
constexpr bool MAKES_DV = PASS == PASS_KV || PASS == PASS_V;

struct Tile {
    sequence seq;
    int first_head, first_row;
    int first_streamed;
    int steps; // blocks of one head; 0 tells the consumers to stop
    row_run grad[2];
};

struct Shared {
    Matrix<TILE_ROWS, HEAD_SIZE> own[OWN_SLOTS][1 + USES_DS];
    Matrix<BLOCK_ROWS, HEAD_SIZE> block[2][BLOCK_SLOTS];
    m_tile_stats stats[BLOCK_SLOTS][OVER_KEYS ? BLOCK_ROWS / WARP_ROWS : 1]; // travel with block[0]
    Tile tiles[OWN_SLOTS];
    Pipeline<OWN_SLOTS> own_pipeline;
    Pipeline<BLOCK_SLOTS> block_pipeline[2];
};
static_assert(sizeof(Shared) <= SM90_PASS_SMEM_BYTES);

extern __shared__ __align__(1024) char dynamic_smem[];
#define smem (*(Shared *)dynamic_smem)

// ---- Producer ----

DEVICE row_run run_of(const view *v, const sequence *s, bool keys, int head, range rows) {
    return keys ? key_run(v, s, head, rows) : query_run(v, s, head, rows);
}

DEVICE const view *input(const Params *params, bool keys, int which) {
    const attention_problem *p = &params->common.problem;
    return keys ? (which ? &p->v : &p->k) : which ? &params->common.grads.out : &p->q;
}

DEVICE void load_own(const Params *params, const tile *found, const pass_tile *work, int steps,
                     unsigned n) {
    const attention_gradients *grads = &params->common.grads;
    const sequence *s = &found->seq;
    uint64_t *full = producer_acquire(&smem.own_pipeline, n);
    smem.tiles[n % OWN_SLOTS] = {
        OVER_KEYS ? narrowed(*s, work->own) : *s,
        work->first_head,
        work->own.begin,
        work->streamed.begin,
        steps,
        {run_of(OVER_KEYS ? &grads->k : &grads->q, s, OVER_KEYS,
                OVER_KEYS ? found->head : head_of_split(found->head), work->own),
         run_of(&grads->v, s, OVER_KEYS, found->head, work->own)}};
    if (SCORE_MODS && is_empty(work->streamed)) forget_keys(&smem.tiles[n % OWN_SLOTS].seq);
    mbarrier_arrive_expect_tx(full, sizeof smem.own[0]);
    const range used = is_empty(work->streamed) ? range{} : work->own;
    UNROLL
    for (int which = 0; which < 1 + USES_DS; which++) {
        const row_run rows = run_of(input(params, OVER_KEYS, which), s, OVER_KEYS,
                                    OVER_KEYS ? work->kv_head : work->first_head, used);
        load_matrix(smem.own[n % OWN_SLOTS][which], &params->own[which], rows, 0, full, READ_ONCE);
    }
}

DEVICE void load_block(const Params *params, const sequence *s, int head, range rows, unsigned n) {
    UNROLL
    for (int i = 0; i < 2; i++) {
        const int which = USES_DS ? 1 - i : i; // in the order of their use
        const int stats_bytes = OVER_KEYS && which == 0 ? sizeof smem.stats[0] : 0;
        const row_run run = run_of(input(params, !OVER_KEYS, which), s, !OVER_KEYS, head, rows);
        uint64_t *full = producer_acquire(&smem.block_pipeline[which], n);
        mbarrier_arrive_expect_tx(full, sizeof smem.block[0][0] + stats_bytes);
        load_matrix(smem.block[which][n % BLOCK_SLOTS], &params->block[which], run, 0, full,
                    READ_AGAIN);
        if (stats_bytes)
            bulk_load(smem.stats[n % BLOCK_SLOTS],
                      stats_of(&params->common, s, head) + rows.begin / WARP_ROWS, stats_bytes,
                      full);
    }
}

DEVICE void produce(const Params *params) {
    const backward_params *common = &params->common;
    const int heads_per_split = OVER_KEYS ? common->heads_per_split : 1;
    unsigned tiles = 0, slot = 0;
    tile found;
    for (unsigned round = 0; find_tile(&common->problem, &common->scheduler,
                                       next_tile_id(&common->scheduler, round), &found);
         round++) {
        if (!OVER_KEYS) found.seq.keys = own_keys(&found.seq);
        pass_tile work = pass_tile_of(common, &found, OVER_KEYS);
        if (is_empty(work.own)) continue;
        // Queries that see no keys get one block, which is all zeros and hidden.
        if (is_empty(work.streamed)) work.streamed = {found.seq.keys.begin, found.seq.keys.begin};
        const int blocks =
            max_int((work.streamed.end - work.streamed.begin + BLOCK_ROWS - 1) / BLOCK_ROWS, 1);
        load_own(params, &found, &work, blocks * heads_per_split, tiles++);
        NO_UNROLL
        do {
            NO_UNROLL
            for (int member = 0; member < heads_per_split; member++)
                load_block(params, &found.seq, OVER_KEYS ? work.first_head + member : work.kv_head,
                           work.streamed, slot++);
            work.streamed.begin += BLOCK_ROWS;
        } while (!is_empty(work.streamed));
    }
    uint64_t *full = producer_acquire(&smem.own_pipeline, tiles);
    smem.tiles[tiles % OWN_SLOTS].steps = 0;
    mbarrier_arrive(full);
}

// ---- Consumers ----

struct Consumer {
    float d_first[HEAD_SIZE / 2], d_values[HEAD_SIZE / 2];
    float s[SCORES], dp[SCORES];
    uint32_t p[SCORES / 2], ds[SCORES / 2];
    RowStats row_stats;
    range unmasked;       // streamed rows that need no hiding
    int row, member;      // of the block
    unsigned tiles, slot; // the positions in the rings
    int warpgroup;
    bool split; // has_split_rows
};

DEVICE int consumer_warp() { return threadIdx.x / 32 - 4; }
DEVICE const Tile *tile_of(const Consumer *c) { return &smem.tiles[c->tiles % OWN_SLOTS]; }
DEVICE void ping_pong_wait(const Consumer *c) { bar_sync(1 + c->warpgroup, 256); }
DEVICE void ping_pong_signal(const Consumer *c) { bar_arrive(2 - c->warpgroup, 256); }

DEVICE void issue_scores(Consumer *c, int which, float *d) {
    consumer_wait(&smem.block_pipeline[which], c->slot);
    issue_row_products<BLOCK_ROWS, HEAD_SIZE>(
        d, operand<ALONG_COLUMNS>(smem.own[c->tiles % OWN_SLOTS][which], 64 * c->warpgroup),
        operand<ALONG_COLUMNS>(smem.block[which][c->slot % BLOCK_SLOTS]));
}

// For the block before c->slot.
DEVICE void issue_sums(Consumer *c, bool accumulate) {
    const unsigned slot = (c->slot - 1) % BLOCK_SLOTS;
    if (!USES_DS) consumer_wait(&smem.block_pipeline[1], c->slot - 1);
    wgmma_fence();
    if (USES_DS)
        issue_weighted_rows<BLOCK_ROWS, HEAD_SIZE>(c->d_first, c->ds, smem.block[0][slot],
                                                   accumulate);
    if (MAKES_DV)
        issue_weighted_rows<BLOCK_ROWS, HEAD_SIZE>(c->d_values, c->p, smem.block[1][slot],
                                                   accumulate);
    wgmma_commit();
}

template <int PENDING> DEVICE void await_sums(Consumer *c) {
    wgmma_wait<PENDING>();
    if (USES_DS) pin<HEAD_SIZE / 2>(c->d_first);
    if (MAKES_DV) pin<HEAD_SIZE / 2>(c->d_values);
    if (USES_DS) consumer_release_by_lane(&smem.block_pipeline[0], c->slot - 1);
    if (MAKES_DV) consumer_release(&smem.block_pipeline[1], c->slot - 1);
}

DEVICE void differentiate_block(const Params *params, Consumer *c) {
    constexpr Wanted WANTED = USES_DS ? PRODUCT_GRADIENTS : WEIGHTS_ONLY;
    wgmma_wait<0>();
    pin<SCORES>(c->s);
    if (USES_DS) pin<SCORES>(c->dp);
    if (!MAKES_DV) consumer_release(&smem.block_pipeline[1], c->slot);

    const Tile *t = tile_of(c);
    const int own = t->first_row + WARP_ROWS * consumer_warp(), head = t->first_head + c->member;
    const bool mask_start = c->row < c->unmasked.begin,
               mask_end = c->unmasked.end < c->row + BLOCK_ROWS;
    with_known_split(
        &params->common.problem, c->split, [&](const attention_problem *p, bool split) {
            if (OVER_KEYS)
                differentiate<SCORES, true, WANTED>(
                    fragment_coord<true>(p, &t->seq, head, c->row, own), params->common.scale_log2,
                    &smem.stats[c->slot % BLOCK_SLOTS][0], c->s, c->dp, mask_start, mask_end,
                    split);
            else
                differentiate<SCORES, false, WANTED>(fragment_coord(p, &t->seq, head, own, c->row),
                                                     params->common.scale_log2, c->row_stats, c->s,
                                                     c->dp, mask_start, mask_end, split);
        });
    if (USES_DS) {
        pack_operand<SCORES>(c->ds, c->dp);
        pin<SCORES / 2>(c->ds);
    }
    if (MAKES_DV) {
        pack_operand<SCORES>(c->p, c->s);
        pin<SCORES / 2>(c->p);
    }
    if (!USES_DS) consumer_release_by_lane(&smem.block_pipeline[0], c->slot);
    c->slot++;
    if (!OVER_KEYS || ++c->member == params->common.heads_per_split) {
        c->member = 0;
        c->row += BLOCK_ROWS;
    }
}

// Each warp stores through its own rows of the tile, which no wgmma reads any more.
DEVICE void store_gradients(const Params *params, const Consumer *c) {
    const attention_problem *p = &params->common.problem;
    const Tile *t = tile_of(c);
    const int row = WARP_ROWS * uniform(consumer_warp());
    const auto store = [&](const float *sum, float factor, int which) {
        const float factors[] = {factor, factor};
        store_m_tile<HEAD_SIZE>(sum, factors, smem.own[c->tiles % OWN_SLOTS][which * USES_DS], row,
                                &params->grad[which], &t->grad[which], row);
    };
    if (USES_DS) store(c->d_first, t->seq.invalid ? NAN : p->product_scale, 0);
    if (MAKES_DV) store(c->d_values, p->value_scale, 1);
    bulk_wait_read();
    consumer_release_by_lane(&smem.own_pipeline, c->tiles);
}

DEVICE void consume_tile(const Params *params, Consumer *c, int steps) {
    const Tile *t = tile_of(c);
    const int row = t->first_row + 64 * c->warpgroup;
    const range unmasked = unmasked_rows<OVER_KEYS>(&t->seq, row, row + 64);
    c->unmasked = {uniform(unmasked.begin), uniform(unmasked.end)};
    c->row = uniform(t->first_streamed);
    c->member = 0;
    if (!OVER_KEYS)
        c->row_stats = load_row_stats(&params->common, &t->seq, t->first_head,
                                      t->first_row + WARP_ROWS * consumer_warp());

    ping_pong_wait(c);
    if (USES_DS) issue_scores(c, 1, c->dp);
    issue_scores(c, 0, c->s);
    ping_pong_signal(c);
    differentiate_block(params, c);
    NO_UNROLL
    for (int step = 1; step < steps; step++) {
        ping_pong_wait(c);
        issue_sums(c, step > 1);
        if (USES_DS) {
            // S takes the registers of P and dS.
            issue_scores(c, 1, c->dp);
            await_sums<1>(c);
        }
        issue_scores(c, 0, c->s);
        ping_pong_signal(c);
        if (!USES_DS) await_sums<1>(c);
        differentiate_block(params, c);
    }
    issue_sums(c, steps > 1);
    await_sums<0>(c);
    store_gradients(params, c);
}

DEVICE void consume(const Params *params, int warpgroup) {
    Consumer state, *c = &state;
    c->slot = 0;
    c->warpgroup = warpgroup;
    c->split = has_split_rows(&params->common.problem);
    if (warpgroup == 1) ping_pong_signal(c);
    for (c->tiles = 0;; c->tiles++) {
        consumer_wait(&smem.own_pipeline, c->tiles);
        const int steps = uniform(tile_of(c)->steps);
        if (steps == 0) break;
        consume_tile(params, c, steps);
    }
}

KERNEL(SM90_PASS_THREADS, 1)(const __grid_constant__ Params params) {
    if (threadIdx.x == 0) {
        init_pipeline(&smem.own_pipeline, 1, 32 * CONSUMER_WARPS);
        init_pipeline(&smem.block_pipeline[0], 1, 32 * CONSUMER_WARPS);
        init_pipeline(&smem.block_pipeline[1], 1, CONSUMER_WARPS);
        fence_mbarrier_init();
    }
    __syncthreads();
    pdl_launch_and_wait();

    const int warpgroup = uniform(threadIdx.x / 128);
    if (warpgroup == 0) {
        setmaxnreg_dec<40>();
        if (uniform(threadIdx.x / 32) == 0 && elect_one()) produce(&params);
    } else {
        setmaxnreg_inc<232>();
        consume(&params, warpgroup - 1);
    }
}
