// Attention forward for Hopper.
//
// One persistent CTA runs on each SM. A tile is TILE_ROWS queries of one head; it visits the keys
// that they see in blocks, first to last. One producer thread picks tiles and loads Q, K and V by
// TMA into rings. Each consumer warpgroup owns 64 queries, and for block j does
//
//     issue S = Q K(j)^T, then O += P V(j-1)     warpgroups take turns at this
//     P = exp(S - base)                          the first part overlaps its own P V
#include "cuda/kernels/sm90/forward.h"

#include "cuda/kernels/sm90/wgmma.cuh"

constexpr sm90_forward_shape SHAPE = sm90_forward_shape_for(HEAD_SIZE, GENERAL);
constexpr bool Q_IN_REGISTERS = SHAPE.q_slots == 1 && HEAD_SIZE <= 128 && !GENERAL;
#include "cuda/kernels/sm90/forward_shared.cuh"

enum {
    STEPS = HEAD_SIZE / 16,
    HALF_KEYS = BLOCK_KEYS / 32 * 16,
    PRODUCER_REGISTERS = CONSUMERS == 2 ? 24 : 32,
    CONSUMER_REGISTERS = CONSUMERS == 2 ? 240 : 160,
    // Weights per thread computed while P V still reads the old P: as many as spare registers hold.
    EARLY_WEIGHTS = CONSUMERS == 3                ? 8
                    : HEAD_SIZE == 256 || GENERAL ? 16
                                                  : 28,
};

struct Consumer {
    float s[BLOCK_KEYS / 2], o[HEAD_SIZE / 2];
    uint32_t p[BLOCK_KEYS / 4], q[4 * STEPS];
    float terms[2];       // each row's first_try_term
    float sum[2];         // of this thread's weights only
    range clear;          // keys that all the warpgroup's queries see
    int key, last_key;    // the first of this block, and of the tile's last
    unsigned tiles, slot; // the positions in the rings
    int warpgroup;
    bool o_started;
};

DEVICE const Tile *tile_of(const Consumer *c) { return &smem.tiles[c->tiles % TILE_SLOTS]; }

DEVICE Corner corner_of(const Params *params, const Consumer *c) {
    const Tile *t = tile_of(c);
    return corner_at(&params->problem, &t->seq, t->head, t->row + WARP_ROWS * consumer_warp(),
                     c->key);
}

template <int KEYS> DEVICE void issue_qk(Consumer *c) {
    const auto q = operand<ALONG_COLUMNS>(smem.q[c->tiles % Q_SLOTS], 64 * c->warpgroup);
    const auto k = operand<ALONG_COLUMNS>(smem.kv[K][c->slot % KV_SLOTS]);
    issue_row_products<KEYS, HEAD_SIZE, Q_IN_REGISTERS * STEPS>(c->s, q, k, c->q);
}

template <int KEYS> DEVICE void issue_pv(Consumer *c) {
    await(&smem.kv_ring[V], c->slot - 1);
    wgmma_fence();
    issue_weighted_rows<KEYS, HEAD_SIZE>(c->o, c->p, smem.kv[V][(c->slot - 1) % KV_SLOTS],
                                         c->o_started);
    wgmma_commit();
    c->o_started = true;
}

enum Hiding { CLEAR, MAY_HIDE };

// Leaves the block's finished scores in s.
template <int KEYS, int PENDING, Hiding HIDING = MAY_HIDE>
DEVICE void await_scores(const Params *params, Consumer *c) {
    wgmma_wait<PENDING>();
    pin<KEYS / 2>(c->s);
    release(&smem.kv_ring[K], c->slot);
    if (HIDING == CLEAR) return;
    if (Q_IN_REGISTERS ? PENDING == 0 : c->key == c->last_key)
        release_by_lane(&smem.q_ring, c->tiles);
    with_known_options(&params->problem, [&](const attention_problem *p) {
        Corner at = corner_of(params, c);
        at.p = p;
        finish_scores<KEYS / 2>(at, c->s, c->key < c->clear.begin, c->clear.end < c->key + KEYS);
    });
}

DEVICE void await_pv(Consumer *c) {
    wgmma_wait<0>();
    pin<HEAD_SIZE / 2>(c->o);
    release(&smem.kv_ring[V], c->slot - 1);
}

template <int KEYS> DEVICE void pack_weights(const Params *params, Consumer *c, float *w) {
    drop_weights<KEYS / 2>(corner_of(params, c), w);
    pack_operand<KEYS / 2>(c->p, w);
}

// In the units of s. The four threads of a row agree on its base.
DEVICE float2 &stored_bases() { return smem.bases[threadIdx.x - 128]; }

