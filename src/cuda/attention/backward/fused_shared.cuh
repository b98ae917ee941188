// The shared memory of fused.cu: its buffers, and the pipelines between its roles.
#pragma once

#include "cuda/attention/backward/fused.h"
#include "cuda/attention/backward/softmax_backward.cuh"
#include "cuda/attention/backward/tile.cuh"
#include "cuda/lib/cell_walk.cuh"
#include "cuda/lib/pipeline.cuh"
#include "cuda/lib/sm90_mma.cuh"

typedef fused_params Params;
enum {
    TILE_KEYS = FUSED_TILE_KEYS,
    BLOCK_ROWS = fused_block_rows(HEAD_SIZE),
    BLOCK_M_TILES = BLOCK_ROWS / WARP_ROWS,
    BLOCK_CELLS = BLOCK_ROWS / CELL,
    SLABS = slabs_for(HEAD_SIZE),
    STAGES = 3,
    // Three stages of statistics do not fit at head size 64, so there they have two, which are
    // released through a pipeline of their own.
    STATS_PIPELINE = HEAD_SIZE == 64,
    CONSUMER_WARPS = 8,
};

// The loader's description of a resident tile, for the other roles.
struct FusedTile {
    sequence seq;                  // narrowed to the tile's keys
    int sequence_begin;            // the first key in use of the whole sequence
    int first_head;                // the first query head of its GQA head split
    int top_row;                   // the first query of the first block visited
    int steps;                     // 0 tells everyone to stop
    unsigned number, steps_before; // the CTA's tiles and steps so far: positions in the pipelines
    int storing_steps;             // steps before this one store to dq_accum, rather than add
    int finishing_step;            // steps from this one on write grad_q instead

    // Where the tile's rows are. For queries, these start at query 0 of first_head.
    row_run runs[FUSED_TENSORS];
    const m_tile_stats *stats;
    unsigned first_m_tile;
    unsigned head_stats; // m16 tiles from one head's statistics to the next's
};

// A block's complete sum in dq_accum: each consumer warpgroup's m16 tiles, and how many exist.
struct ReadyAccum {
    const m_tile_accum *m_tiles[2];
    int count[2];
};

// Of a step that a prepared mask has to mask.
struct StepCells {
    uint32_t cells[BLOCK_CELLS][2]; // for both halves of the stripe of keys
    bool by_position;
};

// Under a prepared mask, a tile visits only its live blocks.
struct MaskedTiles {
    CellWalk walks[2];
    struct {
        WalkCursor cursor;
        int row;
    } places[4]; // of each producer warp
    StepCells steps[STAGES];
    int top_cells[2]; // the indices of the first cells across from each half of the loader's tile
};
static_assert(TILE_KEYS == STRIPE);

typedef Matrix<TILE_KEYS, HEAD_SIZE> KvTile;
union Stage {
    struct {
        Matrix<BLOCK_ROWS, HEAD_SIZE> q, grad_out;
    };
    KvTile gradient; // after its steps, a tile borrows one stage for dV and one for dK
};

// A consumer warp's 16 x 64 of dQ, on its way to dq_accum or to grad_q.
union WarpDq {
    m_tile_accum unfinished;
    Matrix<WARP_ROWS, SLAB_COLUMNS> finished;
};

struct Shared {
    KvTile kv[2]; // K and V trade places every tile, as V is free sooner and K is needed sooner
    Stage stages[STAGES];
    Matrix<TILE_KEYS, BLOCK_ROWS> ds[2]; // dS^T, by the parity of the step
    WarpDq dq[2][4];                     // by warpgroup and warp
    m_tile_stats stats[STATS_PIPELINE ? 2 : STAGES][BLOCK_M_TILES];
    Step stage_steps[STAGES];
    tile found; // the loader's scratch
    FusedTile tiles[2];
    ReadyAccum ready[2];
    Pipeline<2> tile_pipeline, stats_pipeline, accum_pipeline;
    Pipeline<1> k_pipeline, v_pipeline;
    Pipeline<STAGES> streamed_pipeline;
    // One for each warpgroup. Its two stages give each storer its own barriers, but share a buffer.
    Pipeline<2> dq_pipeline[2];
    uint64_t gradient_full[2]; // dV, dK
    MaskedTiles masked;
};
static_assert(sizeof(Shared) <= FUSED_SMEM_BYTES);

extern __shared__ __align__(1024) char dynamic_smem[];
#define smem (*(Shared *)dynamic_smem)

DEVICE void init_barriers() {
    init_pipeline(&smem.tile_pipeline, 1, 32 * CONSUMER_WARPS + 3);
    init_pipeline(&smem.k_pipeline, 1, CONSUMER_WARPS);
    init_pipeline(&smem.v_pipeline, 1, CONSUMER_WARPS);
    init_pipeline(&smem.streamed_pipeline, 1, 32 * CONSUMER_WARPS);
    init_pipeline(&smem.stats_pipeline, 1, 32 * CONSUMER_WARPS);
    init_pipeline(&smem.accum_pipeline, 1, 32 * CONSUMER_WARPS);
    for (int i = 0; i < 2; i++) {
        init_pipeline(&smem.dq_pipeline[i], 4, 1);
        mbarrier_init(&smem.gradient_full[i], CONSUMER_WARPS);
    }
    fence_mbarrier_init();
}

// Under a prepared mask, a producer must walk to each step in turn before it asks for its row.
DEVICE void walk_to_step(const Params *params, const FusedTile *t, unsigned step) {
    if (!PREPARED_MASKS || step % params->common.heads_per_split) return;
    const CellWalk *walk = &smem.masked.walks[t->number % 2];
    auto *place = &smem.masked.places[threadIdx.x / 32];
    if (step == 0) place->cursor = {};
    place->row = walk->visited == 0
                     ? t->top_row
                     : CELL * next_unit<BLOCK_CELLS>(walk, &place->cursor,
                                                     step / params->common.heads_per_split);
}

// The first query of a step's block.
DEVICE int step_row(const Params *params, const FusedTile *t, unsigned step) {
    if (PREPARED_MASKS) return smem.masked.places[threadIdx.x / 32].row;
    return t->top_row - (int)(step / params->common.heads_per_split) * BLOCK_ROWS;
}

// A block of dQ is 64 x 128 or 128 x 64, and each consumer warpgroup computes a 64 x 64 half.
CONSTEXPR int dq_half_row(int warpgroup) { return 64 * (warpgroup / SLABS); }
CONSTEXPR int dq_half_slab(int warpgroup) { return warpgroup % SLABS; }
