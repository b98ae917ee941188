// The whole attention backward in one pass, for Hopper, at head sizes up to 128.
//
// One persistent CTA runs on each SM. A tile is TILE_KEYS keys of one head; it keeps their dK and
// dV in registers and visits the blocks of queries that see them. Each of two consumer warpgroups
// (sides) owns 64 keys. They take turns at the tensor cores, and a turn issues five products
// without a pause:
//
//     dQ = dS K                     for the step before: it needs both sides' dS, in shared memory
//     dV += P^T dO, dK += dS^T Q    for this step; dQ and dS are written out under these
//     S^T = K Q^T, dP^T = V dO^T    for the next step
//
// P and dS are computed during the other side's turn. wgmma has priority in shared memory, and one
// that is 64 wide with both operands there leaves no bandwidth over. So the consumers' own loads
// and stores are placed under dV and dK, whose A operands are registers.
//
// dQ is summed over tiles in float32, in the workspace. The first tile to reach a block stores
// there, so nothing is zeroed, and the others add. With params->finish the last one reads the sum
// instead, and writes grad_q itself.
#include "cuda/attention/backward/fused_movers.cuh"

enum {
    SCORES = BLOCK_ROWS / 2,
    // These two use up the registers: 16-wide steps of K, and strips of lse, that are held there.
    HELD_K_STEPS = SCORE_MODS         ? 0
                   : HEAD_SIZE == 128 ? 5
                                      : 3,
    HELD_LSE_M_TILES = SCORE_MODS         ? 0
                       : HEAD_SIZE == 128 ? 4
                                          : 1,
};

// Rows are keys, except in dq.
struct Consumer {
    float dk[HEAD_SIZE / 2], dv[HEAD_SIZE / 2];
    float s[SCORES], dp[SCORES];
    float dq[32];                           // lives while s is dead
    uint32_t p[SCORES / 2], ds[SCORES / 2]; // live while dp is dead
    uint32_t k[4 * max_int(HELD_K_STEPS, 1)];
    float4 lse[max_int(HELD_LSE_M_TILES, 1)];
    unsigned tiles, steps, sums; // finished so far: the positions in the rings
    unsigned slot, phase;        // of the next stage
    int side, warp;
    bool split;             // has_split_rows
    unsigned lane_fragment; // lane_fragment_offset()
    unsigned lane_vector;   // 16 * lane
};

DEVICE const Tile *tile_of(const Consumer *c) { return &smem.tiles[c->tiles % 2]; }
DEVICE float4 *vector_at(const void *base, unsigned bytes) {
    return (float4 *)((char *)base + bytes);
}
DEVICE int first_key(const Consumer *c) { return 64 * c->side + WARP_ROWS * c->warp; }

// 16 columns of this warp's keys.
DEVICE char *key_fragment(const Consumer *c, char (*matrix)[TILE_KEYS][SLAB_ROW_BYTES], int step) {
    return lane_fragment(matrix, first_key(c), step, c->lane_fragment);
}

DEVICE void warp_arrive(uint64_t *bar) {
    if (elect_one()) mbarrier_arrive(bar);
}

// Turns also order the accesses to smem.ds: a side writes it only in its turn, and fences before
// passing.
DEVICE void ping_pong_wait(const Consumer *c) { bar_sync(1 + c->side, 256); }
DEVICE void ping_pong_signal(const Consumer *c) { bar_arrive(2 - c->side, 256); }

DEVICE unsigned next_stage(Consumer *c) {
    const unsigned slot = c->slot;
    mbarrier_wait(&smem.stage_pipeline.full[slot], c->phase);
    c->phase ^= slot == STAGES - 1;
    c->slot = slot == STAGES - 1 ? 0 : slot + 1;
    return slot;
}

// S is computed in pieces as wide as dQ, or ptxas cannot give them the same registers.
DEVICE void issue_s(Consumer *c, unsigned slot) {
    issue_row_products<BLOCK_ROWS, HEAD_SIZE, HELD_K_STEPS, 64>(
        c->s, operand<ALONG_COLUMNS>(smem.kv[c->tiles % 2], 64 * c->side),
        operand<ALONG_COLUMNS>(smem.stage[slot].q), c->k);
}

DEVICE void issue_dp(Consumer *c, unsigned slot) {
    issue_row_products<BLOCK_ROWS, HEAD_SIZE>(
        c->dp, operand<ALONG_COLUMNS>(smem.kv[~c->tiles % 2], 64 * c->side),
        operand<ALONG_COLUMNS>(smem.stage[slot].grad_out));
}

