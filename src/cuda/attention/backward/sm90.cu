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
// In the epilogue each consumer warp stores its own rows by TMA. No CTA waits for another.
#include "cuda/attention/backward/sm90.h"

#include "cuda/attention/backward/pass.cuh"
#include "cuda/attention/backward/ping_pong.cuh"
#include "cuda/attention/split_kv.cuh"
#include "cuda/attention/tile_scheduler.cuh"
#include "cuda/lib/sm90_mma.cuh"

typedef sm90_pass_params Params;
constexpr sm90_pass_shape SHAPE = sm90_pass_shape_for(PASS, HEAD_SIZE, SCORE_MODS);
enum {
    TILE_ROWS = SM90_PASS_ROWS,
    BLOCK_ROWS = SHAPE.block_rows,
    RESIDENT_STAGES = SHAPE.resident_stages,
    STREAMED_STAGES = SHAPE.streamed_stages,
    SCORES = BLOCK_ROWS / 2,
    CONSUMER_WARPS = 8,
};

// The producer's description of a resident tile, for the consumers.
struct PassTile {
    sequence seq;
    int first_head, first_row;
    int first_streamed;
    int steps; // 0 tells the consumers to stop
    row_run grad[2];
};

struct Shared {
    Matrix<TILE_ROWS, HEAD_SIZE> resident[RESIDENT_STAGES][1 + USES_DS];
    Matrix<BLOCK_ROWS, HEAD_SIZE> streamed[2][STREAMED_STAGES];
    // Statistics of streamed queries arrive with streamed[0].
    m_tile_stats stats[STREAMED_STAGES][OVER_KEYS ? BLOCK_ROWS / WARP_ROWS : 1];
    PassTile tiles[RESIDENT_STAGES];
    Pipeline<RESIDENT_STAGES> resident_pipeline;
    Pipeline<STREAMED_STAGES> streamed_pipeline[2];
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
    UNROLL
    for (int which = 0; which < 1 + USES_DS; which++) {
        const row_run rows = run_of(input(params, OVER_KEYS, which), s, OVER_KEYS,
                                    OVER_KEYS ? work->kv_head : work->first_head, used);
        load_matrix(smem.resident[n % RESIDENT_STAGES][which], &params->resident[which], rows, 0,
                    full, READ_ONCE);
    }
}

DEVICE void load_streamed(const Params *params, const sequence *s, int head, range rows,
                          unsigned n) {
    UNROLL
    for (int i = 0; i < 2; i++) {
        const int which = USES_DS ? 1 - i : i; // in the order of their use
        const int stats_bytes = OVER_KEYS && which == 0 ? sizeof smem.stats[0] : 0;
        const row_run run = run_of(input(params, !OVER_KEYS, which), s, !OVER_KEYS, head, rows);
        uint64_t *full = producer_acquire(&smem.streamed_pipeline[which], n);
        mbarrier_arrive_expect_tx(full, sizeof smem.streamed[0][0] + stats_bytes);
        load_matrix(smem.streamed[which][n % STREAMED_STAGES], &params->streamed[which], run, 0,
                    full, READ_AGAIN);
        if (stats_bytes)
            bulk_load(smem.stats[n % STREAMED_STAGES],
                      stats_of(&params->common, s, head) + rows.begin / WARP_ROWS, stats_bytes,
                      full);
    }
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
    float dq_or_dk[HEAD_SIZE / 2], dv[HEAD_SIZE / 2];
    float s[SCORES], dp[SCORES];
    uint32_t p[SCORES / 2], ds[SCORES / 2];
    RowStats row_stats;
    range unmasked;           // streamed rows that need no mask
    int row, head_in_split;   // of the step
    unsigned tiles, position; // in resident_pipeline and in streamed_pipeline
    int warpgroup;
    bool split_rows; // has_split_rows
};

