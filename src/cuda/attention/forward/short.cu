// Attention forward for short sequences on Hopper. attention/short.h says why it has no pipeline.
//
//     S = Q K^T      P = exp(S - row_max)      O = rescale * O + P V      out = O / sum
//
// A CTA takes one tile of queries, 64 for each of its one or two warpgroups, and has no producer:
// its first four warps each start one tensor's TMA loads. Keys come in blocks of 64, last to first,
// so only the first step can be partial, and it is as narrow as its keys allow. A warpgroup waits
// for each load and each product in turn, and the SM's other CTAs fill the gaps. Once all have read
// a stage, one warp refills it.
#include "cuda/attention/short.cuh"
#include "cuda/lib/epilogue.cuh"
#include "cuda/lib/softmax.cuh"

constexpr short_shape SHAPE = short_shape_for(false, MATH, HEAD_SIZE, SCORE_MODS, false);
enum {
    GROUPS = SHAPE.groups,
    TILE_ROWS = GROUPS * SHORT_ROWS,
    STAGES = SHAPE.blocks - GROUPS, // which hold blocks of K and V in turn: the items
    BY_MEMORY = 228 * 1024 / (2 * SHORT_HEADER + SHAPE.blocks * SHAPE.block_bytes),
    BY_REGISTERS = HEAD_SIZE == 32 && SCORE_MODS > ALL_MODS ? 5
                   : HEAD_SIZE <= 64                        ? 4
                   : HEAD_SIZE == 128                       ? 3
                                                            : 2, // with score mods
    CTAS_PER_SM = SCORE_MODS                 ? min_int(BY_MEMORY, BY_REGISTERS)
                  : HEAD_SIZE == 32 && !WIDE ? 6
                                             : BY_MEMORY,
};

// A key that dominates its row should have the weight 1, which P V does not round. With this much
// slack in row_max, real heads' errors are within 7% of those with none.
enum { SLACK = 3 };

struct ShortTile {
    sequence seq;
    int head;
    range queries;
    int last_block; // its first key
    unsigned items;
};

struct Shared {
    ShortTile tile;
    row_run runs[4];
    uint64_t full[STAGES + 1]; // Q's is the last
    __align__(SHORT_HEADER) Block q[GROUPS];
    Block stages[STAGES];
};
static_assert(sizeof(Shared) == SHORT_HEADER + SHAPE.blocks * SHAPE.block_bytes);
#define smem (*(Shared *)dynamic_smem)

DEVICE int groups_in(range queries) {
    return GROUPS == 1 ? 1 : (unsigned)(queries.end - queries.begin + SHORT_ROWS - 1) / SHORT_ROWS;
}

DEVICE void load_item(const Params *params, int map, row_run run, unsigned n, unsigned items) {
    uint64_t *full = &smem.full[n % STAGES];
    mbarrier_arrive_expect_tx(full, sizeof(Block));
    load_matrix(smem.stages[n % STAGES], &params->maps[map], run, (items - 1 - n) / 2 * SHORT_ROWS,
                full, NO_HINT);
}

// A warp starts the loads of the tensor `map`.
DEVICE void start_tile(const Params *params, const tile *found, int map) {
    const sequence *s = &found->seq;
    // The last queries go first: under a causal mask they have the most work.
    const int first = ((unsigned)(s->q_length - 1) / TILE_ROWS - found->rank) * TILE_ROWS;
    const range queries = {first, min_int(first + TILE_ROWS, s->q_length)};
    const range keys = keys_to_visit(s, queries);
    const unsigned blocks = (unsigned)max_int(keys.end - keys.begin - 1, 0) / SHORT_ROWS + 1;
    const bool of_keys = map == MAP_K || map == MAP_V;
    const row_run run =
        of_keys ? key_run(&params->views[map], s, quotient(found->head, params->group), keys)
                : query_run(&params->views[map], s, found->head, queries);
    if (!elect_one()) return;
    if (of_keys) {
        UNROLL
        for (int i = 0; i < STAGES / 2; i++)
            if (i < blocks) load_item(params, map, run, 2 * i + map - MAP_K, 2 * blocks);
    } else if (map == MAP_Q) {
        if (SCORE_MODS == ALL_MODS && params->gathered_columns) return;
        mbarrier_arrive_expect_tx(&smem.full[STAGES], groups_in(queries) * sizeof(Block));
        UNROLL
        for (int i = 0; i < GROUPS; i++)
            if (i < groups_in(queries))
                load_matrix(smem.q[i], &params->maps[MAP_Q], run, i * SHORT_ROWS,
                            &smem.full[STAGES], NO_HINT);
    } else {
        smem.tile = {*s, found->head, queries, keys.begin + (int)(blocks - 1) * SHORT_ROWS,
                     2 * blocks};
    }
    smem.runs[map] = run;
}

