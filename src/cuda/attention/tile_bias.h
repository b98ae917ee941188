/* What the host and tile_bias.cu agree on. */
#pragma once

#include "core/view.h"
#include "cuda/lib/bias_fragment.h"

#define TILE_BIAS_WARPS 8

typedef struct {
    view bias;
    view fragments; /* a row for each 16 queries, and a column for each 16 keys */
    int heads, queries, keys;
    int rows, runs; /* a CTA makes a run of TILE_BIAS_WARPS fragments */
} tile_bias_params;
