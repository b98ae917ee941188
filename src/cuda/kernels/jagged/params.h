/* What the host and the jagged kernels agree on. The first few CTAs check the offsets. The others
 * each take `units` of the cost of core/jagged.h. */
#pragma once

#include "core/jagged.h"
#include "cuda/kernels/fault_record.h"

#define JAGGED_THREADS 256 /* at most; maps and softmaxes of small samples have fewer */
#define SHARE_BYTES 1664   /* of shared memory, which describe a few shares */

typedef struct {
    jagged_problem problem;
    cost_rule rule;
    int units;
    int checkers;
    bool by_granules; /* of a map: out's rows are contiguous, strides fit an int, and b needs no
                         rounding */
    int smem_bytes;   /* after SHARE_BYTES */
    fault_record faults;
} jagged_params;

/* A product's tile of out has 128 rows and 64 or 128 columns. A stage has one row of 128 bytes for
 * each of those, and 16 more for what an unaligned row spills. */
#define PRODUCT_TILE_ROWS 128
#define PRODUCT_STAGES 2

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