DEVICE void set_bases(const Params *params, Consumer *c, const float *bases) {
    stored_bases() = {bases[0], bases[1]};
    UNROLL
    for (int r = 0; r < 2; r++) c->terms[r] = first_try_term(bases[r], to_log2(params));
}

template <int KEYS>
DEVICE void rebase(const Params *params, Consumer *c, const float *block_sum, float *bases,
                   float *shrink) {
    bases[0] = stored_bases().x, bases[1] = stored_bases().y;
    raise_bases<KEYS>(params, c->s, block_sum, bases, c->sum, shrink);
    set_bases(params, c, bases);
}

DEVICE void rescale_output(Consumer *c, const float *shrink) {
    UNROLL
    for (int i = 0; i < HEAD_SIZE / 2; i++) c->o[i] *= shrink[row_of(i)];
}

DEVICE void end_block(Consumer *c) {
    c->slot++;
    c->key += BLOCK_KEYS;
}

DEVICE void first_block(const Params *params, Consumer *c) {
    await(&smem.kv_ring[K], c->slot);
    wait_turn(c->warpgroup);
    issue_qk<BLOCK_KEYS>(c);
    pass_turn(c->warpgroup);
    if (c->tiles > 0) return_out_slots(c->slot - 1);
    await_scores<BLOCK_KEYS, 0>(params, c);

    float w[BLOCK_KEYS / 2], bases[2];
    UNROLL
    for (int r = 0; r < 2; r++) bases[r] = fmaxf(row_max<BLOCK_KEYS / 2>(c->s, r), LOWEST_PRODUCT);
    set_bases(params, c, bases);
    redo_weights<BLOCK_KEYS / 2>(params, c->s, bases, w, c->sum);
    pack_weights<BLOCK_KEYS>(params, c, w);
    pin<BLOCK_KEYS / 4>(c->p);
    c->o_started = false;
    end_block(c);
}

// ALiBi's scores rise in every block, so a stale maximum would redo them all.
enum Maximum { STALE, RUNNING };

template <int KEYS, Hiding HIDING = MAY_HIDE, Maximum MAXIMUM = STALE>
DEVICE void later_block(const Params *params, Consumer *c) {
    await(&smem.kv_ring[K], c->slot);
    wait_turn(c->warpgroup);
    issue_qk<KEYS>(c);
    issue_pv<BLOCK_KEYS>(c);
    pass_turn(c->warpgroup);
    await_scores<KEYS, 1, HIDING>(params, c);

    constexpr int EARLY = min_int(EARLY_WEIGHTS, KEYS / 2);
    const float outgrown[] = {INFINITY, INFINITY};
    float w[KEYS / 2], sum[2], bases[2], shrink[2] = {};
    if (MAXIMUM == RUNNING) rebase<KEYS>(params, c, outgrown, bases, shrink);
    try_weights<0, EARLY>(params, c->s, c->terms, w, sum);
    // This changes no result. ptxas hoists a wgmma wait above any arithmetic in its basic block,
    // undoing the overlap; a branch that depends on the early weights keeps them ahead of it.
    if (__builtin_expect(__any_sync(ALL_LANES, fmaxf(sum[0], sum[1]) > WEIGHT_LIMIT), 0))
        wgmma_wait<0>();
    await_pv(c);
    pin<KEYS / 2>(c->s);
    try_weights<EARLY, KEYS / 2>(params, c->s, c->terms, w, sum);
    if (!GENERAL) pack_weights<KEYS>(params, c, w);
    if (MAXIMUM == RUNNING) {
        rescale_output(c, shrink);
    } else if (needs_redo(sum, c->sum)) {
        rebase<KEYS>(params, c, sum, bases, shrink);
        rescale_output(c, shrink);
        redo_weights<KEYS / 2>(params, c->s, bases, w, sum);
        if (!GENERAL) pack_weights<KEYS>(params, c, w);
    }
    if (GENERAL) pack_weights<KEYS>(params, c, w);
    UNROLL
    for (int r = 0; r < 2; r++) c->sum[r] += sum[r];
    pin<KEYS / 4>(c->p);
    pin<HEAD_SIZE / 2>(c->o);
    end_block(c);
}

// Each warp stores its own 16 rows, so warps do not wait for each other.
DEVICE void store_rows(const Params *params, const Consumer *c, const float *norm) {
    enum { WARPS_PER_SLOT = 2 * CONSUMERS };
    const int warp = uniform(consumer_warp()), row = warp % WARPS_PER_SLOT * WARP_ROWS;
    auto *buffer = smem.kv[warp / WARPS_PER_SLOT][c->slot % KV_SLOTS];
    store_strip<HEAD_SIZE>(c->o, norm, buffer, row, &params->out, &tile_of(c)->out,
                           warp * WARP_ROWS);
}

