// What the Hopper and Blackwell forwards share: the pipelines, and the producer that fills them by
// TMA. The kernel defines SHAPE and Q_IN_REGISTERS before it includes this.
//
// Warpgroup 0 produces, and the others consume. The epilogue has no buffer of its own: after a
// tile's blocks, the producer lends it one more stage of K and one of V.
#pragma once

#include "cuda/attention/forward/tile.cuh"
#include "cuda/attention/forward/tma_softmax.cuh"
#include "cuda/lib/cell_walk.cuh"
#include "cuda/lib/epilogue.cuh"
#include "cuda/lib/kv_source.cuh"
#include "cuda/lib/pipeline.cuh"
#include "cuda/lib/sm90_matrix.cuh"
#include "cuda/ptx/long_wait.cuh"

enum {
    CONSUMERS = SHAPE.consumers,
    TILE_ROWS = SHAPE.tile_rows,
    BLOCK_KEYS = SHAPE.block_keys,
    Q_STAGES = SHAPE.q_stages,
    KV_STAGES = SHAPE.kv_stages,
    TILE_STAGES = 4, // more than Q_STAGES, so a description outlives its tile without a barrier
    KV_WRITERS = KEY_LOADS == BY_TMA ? 1 : 2,       // of a stage
    ROW_MAX_SHARERS = KEY_LOADS == WIDENED ? 4 : 1, // threads; that leaves room for key_scales
    BLOCK_CELLS = BLOCK_KEYS / CELL,
    // Likewise for a block's cells. They are read after its K is freed, and written before its own
    // stage is acquired or, in a tile's first block, the stage lent before that.
    CELL_STAGES = KV_STAGES + 3,
};

// ALiBi's scores rise toward the diagonal, so a stale maximum holds only if blocks go last to
// first.
constexpr bool BACKWARDS = SCORE_MODS == ONLY_ALIBI;

// Under a prepared mask a block is any one or two live cells, wherever their keys are.
struct __align__(16) VisitedCell {
    int key;           // the first that the tile sees
    int by_position;   // whether causality, a window or a key range hides some of its pairs
    uint32_t cells[2]; // of each consumer
};

// All that the threads that load K and V need, in one place, since they have few registers.
struct MaskedTile {
    CellWalk walk;
    range keys;       // from the first that the tile sees to the last in use
    row_run runs[2];  // of K and V, from the sequence's first key
    int cell_rows[2]; // where each consumer's row of cells starts
    bool by_halves;   // each consumer takes its own one of a block's two cells
};

enum { K, V };
CONSTEXPR int columns_of(int which) { return which == K ? QK_HEAD_SIZE : V_HEAD_SIZE; }
CONSTEXPR int block_bytes(int which) {
    return slabs_for(columns_of(which)) * BLOCK_KEYS * SLAB_ROW_BYTES;
}

// A stage of either holds half of the output.
static_assert(QK_HEAD_SIZE >= V_HEAD_SIZE);
typedef char KvSlab[BLOCK_KEYS][SLAB_ROW_BYTES];

// Each consumer warp stages the bias of its own rows: see stage_bias.cuh.
template <bool STAGES_BIAS> struct BiasStages {};
template <> struct BiasStages<true> {
    Matrix<WARP_ROWS, BLOCK_KEYS> bias[4 * CONSUMERS];
    __align__(1024) uint64_t bias_full[4 * CONSUMERS];
    row_run bias_runs[4 * CONSUMERS];
};

struct Shared : BiasStages<SCORE_MODS == ONLY_BIAS> {
    Matrix<TILE_ROWS, QK_HEAD_SIZE> q[Q_STAGES];
    KvSlab kv[KV_STAGES * (slabs_for(QK_HEAD_SIZE) + slabs_for(V_HEAD_SIZE))];
    ForwardTile tiles[TILE_STAGES];
    // Hopper's consumers have no registers for theirs.
    float2 row_max[128 * CONSUMERS / ROW_MAX_SHARERS];
    Pipeline<Q_STAGES> q_pipeline;
    Pipeline<KV_STAGES> kv_pipeline[2];
    struct {
        unsigned tile_id, split, round, splits;
    } place;              // of the producer, which has no registers for it
    uint64_t tile_wanted; // by the warps that load K and V, if they have their own
    MaskedTile masked_tiles[PREPARED_MASKS ? TILE_STAGES : 1];
    union {
        VisitedCell visited[PREPARED_MASKS ? CELL_STAGES : 1][BLOCK_CELLS];
        struct { // for an 8-bit cache
            float key_scales[KV_STAGES][KEY_LOADS == WIDENED ? BLOCK_KEYS : 1];
            uint64_t codes_landed[2][KV_STAGES];
        };
    };
};
static_assert(sizeof(Shared) <= SHAPE.smem_bytes && SHAPE.smem_bytes <= 227 * 1024);
static_assert(TILE_ROWS / 2 <= BLOCK_KEYS, "half of the output fits one stage");

