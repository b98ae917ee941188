// The fused attention backward for Hopper: dQ, dK and dV from five GEMMs, at head sizes up to 128.
//
// Maths. prepare.cu has stored each query's lse and delta (see row_stats.h). As in
// FlashAttention-3, scores are transposed, so that P^T and dS^T are A operands in registers:
//
//     S^T = K Q^T       P^T = exp(scale S^T - lse)      dV += P^T dO
//     dP^T = V dO^T     dS^T = P^T * (dP^T - delta)     dK += scale dS^T Q     dQ += scale dS K
//
// Tiling. One persistent CTA runs on each SM. Its resident tile is 128 keys of one KV head, with K
// and V in shared memory and dK and dV in registers. The queries that see those keys stream past in
// blocks of 64 (128 at head size 64), last block first, through three stages. A step is one block
// of one query head; each block is visited for all the heads of the tile's GQA head split.
//
// Roles. Two consumer warpgroups, with 240 registers a thread, take 64 keys each. The producer
// warpgroup has 24, and runs one thread in each of its four warps (fused_producer.cuh):
//
//     loader         draws tiles from the tile scheduler; loads K, V, Q, dO and statistics by TMA
//     two storers    send dQ to global memory, on alternate steps
//     finisher       tells the consumers when the other tiles' dQ is complete; stores dV and dK
//
// Mainloop. The consumers ping-pong: one issues five GEMMs back to back while the other runs its
// softmax backward. The five belong to three different steps. With time running to the right:
//
//     consumer 0 | dQ(j-1) dV(j) dK(j) S(j+1) dP(j+1) | softmax backward (j+1)             |
//     consumer 1 | softmax backward (j)               | dQ(j-1) dV(j) dK(j) S(j+1) dP(j+1) |
//
// dQ lags because it sums over all 128 keys: each warpgroup computes a 64 x 64 half of it from both
// warpgroups' dS. A warpgroup writes its dS to shared memory only between its ping-pong wait and
// signal, and fences before it signals, so dS needs no barrier of its own.
//
// Shared-memory bandwidth decides the rest of the order. wgmma has priority there, and one that is
// 64 wide with both operands in shared memory leaves nothing over. So the consumers' stores of dS
// and dQ are placed under dV and dK, whose A operands are registers, and spare registers hold a
// part of K.
//
// dQ across tiles. dQ is summed in float32 in the workspace (dq_accum). Of the tiles that see a
// block, the one with the first keys stores there, so nothing is zeroed. The others add by TMA in
// any order, so dQ is not deterministic. With params->finish, the tile with the last keys instead
// starts its GEMM from that sum and writes grad_q itself; without, convert_grad_q.cu follows.
//
// Prepared masks. A tile visits only its live blocks, as lib/cell_walk.cuh orders them. The tiles
// go longest first, so the one that stores a block's dQ is whichever has it ready first.
//
// Who waits for whom. The pipelines are mbarriers in fused_shared.cuh, and on each the writer also
// waits for its readers to release a stage.
//
//     who                  waits for              on
//     all others           the loader             tile_pipeline: the next tile's description
//     consumers            the loader             k_pipeline, v_pipeline, streamed_pipeline
//     consumers            each other             the ping-pong's named barriers
//     consumers            the finisher           accum_pipeline: a block's sum can be read
//     storers              the consumers          dq_pipeline: a half of dQ is in shared memory
//     finisher             the consumers          gradient_full: dV or dK is in shared memory
//     storers, finisher    other tiles' storers   a counter for each block, in global memory
//
// A tile waits only for tiles with lower ids, and only running CTAs draw ids, so the waits between
// CTAs cannot deadlock. Under a prepared mask it waits only for a store that needs no other CTA.
//
// The consumers use every register, and the speed depends on how ptxas allocates them. Several
// oddities below exist only to steer it, and say so. Time any change to the machine code.
#include "cuda/attention/backward/bias_sums.cuh"
#include "cuda/attention/backward/fused_producer.cuh"
#include "cuda/attention/backward/ping_pong.cuh"

// Whether the score mods need too many registers to take all of a step's scores at once.
constexpr bool IN_PIECES = SCORE_MODS == ALL_MODS || (SCORE_MODS == ONLY_BIAS && HEAD_SIZE == 64);