// For the step before c->steps.
DEVICE void issue_dq(Consumer *c) {
    const auto ds = operand<DOWN_ROWS>(&smem.ds[~c->steps % 2][part_row(c->side) / 64]);
    const auto k = operand<DOWN_ROWS>(&smem.kv[c->tiles % 2][SLABS == 1 ? 0 : c->side]);
    pin<32>(c->dq);
    wgmma_fence();
    UNROLL
    for (int i = 0; i < TILE_KEYS / 16; i++)
        wgmma<64, DOWN_ROWS, DOWN_ROWS>(c->dq, step_of<DOWN_ROWS>(ds, i), step_of<DOWN_ROWS>(k, i),
                                        1);
    wgmma_commit();
}

DEVICE float4 load_stats(const Consumer *c, unsigned slot, unsigned steps, Stat which, int m_tile) {
    const m_tile_stats *stats = &smem.stats[STATS_PIPELINE ? steps % 2 : slot][m_tile];
    return load_shared(vector_at(which == LSE ? stats->lse : stats->delta, c->lane_vector % 64));
}

DEVICE void hold_lse(Consumer *c, unsigned slot, unsigned steps) {
    UNROLL
    for (int i = 0; i < HELD_LSE_M_TILES; i++) c->lse[i] = load_stats(c, slot, steps, LSE, i);
}

// Never executed. A wgmma that might use x makes ptxas compute x in place, in the accumulator's own
// registers, where otherwise it scatters x and spills. The branch also keeps later waits below that
// work.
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

DEVICE FragmentCoord coord_of(const Params *params, const Consumer *c, unsigned slot) {
    const sequence *seq = &tile_of(c)->seq;
    const unsigned lane = fresh_lane_id();
    return {&params->common.problem, seq, smem.stage_steps[slot].head,
            smem.stage_steps[slot].row + (int)(lane % 4 * 2),
            seq->keys.begin + first_key(c) + (int)(lane / 4)};
}

// 8 elements of dp become 4 pairs of dS and 4 of P.
DEVICE void pack_m_tile(float *dp, const float *ds, const float *w) {
    uint32_t pairs[8];
    pack_operand<8>(pairs, ds);
    pack_operand<8>(pairs + 4, w);
    UNROLL
    for (int i = 0; i < 8; i++) dp[i] = __uint_as_float(pairs[i]);
}

// These two await S and dP, and pack every strip.
DEVICE void differentiate_general(const Params *params, Consumer *c, unsigned slot, bool mask_start,
                                  bool mask_end) {

    enum { PIECE = 16 }; // what registers allow at once
    prefetch_bias<SCORES, true>(coord_of(params, c, slot), -BLOCK_ROWS);
    wgmma_wait<0>();
    pin<SCORES>(c->s);
    pin<SCORES>(c->dp);
    with_known_split(
        &params->common.problem, c->split, [&](const attention_problem *p, bool split) {
            UNROLL
            for (int first = 0; first < SCORES; first += PIECE) {
                FragmentCoord at = coord_of(params, c, slot);
                at.p = p;
                at.query += column_of(first);
                differentiate<PIECE, true, PRODUCT_GRADIENTS, false>(
                    at, 0, &smem.stats[STATS_PIPELINE ? c->steps % 2 : slot][first / 8],
                    c->s + first, c->dp + first, mask_start, mask_end, split);
                UNROLL
                for (int i = first; i < first + PIECE; i += 8)
                    pack_m_tile(c->dp + i, c->dp + i, c->s + i);
            }
        });
    __syncwarp();
}

// The same sums, laid out by hand around the two waits.
DEVICE void differentiate_plain(const Params *params, Consumer *c, unsigned slot, bool mask_start,
                                bool mask_end) {
    const attention_problem *p = &params->common.problem;
    float *s = c->s, *dp = c->dp;
    wgmma_wait<1>();
    pin<SCORES>(s);
    if (mask_start || mask_end) {
        if (c->split) subtract_row_max<SCORES, true>(coord_of(params, c, slot), s);
        apply_mask<SCORES, true>(coord_of(params, c, slot), s, mask_start, mask_end);
        hold_lse(c, slot, c->steps); // again, so that hiding may use its registers
    }
    UNROLL
    for (int m_tile = 0; m_tile < BLOCK_M_TILES; m_tile++) {
        const float4 lse =
            m_tile < HELD_LSE_M_TILES ? c->lse[m_tile] : load_stats(c, slot, c->steps, LSE, m_tile);
        UNROLL
        for (int i = 8 * m_tile; i < 8 * m_tile + 8; i++)
            s[i] = ex2(fmaf(s[i], params->common.scale_log2, -stat_of(lse, i)));
    }
    keep_in_place<64>(s, p->samples < 0);

    wgmma_wait<0>();
    pin<SCORES>(dp);
    UNROLL
    for (int m_tile = 0; m_tile < BLOCK_M_TILES; m_tile++) {
        const float4 delta = load_stats(c, slot, c->steps, DELTA, m_tile);
        const float *w = s + 8 * m_tile;
        float ds[8];
        UNROLL
        for (int i = 0; i < 8; i++) ds[i] = w[i] * (dp[8 * m_tile + i] - stat_of(delta, i));
        pack_m_tile(dp + 8 * m_tile, ds, w);
    }
}

