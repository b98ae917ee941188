// Attention forward by mma.sync, for every dtype and option: FlashAttention-2's algorithm.
//
//     S = Q K^T      P = exp(S - row_max)      O = rescale * O + P V      out = O / sum
//
// A CTA keeps a tile of TILE_ROWS queries of one head in shared memory, and streams the keys that
// they see in blocks of BLOCK_KEYS. A warp owns one or two m16 tiles of the queries, and all warps
// both load and compute. K and V have one buffer each, so there are two CTA-wide waits for each
// block: V loads under Q K^T, and the next K under the softmax and P V.
//
// Of a sliced head, Q and K are in shared memory one slice at a time. A block starts with the slice
// that the one before ended with.
#include "cuda/attention/sm80_shape.h"
#include "cuda/attention/split_kv.cuh"
#include "cuda/lib/block_iterator.cuh"
#include "cuda/lib/epilogue.cuh"
#include "cuda/lib/sm80_mma.cuh"
#include "cuda/lib/softmax.cuh"

#ifndef DOUBLED
#define DOUBLED 0
#endif
constexpr sm80_forward_shape SHAPE = sm80_forward_shape_for(MATH, HEAD_SIZE, SCORE_MODS, DOUBLED);
enum {
    THREADS = 32 * SHAPE.warps,
    M_TILES = SHAPE.m_tiles,
    TILE_ROWS = SHAPE.tile_rows,
    BLOCK_KEYS = SHAPE.block_rows,
    SCORES = BLOCK_KEYS / 2,
};

enum { K, V };

struct Shared {
    Row q[TILE_ROWS], k[BLOCK_KEYS], v[BLOCK_KEYS];
    tile t;
    range queries, seen;
    int split, kv_head;
    char *first_rows[2]; // finding them would take as long as a block's loads
};
static_assert(sizeof(Shared) <= SHAPE.smem_bytes);
static_assert(DOUBLED || SHAPE.smem_bytes <= SM80_SMEM_LIMIT);
extern __shared__ __align__(128) char dynamic_smem[];
#define smem (*(Shared *)dynamic_smem)

DEVICE void describe_tile(const sm80_forward_params *params) {
    tile t;
    smem.queries = {};
    if (!find_tile(&params->problem, &params->scheduler, blockIdx.x, &t)) return;
    if (blockIdx.y >= count_splits(&params->scheduler, &t.seq)) return;
    smem.split = take_split(&params->scheduler, &t.seq, blockIdx.y);
    smem.t = t;
    smem.queries = tile_rows(&params->scheduler, &t);
    smem.seen = keys_seen_by_any(&t.seq, smem.queries.begin, smem.queries.end);
    smem.kv_head = t.head / params->problem.group;
    smem.first_rows[K] = view_at(&params->problem.k, t.seq.sample, smem.kv_head, t.seq.k_start, 0);
    smem.first_rows[V] = view_at(&params->problem.v, t.seq.sample, smem.kv_head, t.seq.k_start, 0);
}

