// What the warps of a decode CTA share.
#pragma once

#include "cuda/attention/decode/combine.cuh"
#include "cuda/attention/decode/tiles.cuh"

typedef decode_params Params;
enum { SCORES = TILE_KEYS / 2, PART_FLOATS = part_floats(HEAD_SIZE) };

struct Query {
    int index, head;
};

struct RowPlan {
    range seen;
    char *out;
    float *lse;
    float sink;
    bool runs;
};

struct Plan {
    RowPlan rows[WARP_ROWS];
    char *slots[2][MOST_FRESH_KEYS]; // of the new keys and values
    sequence seq;
    int piece, pieces; // of the sample
    int owner;         // the first piece's CTA if all are in this cluster, or -1
    int arrivals;      // if DETERMINISTIC: the CTA's pieces of the sample at its last, or else 0
    float *parts;      // of its first piece and row
    Counter *counters;
};

struct Shared {
    union {
        Row tiles[2][TILE_KEYS];
        float sums[WARP_ROWS][HEAD_SIZE];
    } warps[WARPS];
    Row q[WARP_ROWS], fresh[2][MOST_FRESH_KEYS];
    float2 weights[WARP_ROWS][WARPS];
    Plan plan;
    Share share;
    Piece pieces[2]; // this one and the next, in turns
    unsigned warp_units[WARPS];
    uint64_t delivered[WARP_ROWS]; // to each row of the inbox
};
static_assert(sizeof(Shared) <= SHAPE.smem_bytes && SHAPE.smem_bytes <= SM80_SMEM_LIMIT);
extern __shared__ __align__(128) char dynamic_smem[];
#define smem (*(Shared *)dynamic_smem)

// What a CTA works on.
struct Work {
    int kv_head, first_row, rows;
    int share, in_share;
    bool valid, chosen; // the list of heads is; it has one of this group
};

DEVICE int warp_id() { return uniform(threadIdx.x / 32); }

DEVICE Query query_at(const Params *params, Work w, int row) {
    const int folded = w.first_row + min_int(row, w.rows - 1);
    return {quotient(folded, params->group),
            w.kv_head * params->group.value + modulo(folded, params->group)};
}