enum {
    SCORES = BLOCK_ROWS / 2, // of a thread, in one step
    // The spare registers hold some 16x16 fragments of K, and the lse of some m16 tiles.
    HELD_K_FRAGMENTS = SCORE_MODS         ? 0
                       : HEAD_SIZE == 128 ? 5
                                          : 3,
    HELD_LSE_M_TILES = SCORE_MODS         ? 0
                       : HEAD_SIZE == 128 ? 4
                                          : 1,
};

// A consumer thread's registers. The matrices have a row for each key, except dq.
struct Consumer {
    float dk[HEAD_SIZE / 2], dv[HEAD_SIZE / 2];
    float s[SCORES], dp[SCORES];
    float dq[32];                           // lives while s is dead
    uint32_t p[SCORES / 2], ds[SCORES / 2]; // live while dp is dead
    uint32_t k[4 * max_int(HELD_K_FRAGMENTS, 1)];
    float4 lse[max_int(HELD_LSE_M_TILES, 1)];
    unsigned tiles, steps, accums; // finished so far: the positions in the pipelines
    unsigned stage, phase;         // streamed_pipeline's state: what to wait for next
    int warpgroup, warp;           // among the consumers; in that warpgroup
    bool split_rows;               // has_split_rows
    unsigned lane_fragment;        // lane_fragment_offset()
    unsigned lane_vector;          // 16 * lane
};

DEVICE const FusedTile *tile_of(const Consumer *c) { return &smem.tiles[c->tiles % 2]; }
DEVICE float4 *vector_at(const void *base, unsigned bytes) {
    return (float4 *)((char *)base + bytes);
}
DEVICE int first_key(const Consumer *c) { return 64 * c->warpgroup + WARP_ROWS * c->warp; }

// Columns 16 i to 16 i + 15 of this warp's keys, for ldmatrix or stmatrix.
DEVICE char *key_fragment(const Consumer *c, char (*matrix)[TILE_KEYS][SLAB_ROW_BYTES], int i) {
    return lane_fragment(matrix, first_key(c), i, c->lane_fragment);
}

// One arrival for the whole warp.
DEVICE void warp_arrive(uint64_t *bar) {
    if (elect_one()) mbarrier_arrive(bar);
}

DEVICE unsigned wait_next_stage(Consumer *c) {
    const unsigned stage = c->stage;
    mbarrier_wait(&smem.streamed_pipeline.full[stage], c->phase);
    c->phase ^= stage == STAGES - 1;
    c->stage = stage == STAGES - 1 ? 0 : stage + 1;
    return stage;
}

// ---- GEMMs ----

// S is computed 64 columns at a time, as wide as dQ, or ptxas cannot give them the same registers.
DEVICE void issue_s(Consumer *c, unsigned stage) {
    issue_row_products<BLOCK_ROWS, HEAD_SIZE, HELD_K_FRAGMENTS, 64>(
        c->s, operand<ALONG_COLUMNS>(smem.kv[c->tiles % 2], 64 * c->warpgroup),
        operand<ALONG_COLUMNS>(smem.stages[stage].q), c->k);
}

DEVICE void issue_dp(Consumer *c, unsigned stage) {
    issue_row_products<BLOCK_ROWS, HEAD_SIZE>(
        c->dp, operand<ALONG_COLUMNS>(smem.kv[~c->tiles % 2], 64 * c->warpgroup),
        operand<ALONG_COLUMNS>(smem.stages[stage].grad_out));
}

// Issues this warpgroup's half of dQ = dS K, for the step before c->steps.
DEVICE void issue_dq(Consumer *c) {
    const auto ds = operand<DOWN_ROWS>(&smem.ds[~c->steps % 2][dq_half_row(c->warpgroup) / 64]);
    const auto k = operand<DOWN_ROWS>(&smem.kv[c->tiles % 2][SLABS == 1 ? 0 : c->warpgroup]);
    pin<32>(c->dq);
    wgmma_fence();
    UNROLL
    for (int i = 0; i < TILE_KEYS / 16; i++)
        wgmma<64, DOWN_ROWS, DOWN_ROWS>(c->dq, step_of<DOWN_ROWS>(ds, i), step_of<DOWN_ROWS>(k, i),
                                        1);
    wgmma_commit();
}

