/* What the host, tile_bias.cu and backward/convert_grad_bias.cu agree on. */
#pragma once

#include "core/view.h"
#include "cuda/lib/bias_fragment.h"

#define TILE_BIAS_WARPS 8

typedef struct {
    view bias;
    view fragments; /* a row for each 16 queries, and a column for each 16 keys */
    view sums;      /* likewise, to clear; optional */
    int heads, queries, keys;
    int rows, runs; /* a CTA makes a run of TILE_BIAS_WARPS fragments */
} tile_bias_params;

typedef struct {
    tile_bias_params tiles;
    view grad_bias;
    float scale;
} convert_grad_bias_params;