KERNEL(THREADS, SHAPE.most_ctas)(const __grid_constant__ sm80_forward_params params) {
    const attention_problem *p = &params.problem;
    if (threadIdx.x == 0) describe_tile(&params);
    __syncthreads();
    const tile &t = smem.t;
    const sequence *seq = &t.seq;
    const range &queries = smem.queries, seen = {uniform(smem.seen.begin), uniform(smem.seen.end)};
    if (uniform(is_empty(queries))) return;
    const int own = uniform(threadIdx.x / 32 * M_TILES * WARP_ROWS);
    const int first_query = uniform(queries.begin) + own;

    const auto next_block = [&](int key) {
        return skip_hidden_blocks<BLOCK_KEYS>(p, seq, t.head, queries, key, seen.end);
    };
    const auto query_rows = [&](const view *v, int query, int columns) {
        return rows_at(v, seq->sample, t.head, seq->q_start + query, queries.end - query, columns);
    };
    const int out_column = own_slice() * HEAD_SIZE;
    int column = 0; // of Q and K
    const auto load_q = [&] {
        const Rows rows = query_rows(&p->q, queries.begin, p->head_size);
        load_rows<THREADS>(smem.q, from_column(rows, column));
    };
    const auto load_keys = [&](int which, int key) {
        const KvSource from = (which == K ? k_source : v_source)(p, seq, smem.kv_head);
        auto &to = which == K ? smem.k : smem.v;
        if (SCORE_MODS)
            return load_kv_rows<THREADS, true>(to, from, {key, seen.end},
                                               which == K ? column : out_column);
        const int64_t stride = from.tensor->row_stride;
        load_rows<THREADS>(to, {smem.first_rows[which] + (unsigned)key * stride, stride,
                                seen.end - key, from.columns});
    };

    float o[M_TILES][HEAD_SIZE / 2] = {};
    Softmax rows[M_TILES];
    UNROLL
    for (int m = 0; m < M_TILES; m++) rows[m] = start_softmax();

    BlockIterator block =
        uniform(blocks_from(seq, next_block(seen.begin), first_query, M_TILES * WARP_ROWS));
    if (block.key < seen.end) {
        load_q();
        load_keys(K, block.key);
    }
    const range any = keys_seen_by_any(seq, first_query, first_query + M_TILES * WARP_ROWS);
    const range busy_at = {uniform(any.begin - BLOCK_KEYS + 1),
                           uniform(first_query < queries.end ? any.end : 0)};
    NO_UNROLL // the mainloop
    while (block.key < seen.end) {
        const int key = block.key;
        const bool busy = contains(busy_at, key);
        float s[M_TILES][SCORES];
        await_loads();
        load_keys(V, key);
        if (busy) multiply_rows(s, smem.q + own, smem.k, p->head_size - column);
        if (TAKES_SLICES && p->head_size > HEAD_SIZE) {
            __syncthreads();
            column ^= HEAD_SIZE;
            load_q();
            load_keys(K, key);
            await_loads();
            if (busy) add_slice_product(s, smem.q + own, smem.k, p->head_size - column);
        }
        await_loads();
        const int next_key = next_block(key + BLOCK_KEYS);
        if (next_key < seen.end) load_keys(K, next_key);
        if (busy) {
            const auto coord = [&](int m) {
                return fragment_coord(p, seq, HeadRows{t.head, first_query}, WARP_ROWS * m, key);
            };
            if (!SCORE_MODS && __builtin_expect(needs_masking(block, BLOCK_KEYS), 0)) {
                UNROLL
                for (int m = 0; m < M_TILES; m++) finish_scores<SCORES>(coord(m), s[m], block);
            }
            const float to_log2 = SCORE_MODS ? LOG2_E : p->scale * LOG2_E;
            UNROLL
            for (int m = 0; m < M_TILES; m++) {
                if (SCORE_MODS) finish_scores<SCORES>(coord(m), s[m], block);
                online_softmax<SCORES, HEAD_SIZE / 2, ACCURATE_SLACK>(&rows[m], to_log2, s[m],
                                                                      o[m]);
                drop_weights<SCORES>(coord(m), s[m]);
            }
            add_weighted_rows(o, s, smem.v, p->v_head_size - out_column);
        }
        block.key = next_key;
    }

    UNROLL // the epilogue
    for (int m = 0; m < M_TILES; m++) {
        const int query = first_query + WARP_ROWS * m;
        const FragmentCoord at = fragment_coord(p, seq, t.head, query, 0);
        if (smem.split != UNSPLIT) {
            store_partial(at, &params.partials, smem.split, rows[m].row_max, rows[m].sum, o[m],
                          out_column);
            continue;
        }
        float norm[2];
        finish_rows(at, rows[m].row_max, rows[m].sum, norm);
        store_sum(o[m], norm, smem.q + own + WARP_ROWS * m,
                  from_column(query_rows(&p->out, query, p->v_head_size), out_column));
    }
}
