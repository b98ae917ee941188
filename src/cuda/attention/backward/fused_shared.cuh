// The fused backward's shared memory, through which its warps work together.
#pragma once

#include "cuda/attention/backward/fused.h"
#include "cuda/attention/backward/gradients.cuh"
#include "cuda/lib/pipeline.cuh"
#include "cuda/lib/sm90_mma.cuh"

typedef fused_params Params;
enum {
    TILE_KEYS = FUSED_TILE_KEYS,
    BLOCK_ROWS = fused_block_rows(HEAD_SIZE),
    BLOCK_M_TILES = BLOCK_ROWS / WARP_ROWS,
    SLABS = slabs_for(HEAD_SIZE),
    STAGES = 3,
    // Three blocks' stats do not fit at head size 64, so there they form a ring of their own.
    STATS_PIPELINE = HEAD_SIZE == 64,
    CONSUMER_WARPS = 8,
};

// A step is one block of one query head. Blocks go from last to first, each with all its heads.
struct Tile {
    sequence seq;       // narrowed to the tile's keys
    int sequence_begin; // the first key in use of the whole sequence
    int first_head;
    int top_row;                   // of the first block visited
    int steps;                     // 0 tells everyone to stop
    unsigned number, steps_before; // of the CTA's tiles: the positions in the rings
    int storing_steps;             // the tile is the first to reach the blocks of these first steps
    int finishing_step;            // and from this one on it is the last, and writes their grad_q

    // On the queries' side, these are the first head's from its query 0.
    row_run runs[FUSED_TENSORS];
    const m_tile_stats *stats;
    unsigned first_m_tile;
    unsigned head_stats; // strips from one head's stats to the next's
};

struct Step {
    int row, head; // of its first query
};

// Where a block's sum waits, for each side.
struct Sum {
    const m_tile_sum *m_tiles[2];
    int count[2];
};

typedef Matrix<TILE_KEYS, HEAD_SIZE> KvTile;
union Stage {
    struct {
        Matrix<BLOCK_ROWS, HEAD_SIZE> q, grad_out;
    };
    KvTile gradient; // after its steps, a tile borrows one stage for dV and one for dK
};

union WarpDq {
    m_tile_sum partial;
    Matrix<WARP_ROWS, SLAB_COLUMNS> finished;
};

struct Shared {
    KvTile kv[2]; // K and V trade places every tile, as V is free sooner and K is needed sooner
    Stage stage[STAGES];
    Matrix<TILE_KEYS, BLOCK_ROWS> ds[2];
    WarpDq dq[2][4];
    m_tile_stats stats[STATS_PIPELINE ? 2 : STAGES][BLOCK_M_TILES];
    Step stage_steps[STAGES];
    tile found; // the loader's scratch
    Tile tiles[2];
    Sum sums[2];
    Pipeline<2> tile_pipeline, stats_pipeline, sum_pipeline;
    Pipeline<1> k_pipeline, v_pipeline;
    Pipeline<STAGES> stage_pipeline;
    Pipeline<2>
        dq_pipeline[2]; // by side, with a slot for each storer; but a side has only one buffer
    uint64_t gradient_full[2];
};
static_assert(sizeof(Shared) <= FUSED_SMEM_BYTES);

extern __shared__ __align__(1024) char dynamic_smem[];
#define smem (*(Shared *)dynamic_smem)

DEVICE void init_barriers() {
    init_pipeline(&smem.tile_pipeline, 1, 32 * CONSUMER_WARPS + 3);
    init_pipeline(&smem.k_pipeline, 1, CONSUMER_WARPS);
    init_pipeline(&smem.v_pipeline, 1, CONSUMER_WARPS);
    init_pipeline(&smem.stage_pipeline, 1, 32 * CONSUMER_WARPS);
    init_pipeline(&smem.stats_pipeline, 1, 32 * CONSUMER_WARPS);
    init_pipeline(&smem.sum_pipeline, 1, 32 * CONSUMER_WARPS);
    for (int i = 0; i < 2; i++) {
        init_pipeline(&smem.dq_pipeline[i], 4, 1);
        mbarrier_init(&smem.gradient_full[i], CONSUMER_WARPS);
    }
    fence_mbarrier_init();
}

DEVICE int step_row(const Params *params, const Tile *t, unsigned step) {
    return t->top_row - (int)(step / params->common.heads_per_split) * BLOCK_ROWS;
}

// A side's part of a block of dQ is 64 by 64: a half of its columns, or of its rows.
CONSTEXPR int part_row(int side) { return 64 * (side / SLABS); }
CONSTEXPR int part_slab(int side) { return side % SLABS; }
