// What the Hopper and Blackwell forwards share: the rings, the producer that fills them, and the
// softmax. The kernel defines SHAPE and Q_IN_REGISTERS before it includes this.
//
// Warpgroup 0 produces, and the others consume. A tile's output leaves through one more slot of the
// K ring and one of the V ring.
#pragma once

#include "cuda/attention/forward/sm90.h"
#include "cuda/attention/split_kv.cuh"
#include "cuda/attention/tile_scheduler.cuh"
#include "cuda/lib/epilogue.cuh"
#include "cuda/lib/pipeline.cuh"
#include "cuda/lib/sm90_matrix.cuh"
#include "cuda/lib/stale_max.cuh"

typedef sm90_forward_params Params;
enum {
    CONSUMERS = SHAPE.consumers,
    TILE_ROWS = SHAPE.tile_rows,
    BLOCK_KEYS = SHAPE.block_keys,
    Q_SLOTS = SHAPE.q_slots,
    KV_SLOTS = SHAPE.kv_slots,
    TILE_SLOTS = 4, // more than Q_SLOTS, so a description outlives its tile without a barrier
};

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
    float2
        row_max[128 * CONSUMERS]; // of each Hopper consumer's rows, which its registers cannot hold
    Pipeline<Q_SLOTS> q_pipeline;
    Pipeline<KV_SLOTS> kv_pipeline[2];
    uint64_t pages_issued; // for a tile of a cache
};
enum { K, V };
static_assert(sizeof(Shared) <= SHAPE.smem_bytes && SHAPE.smem_bytes <= 227 * 1024);
static_assert(TILE_ROWS / 2 <= BLOCK_KEYS, "half of the output fits one slot");

extern __shared__ __align__(1024) char dynamic_smem[];
#define smem (*(Shared *)dynamic_smem)

// For all threads, before they first synchronise.
DEVICE void set_up(const Params *params) {
    pdl_launch_dependents();
    if (threadIdx.x == 0) {
        init_pipeline(&smem.q_pipeline, 1, 128 * CONSUMERS);
        mbarrier_init(&smem.pages_issued, 2 * 32);
        init_pipeline(&smem.kv_pipeline[K], 1, 4 * CONSUMERS);
        init_pipeline(&smem.kv_pipeline[V], 1, 4 * CONSUMERS);
        fence_mbarrier_init();
    } else if (threadIdx.x == 32) {
        prefetch_tensormap(&params->q);
        prefetch_tensormap(&params->k);
        prefetch_tensormap(&params->v);
        prefetch_tensormap(&params->out);
    }
}

// ---- Producer ----

DEVICE void load_block(const CUtensorMap *map, int which, unsigned n, row_run rows, int block) {
    uint64_t *full = producer_acquire(&smem.kv_pipeline[which], n);
    mbarrier_arrive_expect_tx(full, sizeof(KvBlock));
    load_matrix(smem.kv[which][n % KV_SLOTS], map, rows, block * BLOCK_KEYS, full, READ_AGAIN);
}

// Gives slot n - 1 of a ring to the tile before, for its output. This may have to wait, so it comes
// as late as the ring's order allows.
DEVICE void lend_slot(int which, unsigned n) {
    if (n > 0) mbarrier_arrive(producer_acquire(&smem.kv_pipeline[which], n - 1));
}

