// Attention forward for Hopper.
//
// One persistent CTA runs on each SM. A tile is TILE_ROWS queries of one head; it visits the keys
// that they see in blocks, first to last. One producer thread picks tiles and loads Q, K and V by
// TMA into rings. Each consumer warpgroup owns 64 queries, and for block j does
//
//     issue S = Q K(j)^T, then O += P V(j-1)     warpgroups take turns at this
//     P = exp(S - base)                          the first part overlaps its own P V
//
// Softmax does not depend on the base, which only has to keep the numbers in range. So the base is
// the row maximum of block 0, and later blocks neither look for a maximum nor rescale O. If their
// weights turn out too large, S is still intact: the warp raises the base and computes them again.
//
// The output leaves through one more slot of the K ring and one of the V ring.
#include "cuda/kernels/sm90/forward.h"

#include "cuda/kernels/scores.cuh"
#include "cuda/kernels/sm90/ring.cuh"
#include "cuda/kernels/sm90/tickets.cuh"
#include "cuda/kernels/sm90/wgmma.cuh"

typedef sm90_forward_params Params;
constexpr sm90_forward_shape SHAPE = sm90_forward_shape_for(HEAD_SIZE, GENERAL);
enum {
    CONSUMERS = SHAPE.consumers,
    TILE_ROWS = SHAPE.tile_rows,
    BLOCK_KEYS = SHAPE.block_keys,
    Q_SLOTS = SHAPE.q_slots,
    KV_SLOTS = SHAPE.kv_slots,
    TILE_SLOTS = 4, // more than Q_SLOTS, so a description outlives its tile without a barrier
    STEPS = HEAD_SIZE / 16,
    PRODUCER_REGISTERS = CONSUMERS == 2 ? 24 : 32,
    CONSUMER_REGISTERS = CONSUMERS == 2 ? 240 : 160,
    Q_IN_REGISTERS = Q_SLOTS == 1 && HEAD_SIZE <= 128 && !GENERAL,
    // Weights per thread computed while P V still reads the old P: as many as spare registers hold.
    EARLY_WEIGHTS = CONSUMERS == 3     ? 8
                    : HEAD_SIZE == 256 ? 16
                                       : 28,
};

// The largest sum of one thread's weights for a row and block. In bf16, scores may pass the base by
// 41, and O stays finite while |v| times the number of blocks is below 8e19.
constexpr float WEIGHT_LIMIT = MATH == MATH_F16 ? 6e4F : 1e18F;

struct Tile {
    sequence seq;
    int head, row;
    int first_key;
    int blocks; // 0 tells the consumers to stop
    row_run out;
};

typedef Matrix<BLOCK_KEYS, HEAD_SIZE> KvBlock;
struct Shared {
    Matrix<TILE_ROWS, HEAD_SIZE> q[Q_SLOTS];
    KvBlock kv[2][KV_SLOTS];
    Tile tiles[TILE_SLOTS];
    Ring<Q_SLOTS> q_ring;
    Ring<KV_SLOTS> kv_ring[2];
};
enum { K, V };
static_assert(sizeof(Shared) <= SHAPE.smem_bytes && SHAPE.smem_bytes <= 227 * 1024);
static_assert(TILE_ROWS / 2 <= BLOCK_KEYS, "half of the output fits one slot");

extern __shared__ __align__(1024) char dynamic_smem[];
#define smem (*(Shared *)dynamic_smem)

// ---- Producer ----

DEVICE void load_block(const CUtensorMap *map, int which, unsigned n, row_run rows, int block) {
    uint64_t *full = claim(&smem.kv_ring[which], n);
    mbarrier_arrive_expect_tx(full, sizeof(KvBlock));
    load_matrix(smem.kv[which][n % KV_SLOTS], map, rows, block * BLOCK_KEYS, full, READ_AGAIN);
}

// Gives slot n - 1 of a ring to the tile before, for its output. This may have to wait, so it comes
// as late as the ring's order allows.
DEVICE void lend_slot(int which, unsigned n) {
    if (n > 0) mbarrier_arrive(claim(&smem.kv_ring[which], n - 1));
}

