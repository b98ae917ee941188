/* What the host and the kernels of a scheduled step agree on.
 *
 * schedule.cu turns the step's lengths and page table into a list of splits. serve.cu or
 * latent.cu attends to them, and combine.cu adds up the rows that have several.
 *
 * A *job* is some queries over some keys: a sample's over its own, or those of a *cohort* of
 * samples over the prefix that they share. By GQA packing a job has a row for each query and head
 * of a group. A *split* is a tile of those rows over a part of those keys, and a *task* is a split
 * for one key head. */
#pragma once

#include "cuda/attention/decode/params.h"
#include "cuda/attention/tile_scheduler.h"

/* A *whole* CTA has twice the warps, and an SM to itself. */
typedef struct {
    int warps, most_warps;
    int tile_keys; /* that a warp takes at once */
    int tile_rows;
    int ctas_per_sm;
    int common_bytes, warp_bytes; /* of shared memory */
} serve_shape;

#define SERVE_SLICES 4 /* of a wide head, each a variant's 128 columns */
#define ROOMY_PARTS 5  /* slices of qv and q that fit at all their rows. More get half the rows. */

/* Few warps leave each the registers for two m16 tiles. Slices leave no room for those. */
CONSTEXPR serve_shape serve_shape_for(int math, int head_size, bool sliced) {
    const int pitch = sm80_pitch(math, head_size), tile_keys = pitch <= 256 ? 32 : 16;
    const int warps = pitch <= 512 ? 4 : 2, ctas_per_sm = pitch < 256 ? 3 : 2;
    const int tile_rows = sliced ? (math == MATH_F32 ? WARP_ROWS / 2 : WARP_ROWS)
                                 : WARP_ROWS * (math != MATH_F32 && head_size <= 128 ? 2 : 1);
    const int query_bytes = tile_rows * pitch * (sliced ? ROOMY_PARTS : 1);
    const int product_bytes = sliced ? warps * WARP_ROWS * tile_keys * (int)sizeof(float) : 0;
    const serve_shape shape = {warps,
                               ctas_per_sm == 2 && !sliced ? 2 * warps : warps,
                               tile_keys,
                               tile_rows,
                               ctas_per_sm,
                               query_bytes + product_bytes + 4608,
                               2 * tile_keys * pitch};
    return shape;
}

CONSTEXPR int serve_smem_bytes(serve_shape shape, int warps) {
    return shape.common_bytes + warps * shape.warp_bytes;
}

/* latent.cu takes just these head sizes. */
#define LATENT_COLUMNS 512
#define ROTARY_COLUMNS 64
#define LATENT_ROWS 64
#define LATENT_BLOCK_KEYS 32
#define LATENT_THREADS 512
#define LATENT_SMEM_BYTES (227 * 1024)

#define SCHEDULE_THREADS 1024 /* at most. Each takes a sample, and a cohort lies within a turn. */
#define LEAST_PREFIX 256      /* keys; a shorter one saves less than its partials cost */
#define FIXED_SPLIT_KEYS 512  /* what a deterministic job aims for */
#define SERVE_COMBINE_WARPS 4

typedef struct {
    int sample, row; /* of q */
} query_place;

/* In a key head's partials, a row's lie together. The next row's follow. */
typedef struct {
    int first, count;
} partial_run;

typedef struct __attribute__((aligned(16))) {
    int sample;      /* whose page table it follows */
    int first_query; /* the job's: a row of q, or for a cohort ~(its place in `cohort_queries`) */
    int first_row, rows;
    range keys;
    partial_run partials; /* from the first row's own one on; a count of 0 makes the result final */
} serve_split;

/* A query whose result needs combining. The runs are those of its group's first head. */
typedef struct __attribute__((aligned(16))) {
    query_place at;
    partial_run own, shared;
} combined_query;

/* All in the workspace. */
typedef struct {
    schedule_header *header;
    prefill_sample *samples;
    serve_split *splits;
    query_place *cohort_queries;
    combined_query *combined_queries;
} serve_schedule;

typedef struct {
    decode_problem problem;
    serve_schedule schedule;
    fault_record faults;
    int tile_rows;

    /* A sample with more than `few_queries` goes to the tiled forward. If that would leave half the
     * SMs idle, or if a deterministic sample is long, the line is at `middling_queries`. */
    int few_queries, middling_queries;
    int sms;
    int tiled_ctas;  /* of a persistent forward that serve.cu runs beside, or 0 */
    float tile_cost; /* of a key in its tile of 128 queries, over that of a key in a task */

    bool shares;        /* whether to look for cohorts */
    int filling_splits; /* as many as give every CTA a task */
    range split_keys;   /* the sizes to aim for */
    int most_splits;    /* of a turn's jobs, beyond one each, roughly; deterministic: of one */
} schedule_params;

/* The page table, or key_slots as a table of one key in each entry. */
typedef struct {
    integers entries; /* a sample's first; optional */
    int64_t query_stride, entry_stride;
    divisor entry_keys;
    unsigned limit; /* of an entry: the pages, or the slots */
} key_list;

typedef struct {
    decode_problem problem; /* q is the rotated one */
    serve_schedule schedule;
    fault_record faults;
    divisor kv_heads, group;
    key_list keys;
    int tile_rows;
    int slices; /* of the output */
    bool k_in_vectors, v_in_vectors;
    bool beside;      /* the kernel before is the tiled forward, and need not be awaited */
    bool reuses;      /* an earlier call's schedule, which can be read without waiting */
    bool pairs_lines; /* rows of 128 bytes lie in pairs, which the step reads both of */
    bool teams_up;    /* rows are few and have many partials, so a CTA of combine.cu takes each */
    bool blanks;      /* combine.cu writes the rows of no valid sample */
    float *partials;  /* `head_partials` for each slice of each key head */
    int head_partials;
} serve_params;

/* Only short samples join a cohort, which bounds their partials. */
INLINE bool is_short_job(int rows, int tile_rows) { return 2 * rows <= tile_rows; }