extern __shared__ __align__(1024) char dynamic_smem[];
#define smem (*(Shared *)dynamic_smem)

DEVICE KvSlab *kv_stage(int which, int stage) {
    typedef Matrix<BLOCK_KEYS, QK_HEAD_SIZE> Stages[KV_STAGES];
    return ((Stages *)smem.kv)[which][stage] -
           which * stage * (slabs_for(QK_HEAD_SIZE) - slabs_for(V_HEAD_SIZE));
}

// Whether TMA loads K and V, or their codes. The bf16 variants get codes only with scales by slot.
DEVICE bool has_boxes(const Params *params) {
    return KEY_LOADS == BY_TMA || (KEY_LOADS == WIDENED && MATH == MATH_F16 && params->box_keys);
}

// For all threads, before they first synchronise.
DEVICE void set_up(const Params *params) {
    pdl_launch_dependents();
    if (threadIdx.x == 0) {
        init_pipeline(&smem.q_pipeline, 1, 128 * CONSUMERS);
        const int loaders = 64 * has_boxes(params) + 128 * (KEY_LOADS != BY_TMA);
        mbarrier_init(&smem.tile_wanted, PREPARED_MASKS ? 2 : loaders);
        UNROLL
        for (int i = 0; i < 2 * KV_STAGES && KEY_LOADS == WIDENED; i++)
            mbarrier_init(&smem.codes_landed[i % 2][i / 2], 1);
        init_pipeline(&smem.kv_pipeline[K], KV_WRITERS, 4 * CONSUMERS);
        init_pipeline(&smem.kv_pipeline[V], KV_WRITERS, 4 * CONSUMERS);
        fence_mbarrier_init();
    } else if (threadIdx.x == 32) {
        prefetch_tensormap(&params->q);
        if (has_boxes(params)) prefetch_tensormap(&params->k);
        if (has_boxes(params)) prefetch_tensormap(&params->v);
        prefetch_tensormap(&params->out);
    }
}

// ---- Producer ----

// Pages and cells take more finding than one thread has time for, so K and V each get a warp.
DEVICE bool has_kv_warps(const attention_problem *p) {
    return PREPARED_MASKS || KEY_LOADS != BY_TMA || (!BACKWARDS && is_mapped(&p->cache));
}

// Returns the number of blocks.
DEVICE int start_cells(const attention_problem *p, const ForwardTile *t, range keys,
                       MaskedTile *m) {
    const int plane = plane_of(&p->prepared, t->seq.sample, t->head);
    start_walk<1>(&m->walk, &p->prepared, plane, BY_QUERY, t->row, keys,
                  keys_seen_by_all(&t->seq, t->row, t->row + TILE_ROWS));
    UNROLL
    for (int i = 0; i < 2; i++) {
        m->runs[i] = key_run(i == K ? &p->k : &p->v, &t->seq, (unsigned)t->head / p->group,
                             {0, t->seq.keys.end});
        m->cell_rows[i] = cell_index(p->prepared.shape, plane, (unsigned)t->row / CELL + i, 0);
    }
    m->keys = {keys.begin, t->seq.keys.end};
    compiler_barrier();
    // A block by halves has half the products, and takes about two thirds of the time.
    const bool may_halve = BLOCK_CELLS == 2 && 2 * m->walk.masked > m->walk.visited;
    const int halved = may_halve ? count_by_halves(&m->walk) : 0;
    m->by_halves = may_halve && 4 * halved < 3 * m->walk.visited;
    if (m->by_halves) m->walk.masked = m->walk.visited = 2 * halved;
    return max_int((m->walk.visited + BLOCK_CELLS - 1) / BLOCK_CELLS, 1);
}

template <int WHICH>
DEVICE void load_block(const CUtensorMap *map, unsigned n, row_run rows, int block) {
    typedef Matrix<BLOCK_KEYS, columns_of(WHICH)> Used;
    uint64_t *full = producer_acquire(&smem.kv_pipeline[WHICH], n);
    mbarrier_arrive_expect_tx(full, sizeof(Used));
    load_matrix(*(Used *)kv_stage(WHICH, n % KV_STAGES), map, rows, block * BLOCK_KEYS, full,
                READ_AGAIN);
}