// ---- Softmax backward ----

DEVICE float4 load_stats(const Consumer *c, unsigned stage, unsigned steps, Stat which,
                         int m_tile) {
    const m_tile_stats *stats = &smem.stats[STATS_PIPELINE ? steps % 2 : stage][m_tile];
    return load_shared(vector_at(which == LSE ? stats->lse : stats->delta, c->lane_vector % 64));
}

DEVICE void hold_lse(Consumer *c, unsigned stage, unsigned steps) {
    UNROLL
    for (int i = 0; i < HELD_LSE_M_TILES; i++) c->lse[i] = load_stats(c, stage, steps, LSE, i);
}

// Steers ptxas, and is never executed. A wgmma that might use x makes ptxas compute x in place, in
// the accumulator's own registers, where otherwise it scatters x and spills. The branch also stops
// ptxas from hoisting later waits above that arithmetic.
template <int WIDTH> DEVICE void keep_in_place(float *x, bool never) {
    if (!never) return;
    wgmma_wait<0>();
    pin<SCORES>(x);
    wgmma_fence();
    UNROLL
    for (int i = 0; i < SCORES; i += WIDTH / 2)
        wgmma<WIDTH, ALONG_COLUMNS, ALONG_COLUMNS>(x + i, 0U, 0U, 1);
    wgmma_commit();
    wgmma_wait<0>();
    pin<SCORES>(x);
}

DEVICE FragmentCoord coord_of(const Params *params, const Consumer *c, unsigned stage) {
    const sequence *seq = &tile_of(c)->seq;
    const unsigned lane = fresh_lane_id();
    return {&params->common.problem, seq, smem.stage_steps[stage].head,
            smem.stage_steps[stage].row + (int)(lane % 4 * 2),
            seq->keys.begin + first_key(c) + (int)(lane / 4)};
}

// A tile that starts at key_begin is not aligned to the cells, so each key looks up its own.
DEVICE void mask_cells(const Params *params, Consumer *c, unsigned stage) {
    const StepCells *step = &smem.masked.steps[stage];
    const unsigned first = coord_of(params, c, stage).key;
    uint64_t rows[BLOCK_CELLS][2];
    UNROLL
    for (int i = 0; i < 2 * BLOCK_CELLS; i++) {
        const unsigned key = first + i % 2 * 8;
        rows[i / 2][i % 2] = *pattern_row(&params->common.problem.prepared,
                                          step->cells[i / 2][key / CELL % 2], BY_KEY, key);
    }
    UNROLL
    for (int i = 0; i < BLOCK_CELLS; i++)
        apply_cell<true>(c->s + CELL / 2 * i, rows[i], step->by_position, [&] {
            FragmentCoord at = coord_of(params, c, stage);
            at.query += CELL * i;
            return at;
        });
}

// Overwrites 8 elements of dp with 4 packed pairs of dS and 4 of P.
DEVICE void pack_m_tile(float *dp, const float *ds, const float *weights) {
    uint32_t pairs[8];
    pack_operand<8>(pairs, ds);
    pack_operand<8>(pairs + 4, weights);
    UNROLL
    for (int i = 0; i < 8; i++) dp[i] = __uint_as_float(pairs[i]);
}