// Returns the number of blocks. A tile that sees no keys has one, which is all zeros and hidden.
DEVICE int load_tile(const Params *params, const tile *found, unsigned tiles, unsigned slot) {
    const attention_problem *p = &params->problem;
    const sequence part = own_split(found->seq), *s = &part;
    const range queries = tile_rows(&params->scheduler, found);
    range keys = keys_seen_by_any(s, queries.begin, queries.end);
    if (is_empty(keys)) keys = {s->keys.begin, s->keys.begin};
    if (has_page_ends(&p->cache)) keys.begin -= (unsigned)keys.begin % params->box_keys;
    const int blocks = max_int((keys.end - keys.begin + BLOCK_KEYS - 1) / BLOCK_KEYS, 1);

    smem.tiles[tiles % TILE_SLOTS] = {
        *s,         found->head, queries.begin,
        keys.begin, blocks,      query_run(&p->out, s, found->head, queries)};
    if (SCORE_MODS && is_empty(keys)) forget_keys(&smem.tiles[tiles % TILE_SLOTS].seq);
    const int kv_head = (unsigned)found->head / p->group;
    const row_run q = query_run(&p->q, &found->seq, found->head, queries);
    const row_run k = key_run(&p->k, s, kv_head, keys), v = key_run(&p->v, s, kv_head, keys);
    if (Q_SLOTS == 1 && !Q_IN_REGISTERS && tiles > 0) {
        // The tile before holds the slot until its last block, which leaves no time for a miss.
        UNROLL
        for (int slab = 0; slab < slabs_for(HEAD_SIZE); slab++) tma_prefetch(&params->q, q, slab);
    }
    uint64_t *full = producer_acquire(&smem.q_pipeline, tiles);
    pdl_wait();
    mbarrier_arrive_expect_tx(full, sizeof smem.q[0]);
    load_matrix(smem.q[tiles % Q_SLOTS], &params->q, q, 0, full, READ_ONCE);
    if (is_mapped(&p->cache)) return blocks;

    // V trails K by one block, the order in which the consumers free them.
    lend_slot(K, slot);
    NO_UNROLL
    for (int j = 0; j <= blocks; j++) {
        if (j < blocks) load_block(&params->k, K, slot + j, k, j);
        if (j == 0) lend_slot(V, slot);
        if (j > 0) load_block(&params->v, V, slot + j - 1, v, j - 1);
    }
    return blocks;
}

DEVICE void produce(const Params *params) {
    if (has_sequence_tensors(&params->problem)) pdl_wait();
    unsigned tiles = 0, slot = 0;
    tile found;
    while (find_tile(&params->problem, &params->scheduler, next_tile_id(&params->scheduler, tiles),
                     &found)) {
        slot += load_tile(params, &found, tiles, slot) + 1;
        if (is_mapped(&params->problem.cache)) mbarrier_wait_watched(&smem.pages_issued, tiles % 2);
        tiles++;
    }
    if (!is_mapped(&params->problem.cache)) {
        lend_slot(K, slot);
        lend_slot(V, slot);
    }
    smem.tiles[tiles % TILE_SLOTS].blocks = 0;
    mbarrier_arrive(producer_acquire(&smem.q_pipeline, tiles));
}

DEVICE row_run find_box(const Params *params, int which, const Tile *t, int box) {
    const attention_problem *p = &params->problem;
    const int key = t->first_key + box * params->box_keys;
    const int count = min_int(t->seq.keys.end - key, params->box_keys);
    const key_place at = count > 0 ? place_key(&p->cache, t->seq.sample, key) : key_place{-1};
    return rows_from(which == K ? &p->k : &p->v, max_int(at.page, 0), (unsigned)t->head / p->group,
                     at.row, at.page < 0 ? 0 : count);
}

// A cache's K and V each have a warp instead, which follows the producer's tiles. A block is
// several boxes, none across a page's end. Every instruction here delays a consumer, so the lanes
// find 32 boxes at once.
DEVICE void load_pages(const Params *params, int which) {
    pdl_wait();
    for (unsigned tiles = 0, slot = 0;; tiles++, slot++) {
        consumer_wait(&smem.q_pipeline, tiles);
        const Tile *t = &smem.tiles[tiles % TILE_SLOTS];
        if (elect_one()) lend_slot(which, slot);
        const unsigned end = slot + uniform(t->blocks);
        if (slot == end) return;
        row_run own = {};
        NO_UNROLL
        for (unsigned box = 0; slot != end; slot++) {
            uint64_t *full = producer_acquire(&smem.kv_pipeline[which], slot);
            if (elect_one()) mbarrier_arrive_expect_tx(full, sizeof(KvBlock));
            NO_UNROLL
            for (int row = 0; row < BLOCK_KEYS; row += params->box_keys, box++) {
                if (box % 32 == 0) own = find_box(params, which, t, box + lane_id());
                const row_run run = {__shfl_sync(ALL_LANES, own.row, box),
                                     __shfl_sync(ALL_LANES, own.fine, box),
                                     __shfl_sync(ALL_LANES, own.coarse, box)};
                if (elect_one()) {
                    UNROLL
                    for (int slab = 0; slab < slabs_for(HEAD_SIZE); slab++)
                        tma_load(smem.kv[which][slot % KV_SLOTS][slab][row],
                                 which == K ? &params->k : &params->v, run, 0, slab, full,
                                 READ_AGAIN);
                }
            }
        }
        mbarrier_arrive(&smem.pages_issued);
    }
}

