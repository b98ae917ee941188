/* A warp's scores lie in eight rows at once, so reading their bias where it is costs four times the
 * cache accesses that its bytes need, or eight if the rows are not aligned. A 16-bit bias that
 * several samples or heads share is therefore copied into squares, in the order of the registers.
 */
#pragma once

#include "core/view.h"

#define TILE_BIAS_WARPS 8

/* 16 queries and 16 keys, with zeros past the end of either. */
typedef struct __attribute__((aligned(16))) {
    uint16_t lanes[32][8];
} bias_square;

typedef struct {
    view bias;
    view squares; /* a row for each 16 queries, and a column for each 16 keys */
    int heads, queries, keys;
    int rows, runs; /* a CTA makes a run of TILE_BIAS_WARPS squares */
} tile_bias_params;