// Awaits S and dP, and leaves dS and P in c->dp, as pack_m_tile lays them out.
DEVICE void softmax_backward_in_pieces(const Params *params, Consumer *c, unsigned stage,
                                       bool mask_start, bool mask_end) {
    enum { AT_ONCE = 16 }; // as many scores as the registers allow
    prefetch_bias<SCORES, true>(coord_of(params, c, stage), -BLOCK_ROWS);
    Fetched<AT_ONCE> next = fetch_mod<AT_ONCE, true>(coord_of(params, c, stage));
    wgmma_wait<0>();
    pin<SCORES>(c->s);
    pin<SCORES>(c->dp);
    with_known_split_rows(
        &params->common.problem, c->split_rows, [&](const attention_problem *p, bool split_rows) {
            UNROLL
            for (int first = 0; first < SCORES; first += AT_ONCE) {
                FragmentCoord at = coord_of(params, c, stage);
                at.p = p;
                at.query += column_of(first);
                const Fetched<AT_ONCE> fetched = next;
                FragmentCoord later = at;
                later.query += column_of(AT_ONCE);
                if (SCORE_MODS == ONLY_BIAS && first + AT_ONCE < SCORES)
                    load_fragments<AT_ONCE, true>(later, next.bias);
                softmax_backward<AT_ONCE, true, PRODUCT_GRADIENTS, false>(
                    at, 0, &smem.stats[STATS_PIPELINE ? c->steps % 2 : stage][first / 8],
                    c->s + first, c->dp + first, mask_start, mask_end, split_rows, fetched);
                add_to_bias_sums<AT_ONCE>(&params->common.bias_sums, at, c->dp + first);
                UNROLL
                for (int i = first; i < first + AT_ONCE; i += 8)
                    pack_m_tile(c->dp + i, c->dp + i, c->s + i);
            }
        });
    __syncwarp();
}

DEVICE void find_weights(const Params *params, Consumer *c, unsigned stage, int m_tile) {
    const float4 lse =
        m_tile < HELD_LSE_M_TILES ? c->lse[m_tile] : load_stats(c, stage, c->steps, LSE, m_tile);
    UNROLL
    for (int i = 8 * m_tile; i < 8 * m_tile + 8; i++)
        c->s[i] =
            weight_of(&params->common.problem, params->common.scale_log2, c->s[i], stat_of(lse, i));
}

// The same for at most one score mod. softmax_backward is written out by hand here, so that P is
// computed while the GEMM for dP is still running.
DEVICE void softmax_backward_overlapped(const Params *params, Consumer *c, unsigned stage,
                                        bool mask_start, bool mask_end) {
    // The softcap's slope needs the scores, so there only they are computed early.
    constexpr bool CAPPED = SCORE_MODS == ONLY_SOFTCAP, DROPS = SCORE_MODS == ONLY_DROPOUT;
    const attention_problem *p = &params->common.problem;
    float *s = c->s, *dp = c->dp;
    Fetched<SCORES> fetched;
    if (SCORE_MODS) fetched = fetch_mod<SCORES, true>(coord_of(params, c, stage));
    wgmma_wait<1>();
    pin<SCORES>(s);
    begin_scores<SCORES>(p, s);
    if (SCORE_MODS) add_terms<SCORES, true>(coord_of(params, c, stage), fetched, s);
    if (mask_start || mask_end) {
        // Under a small softcap, a row's lse is coarse only if all its weights are 0 anyway.
        if (!CAPPED && c->split_rows) subtract_row_max<SCORES, true>(coord_of(params, c, stage), s);
        if (!PREPARED_MASKS)
            apply_mask<SCORES, true>(coord_of(params, c, stage), s, mask_start, mask_end);
        else if (mask_start)
            mask_cells(params, c, stage);
        hold_lse(c, stage, c->steps); // reloaded, so that the mask may use its registers
    }
    UNROLL
    for (int m_tile = 0; m_tile < BLOCK_M_TILES && !CAPPED; m_tile++)
        find_weights(params, c, stage, m_tile);
    keep_in_place<64>(s, p->samples < 0);

    wgmma_wait<0>();
    pin<SCORES>(dp);
    UNROLL
    for (int m_tile = 0; m_tile < BLOCK_M_TILES; m_tile++) {
        const float4 delta = load_stats(c, stage, c->steps, DELTA, m_tile);
        float *weights = s + 8 * m_tile, ds[8], slopes[8];
        UNROLL
        for (int i = 0; i < 8 && CAPPED; i++) // a masked score's saturates to 0
            slopes[i] = __saturatef(softcap_slope(weights[i], inverse_cap(p)));
        if (CAPPED) find_weights(params, c, stage, m_tile);
        UNROLL
        for (int i = 0; i < 8; i++) {
            const int own = 8 * m_tile + i;
            const bool kept = !DROPS || keeps_weight<true>(p, fetched.stream, own);
            ds[i] =
                weights[i] * (DROPS ? fmaf(kept ? dp[own] : 0, p->keep_scale, -stat_of(delta, i))
                                    : dp[own] - stat_of(delta, i));
            if (CAPPED) ds[i] *= slopes[i];
            if (!kept) weights[i] = 0;
        }
        if (SCORE_MODS == ONLY_BIAS) {
            FragmentCoord at = coord_of(params, c, stage);
            at.query += WARP_ROWS * m_tile;
            add_to_bias_sums<8>(&params->common.bias_sums, at, ds);
        }
        pack_m_tile(dp + 8 * m_tile, ds, weights);
    }
}

