// A window pass's operands, and its tile scheduler. variants.cmake defines PASS.
#pragma once

#include "cuda/lib/sm80_rows.cuh"
#include "cuda/window/params.h"

constexpr bool KEYS_RESIDENT = has_resident_keys(PASS);
constexpr bool HAS_DS_GEMM = PASS != WINDOW_FORWARD && PASS != WINDOW_V; // dQ or dK
constexpr bool HAS_PV_GEMM = PASS != WINDOW_Q && PASS != WINDOW_K;       // O or dV

// ---- Operands. A side has two, (Q, dO) or (K, V): number 0 has D columns, and number 1 Dv. ----

DEVICE const view *operand_of(const window_params *params, bool keys, int which) {
    const attention_problem *p = &params->problem.attention;
    return keys ? (which ? &p->v : &p->k) : (which ? &params->grads.out : &p->q);
}

DEVICE const view *result_of(const window_params *params, int which) {
    if (KEYS_RESIDENT) return which ? &params->grads.v : &params->grads.k;
    return which ? &params->problem.attention.out : &params->grads.q;
}

DEVICE int columns_of(const window_params *params, int which) {
    return which ? params->problem.attention.v_head_size : params->problem.attention.head_size;
}

DEVICE int resident_heads(const attention_problem *p) {
    return KEYS_RESIDENT ? p->kv_heads : p->heads;
}

// ---- Tiles ----

// The resident tokens of a CTA, and what streams past them.
struct WindowTile : grid_tile {
    enum : short { VALID, EMPTY, END } kind;
    short across;                // patches side by side; narrow grids stack them instead
    int streamed_head;           // the first, under GQA
    range streamed[GRID_AXES];   // the tile's halo
    int block_origin[GRID_AXES]; // the first block's corner
};

// Under GQA, resident keys see every query head of their group.
DEVICE int streamed_heads(const window_params *params) {
    return KEYS_RESIDENT ? params->problem.attention.group : 1;
}

// A static persistent schedule: the tiles of all samples form one list, of which a CTA takes every
// gridDim.x-th. Only the device knows the grids, so each CTA counts its way through the samples.
struct TileScheduler {
    int sample;
    unsigned index; // counted from that sample's first tile
};

DEVICE TileScheduler start_scheduler() { return {0, blockIdx.x}; }

template <int PATCHES, int HEIGHT>
DEVICE grid_tiling patch_tiling(const window_problem *w, grid g) {
    const attention_problem *p = &w->attention;
    // Smaller tiles spread a small call over more CTAs.
    const int64_t tokens = (int64_t)p->samples * resident_heads(p) * p->queries.rows;
    const int64_t one_each = (int64_t)gridDim.x * HEIGHT * PATCH_WIDTH;
    const int patches_per_tile = min_int(PATCHES, tokens <= one_each       ? 1
                                                  : tokens <= 2 * one_each ? 2
                                                                           : PATCHES);
    const unsigned width = ceil_div(g.size[AXIS_X], w->rules[AXIS_X].dilation);
    const int across = clamp_int(ceil_div(width, PATCH_WIDTH), 1, patches_per_tile);
    const int down = across == 1 ? patches_per_tile : across == 2 ? patches_per_tile / 2 : 1;
    return tiling_of(w, g, resident_heads(p), down * HEIGHT, across * PATCH_WIDTH);
}

// Moves each lane's position in the list on to the sample that holds its index. All lanes start in
// the same sample.
template <int PATCHES, int HEIGHT>
DEVICE bool find_sample(const window_problem *w, TileScheduler *c) {
    const int samples = w->attention.samples;
    bool found = false;
    for (int first = c->sample; first < samples && !__all_sync(ALL_LANES, found); first += 32) {
        const grid g = find_grid(w, min(first + lane_id(), samples - 1));
        const grid_tiling tiling = patch_tiling<PATCHES, HEIGHT>(w, g);
        const unsigned lane_count = tile_count(&tiling);
        for (int lane = 0; lane < min(32, samples - first); lane++) {
            const unsigned count = __shfl_sync(ALL_LANES, lane_count, lane);
            found |= c->index < count;
            if (!found) *c = {c->sample + 1, c->index - count};
        }
    }
    return found;
}

// A warp describes the CTA's next COUNT tiles, one in each lane, and moves the scheduler past them.
// A tile has up to PATCHES patches, each HEIGHT rows high.
template <int PATCHES, int HEIGHT, int COUNT, typename Record>
DEVICE void describe_tiles(const window_problem *w, TileScheduler *next, Record (&tiles)[COUNT]) {
    TileScheduler c = {next->sample, next->index + lane_id() % COUNT * gridDim.x};
    const bool exists = find_sample<PATCHES, HEIGHT>(w, &c);
    __syncwarp();
    if (lane_id() == COUNT - 1) *next = {c.sample, c.index + gridDim.x};
    if (lane_id() >= COUNT) return;
    WindowTile *t = &tiles[lane_id()];
    t->kind = WindowTile::END;
    if (!exists) return;

    const grid g = find_grid(w, t->sample = c.sample);
    const grid_tiling tiling = patch_tiling<PATCHES, HEIGHT>(w, g);
    t->across = tiling.extent[AXIS_X] / PATCH_WIDTH;
    t->kind = find_grid_tile(g, &tiling, c.index, t) ? WindowTile::VALID : WindowTile::EMPTY;
    const int group = w->attention.group;
    t->streamed_head = KEYS_RESIDENT ? t->head * group : divided(t->head, group);
    UNROLL
    for (int axis = 0; axis < GRID_AXES; axis++) {
        t->streamed[axis] =
            halo_of(w->rules[axis], t->on.length[axis], KEYS_RESIDENT, t->resident[axis]);
        t->block_origin[axis] = first_block(w->rules[axis], KEYS_RESIDENT, t->resident[axis],
                                            t->streamed[axis], PATCH_WIDTH);
    }
}
