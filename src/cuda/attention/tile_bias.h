/* What the host, tile_bias.cu and backward/convert_grad_bias.cu agree on. */
#pragma once

#include "core/sequence.h"
#include "cuda/lib/bias_fragment.h"
#include "cuda/variant.h"

#define TILE_BIAS_WARPS 8

typedef struct {
    view bias;
    view fragments; /* a row for each 16 queries, and a column for each 16 keys */
    bool by_rows;   /* each 16 queries' elements are a row-major matrix instead, for TMA */
    view sums;      /* likewise, to clear; optional */
    int samples, heads, queries, keys;
    range distances; /* key - query is in this range, or else the element is 0 */
    divisor grid;    /* of a bias by distance */
    int rows, runs;  /* a CTA makes a run of TILE_BIAS_WARPS fragments */
} tile_bias_params;

typedef struct {
    tile_bias_params tiles;
    view grad_bias;
    float scale;
    int entries; /* of the table, or 0 if the bias is not by distance */
} convert_grad_bias_params;

/* Where TMA finds the bias of a warp's 16 queries: `rows` has those of queries 0 to 15. */
typedef struct {
    view rows;
    int64_t m_tile_stride;
} bias_rows;

/* Whether one row of fragments serves all queries. It does if they share a row of the bias. And by
 * distance in a line, the fragments on a diagonal are equal, so the row starts at the bottom left
 * corner's. */
INLINE bool repeats_fragments(const attention_problem *p) {
    return p->bias_by_distance ? !p->bias_grid.value : !p->bias.row_stride;
}

/* How many of that row come before the top left corner's. */
INLINE int fragments_before(const attention_problem *p) {
    return p->bias_by_distance && repeats_fragments(p) ? (p->queries.rows - 1) / WARP_ROWS : 0;
}

/* The view that attention kernels index by query and key, of the fragments as they are stored. */
INLINE view fragments_by_pair(const attention_problem *p, view stored) {
    if (!repeats_fragments(p)) return stored;
    if (stored.data) stored.data += fragments_before(p) * stored.column_stride;
    stored.row_stride = p->bias_by_distance ? -stored.column_stride : 0;
    return stored;
}