// Turns S and dP into c->p and c->ds, the A operands of dV and dK.
DEVICE void softmax_backward_step(const Params *params, Consumer *c, unsigned stage,
                                  bool mask_start, bool mask_end) {
    if (IN_PIECES)
        softmax_backward_in_pieces(params, c, stage, mask_start, mask_end);
    else
        softmax_backward_overlapped(params, c, stage, mask_start, mask_end);
    keep_in_place<BLOCK_ROWS>(c->dp, params->common.problem.heads < 0);
    UNROLL
    for (int i = 0; i < SCORES / 2; i++) {
        c->ds[i] = __float_as_uint(c->dp[i / 4 * 8 + i % 4]);
        c->p[i] = __float_as_uint(c->dp[i / 4 * 8 + 4 + i % 4]);
    }
    pin<SCORES / 2>(c->p);
    pin<SCORES / 2>(c->ds);
    if (STATS_PIPELINE) mbarrier_arrive(&smem.stats_pipeline.empty[c->steps % 2]);
}

// ---- dQ ----

// This warp's m16 tile of the sum that the finisher announced, or NULL past the sequence's end.
DEVICE const m_tile_accum *announced_accum(const Consumer *c) {
    const ReadyAccum *accum = &smem.ready[c->accums % 2];
    return c->warp < accum->count[c->warpgroup] ? accum->m_tiles[c->warpgroup] + c->warp : nullptr;
}

// Initialises dQ's accumulator: to the other tiles' sum if this tile finishes the block, or to 0.
DEVICE void start_dq(Consumer *c, bool from_accum) {
    UNROLL
    for (int i = 0; i < 32; i++) c->dq[i] = 0;
    if (!from_accum) return;
    consumer_wait(&smem.accum_pipeline, c->accums);
    const m_tile_accum *accum = announced_accum(c);
    if (!accum) return;
    UNROLL
    for (int i = 0; i < 8; i++) {
        const float4 x = __ldcg(vector_at(accum->x[i], c->lane_vector));
        c->dq[4 * i] = x.x, c->dq[4 * i + 1] = x.y, c->dq[4 * i + 2] = x.z, c->dq[4 * i + 3] = x.w;
    }
}

// The warpgroup's one dQ buffer is about to take step c->steps - 1, so the storer of c->steps - 2
// must have read it.
DEVICE void wait_dq_buffer(const Consumer *c) {
    mbarrier_wait(&smem.dq_pipeline[c->warpgroup].empty[c->steps % 2], ~(c->steps / 2) & 1);
}

DEVICE uint64_t *dq_full(const Consumer *c) {
    return &smem.dq_pipeline[c->warpgroup].full[~c->steps % 2];
}

DEVICE void write_unfinished_dq(const Consumer *c, int i, bool enabled) {
    store_shared_if(enabled,
                    vector_at(smem.dq[c->warpgroup][c->warp].unfinished.x[i], c->lane_vector),
                    c->dq + 4 * i);
}

// Scales and rounds dQ for grad_q. The sum that it started from is dead, so its lines are dropped
// from the L2 rather than written back.
DEVICE void write_finished_dq(const Params *params, Consumer *c, bool from_accum) {
    const float scale[] = {params->common.problem.product_scale,
                           params->common.problem.product_scale};
    UNROLL
    for (int i = 0; i < 4; i++)
        write_fragment(
            lane_fragment(smem.dq[c->warpgroup][c->warp].finished, 0, i, c->lane_fragment),
            c->dq + 8 * i, scale);
    if (!from_accum) return;
    if (const m_tile_accum *accum = announced_accum(c))
        discard_line(vector_at(accum, 128 * fresh_lane_id()));
    mbarrier_arrive(&smem.accum_pipeline.empty[c->accums++ % 2]);
}

// ---- Mainloop and epilogue ----

