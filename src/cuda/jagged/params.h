/* What the host and the jagged kernels agree on. */
#pragma once

#include "core/divisor.h"
#include "core/jagged.h"
#include "cuda/fault_record.h"
#include "cuda/variant.h"

#define JAGGED_THREADS 256      /* at most; small samples get fewer */
#define MAP_VECTORS_THREADS 128 /* each warp has a work item */
#define WORK_ITEM_BYTES 256     /* of shared memory, for a CTA's WorkItem */

/* How out is divided among CTAs, although the host cannot see the lengths.
 *
 * Each sample is cut into spans of 2^span_bits rows, or elements of a block. Each span is cut
 * into work items, one for each CTA or warp. The grid has a slot for every span that might
 * exist:
 *
 * - A direct slot takes a sample's first span, with no search. A dense sample has no other span.
 * - Searching slot i looks in the offsets for the sample that holds row (i + 1) * 2^span_bits of
 *   the whole batch, and takes that sample's first span from there on, if it is a later one.
 *   Every later span is found by exactly one such slot.
 *
 * The two kinds are evenly interleaved, so that a sample's spans run at about the same time. */
typedef struct {
    int span_bits; /* log2 of a span's length */
    divisor items_per_span;
    int first_sample;         /* -1 if there are padding samples */
    unsigned search_fraction; /* of the slots, in units of 2^-32 */
    unsigned items;
    unsigned last_wave; /* the first CTA that lets the next kernel start (PDL) */
} work_partition;

typedef struct {
    char *data;
    unsigned sample_stride, offset_stride; /* one of them is 0 */
    unsigned pitch;                        /* from one row in memory to the next */
    int rows;                              /* if it is dense */
    int jagged;                            /* a mask: all ones, or 0 if it is dense */
} simple_operand;

/* In a simple problem, every operand is dense or has the rows of one list of offsets, and
 * strides fit an int and are not negative. A warp then finds its sample in a few instructions,
 * which is what counts if samples are small. */
typedef struct {
    simple_operand operands[OPERANDS];
    integers offsets;
    unsigned limit;
} simple_problem;

/* A GEMM's inputs are seen as lines of `depth` (K) elements: a's rows and b's columns. An input
 * is K-major if its lines are contiguous, and otherwise MN-major. Shared memory has the same
 * order. */
typedef struct {
    bool k_major;
    int offset, pitch; /* in shared memory */
    int lane_bits;     /* of the threads that load one row */
    int step;          /* rows that the CTA loads at once */
    const char *last_vector;
} operand_layout;

/* The small GEMM's CTA tile, fitted to the samples. Names in _bits are log2 of a count. */
typedef struct {
    int row_bits, column_bits, warp_tile_bits;
    divisor panels; /* tiles across out, unless it is blocks */
    int block_k;    /* the depth that shared memory holds at once */
    int k_warps;    /* warps that divide a warp tile's depth (sliced-K) */
    operand_layout a, b;
} small_gemm_tiling;

#define WARP_TILE_BITS 5
#define WARP_TILE_SIDE (1 << WARP_TILE_BITS)

/* Room for a warp tile's float32 sums, or for its elements in padded rows. */
CONSTEXPR int warp_tile_bytes(int element_bytes) {
    return WARP_TILE_SIDE *
           max_int(WARP_TILE_SIDE * (int)sizeof(float), WARP_TILE_SIDE * element_bytes + 16);
}

typedef struct {
    jagged_problem problem;
    work_partition partition;
    simple_problem simple;
    small_gemm_tiling tiling;
    const char *last_vectors[OPERANDS]; /* each input's last whole one */
    int item_size;                      /* of a map, in elements; for map_vectors, in vectors */
    bool by_vectors; /* of a map: out's rows are contiguous, strides fit an int, and b needs no
                         rounding */
    int smem_bytes;  /* after WORK_ITEM_BYTES */
    fault_record faults;
} jagged_params;

/* The large GEMM's CTA tile has 128 rows and 64 or 128 columns. A stage has a row of 128 bytes
 * for each of those, and 16 more for the tail of an unaligned row. */
#define LARGE_GEMM_ROWS 128
#define LARGE_GEMM_STAGES 2

/* Full float32 needs the registers for its inputs' high and low TF32 halves. */
CONSTEXPR int large_gemm_columns(int math) { return math == MATH_F32 ? 64 : 128; }

CONSTEXPR int large_gemm_smem_bytes(int tile_columns) {
    return LARGE_GEMM_STAGES * (LARGE_GEMM_ROWS + tile_columns) * (128 + 16) +
           OPERANDS * (int)sizeof(sample_matrix);
}

/* Split-K. A product with a dense output sums over its sample's rows, which would leave a long
 * sample to a few CTAs. So the rows of the whole batch are cut into segments. A long sample's
 * rows in each segment give a float32 partial, and a combine kernel adds those. A segment has
 * room for two partials: that of the sample with its first row, and that of one that starts
 * later. */
#define SEGMENT_ROWS 1024
#define LONG_ROWS (2 * SEGMENT_ROWS)
#define COMBINE_ELEMENTS (8 * JAGGED_THREADS) /* for one CTA */

typedef struct {
    jagged_problem problem;
    float *partials;    /* (segments, 2, rows, columns) */
    int ctas_per_split; /* for each partial, or in the combine for each segment */
    const char *last_vectors[OPERANDS];
} split_k_params;

#define MAP_SMEM_BYTES 1312 /* for the regions */

#define OFFSETS_THREADS 1024

typedef struct {
    offsets_problem problem;
    fault_record faults;
} offsets_params;
