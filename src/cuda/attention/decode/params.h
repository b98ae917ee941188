/* What the host and the decode kernels agree on. */
#pragma once

#include "core/decode.h"
#include "cuda/attention/sm80_shape.h"

/* ---- decode/step.cuh ---- */

#define MOST_FRESH_KEYS 8 /* that the kernel appends by itself */
#define MOST_SHARES 1024
#define MOST_CLUSTER_CTAS 8

typedef struct {
    int warps;
    int tile_keys;  /* that a warp takes at once */
    int smem_bytes; /* before the inbox, which has a part for each row and CTA of the cluster */
} decode_shape;

/* A CTA keeps 64 KB of keys and values in flight. */
CONSTEXPR decode_shape decode_shape_for(int math, int head_size) {
    const int pitch = sm80_pitch(math, head_size), tile_keys = pitch < 256 ? 32 : 16;
    const int warps = (64 << 10) / (2 * tile_keys * pitch);
    const int rows = 2 * warps * tile_keys + WARP_ROWS + 2 * MOST_FRESH_KEYS;
    const decode_shape shape = {warps, tile_keys, rows * pitch + 2560};
    return shape;
}

/* A row's result over some keys is its columns, then its base and sum in a sector of their own. */
CONSTEXPR int part_floats(int head_size) { return head_size + 8; }

/* The pieces of a deterministic sample, from its rounds: a tile of keys for each warp of a CTA.
 * Short pieces suit a sample that is alone, but in a full batch each costs up to two rounds more.
 * So they have about three rounds, and in long samples grow as a square root. */
INLINE int count_fixed_pieces(int rounds, int most) {
    enum { PIECE_ROUNDS = 3 };
    if (rounds <= PIECE_ROUNDS) return 1;
    const int short_pieces = (rounds + PIECE_ROUNDS - 1) / PIECE_ROUNDS;
    return min_int(min_int(short_pieces, (int)(2 * sqrtf((float)rounds))), most);
}

typedef struct {
    decode_problem problem;
    int fresh_keys;                /* the new keys, or 0 if append.cu has put them in the cache */
    bool k_in_chunks, v_in_chunks; /* whole and aligned ones */

    /* The batch is cut into shares, and each share has a CTA for each row tile and key head. */
    int shares;
    divisor row_tiles, kv_heads, group;
    divisor cluster; /* neighbouring shares, whose CTAs can send each other their parts */
    float samples_per_share;
    int tile_rows;       /* in the fullest row tile */
    unsigned most_units; /* that a sample or a fixed piece counts for, so that all fit 31 bits */
    int most_pieces;     /* of a deterministic sample */

    /* In the workspace, if pieces meet there. */
    unsigned long long *counters; /* for each CTA and row */
    float *parts;                 /* `row_parts` for each key head and row */
    int row_parts;
    fault_record faults;
} decode_params;

/* ---- append.cu ---- */

#define APPEND_WARPS 4

typedef struct {
    decode_problem problem;
    int ctas_per_sample;

    /* A warp takes a run of one token's heads. Those of k and v come first, then those of q. */
    int run_heads, key_runs, runs;

    /* For the attention kernels. Each is optional. */
    view rotated_q;
    int *key_end, *diagonal;
    fault_record faults;
} append_params;