// Leaves P and dS packed as A operands.
DEVICE void differentiate_step(const Params *params, Consumer *c, unsigned slot, bool mask_start,
                               bool mask_end) {
    if (SCORE_MODS)
        differentiate_general(params, c, slot, mask_start, mask_end);
    else
        differentiate_plain(params, c, slot, mask_start, mask_end);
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

// NULL for a strip past the sequence's end.
DEVICE const m_tile_sum *announced_sum(const Consumer *c) {
    const Sum *sum = &smem.sums[c->sums % 2];
    return c->warp < sum->count[c->side] ? sum->m_tiles[c->side] + c->warp : nullptr;
}

// A block that this tile finishes starts from the other tiles' sum.
DEVICE void start_dq(Consumer *c, bool from_sum) {
    UNROLL
    for (int i = 0; i < 32; i++) c->dq[i] = 0;
    if (!from_sum) return;
    consumer_wait(&smem.sum_pipeline, c->sums);
    const m_tile_sum *sum = announced_sum(c);
    if (!sum) return;
    UNROLL
    for (int i = 0; i < 8; i++) {
        const float4 x = __ldcg(vector_at(sum->x[i], c->lane_vector));
        c->dq[4 * i] = x.x, c->dq[4 * i + 1] = x.y, c->dq[4 * i + 2] = x.z, c->dq[4 * i + 3] = x.w;
    }
}

// The buffer is about to take dQ of step c->steps - 1, so that of c->steps - 2 must have left.
DEVICE void wait_dq_buffer(const Consumer *c) {
    mbarrier_wait(&smem.dq_pipeline[c->side].empty[c->steps % 2], ~(c->steps / 2) & 1);
}

DEVICE uint64_t *dq_full(const Consumer *c) {
    return &smem.dq_pipeline[c->side].full[~c->steps % 2];
}

DEVICE void write_partial_dq(const Consumer *c, int i, bool really) {
    store_shared_if(really, vector_at(smem.dq[c->side][c->warp].partial.x[i], c->lane_vector),
                    c->dq + 4 * i);
}

DEVICE void write_finished_dq(const Params *params, Consumer *c, bool from_sum) {
    const float scale[] = {params->common.problem.product_scale,
                           params->common.problem.product_scale};
    UNROLL
    for (int i = 0; i < 4; i++)
        write_fragment(lane_fragment(smem.dq[c->side][c->warp].finished, 0, i, c->lane_fragment),
                       c->dq + 8 * i, scale);
    if (!from_sum) return;
    if (const m_tile_sum *sum = announced_sum(c))
        discard_line(vector_at(sum, 128 * fresh_lane_id()));
    mbarrier_arrive(&smem.sum_pipeline.empty[c->sums++ % 2]);
}

DEVICE void publish(uint64_t *full) {
    fence_proxy_async();
    __syncwarp();
    warp_arrive(full);
}

DEVICE void write_gradient(const Consumer *c, unsigned slot, const float *x, float scale,
                           uint64_t *full) {
    const float factors[] = {scale, scale};
    UNROLL
    for (int i = 0; i < HEAD_SIZE / 16; i++)
        write_fragment(key_fragment(c, smem.stage[slot].gradient, i), x + 8 * i, factors);
    publish(full);
}

// Issues dV and dK, and awaits dQ in between. A warp stalls once about eight wgmmas are in flight,
// so the stores go among them rather than after.
DEVICE void issue_dv_dk(Consumer *c, unsigned slot, bool accumulate, bool write_dq) {
    const auto q = operand<DOWN_ROWS>(smem.stage[slot].q);
    issue_weighted_rows<BLOCK_ROWS, HEAD_SIZE>(c->dv, c->p, smem.stage[slot].grad_out, accumulate);
    wgmma_commit();
    wgmma_wait<1>();
    pin<32>(c->dq);
    UNROLL
    for (int m_tile = 0; m_tile < BLOCK_M_TILES; m_tile++) {
        UNROLL
        for (int i = 0; i < 8 / BLOCK_M_TILES; i++)
            write_partial_dq(c, 8 / BLOCK_M_TILES * m_tile + i, write_dq);
        wgmma<HEAD_SIZE, DOWN_ROWS>(c->dk, c->ds + 4 * m_tile, step_of<DOWN_ROWS>(q, m_tile),
                                    m_tile > 0 || accumulate);
        stmatrix_x4(key_fragment(c, smem.ds[c->steps % 2], m_tile), c->ds + 4 * m_tile);
    }
    wgmma_commit();
}

DEVICE void end_step(Consumer *c, unsigned slot, bool wrote_dq) {
    mbarrier_arrive(&smem.stage_pipeline.empty[slot]);
    __syncwarp();
    if (wrote_dq) warp_arrive(dq_full(c));
    c->steps++;
}

// One more turn for the last step's dQ, with dV and dK written around it.
DEVICE void end_tile(const Params *params, Consumer *c, unsigned dv_slot, bool finishes,
                     bool from_sum) {
    write_gradient(c, dv_slot, c->dv, params->common.problem.value_scale, &smem.gradient_full[0]);
    start_dq(c, from_sum);
    ping_pong_wait(c);
    issue_dq(c);
    ping_pong_signal(c);
    wgmma_wait<0>();
    pin<32>(c->dq);
    warp_arrive(smem.k_pipeline.empty);
    mbarrier_arrive(&smem.tile_pipeline.empty[c->tiles % 2]);
    write_gradient(c, next_stage(c), c->dk, params->common.problem.product_scale,
                   &smem.gradient_full[1]);
    wait_dq_buffer(c);
    if (finishes) {
        write_finished_dq(params, c, from_sum);
    } else {
        UNROLL
        for (int i = 0; i < 8; i++) write_partial_dq(c, i, true);
    }
    publish(dq_full(c));
}

DEVICE void consume_tile(const Params *params, Consumer *c, int steps) {
    const Tile *t = tile_of(c);
    const int finishing = uniform(t->finishing_step),
              summing = max_int(finishing, uniform(t->storing_steps));
    const int key = t->seq.keys.begin + 64 * c->side;
    const range unmasked = unmasked_rows<true>(&t->seq, key, key + 64);
    // With split rows, every step leaves the quick path as if it hid something.
    const int first_unmasked = uniform(
        c->split && !SCORE_MODS ? steps : steps_above(params, t, unmasked.end - BLOCK_ROWS));
    const int end_unmasked = uniform(steps_above(params, t, unmasked.begin - 1));

    consumer_wait(&smem.k_pipeline, c->tiles);
    UNROLL
    for (int i = 0; i < HELD_K_STEPS; i++)
        ldmatrix_x4(c->k + 4 * i, key_fragment(c, smem.kv[c->tiles % 2], i));
    unsigned slot = next_stage(c), next_slot;
    hold_lse(c, slot, c->steps);
    consumer_wait(&smem.v_pipeline, c->tiles);
    ping_pong_wait(c);
    issue_s(c, slot);
    issue_dp(c, slot);
    ping_pong_signal(c);

    NO_UNROLL
    for (int step = 0;; step++) {
        // The first turn has no step before it. Its dQ is computed from stale data and dropped,
        // because ptxas serialises the wgmmas if there is a branch around them.
        const bool later = step > 0, last = step == steps - 1, finishes = step > finishing;
        differentiate_step(params, c, slot, step >= end_unmasked, step < first_unmasked);
        if (last) warp_arrive(smem.v_pipeline.empty);
        start_dq(c, step > summing);
        next_slot = next_stage(c);
        wait_dq_buffer(c);

        ping_pong_wait(c);
        issue_dq(c);
        issue_dv_dk(c, slot, later, later && !finishes);
        if (finishes) write_finished_dq(params, c, step > summing);
        if (last) break;
        hold_lse(c, next_slot, c->steps + 1);
        issue_s(c, next_slot);
        fence_proxy_async();
        wgmma_wait<1>();
        issue_dp(c, next_slot);
        ping_pong_signal(c);
        end_step(c, slot, later);
        slot = next_slot;
    }
    fence_proxy_async();
    ping_pong_signal(c);
    wgmma_wait<0>();
    pin<HEAD_SIZE / 2>(c->dv);
    pin<HEAD_SIZE / 2>(c->dk);
    end_step(c, slot, steps > 1);
    end_tile(params, c, next_slot, steps > finishing, steps > summing);
}

DEVICE void run_consumer(const Params *params, int side) {
    Consumer state, *c = &state;
    c->steps = c->sums = c->slot = c->phase = 0;
    c->side = side;
    c->split = has_split_rows(&params->common.problem);
    c->warp = uniform(threadIdx.x / 32 % 4);
    // The shuffles change nothing, but stop ptxas from recomputing these from threadIdx at every
    // use.
    c->lane_fragment = __shfl_sync(ALL_LANES, lane_fragment_offset(), lane_id());
    c->lane_vector = __shfl_sync(ALL_LANES, lane_id() * 16, lane_id());
    if (side == 1) ping_pong_signal(c);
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