// Returns the number of blocks. A tile that sees no keys has one, which is all zeros and hidden.
DEVICE int load_tile(const Params *params, const tile *found, unsigned tiles, unsigned slot) {
    const attention_problem *p = &params->problem;
    const sequence *s = &found->seq;
    const range queries = tile_rows(&params->order, found);
    range keys = keys_seen_by_any(s, queries.begin, queries.end);
    if (is_empty(keys)) keys = {s->keys.begin, s->keys.begin};
    if (has_page_ends(&p->cache)) keys.begin -= (unsigned)keys.begin % params->box_keys;
    const int blocks = max_int((keys.end - keys.begin + BLOCK_KEYS - 1) / BLOCK_KEYS, 1);

    smem.tiles[tiles % TILE_SLOTS] = {
        *s,         found->head, queries.begin,
        keys.begin, blocks,      query_run(&p->out, s, found->head, queries)};
    const int kv_head = (unsigned)found->head / p->group;
    const row_run q = query_run(&p->q, s, found->head, queries);
    const row_run k = key_run(&p->k, s, kv_head, keys), v = key_run(&p->v, s, kv_head, keys);
    if (Q_SLOTS == 1 && !Q_IN_REGISTERS && tiles > 0) {
        // The tile before holds the slot until its last block, which leaves no time for a miss.
        UNROLL for (int slab = 0; slab < slabs_for(HEAD_SIZE); slab++)
            tma_prefetch(&params->q, q, slab);
    }
    uint64_t *full = claim(&smem.q_ring, tiles);
    await_previous_kernel();
    mbarrier_arrive_expect_tx(full, sizeof smem.q[0]);
    load_matrix(smem.q[tiles % Q_SLOTS], &params->q, q, 0, full, READ_ONCE);
    if (is_mapped(&p->cache)) return blocks;

    // V trails K by one block, the order in which the consumers free them.
    lend_slot(K, slot);
    NO_UNROLL for (int j = 0; j <= blocks; j++) {
        if (j < blocks) load_block(&params->k, K, slot + j, k, j);
        if (j == 0) lend_slot(V, slot);
        if (j > 0) load_block(&params->v, V, slot + j - 1, v, j - 1);
    }
    return blocks;
}

DEVICE void produce(const Params *params) {
    if (has_sequence_tensors(&params->problem)) await_previous_kernel();
    unsigned tiles = 0, slot = 0;
    tile found;
    while (find_tile(&params->problem, &params->order, next_ticket(&params->order, tiles), &found))
        slot += load_tile(params, &found, tiles++, slot) + 1;
    if (!is_mapped(&params->problem.cache)) {
        lend_slot(K, slot);
        lend_slot(V, slot);
    }
    smem.tiles[tiles % TILE_SLOTS].blocks = 0;
    mbarrier_arrive(claim(&smem.q_ring, tiles));
}

// A cache's K and V each have a warp instead, which follows the producer's tiles. A block is
// several boxes, none across a page's end, and a lane finds each.
DEVICE void load_pages(const Params *params, int which) {
    const attention_problem *p = &params->problem;
    const int row = lane_id() * params->box_keys;
    await_previous_kernel();
    for (unsigned tiles = 0, slot = 0;; tiles++, slot++) {
        await(&smem.q_ring, tiles);
        const Tile *t = &smem.tiles[tiles % TILE_SLOTS];
        if (lane_id() == 0) lend_slot(which, slot);
        if (t->blocks == 0) return;
        const int kv_head = (unsigned)t->head / p->group;
        NO_UNROLL for (int j = 0; j < t->blocks; j++, slot++) {
            const int key = t->first_key + j * BLOCK_KEYS + row;
            const int count =
                row < BLOCK_KEYS ? clamp_int(t->seq.keys.end - key, 0, params->box_keys) : 0;
            const key_place at = count ? place_key(&p->cache, t->seq.sample, key) : key_place{-1};
            const row_run run = rows_from(which == K ? &p->k : &p->v, max_int(at.page, 0), kv_head,
                                          at.row, at.page < 0 ? 0 : count);
            uint64_t *full = &smem.kv_ring[which].full[slot % KV_SLOTS];
            if (lane_id() == 0)
                mbarrier_arrive_expect_tx(claim(&smem.kv_ring[which], slot), sizeof(KvBlock));
            __syncwarp();
            UNROLL for (int slab = 0; slab < slabs_for(HEAD_SIZE); slab++) if (row < BLOCK_KEYS)
                tma_load(smem.kv[which][slot % KV_SLOTS][slab][row],
                         which == K ? &params->k : &params->v, run, 0, slab, full, READ_AGAIN);
        }
        __syncwarp();
        release(&smem.q_ring, tiles); // only now, or the producer would draw tickets far ahead
    }
}

// ---- Consumers ----

struct Consumer {
    float s[BLOCK_KEYS / 2], o[HEAD_SIZE / 2];
    uint32_t p[BLOCK_KEYS / 4], q[4 * STEPS];
    float base[2];        // in the units of s; the four threads of a row agree on it
    float sum[2];         // of this thread's weights only
    range clear;          // keys that all the warpgroup's queries see
    int key, last_key;    // the first of this block, and of the tile's last
    unsigned tiles, slot; // the positions in the rings
    int warpgroup;
    bool o_started;
};