DEVICE int consumer_warp() { return threadIdx.x / 32 - 4; }
DEVICE const PassTile *tile_of(const Consumer *c) {
    return &smem.tiles[c->tiles % RESIDENT_STAGES];
}

// Issues S if `which` is 0, or dP if it is 1.
DEVICE void issue_scores(Consumer *c, int which, float *d) {
    consumer_wait(&smem.streamed_pipeline[which], c->position);
    issue_row_products<BLOCK_ROWS, HEAD_SIZE>(
        d,
        operand<ALONG_COLUMNS>(smem.resident[c->tiles % RESIDENT_STAGES][which], 64 * c->warpgroup),
        operand<ALONG_COLUMNS>(smem.streamed[which][c->position % STREAMED_STAGES]));
}

// Issues the gradients' GEMMs for the step before c->position.
DEVICE void issue_gradients(Consumer *c, bool accumulate) {
    const unsigned stage = (c->position - 1) % STREAMED_STAGES;
    if (!USES_DS) consumer_wait(&smem.streamed_pipeline[1], c->position - 1);
    wgmma_fence();
    if (USES_DS)
        issue_weighted_rows<BLOCK_ROWS, HEAD_SIZE>(c->dq_or_dk, c->ds, smem.streamed[0][stage],
                                                   accumulate);
    if (MAKES_DV)
        issue_weighted_rows<BLOCK_ROWS, HEAD_SIZE>(c->dv, c->p, smem.streamed[1][stage],
                                                   accumulate);
    wgmma_commit();
}

template <int PENDING> DEVICE void await_gradients(Consumer *c) {
    wgmma_wait<PENDING>();
    if (USES_DS) pin<HEAD_SIZE / 2>(c->dq_or_dk);
    if (MAKES_DV) pin<HEAD_SIZE / 2>(c->dv);
    if (USES_DS) consumer_release_by_lane(&smem.streamed_pipeline[0], c->position - 1);
    if (MAKES_DV) consumer_release(&smem.streamed_pipeline[1], c->position - 1);
}

// Awaits S and dP, turns them into the A operands c->p and c->ds, and moves on to the next step.
DEVICE void softmax_backward_step(const Params *params, Consumer *c) {
    wgmma_wait<0>();
    pin<SCORES>(c->s);
    if (USES_DS) pin<SCORES>(c->dp);
    if (!MAKES_DV) consumer_release(&smem.streamed_pipeline[1], c->position);

    const PassTile *t = tile_of(c);
    const int warp_row = t->first_row + WARP_ROWS * consumer_warp();
    const int head = t->first_head + c->head_in_split;
    const bool mask_start = c->row < c->unmasked.begin,
               mask_end = c->unmasked.end < c->row + BLOCK_ROWS;
    with_known_split_rows(
        &params->common.problem, c->split_rows, [&](const attention_problem *p, bool split_rows) {
            if (OVER_KEYS)
                softmax_backward<SCORES, true, PASS_WANTS>(
                    fragment_coord<true>(p, &t->seq, head, c->row, warp_row),
                    params->common.scale_log2, &smem.stats[c->position % STREAMED_STAGES][0], c->s,
                    c->dp, mask_start, mask_end, split_rows);
            else
                softmax_backward<SCORES, false, PASS_WANTS>(
                    fragment_coord(p, &t->seq, head, warp_row, c->row), params->common.scale_log2,
                    c->row_stats, c->s, c->dp, mask_start, mask_end, split_rows);
        });
    if (USES_DS) {
        pack_operand<SCORES>(c->ds, c->dp);
        pin<SCORES / 2>(c->ds);
    }
    if (MAKES_DV) {
        pack_operand<SCORES>(c->p, c->s);
        pin<SCORES / 2>(c->p);
    }
    if (!USES_DS) consumer_release_by_lane(&smem.streamed_pipeline[0], c->position);
    c->position++;
    if (!OVER_KEYS || ++c->head_in_split == params->common.heads_per_split) {
        c->head_in_split = 0;
        c->row += BLOCK_ROWS;
    }
}