// Hands this warp's writes to shared memory over to a thread that will store them by TMA.
DEVICE void publish(uint64_t *full) {
    fence_proxy_async();
    __syncwarp();
    warp_arrive(full);
}

// Writes dV or dK to a borrowed stage, for the finisher.
DEVICE void write_gradient(const Consumer *c, unsigned stage, const float *x, float scale,
                           uint64_t *full) {
    const float factors[] = {scale, scale};
    UNROLL
    for (int i = 0; i < HEAD_SIZE / 16; i++)
        write_fragment(key_fragment(c, smem.stages[stage].gradient, i), x + 8 * i, factors);
    publish(full);
}

// Issues dV and dK, and awaits dQ in between. A warp stalls once about eight wgmmas are in flight,
// so the stores of dQ and dS go among them rather than after.
DEVICE void issue_dv_dk(Consumer *c, unsigned stage, bool accumulate, bool write_dq) {
    const auto q = operand<DOWN_ROWS>(smem.stages[stage].q);
    issue_weighted_rows<BLOCK_ROWS, HEAD_SIZE>(c->dv, c->p, smem.stages[stage].grad_out,
                                               accumulate);
    wgmma_commit();
    wgmma_wait<1>();
    pin<32>(c->dq);
    UNROLL
    for (int m_tile = 0; m_tile < BLOCK_M_TILES; m_tile++) {
        UNROLL
        for (int i = 0; i < 8 / BLOCK_M_TILES; i++)
            write_unfinished_dq(c, 8 / BLOCK_M_TILES * m_tile + i, write_dq);
        wgmma<HEAD_SIZE, DOWN_ROWS>(c->dk, c->ds + 4 * m_tile, step_of<DOWN_ROWS>(q, m_tile),
                                    m_tile > 0 || accumulate);
        stmatrix_x4(key_fragment(c, smem.ds[c->steps % 2], m_tile), c->ds + 4 * m_tile);
    }
    wgmma_commit();
}

DEVICE void end_step(Consumer *c, unsigned stage, bool wrote_dq) {
    mbarrier_arrive(&smem.streamed_pipeline.empty[stage]);
    __syncwarp();
    if (wrote_dq) warp_arrive(dq_full(c));
    c->steps++;
}

// The last step's dQ takes one more round of the ping-pong. dV is written before it and dK after.
DEVICE void epilogue(const Params *params, Consumer *c, unsigned dv_stage, bool finishes,
                     bool from_accum) {
    write_gradient(c, dv_stage, c->dv, params->common.problem.value_scale, &smem.gradient_full[0]);
    start_dq(c, from_accum);
    ping_pong_wait(c->warpgroup);
    issue_dq(c);
    ping_pong_signal_other(c->warpgroup);
    wgmma_wait<0>();
    pin<32>(c->dq);
    warp_arrive(smem.k_pipeline.empty);
    mbarrier_arrive(&smem.tile_pipeline.empty[c->tiles % 2]);
    write_gradient(c, wait_next_stage(c), c->dk, params->common.problem.product_scale,
                   &smem.gradient_full[1]);
    wait_dq_buffer(c);
    if (finishes) {
        write_finished_dq(params, c, from_accum);
    } else {
        UNROLL
        for (int i = 0; i < 8; i++) write_unfinished_dq(c, i, true);
    }
    publish(dq_full(c));
}