// TMA cannot transpose, so the threads load queries that lie along memory. Each takes a row of
// every m16 tile, and 16 bytes of every slab.
DEVICE void gather_queries(const Params *params) {
    enum { BYTES = WIDE ? 4 : 2, WIDTH = 16 / BYTES, M_TILES = SHORT_ROWS / WARP_ROWS };
    const ShortTile *t = &smem.tile;
    const view *q = &params->problem.q;
    const int row = threadIdx.x % WARP_ROWS, vector = threadIdx.x / WARP_ROWS;
    const int rows = t->queries.end - t->queries.begin;
    const char *first =
        view_at(q, t->seq.sample, t->head, t->seq.q_start + t->queries.begin + row, 0);
#pragma unroll 2
    for (int slab = 0; slab < slabs_for(ROW_HALVES); slab++) {
        uint32_t x[M_TILES][WIDTH];
        UNROLL
        for (int i = 0; i < M_TILES * WIDTH; i++) {
            const int column = (8 * slab + vector) * WIDTH + i / M_TILES,
                      down = i % M_TILES * WARP_ROWS;
            x[i % M_TILES][i / M_TILES] =
                load_if<BYTES>(first + column * q->column_stride + down * BYTES,
                               column < params->gathered_columns && row + down < rows);
        }
        UNROLL
        for (int m_tile = 0; m_tile < M_TILES; m_tile++) {
            uint32_t words[4];
            UNROLL
            for (int i = 0; i < 4; i++)
                words[i] = WIDE ? cvt_rn_tf32(__uint_as_float(x[m_tile][i]))
                                : x[m_tile][2 * i % WIDTH] | x[m_tile][(2 * i + 1) % WIDTH] << 16;
            *(uint4 *)&smem.q[0][slab][WARP_ROWS * m_tile + row][(vector ^ row % 8) * 16] = {
                words[0], words[1], words[2], words[3]};
        }
    }
    fence_proxy_async();
    __syncthreads();
}

struct Worker {
    float o[HEAD_SIZE / 2];
    Softmax rows;
    BlockIterator block;
    unsigned item, items;
    int warp;
    const uint32_t *first_fragment; // of the bias
    bool holes;                     // in its padding mask
    bool has_queries;               // or else the warp only takes part in the products
};

DEVICE FragmentCoord coord_of(const Params *params, const Worker *w) {
    const ShortTile *t = &smem.tile;
    return fragment_coord(&params->problem, &t->seq, t->head,
                          t->queries.begin + WARP_ROWS * w->warp, w->block.key);
}

DEVICE void prefetch_own_bias(const Params *params, const Worker *w, int key) {
    const ShortTile *t = &smem.tile;
    prefetch_block_bias(&params->problem, &t->seq, t->head,
                        t->queries.begin + w->warp / 4 * SHORT_ROWS, key);
}

DEVICE Block &await_item(const Worker *w) {
    mbarrier_wait(&smem.full[w->item % STAGES], w->item / STAGES & 1);
    return smem.stages[w->item % STAGES];
}

DEVICE void free_item(const Params *params, Worker *w, int map) {
    const unsigned n = w->item++ + STAGES;
    if (n >= w->items) return;
    bar_sync(1, 128 * groups_in(smem.tile.queries));
    if (w->warp == map && elect_one()) load_item(params, map, smem.runs[map], n, w->items);
    __syncwarp();
}