// ---- Consumers ----

DEVICE int consumer_warp() { return threadIdx.x / 32 - 4; }

DEVICE void ping_pong_wait(int warpgroup) { bar_sync(1 + warpgroup, 256); }
DEVICE void ping_pong_signal(int warpgroup) {
    bar_arrive(warpgroup == CONSUMERS - 1 ? 1 : 2 + warpgroup, 256);
}

// The slots that held a tile's output are free once its store has read them.
DEVICE void return_out_slots(unsigned slot) {
    bulk_wait_read();
    __syncwarp();
    consumer_release(&smem.kv_pipeline[K], slot);
    consumer_release(&smem.kv_pipeline[V], slot);
}

// ---- Softmax: see stale_max.cuh ----

DEVICE float to_log2(const Params *params) { return SCORE_MODS ? LOG2_E : params->scale_log2; }

// w[FROM..TO) = the weights of those scores. `sum` runs over the block, so FROM = 0 starts it
// afresh.
template <int FROM, int TO>
DEVICE void exponentiate(const Params *params, const float *s, const Exponent (&rows)[2], float *w,
                         float *sum) {
    const float factor = to_log2(params);
    UNROLL
    for (int i = FROM; i < TO; i++) {
        const Exponent e = rows[row_of(i)];
        w[i] =
            ex2(SCORE_MODS ? (s[i] - e.shift) * factor : fmaf(s[i] - e.shift, factor, -e.offset));
        sum[row_of(i)] = i == 0 || i == 2 ? w[i] : sum[row_of(i)] + w[i];
    }
}

template <int FROM, int TO>
DEVICE void try_weights(const Params *params, const float *s, const float *terms, float *w,
                        float *sum) {
    if (SCORE_MODS)
        exponentiate<FROM, TO>(params, s, {{-terms[0], 0}, {-terms[1], 0}}, w, sum);
    else
        exponentiate<FROM, TO>(params, s, {{0, -terms[0]}, {0, -terms[1]}}, w, sum);
}

template <int COUNT>
DEVICE void redo_weights(const Params *params, const float *s, const float *row_max, float *w,
                         float *sum) {
    const float factor = to_log2(params);
    exponentiate<0, COUNT>(
        params, s, {exponent_for(row_max[0], factor), exponent_for(row_max[1], factor)}, w, sum);
}

constexpr float WEIGHT_LIMIT = 6e4F; // what fp16 holds

// The most that a thread's weights for a row may sum to in one block, from their sum before it.
// P V takes a weight rounded while the sum takes it whole. That shows when one key dominates its
// row, unless its weight is exactly 1. With these factors real heads' errors are within 15% of a
// running maximum's; 8 in place of the 2 gives 22%.
DEVICE float block_limit(float sum) { return fminf(fmaf(sum, 32, 2), WEIGHT_LIMIT); }

DEVICE bool needs_redo(const float *block_sum, const float *sum) {
    return __builtin_expect(
        any_above(block_sum[0], block_limit(sum[0]), block_sum[1], block_limit(sum[1])), 0);
}

// Raises the bases that were outgrown to the block's maxima. The caller must multiply O by
// `rescale`.
template <int KEYS>
DEVICE void raise_row_max(const Params *params, const float *s, const float *block_sum,
                          float *row_max, float *sum, float *rescale) {
    UNROLL
    for (int r = 0; r < 2; r++) {
        const float top = fmaxf(row_max[r], reduce_row_max<KEYS / 2>(s, r));
        const float raised = any_in_row(block_sum[r] > block_limit(sum[r])) ? top : row_max[r];
        rescale[r] = rescale_factor(row_max[r], raised, to_log2(params));
        row_max[r] = raised;
        sum[r] *= rescale[r];
    }
}