DEVICE void consume_tile(const Params *params, Consumer *c, int steps) {
    const FusedTile *t = tile_of(c);
    const int finishing = uniform(t->finishing_step);
    // Finishing steps start from dq_accum, unless no other tile sees their block.
    const int reading = max_int(finishing, uniform(t->storing_steps));
    const int key = t->seq.keys.begin + 64 * c->warpgroup;
    const range unmasked = unmasked_rows<true>(&t->seq, key, key + 64);
    // With split rows every step takes the masking path, which subtracts their row maxima.
    const int first_unmasked = uniform(
        c->split_rows && !IN_PIECES ? steps : steps_above(params, t, unmasked.end - BLOCK_ROWS));
    const int end_unmasked = uniform(steps_above(params, t, unmasked.begin - 1));
    const int masked = PREPARED_MASKS ? uniform(masked_steps(params, t)) : 0;

    // Prologue: the first step's S and dP.
    consumer_wait(&smem.k_pipeline, c->tiles);
    UNROLL
    for (int i = 0; i < HELD_K_FRAGMENTS; i++)
        ldmatrix_x4(c->k + 4 * i, key_fragment(c, smem.kv[c->tiles % 2], i));
    unsigned stage = wait_next_stage(c), next_stage;
    hold_lse(c, stage, c->steps);
    consumer_wait(&smem.v_pipeline, c->tiles);
    ping_pong_wait(c->warpgroup);
    issue_s(c, stage);
    issue_dp(c, stage);
    ping_pong_signal_other(c->warpgroup);

    // Mainloop. Its dQ is that of step - 1, hence `>` in the tests of `finishing` and `reading`.
    NO_UNROLL
    for (int step = 0;; step++) {
        // Step 0 has no step before it. That dQ is computed from stale data and dropped, because
        // ptxas serialises the wgmmas if there is a branch around them.
        const bool later = step > 0, last = step == steps - 1, finishes = step > finishing;
        // Under a prepared mask, the two flags ask for masking by cells, and for split rows.
        softmax_backward_step(params, c, stage,
                              PREPARED_MASKS ? step < masked : step >= end_unmasked,
                              PREPARED_MASKS ? c->split_rows : step < first_unmasked);
        if (last) warp_arrive(smem.v_pipeline.empty);
        start_dq(c, step > reading);
        next_stage = wait_next_stage(c);
        wait_dq_buffer(c);

        ping_pong_wait(c->warpgroup);
        issue_dq(c);
        issue_dv_dk(c, stage, later, later && !finishes);
        if (finishes) write_finished_dq(params, c, step > reading);
        if (last) break;
        hold_lse(c, next_stage, c->steps + 1);
        issue_s(c, next_stage);
        fence_proxy_async();
        wgmma_wait<1>();
        issue_dp(c, next_stage);
        ping_pong_signal_other(c->warpgroup);
        end_step(c, stage, later);
        stage = next_stage;
    }
    fence_proxy_async();
    ping_pong_signal_other(c->warpgroup);
    wgmma_wait<0>();
    pin<HEAD_SIZE / 2>(c->dv);
    pin<HEAD_SIZE / 2>(c->dk);
    end_step(c, stage, steps > 1);
    epilogue(params, c, next_stage, steps > finishing, steps > reading);
}

DEVICE void run_consumer(const Params *params, int warpgroup) {
    Consumer state, *c = &state;
    c->steps = c->accums = c->stage = c->phase = 0;
    c->warpgroup = warpgroup;
    c->split_rows = has_split_rows(&params->common.problem);
    c->warp = uniform(threadIdx.x / 32 % 4);
    // The shuffles only stop ptxas from recomputing these from threadIdx at every use.
    c->lane_fragment = __shfl_sync(ALL_LANES, lane_fragment_offset(), lane_id());
    c->lane_vector = __shfl_sync(ALL_LANES, lane_id() * 16, lane_id());
    if (warpgroup == 1) ping_pong_signal_other(c->warpgroup);
    for (c->tiles = 0;; c->tiles++) {
        consumer_wait(&smem.tile_pipeline, c->tiles);
        const int steps = uniform(tile_of(c)->steps);
        if (steps == 0) break;
        consume_tile(params, c, steps);
    }
}

KERNEL(FUSED_THREADS, 1)(const __grid_constant__ Params params) {
    if (threadIdx.x == 0) init_barriers();
    if (threadIdx.x >= 32 && threadIdx.x < 32 + FUSED_TENSORS)
        prefetch_tensormap(&params.maps[lane_id()]);
    __syncthreads();
    pdl_launch_and_wait();

    const int warpgroup = uniform(threadIdx.x / 128);
    if (warpgroup == 0) {
        setmaxnreg_dec<24>();
        const int warp = uniform(threadIdx.x / 32);
        if (!elect_one()) return;
        if (warp == 0)
            run_loader(&params);
        else if (warp == 1)
            run_finisher(&params);
        else
            run_storer(&params, warp % 2);
    } else {
        setmaxnreg_inc<240>();
        run_consumer(&params, warpgroup - 1);
    }
}
