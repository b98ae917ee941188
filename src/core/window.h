/* Window attention: where a sample's grid lies, which keys a query sees, and how tiles cover it.
 *
 * Dilation splits a grid into interleaved lattices that do not see each other. Within a lattice a
 * window is one interval on each axis, and neither end of it ever moves back as the query advances.
 * So the queries that see a key are intervals too, and a kernel needs nothing else of the rule. */
#pragma once

#include "core/sequence.h"

enum { AXIS_Y, AXIS_X, GRID_AXES };

typedef struct {
    int before, after; /* keys on either side of the query, away from the borders */
    int least;         /* keys that a window keeps at a border: all if it shifts, else 0 */
    int dilation;
} axis_rule;

typedef struct {
    attention_problem attention; /* the tensors, their sizes and the scale */
    axis_rule rules[GRID_AXES];
    int size[GRID_AXES]; /* of every grid, unless there are lists */
    integers sizes[GRID_AXES], padded_sizes[GRID_AXES];
} window_problem;

/* ---- One axis of a lattice ---- */

INLINE range window_of(axis_rule rule, int length, int query) {
    const range keys = {max_int(0, min_int(query - rule.before, length - rule.least)),
                        min_int(length, max_int(query + rule.after + 1, rule.least))};
    return keys;
}

/* The inverse: the queries whose windows hold a key. */
INLINE range inverse_window_of(axis_rule rule, int length, int key) {
    const range queries = {key < rule.least ? 0 : max_int(0, key - rule.after),
                           key >= length - rule.least ? length
                                                      : min_int(length, key + rule.before + 1)};
    return queries;
}

/* The streamed positions that a resident query or key pairs with. A position past the end counts
 * as the last. */
INLINE range streamed_range(axis_rule rule, int length, bool is_key, int position) {
    position = min_int(position, length - 1);
    return is_key ? inverse_window_of(rule, length, position) : window_of(rule, length, position);
}

/* A tile's halo: the streamed positions that any of its resident ones pairs with. */
INLINE range halo_of(axis_rule rule, int length, bool are_keys, range resident) {
    const range halo = {streamed_range(rule, length, are_keys, resident.begin).begin,
                        streamed_range(rule, length, are_keys, resident.end - 1).end};
    return halo;
}

/* Where to start blocks of `step` positions that cover the halo, so that their edges fall where
 * those of the unclipped windows of resident.begin, resident.begin + step, ... do. */
INLINE int first_block(axis_rule rule, bool are_keys, range resident, range halo, int step) {
    const int unclipped = resident.begin - (are_keys ? rule.after : rule.before);
    return resident.end - resident.begin <= step
               ? halo.begin
               : halo.begin - ((halo.begin - unclipped) & (step - 1));
}

/* ---- Grids ---- */

typedef struct {
    int size[GRID_AXES];
    int pitch;    /* tokens from one row to the next */
    bool invalid; /* it then has no tokens, and its results are NaN; on the CPU this is an error */
} grid;

INLINE grid find_grid(const window_problem *w, int sample) {
    grid g = {{w->size[AXIS_Y], w->size[AXIS_X]}, w->size[AXIS_X], false};
    if (!w->sizes[0].data) return g;
    uint64_t tokens = 1;
    for (int axis = 0; axis < GRID_AXES; axis++) {
        const uint64_t size = (uint64_t)integer_at(&w->sizes[axis], sample);
        const uint64_t padded = (uint64_t)integer_at(&w->padded_sizes[axis], sample);
        g.invalid |= size > padded || padded > AK_MAX_LENGTH;
        g.size[axis] = (int)size;
        g.pitch = (int)padded;
        tokens *= padded;
    }
    g.invalid |= tokens > (uint64_t)w->attention.queries.rows;
    if (g.invalid) g.size[AXIS_Y] = g.size[AXIS_X] = g.pitch = 0;
    return g;
}

INLINE bool is_padding(grid g, int token) {
    return g.pitch == 0 || token / g.pitch >= g.size[AXIS_Y] || token % g.pitch >= g.size[AXIS_X];
}

/* Position (y, x) is token first + y * step[AXIS_Y] + x * step[AXIS_X]. */
typedef struct {
    int first;
    int length[GRID_AXES], step[GRID_AXES];
} lattice;

/* The token at a position. Outside the lattice the result means nothing, and may have wrapped. */
INLINE int token_at(const lattice *l, int y, int x) {
    return (int)(l->first + (unsigned)y * l->step[AXIS_Y] + (unsigned)x * l->step[AXIS_X]);
}

