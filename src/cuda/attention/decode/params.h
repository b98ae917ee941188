/* What the host and the decode kernels agree on. stream_k.cuh defines iterations, rounds,
 * partitions and splits. */
#pragma once

#include "core/decode.h"
#include "cuda/attention/sm80_shape.h"

/* ---- decode.cu ---- */

#define MAX_FUSED_KEYS 8 /* new keys that decode.cu can append by itself */
#define MAX_PARTITIONS 1024
#define MAX_CLUSTER_CTAS 8

typedef struct {
    int warps;
    int tile_keys;  /* that a warp takes at once */
    int smem_bytes; /* before the inbox, which has a partial for each row and CTA of the cluster */
} decode_shape;

/* A CTA keeps 64 KB of keys and values in flight. */
CONSTEXPR decode_shape decode_shape_for(int math, int head_size) {
    const int pitch = sm80_pitch(math, head_size), tile_keys = pitch < 256 ? 32 : 16;
    const int warps = (64 << 10) / (2 * tile_keys * pitch);
    const int rows = 2 * warps * tile_keys + WARP_ROWS + 2 * MAX_FUSED_KEYS;
    const decode_shape shape = {warps, tile_keys, rows * pitch + 2560};
    return shape;
}

/* A partial is a row's unnormalised output, then its row_max and sum in a sector of their own. */
CONSTEXPR int partial_floats(int head_size) { return head_size + 8; }

/* The num_splits of a deterministic sample that is `rounds` long. Short splits suit a sample that
 * is alone, but in a full batch each costs up to two rounds more. So they have about three rounds,
 * and in long samples grow as a square root. */
INLINE int count_fixed_splits(int rounds, int max_splits) {
    enum { SPLIT_ROUNDS = 3 };
    if (rounds <= SPLIT_ROUNDS) return 1;
    const int short_splits = (rounds + SPLIT_ROUNDS - 1) / SPLIT_ROUNDS;
    return min_int(min_int(short_splits, (int)(2 * sqrtf((float)rounds))), max_splits);
}

typedef struct {
    decode_problem problem;
    int fused_keys;                  /* the new keys, or 0 if append.cu has put them in the cache */
    bool k_in_vectors, v_in_vectors; /* whether the cache's rows are whole, aligned vectors */

    /* Each stream-K partition has a CTA for each row tile and key head. */
    int partitions;
    divisor row_tiles, kv_heads, group;
    divisor cluster; /* neighbouring partitions, whose CTAs can send each other partials */
    float samples_per_partition;
    int tile_rows;      /* in the fullest row tile */
    unsigned max_iters; /* that a sample or a fixed split counts for, so that all fit 31 bits */
    int max_splits;     /* of a deterministic sample */

    /* In the workspace. NULL if no sample's partials are combined there. */
    unsigned long long *counters; /* for each CTA and row */
    float *partials;              /* `row_partials` for each key head and row */
    int row_partials;
    fault_record faults;
} decode_params;

/* ---- serve/schedule.cu, whose results append.cu reads ---- */

typedef struct __attribute__((aligned(16))) {
    unsigned drawn; /* tasks taken so far */
    int splits, combined_queries;
    int valid;     /* the samples before the first with bad offsets */
    range rows;    /* of q, that those have */
    int idle_ctas; /* see tile_route */
} schedule_header;

/* A checked sample, as the tiled forward takes it. */
typedef struct __attribute__((aligned(16))) {
    int key_begin, key_end; /* an end of -1 makes the results NaN */
    int diagonal;
    int tiled; /* see tile_route */
} prefill_sample;

INLINE prefill_sample prefill_sample_of(const sequence *s, bool tiled) {
    const prefill_sample sample = {s->keys.begin, s->invalid ? -1 : s->k_length, s->diagonal,
                                   tiled};
    return sample;
}

/* ---- append.cu ---- */

#define APPEND_WARPS 4

typedef struct {
    decode_problem problem;
    const schedule_header *schedule; /* if the step has one */
    int ctas_per_sample;             /* unless it is ragged */

    /* A warp moves some heads of one token. A token's first warps take k and v, the others q. */
    int warp_heads; /* of q, or of k and v together */
    int kv_warps, token_warps;

    /* Outputs for the attention kernels. Each is optional. */
    view rotated_q;
    prefill_sample *samples;
    bool only_faults; /* an earlier launch has filled in `samples` */
    fault_record faults;
} append_params;

/* In a ragged step, a sample's first CTA, from its first rows of q and of k. Every sample has at
 * least one, and room for a token for each row. */
INLINE int64_t first_append_cta(const append_params *a, int sample, int64_t q_row, int64_t k_row) {
    const decode_problem *d = &a->problem;
    const bool alike = d->new_keys.offsets.data == d->attention.queries.offsets.data &&
                       d->new_keys.offsets.stride == d->attention.queries.offsets.stride;
    return (k_row + (has(&a->rotated_q) && !alike ? q_row : 0)) * a->token_warps / APPEND_WARPS +
           sample;
}
