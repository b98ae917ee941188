// Which tensors and tiles a CTA of a window pass works on. The including file defines PASS.
#pragma once

#include "cuda/lib/sm80_rows.cuh"
#include "cuda/window/params.h"

constexpr bool OVER_KEYS = keeps_keys(PASS);
constexpr bool MAKES_FIRST = PASS != WINDOW_FORWARD && PASS != WINDOW_V;
constexpr bool MAKES_SECOND = PASS != WINDOW_Q && PASS != WINDOW_K;

// ---- Pairs of tensors, (q, grad_out) and (k, v): the first has D columns, the second Dv ----

DEVICE const view *pair_of(const window_params *params, bool keys, int which) {
    const attention_problem *p = &params->problem.attention;
    return keys ? (which ? &p->v : &p->k) : (which ? &params->grads.out : &p->q);
}

DEVICE const view *result_of(const window_params *params, int which) {
    if (OVER_KEYS) return which ? &params->grads.v : &params->grads.k;
    return which ? &params->problem.attention.out : &params->grads.q;
}

DEVICE int columns_of(const window_params *params, int which) {
    return which ? params->problem.attention.v_head_size : params->problem.attention.head_size;
}

DEVICE int own_heads(const attention_problem *p) { return OVER_KEYS ? p->kv_heads : p->heads; }

// ---- Tiles ----

struct Tile : grid_tile {
    enum : short { REAL, EMPTY, END } kind;
    short across;          // patches side by side; narrow grids have several rows of them instead
    int other_head;        // the first of the streamed side
    range met[GRID_AXES];  // the streamed positions
    int corner[GRID_AXES]; // of the first block
};

DEVICE int other_heads(const window_params *params) {
    return OVER_KEYS ? params->problem.attention.group : 1;
}

// The tiles of all samples form one list, of which a CTA takes every gridDim.x-th. Only the device
// knows the grids, so each CTA counts its way through the samples.
struct Cursor {
    int sample;
    unsigned index; // counted from that sample's first tile
};

DEVICE Cursor first_cursor() { return {0, blockIdx.x}; }

template <int PATCHES, int HEIGHT>
DEVICE grid_tiling patch_tiling(const window_problem *w, grid g) {
    const attention_problem *p = &w->attention;
    // Smaller tiles spread a small call over more CTAs.
    const int64_t tokens = (int64_t)p->samples * own_heads(p) * p->queries.rows;
    const int64_t one_each = (int64_t)gridDim.x * HEIGHT * PATCH_WIDTH;
    const int most = min_int(PATCHES, tokens <= one_each       ? 1
                                      : tokens <= 2 * one_each ? 2
                                                               : PATCHES);
    const unsigned width = parts_of(g.size[AXIS_X], w->rules[AXIS_X].dilation);
    const int across = clamp_int(parts_of(width, PATCH_WIDTH), 1, most);
    const int down = across == 1 ? most : across == 2 ? most / 2 : 1;
    return tiling_of(w, g, own_heads(p), down * HEIGHT, across * PATCH_WIDTH);
}

// Moves each lane's cursor on to the sample that holds its index. They start in the same one.
template <int PATCHES, int HEIGHT> DEVICE bool find_sample(const window_problem *w, Cursor *c) {
    const int samples = w->attention.samples;
    bool found = false;
    for (int first = c->sample; first < samples && !__all_sync(ALL_LANES, found); first += 32) {
        const grid g = find_grid(w, min(first + lane_id(), samples - 1));
        const grid_tiling tiling = patch_tiling<PATCHES, HEIGHT>(w, g);
        const unsigned own_count = tile_count(&tiling);
        for (int lane = 0; lane < min(32, samples - first); lane++) {
            const unsigned count = __shfl_sync(ALL_LANES, own_count, lane);
            found |= c->index < count;
            if (!found) *c = {c->sample + 1, c->index - count};
        }
    }
    return found;
}

// A warp describes the CTA's next COUNT tiles, one in each lane, and moves the cursor past them. A
// tile has PATCHES patches, each HEIGHT rows high.
template <int PATCHES, int HEIGHT, int COUNT, typename Record>
DEVICE void describe_tiles(const window_problem *w, Cursor *next, Record (&tiles)[COUNT]) {
    Cursor c = {next->sample, next->index + lane_id() % COUNT * gridDim.x};
    const bool exists = find_sample<PATCHES, HEIGHT>(w, &c);
    __syncwarp();
    if (lane_id() == COUNT - 1) *next = {c.sample, c.index + gridDim.x};
    if (lane_id() >= COUNT) return;
    Tile *t = &tiles[lane_id()];
    t->kind = Tile::END;
    if (!exists) return;

    const grid g = find_grid(w, t->sample = c.sample);
    const grid_tiling tiling = patch_tiling<PATCHES, HEIGHT>(w, g);
    t->across = tiling.extent[AXIS_X] / PATCH_WIDTH;
    t->kind = find_grid_tile(g, &tiling, c.index, t) ? Tile::REAL : Tile::EMPTY;
    const int group = w->attention.group;
    t->other_head = OVER_KEYS ? t->head * group : divided(t->head, group);
    UNROLL
    for (int axis = 0; axis < GRID_AXES; axis++) {
        t->met[axis] = met_by_any(w->rules[axis], t->on.length[axis], OVER_KEYS, t->own[axis]);
        t->corner[axis] =
            first_block(w->rules[axis], OVER_KEYS, t->own[axis], t->met[axis], PATCH_WIDTH);
    }
}