/* ---- Tiles: rectangles of one lattice and one head ---- */

/* The order of tiles, for locality: heads vary fastest, then lattices, and tiles go down the
 * columns of a band of BAND_TILES rows. Those that run together then have their overlapping
 * halos in the cache, however large the grid. */
#define BAND_TILES 16U

typedef struct {
    unsigned heads, extent[GRID_AXES];
    unsigned lattices[GRID_AXES], tiles[GRID_AXES];
} grid_tiling;

typedef struct {
    int sample, head;
    lattice on;
    range resident[GRID_AXES]; /* may be empty in a lattice that is shorter than the first */
} grid_tile;

/* Most divisors here are 1, and a GPU has no instruction that divides. */
INLINE unsigned divided(unsigned a, unsigned b) { return b == 1 ? a : a / b; }
INLINE unsigned ceil_div(unsigned a, unsigned b) { return divided(a + b - 1, b); }

INLINE grid_tiling tiling_of(const window_problem *w, grid g, int heads, int height, int width) {
    grid_tiling t = {(unsigned)heads, {(unsigned)height, (unsigned)width}, {0, 0}, {0, 0}};
    for (int axis = 0; axis < GRID_AXES; axis++) {
        t.lattices[axis] = (unsigned)min_int(w->rules[axis].dilation, g.size[axis]);
        t.tiles[axis] = ceil_div(
            ceil_div((unsigned)g.size[axis], (unsigned)w->rules[axis].dilation), t.extent[axis]);
    }
    return t;
}

/* At most the sample's tokens times its heads, which a call keeps below 2^31. */
INLINE unsigned tile_count(const grid_tiling *t) {
    return t->heads * t->lattices[AXIS_Y] * t->lattices[AXIS_X] * t->tiles[AXIS_Y] *
           t->tiles[AXIS_X];
}

INLINE unsigned take_digit(unsigned *number, unsigned base) {
    const unsigned whole = *number;
    *number = divided(whole, base);
    return whole - *number * base;
}

/* Describes a sample's tile number `index`, and returns whether it has any tokens. */
INLINE bool find_grid_tile(grid g, const grid_tiling *t, unsigned index, grid_tile *found) {
    unsigned phase[GRID_AXES], place[GRID_AXES];
    found->head = (int)take_digit(&index, t->heads);
    phase[AXIS_X] = take_digit(&index, t->lattices[AXIS_X]);
    phase[AXIS_Y] = take_digit(&index, t->lattices[AXIS_Y]);
    const unsigned above = index / t->tiles[AXIS_X] / BAND_TILES * BAND_TILES;
    const unsigned band = (unsigned)min_int(BAND_TILES, (int)(t->tiles[AXIS_Y] - above));
    index -= above * t->tiles[AXIS_X];
    place[AXIS_Y] = above + take_digit(&index, band);
    place[AXIS_X] = index;

    found->on.first = (int)phase[AXIS_Y] * g.pitch + (int)phase[AXIS_X];
    bool empty = false;
    for (int axis = 0; axis < GRID_AXES; axis++) {
        const int length = (int)ceil_div((unsigned)g.size[axis] - phase[axis], t->lattices[axis]);
        const int begin = (int)(place[axis] * t->extent[axis]);
        found->on.length[axis] = length;
        found->on.step[axis] = (int)t->lattices[axis] * (axis == AXIS_Y ? g.pitch : 1);
        found->resident[axis].begin = begin;
        found->resident[axis].end = min_int(length, begin + (int)t->extent[axis]);
        empty |= begin >= length;
    }
    return !empty;
}

/* ---- Passes. Each has a resident tile of one side, streams the other side's tokens past it,
 * and alone writes that tile's results. ---- */

/* The last three have resident keys. Wide heads on a GPU have no registers for both dK and dV,
 * and take WINDOW_K and WINDOW_V in place of WINDOW_KV. */
typedef enum { WINDOW_FORWARD, WINDOW_Q, WINDOW_KV, WINDOW_K, WINDOW_V } window_pass;

CONSTEXPR bool has_resident_keys(window_pass pass) { return pass >= WINDOW_KV; }

/* What WINDOW_Q leaves for the passes with resident keys: one for each sample, head and token. */
typedef struct {
    float lse, delta;
} query_stats;

INLINE int64_t first_stats(const attention_problem *p, int sample, int head) {
    return ((int64_t)sample * p->heads + head) * p->queries.rows;
}