// Lends item n - 1 of a pipeline to the tile before, for its output. This may have to wait, so it
// comes as late as the pipeline's order allows.
DEVICE void lend_stage(int which, unsigned n) {
    if (n > 0) mbarrier_arrive(producer_acquire(&smem.kv_pipeline[which], n - 1));
}

// Returns the number of blocks, which is at least 1.
DEVICE int load_tile(const Params *params, const tile *found, unsigned split, unsigned tiles,
                     unsigned item) {
    const attention_problem *p = &params->problem;
    sequence own = found->seq, *s = &own;
    ForwardTile *t = &smem.tiles[tiles % TILE_STAGES];
    const range queries = tile_rows(&params->scheduler, found);
    const range keys = describe_tile(params, found, split, has_boxes(params), BLOCK_KEYS, s, t);
    const int blocks = t->blocks;
    if (PREPARED_MASKS)
        t->blocks = start_cells(p, t, keys, &smem.masked_tiles[tiles % TILE_STAGES]);
    const int kv_head = (unsigned)found->head / p->group;
    const row_run q = query_run(&p->q, &found->seq, found->head, queries);
    const row_run k = key_run(&p->k, s, kv_head, keys), v = key_run(&p->v, s, kv_head, keys);
    if (Q_STAGES == 1 && !Q_IN_REGISTERS && tiles > 0) {
        // The tile before holds the stage until its last block, which leaves no time for a miss.
        UNROLL
        for (int slab = 0; slab < slabs_for(QK_HEAD_SIZE); slab++)
            tma_prefetch(&params->q, q, slab);
    }
    uint64_t *full = producer_acquire(&smem.q_pipeline, tiles);
    pdl_wait();
    mbarrier_arrive_expect_tx(full, sizeof smem.q[0]);
    load_matrix(smem.q[tiles % Q_STAGES], &params->q, q, 0, full, READ_ONCE);
    if (has_kv_warps(p)) return blocks;

    // V trails K by one block, the order in which the consumers free them.
    lend_stage(K, item);
    NO_UNROLL
    for (int j = 0; j <= blocks; j++) {
        if (j < blocks) load_block<K>(&params->k, item + j, k, BACKWARDS ? blocks - 1 - j : j);
        if (j == 0) lend_stage(V, item);
        if (j > 0) load_block<V>(&params->v, item + j - 1, v, BACKWARDS ? blocks - j : j - 1);
    }
    return blocks;
}

// The warps that load a cache ask for the next tile this many blocks before a tile's last, since
// finding it, its Q and its pages takes five trips to memory in a row.
enum { BLOCKS_AHEAD = 3 };

DEVICE void ask_for_tile_if(bool now) {
    if (now) mbarrier_arrive(&smem.tile_wanted);
}

DEVICE void produce(const Params *params) {
    if (has_sequence_tensors(&params->problem)) pdl_wait();
    unsigned tiles = 0, item = 0;
    tile found;
    const int *idle_ctas = params->scheduler.route.idle_ctas;
    const bool idle = idle_ctas && blockIdx.x + *idle_ctas >= gridDim.x;
    smem.place = {blockIdx.x, blockIdx.y, 0};
    while (!idle && find_tile(&params->problem, &params->scheduler, smem.place.tile_id, &found)) {
        const unsigned split = smem.place.split;
        smem.place.splits = count_splits(&params->scheduler, &found.seq);
        if (split < smem.place.splits) {
            item += load_tile(params, &found, split, tiles, item) + 1;
            if (has_kv_warps(&params->problem)) mbarrier_wait_asleep(&smem.tile_wanted, tiles % 2);
            tiles++;
        }
        if ((smem.place.split += gridDim.y) < smem.place.splits) continue;
        smem.place.tile_id = next_tile_id(&params->scheduler, ++smem.place.round);
        smem.place.split = blockIdx.y;
    }
    if (!has_kv_warps(&params->problem)) {
        lend_stage(K, item);
        lend_stage(V, item);
    }
    smem.tiles[tiles % TILE_STAGES].blocks = 0;
    mbarrier_arrive(producer_acquire(&smem.q_pipeline, tiles));
}

// ---- Consumers ----

DEVICE int consumer_warp() { return threadIdx.x / 32 - 4; }

// The stages that held a tile's output are free once its store has read them.
DEVICE void return_out_stages(unsigned item) {
    bulk_wait_read();
    __syncwarp();
    consumer_release(&smem.kv_pipeline[K], item);
    consumer_release(&smem.kv_pipeline[V], item);
}
