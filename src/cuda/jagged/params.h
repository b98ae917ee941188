/* What the host and the jagged kernels agree on. */
#pragma once

#include "core/divisor.h"
#include "core/jagged.h"
#include "cuda/fault_record.h"
#include "cuda/variant.h"

#define JAGGED_THREADS 256 /* at most; small samples get fewer */
#define RUN_THREADS 128    /* of a map by runs, in which each warp has a piece */
#define PIECE_BYTES 256    /* of shared memory, which describe a CTA's piece */

/* A sample of out is cut into runs of rows, or of a block's elements, and each run into pieces. A
 * slot is the pieces of one run. Every sample has a slot for its first run, and a dense one has no
 * other. For the rest, the whole batch is cut likewise: a slot searches the offsets for the sample
 * that a cut falls in, and takes the run of it that starts next. The two kinds of slot are evenly
 * mixed, so that a sample's runs are at work at about the same time. */
typedef struct {
    int run_bits;       /* of a run's length */
    divisor each;       /* pieces of a run */
    int first_sample;   /* -1 if there are spare ones */
    unsigned searchers; /* their share of the slots, in units of 2^-32 */
    unsigned pieces;
    unsigned last_wave; /* the first CTA that lets the next kernel start */
} division;

typedef struct {
    char *data;
    unsigned sample_stride, offset_stride; /* one of them is 0 */
    unsigned pitch;                        /* between its rows in memory */
    int rows;                              /* if it is dense */
    int jagged;                            /* all ones, or 0 */
} plain_operand;

/* In a plain problem, every operand is dense or has the rows of one list of offsets, and strides
 * fit an int and are not negative. A warp then finds its sample in a few instructions, which is
 * what counts if samples are small. */
typedef struct {
    plain_operand operands[OPERANDS];
    integers offsets;
    unsigned limit;
} plain_problem;

/* Both factors of a product are seen as lines of `depth` elements: a's rows and b's columns. Their
 * rows in memory run along the lines or across them, and shared memory has them likewise. */
typedef struct {
    bool along;
    int offset, pitch; /* in shared memory */
    int lane_bits;     /* of the threads that load one row */
    int step;          /* rows that the CTA loads at once */
} factor_layout;

/* A tile of out that is fitted to the samples. A warp has one square patch of it. */
typedef struct {
    int row_bits, column_bits, patch_bits;
    divisor panels; /* tiles across out, unless it is blocks */
    int chunk;      /* of the depth, which shared memory holds at once */
    int splits;     /* warps that share a patch's depth */
    factor_layout a, b;
} patch_tiling;

#define PATCH_BITS 5
#define PATCH_SIDE (1 << PATCH_BITS)

/* For its sums, or for its elements in padded rows. */
CONSTEXPR int patch_bytes(int element_bytes) {
    return PATCH_SIDE * max_int(PATCH_SIDE * (int)sizeof(float), PATCH_SIDE * element_bytes + 16);
}

typedef struct {
    jagged_problem problem;
    division division;
    plain_problem plain;
    patch_tiling tiling;
    const char *last_granules[OPERANDS]; /* of a map by regions: each tensor's last whole one */
    int piece_size;                      /* of a map: its elements, or by runs its granules */
    bool by_granules; /* of a map: out's rows are contiguous, strides fit an int, and b needs no
                         rounding */
    int smem_bytes;   /* after PIECE_BYTES */
    fault_record faults;
} jagged_params;

/* A large product's tile of out has 128 rows and 64 or 128 columns. A stage has one row of 128
 * bytes for each of those, and 16 more for what an unaligned row spills. */
#define PRODUCT_TILE_ROWS 128
#define PRODUCT_STAGES 2

/* Full float32 needs the registers for the parts of its factors. */
CONSTEXPR int product_tile_columns(int math) { return math == MATH_F32 ? 64 : 128; }

CONSTEXPR int product_smem_bytes(int tile_columns) {
    return PRODUCT_STAGES * (PRODUCT_TILE_ROWS + tile_columns) * (128 + 16) +
           OPERANDS * (int)sizeof(sample_matrix);
}

/* A dense product sums over its sample's rows, which would leave a long sample to a few CTAs. So
 * the rows of the whole batch are also cut into segments. A long sample's part of each segment is
 * multiplied by itself, in float32, and a last kernel adds the parts. A segment has room for two:
 * that of the sample with its first row, and that of one that starts later. */
#define SEGMENT_ROWS 1024
#define LONG_ROWS (2 * SEGMENT_ROWS)
#define SUM_ELEMENTS (8 * JAGGED_THREADS) /* for one CTA */

typedef struct {
    jagged_problem problem;
    float *parts; /* (segments, 2, rows, columns) */
    int ctas_each;
} parts_params;

#define MAP_SMEM_BYTES 1312 /* for the regions */

#define OFFSETS_THREADS 1024

typedef struct {
    offsets_problem problem;
    fault_record faults;
} offsets_params;