template <int KEYS> DEVICE Fetched<KEYS / 2> fetch_own_mod(const Params *params, const Worker *w) {
    if (SCORE_MODS != ONLY_BIAS) return fetch_mod<KEYS / 2>(coord_of(params, w));
    Fetched<KEYS / 2> fetched;
    load_fragments<KEYS / 2>(w->first_fragment, w->block.key, fetched.bias);
    fetched.holes = w->holes;
    return fetched;
}

template <int KEYS, bool FIRST> DEVICE void step(const Params *params, Worker *w) {
    float s[KEYS / 2];
    const Fetched<KEYS / 2> fetched = fetch_own_mod<KEYS>(params, w);
    issue_scores<KEYS>(s, smem.q[w->warp / 4 % GROUPS], await_item(w));
    if (SCORE_MODS && w->item + 2 < w->items)
        prefetch_own_bias(params, w, w->block.key - SHORT_ROWS);
    wgmma_wait<0>();
    pin<KEYS / 2>(s);
    free_item(params, w, MAP_K);

    if (w->has_queries) {
        finish_scores<KEYS / 2>(coord_of(params, w), s, w->block, fetched);
        online_softmax<KEYS / 2, FIRST ? 0 : HEAD_SIZE / 2, SLACK>(
            &w->rows, SCALED_SCORES ? LOG2_E : params->scale_log2, s, w->o);
        if (!SCORE_MODS) keep_triangle<KEYS / 2>(coord_of(params, w), s);
        drop_weights<KEYS / 2>(coord_of(params, w), s, fetched);
    }

    add_weighted_rows<KEYS>(w->o, s, await_item(w), !FIRST);
    free_item(params, w, MAP_V);
    w->block.key -= SHORT_ROWS;
}

KERNEL(128 * GROUPS, CTAS_PER_SM)(const __grid_constant__ Params params) {
    Worker state, *w = &state;
    w->warp = uniform(threadIdx.x / 32);
    start_cta(&params, smem.full, 4, w->warp);
    tile found;
    if (!find_short_tile<false>(&params, &found)) return;
    if (GROUPS == 1 || w->warp < 4) start_tile(&params, &found, w->warp);
    __syncthreads();
    const ShortTile *t = &smem.tile;
    const int query = t->queries.begin + w->warp / 4 % GROUPS * SHORT_ROWS;
    if (GROUPS > 1 && uniform(query >= t->queries.end)) return;

    const BlockIterator block = blocks_from(&t->seq, t->last_block, query, SHORT_ROWS);
    const int end = uniform(keys_seen_by_any(&t->seq, query, query + SHORT_ROWS).end);
    w->block = uniform(block);
    w->has_queries = uniform(t->queries.begin + WARP_ROWS * w->warp < t->queries.end);
    w->item = 0;
    w->items = uniform(t->items);
    w->rows = start_softmax();
    // Under a causal mask, only the second warpgroup sees the last block.
    if (GROUPS == 2 && w->items > 2 && end <= w->block.key) {
        free_item(&params, w, MAP_K);
        free_item(&params, w, MAP_V);
        w->block.key -= SHORT_ROWS;
    }
    prefetch_own_bias(&params, w, w->block.key);
    if (SCORE_MODS == ONLY_BIAS) {
        w->first_fragment = first_fragment(coord_of(&params, w));
        w->holes = uniform(has_holes(coord_of(&params, w)));
    }
    if (SCORE_MODS == ALL_MODS && params.gathered_columns)
        gather_queries(&params);
    else
        mbarrier_wait(&smem.full[STAGES], 0);
    at_width(end - w->block.key, [&](auto width) { step<width.ROWS, true>(&params, w); });
    NO_UNROLL
    while (w->item < w->items) step<SHORT_ROWS, false>(&params, w);

    if (!w->has_queries) return;
    float norm[2];
    finish_rows(coord_of(&params, w), w->rows.row_max, w->rows.sum, norm);
    store_rows(w->o, norm, smem.q[w->warp / 4 % GROUPS], w->warp % 4 * WARP_ROWS,
               &params.maps[MAP_OUT], &smem.runs[MAP_OUT], w->warp * WARP_ROWS);
    bulk_wait_read();
}