// Each warp stores its gradients through its own resident rows, which no wgmma reads any more.
DEVICE void epilogue(const Params *params, const Consumer *c) {
    const attention_problem *p = &params->common.problem;
    const PassTile *t = tile_of(c);
    const int row = WARP_ROWS * uniform(consumer_warp());
    const auto store = [&](const float *sum, float factor, int which) {
        const float factors[] = {factor, factor};
        store_m_tile<HEAD_SIZE>(sum, factors,
                                smem.resident[c->tiles % RESIDENT_STAGES][which * USES_DS], row,
                                &params->grad[which], &t->grad[which], row);
    };
    if (USES_DS) store(c->dq_or_dk, t->seq.invalid ? NAN : p->product_scale, 0);
    if (MAKES_DV) store(c->dv, p->value_scale, 1);
    bulk_wait_read();
    consumer_release_by_lane(&smem.resident_pipeline, c->tiles);
}

DEVICE void consume_tile(const Params *params, Consumer *c, int steps) {
    const PassTile *t = tile_of(c);
    const int row = t->first_row + 64 * c->warpgroup;
    const range unmasked = unmasked_rows<OVER_KEYS>(&t->seq, row, row + 64);
    c->unmasked = {uniform(unmasked.begin), uniform(unmasked.end)};
    c->row = uniform(t->first_streamed);
    c->head_in_split = 0;
    if (!OVER_KEYS)
        c->row_stats = load_row_stats(&params->common, &t->seq, t->first_head,
                                      t->first_row + WARP_ROWS * consumer_warp());

    ping_pong_wait(c->warpgroup);
    if (USES_DS) issue_scores(c, 1, c->dp);
    issue_scores(c, 0, c->s);
    ping_pong_signal_other(c->warpgroup);
    softmax_backward_step(params, c);

    // Mainloop.
    NO_UNROLL
    for (int step = 1; step < steps; step++) {
        ping_pong_wait(c->warpgroup);
        issue_gradients(c, step > 1);
        if (USES_DS) {
            // S takes the registers of P and dS.
            issue_scores(c, 1, c->dp);
            await_gradients<1>(c);
        }
        issue_scores(c, 0, c->s);
        ping_pong_signal_other(c->warpgroup);
        if (!USES_DS) await_gradients<1>(c);
        softmax_backward_step(params, c);
    }
    issue_gradients(c, steps > 1);
    await_gradients<0>(c);
    epilogue(params, c);
}

DEVICE void run_consumer(const Params *params, int warpgroup) {
    Consumer state, *c = &state;
    c->position = 0;
    c->warpgroup = warpgroup;
    c->split_rows = has_split_rows(&params->common.problem);
    if (warpgroup == 1) ping_pong_signal_other(c->warpgroup);
    for (c->tiles = 0;; c->tiles++) {
        consumer_wait(&smem.resident_pipeline, c->tiles);
        const int steps = uniform(tile_of(c)->steps);
        if (steps == 0) break;
        consume_tile(params, c, steps);
    }
}

KERNEL(SM90_PASS_THREADS, 1)(const __grid_constant__ Params params) {
    if (threadIdx.x == 0) {
        init_pipeline(&smem.resident_pipeline, 1, 32 * CONSUMER_WARPS);
        init_pipeline(&smem.streamed_pipeline[0], 1, 32 * CONSUMER_WARPS);
        init_pipeline(&smem.streamed_pipeline[1], 1, CONSUMER_WARPS);
        fence_mbarrier_init();
    }
    __syncthreads();
    pdl_launch_and_wait();

    const int warpgroup = uniform(threadIdx.x / 128);
    if (warpgroup == 0) {
        setmaxnreg_dec<40>();
        if (uniform(threadIdx.x / 32) == 0 && elect_one()) run_producer(&params);
    } else {
        setmaxnreg_inc<232>();
        run_consumer(&params, warpgroup - 1);
    }
}