template <int KEYS> DEVICE void end_tile(const Params *params, Consumer *c) {
    issue_pv<KEYS>(c);
    const float bases[] = {stored_bases().x, stored_bases().y};
    float norm[2] = {};
    if (!is_split_kv()) close_rows(corner_of(params, c), bases, c->sum, norm);
    await_pv(c);
    await(&smem.kv_ring[K], c->slot);
    await(&smem.kv_ring[V], c->slot);
    if (is_split_kv())
        store_partial(corner_of(params, c), bases, c->sum, c->o);
    else
        store_rows(params, c, norm);
    c->slot++;
    c->tiles++;
}

DEVICE void consume_tile(const Params *params, Consumer *c, int blocks) {
    const Tile *t = tile_of(c);
    const int row = t->row + 64 * c->warpgroup;
    const range clear = keys_seen_by_all(&t->seq, row, row + 64);
    c->clear = {uniform(clear.begin), uniform(clear.end)};
    c->key = uniform(t->first_key);
    c->last_key = c->key + (blocks - 1) * BLOCK_KEYS;
    // This warpgroup may see nothing in the second half of the last block.
    const bool half =
        !GENERAL && blocks > 1 &&
        uniform(keys_seen_by_any(&t->seq, row, row + 64).end) <= c->last_key + HALF_KEYS;
    const int end = c->last_key + !half;
    if (Q_IN_REGISTERS) {
        UNROLL
        for (int i = 0; i < STEPS; i++)
            ldmatrix_x4(c->q + 4 * i, lane_square(smem.q[0], WARP_ROWS * consumer_warp(), i));
    }

    first_block(params, c);
    if (GENERAL && has(&params->problem.alibi)) {
        NO_UNROLL
        while (c->key < end) later_block<BLOCK_KEYS, MAY_HIDE, RUNNING>(params, c);
    }
    // Even when skipped, the code for hiding delays the softmax. So most blocks have a loop
    // without.
    const int last_clear = min_int(c->clear.end, c->last_key) - BLOCK_KEYS;
    NO_UNROLL
    while (c->key < end) {
        NO_UNROLL
        while (!GENERAL && c->key >= c->clear.begin && c->key <= last_clear)
            later_block<BLOCK_KEYS, CLEAR>(params, c);
        if (c->key < end) later_block<BLOCK_KEYS>(params, c);
    }
    if (half) {
        later_block<HALF_KEYS>(params, c);
        end_tile<HALF_KEYS>(params, c);
    } else {
        end_tile<BLOCK_KEYS>(params, c);
    }
}

// A warpgroup whose rows are past the last query only passes on its turns and its slots.
DEVICE void sit_out_tile(Consumer *c, int blocks) {
    NO_UNROLL
    for (int j = 0; j < blocks; j++, c->slot++) {
        await(&smem.kv_ring[K], c->slot);
        wait_turn(c->warpgroup);
        pass_turn(c->warpgroup);
        if (j == 0 && c->tiles > 0) return_out_slots(c->slot - 1);
        if (j == 0) release_by_lane(&smem.q_ring, c->tiles);
        release(&smem.kv_ring[K], c->slot);
        await(&smem.kv_ring[V], c->slot);
        __syncwarp();
        release(&smem.kv_ring[V], c->slot);
    }
    await(&smem.kv_ring[K], c->slot);
    await(&smem.kv_ring[V], c->slot);
    c->slot++;
    c->tiles++;
}

DEVICE void consume(const Params *params, int warpgroup) {
    Consumer state, *c = &state;
    c->tiles = c->slot = 0;
    c->warpgroup = warpgroup;
    if (warpgroup == CONSUMERS - 1) pass_turn(warpgroup);
    for (;;) {
        await(&smem.q_ring, c->tiles);
        const int blocks = uniform(tile_of(c)->blocks);
        if (blocks == 0) break;
        if (uniform(tile_of(c)->row + 64 * warpgroup < tile_of(c)->seq.q_length))
            consume_tile(params, c, blocks);
        else
            sit_out_tile(c, blocks);
    }
    bulk_wait_read();
}

KERNEL(SHAPE.threads, 1)(const __grid_constant__ Params params) {
    set_up(&params);
    __syncthreads();

    const int warpgroup = uniform(threadIdx.x / 128);
    if (warpgroup == 0) {
        setmaxnreg_dec<PRODUCER_REGISTERS>();
        const int warp = uniform(threadIdx.x / 32);
        if (warp == 0) {
            if (elect_one()) produce(&params);
        } else if (warp >= 2 && is_mapped(&params.problem.cache)) {
            load_pages(&params, warp - 2);
        }
    } else {
        setmaxnreg_inc<CONSUMER_REGISTERS>();
        consume(&params, warpgroup - 1);
    }
}
