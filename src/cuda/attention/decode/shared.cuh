// A decode CTA's shared memory, and which rows and partition it works on.
#pragma once

#include "cuda/attention/decode/combine.cuh"
#include "cuda/attention/decode/stream_k.cuh"
#include "cuda/attention/decode/tiles.cuh"
#include "cuda/lib/row_map.cuh"

typedef decode_params Params;
enum { SCORES = TILE_KEYS / 2 };

struct RowPlan {
    range seen; // keys
    RowResult result;
    bool chosen; // false if the call's subset of the heads leaves the row out
};

// What the mainloop and the epilogue need for one split, found while its first tiles load.
struct Plan {
    RowPlan rows[WARP_ROWS];
    char *slots[2][MAX_FUSED_KEYS]; // in the cache, for the new keys and values
    sequence seq;
    int split, num_splits; // of the sample
    int combiner;          // the first split's rank in the cluster, or -1 if any split is outside
    int arrivals;          // if DETERMINISTIC: see count_arrivals
    float *partials;       // in the workspace, of the sample's first split and the CTA's first row
    Counter *counters;     // of the sample, from the CTA's first row on
};

struct Shared {
    union {
        Row tiles[2][TILE_KEYS];       // of K and V, in the mainloop
        float o[WARP_ROWS][HEAD_SIZE]; // of the warp's partials, after it
    } warps[WARPS];
    Row q[WARP_ROWS], new_kv[2][MAX_FUSED_KEYS]; // after RoPE
    float2 stats[WARP_ROWS][WARPS];              // the row_max and sum of the warps' partials
    Plan plan;
    Partition partition;
    KvSplit splits[2]; // the current and the next, alternately
    unsigned warp_iters[WARPS];
    uint64_t delivered[WARP_ROWS]; // to each row of the inbox, which follows this struct
};
static_assert(sizeof(Shared) <= SHAPE.smem_bytes && SHAPE.smem_bytes <= SM80_SMEM_LIMIT);
extern __shared__ __align__(128) char dynamic_smem[];
#define smem (*(Shared *)dynamic_smem)

struct Work {
    int kv_head, first_row, rows;
    int partition, in_partition; // the latter numbers the partition's CTAs
    bool subset_valid;           // the call's subset of the heads is in range, or there is none
    bool chosen;                 // the subset has a head of the CTA's group, or there is none
};

DEVICE int warp_id() { return uniform(threadIdx.x / 32); }

DEVICE Cache cache_of(const Params *params, int side) {
    const bool in_vectors = side == V ? params->v_in_vectors : params->k_in_vectors;
    return cache_of(&params->problem.attention, side, !SCORE_MODS || in_vectors);
}

DEVICE int ctas_per_partition(const Params *params) {
    return params->kv_heads.value * params->row_tiles.value;
}

// Rows past the CTA's last repeat it, so that they stay in bounds.
DEVICE QueryHead query_at(const Params *params, Work w, int row) {
    return query_of_row(PackedGqaRows{params->group, w.kv_head, w.first_row},
                        min_int(row, w.rows - 1));
}