DEVICE int consumer_warp() { return threadIdx.x / 32 - 4; }
DEVICE const Tile *tile_of(const Consumer *c) { return &smem.tiles[c->tiles % TILE_SLOTS]; }

DEVICE Corner corner_of(const Params *params, const Consumer *c) {
    const Tile *t = tile_of(c);
    return corner_at(&params->problem, &t->seq, t->head, t->row + WARP_ROWS * consumer_warp(),
                     c->key);
}

DEVICE void wait_turn(const Consumer *c) { bar_sync(1 + c->warpgroup, 256); }
DEVICE void pass_turn(const Consumer *c) {
    bar_arrive(c->warpgroup == CONSUMERS - 1 ? 1 : 2 + c->warpgroup, 256);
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

// Leaves the block's finished scores in s.
template <int KEYS, int PENDING> DEVICE void await_scores(const Params *params, Consumer *c) {
    wgmma_wait<PENDING>();
    pin<KEYS / 2>(c->s);
    release(&smem.kv_ring[K], c->slot);
    if (Q_IN_REGISTERS ? PENDING == 0 : c->key == c->last_key) release(&smem.q_ring, c->tiles);
    finish_scores<KEYS / 2>(corner_of(params, c), c->s,
                            c->key<c->clear.begin, c->key + KEYS> c->clear.end);
}

DEVICE void await_pv(Consumer *c) {
    wgmma_wait<0>();
    pin<HEAD_SIZE / 2>(c->o);
    release(&smem.kv_ring[V], c->slot - 1);
}

DEVICE float to_log2(const Params *params) { return GENERAL ? LOG2_E : params->scale_log2; }

// w[FROM..TO) = the weights of those scores. `sum` runs over the block, so FROM = 0 starts it
// afresh. One fused operation is quicker, but with huge scores the rounding of base * factor can
// overflow.
enum Precision { FUSED, EXACT };
template <int FROM, int TO, Precision PRECISION>
DEVICE void weigh(const Params *params, const Consumer *c, float *w, float *sum) {
    const float factor = to_log2(params);
    UNROLL for (int i = FROM; i < TO; i++) {
        const float base = c->base[row_of(i)];
        w[i] = ex2(PRECISION == EXACT || GENERAL ? (c->s[i] - base) * factor
                                                 : fmaf(c->s[i], factor, base * -factor));
        sum[row_of(i)] = i == 0 || i == 2 ? w[i] : sum[row_of(i)] + w[i];
    }
}

template <int KEYS> DEVICE void pack_weights(const Params *params, Consumer *c, float *w) {
    drop_weights<KEYS / 2>(corner_of(params, c), w);
    pack_operand<KEYS / 2>(c->p, w);
}

// fmaxf ignores NaN, so a NaN row cannot hide an overflow in the other one.
DEVICE bool too_large(const float *sum) {
    return __builtin_expect(__any_sync(ALL_LANES, fmaxf(sum[0], sum[1]) > WEIGHT_LIMIT), 0);
}

template <int KEYS> DEVICE void raise_base(const Params *params, Consumer *c) {
    float shrink[2];
    UNROLL for (int r = 0; r < 2; r++) {
        const float base = fmaxf(c->base[r], row_max<KEYS / 2>(c->s, r));
        shrink[r] = ex2((c->base[r] - base) * to_log2(params));
        c->base[r] = base;
        c->sum[r] *= shrink[r];
    }
    UNROLL for (int i = 0; i < HEAD_SIZE / 2; i++) c->o[i] *= shrink[row_of(i)];
}

DEVICE void end_block(Consumer *c) {
    c->slot++;
    c->key += BLOCK_KEYS;
}

// The slots that held the last tile's output are free once its store has read them.
DEVICE void return_out_slots(const Consumer *c) {
    bulk_wait_read();
    __syncwarp();
    release(&smem.kv_ring[K], c->slot - 1);
    release(&smem.kv_ring[V], c->slot - 1);
}

DEVICE void first_block(const Params *params, Consumer *c) {
    await(&smem.kv_ring[K], c->slot);
    wait_turn(c);
    issue_qk<BLOCK_KEYS>(c);
    pass_turn(c);
    if (c->tiles > 0) return_out_slots(c);
    await_scores<BLOCK_KEYS, 0>(params, c);

    float w[BLOCK_KEYS / 2];
    UNROLL for (int r = 0; r < 2; r++) c->base[r] =
        fmaxf(row_max<BLOCK_KEYS / 2>(c->s, r), LOWEST_PRODUCT);
    weigh<0, BLOCK_KEYS / 2, EXACT>(params, c, w, c->sum);
    pack_weights<BLOCK_KEYS>(params, c, w);
    pin<BLOCK_KEYS / 4>(c->p);
    c->o_started = false;
    end_block(c);
}

template <int KEYS> DEVICE void later_block(const Params *params, Consumer *c) {
    await(&smem.kv_ring[K], c->slot);
    wait_turn(c);
    issue_qk<KEYS>(c);
    issue_pv<BLOCK_KEYS>(c);
    pass_turn(c);
    await_scores<KEYS, 1>(params, c);

    float w[KEYS / 2], sum[2];
    weigh<0, EARLY_WEIGHTS, FUSED>(params, c, w, sum);
    // This changes no result. ptxas hoists a wgmma wait above any arithmetic in its basic block,
    // undoing the overlap; a branch that depends on the early weights keeps them ahead of it.
    if (too_large(sum)) wgmma_wait<0>();
    await_pv(c);
    pin<KEYS / 2>(c->s);
    weigh<EARLY_WEIGHTS, KEYS / 2, FUSED>(params, c, w, sum);
    if (!GENERAL) pack_weights<KEYS>(params, c, w);
    if (too_large(sum)) {
        raise_base<KEYS>(params, c);
        weigh<0, KEYS / 2, EXACT>(params, c, w, sum);
        if (!GENERAL) pack_weights<KEYS>(params, c, w);
    }
    if (GENERAL) pack_weights<KEYS>(params, c, w);
    UNROLL for (int r = 0; r < 2; r++) c->sum[r] += sum[r];
    pin<KEYS / 4>(c->p);
    pin<HEAD_SIZE / 2>(c->o);
    end_block(c);
}

// Each warp stores its own 16 rows, so warps do not wait for each other.
DEVICE void store_rows(const Params *params, const Consumer *c, const float *norm) {
    enum { WARPS_PER_SLOT = 2 * CONSUMERS };
    const int warp = uniform(consumer_warp()), row = warp % WARPS_PER_SLOT * WARP_ROWS;
    auto *buffer = smem.kv[warp / WARPS_PER_SLOT][c->slot % KV_SLOTS];
    await(&smem.kv_ring[K], c->slot);
    await(&smem.kv_ring[V], c->slot);
    store_strip<HEAD_SIZE>(c->o, norm, buffer, row, &params->out, &tile_of(c)->out,
                           warp * WARP_ROWS);
}

template <int KEYS> DEVICE void end_tile(const Params *params, Consumer *c) {
    issue_pv<KEYS>(c);
    float norm[2];
    close_rows(corner_of(params, c), c->base, c->sum, norm);
    await_pv(c);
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
        BLOCK_KEYS == 128 && !GENERAL && blocks > 1 &&
        uniform(keys_seen_by_any(&t->seq, row, row + 64).end) <= c->last_key + BLOCK_KEYS / 2;
    const int end = c->last_key + !half;
    if (Q_IN_REGISTERS) {
        UNROLL for (int i = 0; i < STEPS; i++)
            ldmatrix_x4(c->q + 4 * i, lane_square(smem.q[0], WARP_ROWS * consumer_warp(), i));
    }

    first_block(params, c);
    NO_UNROLL while (c->key < end) later_block<BLOCK_KEYS>(params, c);
    if (half) {
        later_block<64>(params, c);
        end_tile<64>(params, c);
    } else {
        end_tile<BLOCK_KEYS>(params, c);
    }
}

DEVICE void consume(const Params *params, int warpgroup) {
    Consumer state, *c = &state;
    c->tiles = c->slot = 0;
    c->warpgroup = warpgroup;
    if (warpgroup == CONSUMERS - 1) pass_turn(c);
    for (;;) {
        await(&smem.q_ring, c->tiles);
        const int blocks = uniform(tile_of(c)->blocks);
        if (blocks == 0) break;
        consume_tile(params, c, blocks);
    }
    bulk_wait_read();
}

KERNEL(SHAPE.threads, 1)(const __grid_constant__ Params params) {
    let_next_kernel_start();
    if (threadIdx.x == 0) {
        init_ring(&smem.q_ring, 1, 4 * CONSUMERS + 2 * is_mapped(&params.problem.cache));
        init_ring(&smem.kv_ring[K], 1, 4 * CONSUMERS);
        init_ring(&smem.kv_ring[V], 1, 4 * CONSUMERS);
        fence_mbarrier_init();
    } else if (threadIdx.x == 32) {
        prefetch_tensormap(&params.q);
        prefetch_tensormap(&params.k);
        prefetch_tensormap(&params.v);
        prefetch_tensormap(&params.out);
    }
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
