// A tile of the short backward: which blocks it visits, its shared memory and its loads.
#pragma once

#include "cuda/attention/short.cuh"

constexpr short_shape SHAPE = short_shape_for(true, MATH, HEAD_SIZE, SCORE_MODS, false);
enum { CTAS_PER_SM = ROW_HALVES == 256 ? 1 : ROW_HALVES == 128 ? 2 : 3 };

// The blocks that stream past a tile. They go in a circle that ends at the resident block, so the
// tiles of a sequence together ask memory for all its rows at once.
struct __align__(16) BlockRange {
    range rows;
    int first_row;
    int steps;
};

struct ShortTile {
    sequence seq;
    int head;
    int row;                  // the first resident key, and the first resident query
    BlockRange queries, keys; // for the key steps, and for the query steps
};

// The sequence's rows of one tensor, aligned for one load.
struct __align__(16) TensorRows {
    row_run run;
};

typedef Block Pair[2]; // Q and dO, or K and V
struct Shared {
    ShortTile tile;
    TensorRows tensors[MAPS];
    const char *lse[2]; // the sequence's lse and grad_lse
    range unmasked[4];  // for each warp, the streamed rows that need no mask
    uint64_t full[2];
    m_tile_stats stats[SHORT_ROWS / WARP_ROWS];
    __align__(SHORT_HEADER) Block out; // O, until the last key step writes dS^T here
    Pair resident_keys, stages[2];
};
static_assert(sizeof(Shared) == SHORT_HEADER + SHAPE.blocks * SHAPE.block_bytes);
#define smem (*(Shared *)dynamic_smem)

DEVICE int next_row(range rows, int row) {
    return row + SHORT_ROWS < rows.end ? row + SHORT_ROWS : rows.begin;
}

// The blocks that cover `rows`, and all of the resident block that lies within `length`.
DEVICE BlockRange block_range(range rows, int resident, int length) {
    if (is_empty(rows)) rows = {resident, resident};
    if (resident < length)
        rows = {min_int(rows.begin, resident),
                max_int(rows.end, min_int(resident + SHORT_ROWS, length))};
    rows.begin &= -SHORT_ROWS;
    return {rows, next_row(rows, resident),
            (int)((unsigned)(rows.end - rows.begin + SHORT_ROWS - 1) / SHORT_ROWS)};
}

DEVICE int queries_in_use(const sequence *s) { return s->invalid ? 0 : s->q_length; }

// A thread's state in the mainloops.
struct Worker {
    int warp;
    int step, key_steps, steps;
    int row;             // the first of the step's block
    float lse, grad_lse; // of a row of the next block of queries
    bool split_rows;     // has_split_rows
};

// Query steps alternate between the two pairs that do not hold the resident queries.
DEVICE Pair &pair_for_keys(const Worker *w, int step) {
    return (step ^ w->key_steps) & 1 ? smem.resident_keys : smem.stages[w->key_steps & 1];
}

DEVICE Pair &resident_queries(const Worker *w) { return smem.stages[~w->key_steps & 1]; }

// ---- Loads. Each tensor has a warp of its own. ----

DEVICE void load_block(const Params *params, int map, row_run run, int row, Block &to, int step) {
    load_matrix(to, &params->maps[map], run, row, &smem.full[step & 1], NO_HINT);
}

// Describes the tile in shared memory and starts the first step's loads. Warp w sees to tensors w
// and MAP_GRAD_OUT + w.
DEVICE void start_tile(const Params *params, const tile *found, int warp) {
    const sequence *s = &found->seq;
    ShortTile t = {*s, found->head, found->rank * SHORT_ROWS};
    const bool has_queries = t.row < s->q_length;
    t.queries = block_range(queries_seeing_any(s, t.row, t.row + SHORT_ROWS), t.row, s->q_length);
    const bool loads = t.queries.steps > 0;
    const auto start = [&](int map, bool of_keys, int length) {
        const int head = map <= MAP_V ? quotient(t.head, params->group) : t.head;
        return smem.tensors[map].run = rows_from(&params->views[map], s->sample, head,
                                                 of_keys ? s->k_start : s->q_start, length);
    };
    if (!elect_one()) return;
    if (warp == MAP_V && loads) mbarrier_arrive_expect_tx(&smem.full[0], 5 * sizeof(Block));
    const bool of_keys = warp <= MAP_V;
    const row_run run = start(warp, of_keys, of_keys ? s->keys.end : queries_in_use(s));
    Block &to = of_keys ? smem.resident_keys[warp] : warp == MAP_Q ? smem.stages[0][0] : smem.out;
    if (loads) load_block(params, warp, run, of_keys ? t.row : t.queries.first_row, to, 0);

    const int map = MAP_GRAD_OUT + warp;
    if (map == MAP_GRAD_OUT) {
        const row_run grad_out = start(MAP_GRAD_OUT, false, queries_in_use(s));
        if (loads)
            load_block(params, MAP_GRAD_OUT, grad_out, t.queries.first_row, smem.stages[0][1], 0);
        return;
    }
    start(map, map != MAP_GRAD_Q, map == MAP_GRAD_Q ? s->q_length : s->k_length);
    if (map != MAP_GRAD_Q) {
        const view *lse = map == MAP_GRAD_K ? &params->problem.lse : &params->grad_lse;
        smem.lse[map - MAP_GRAD_K] = view_at(lse, s->sample, t.head, s->q_start, 0);
        return;
    }
    if (has_queries) {
        t.keys = block_range(keys_seen_by_any(s, t.row, t.row + SHORT_ROWS), t.row, s->keys.end);
        t.keys.steps -= !WIDE && t.row < s->keys.end;
    }
    smem.tile = t;
}

// load_queries and load_keys start the next step's loads. They must follow a barrier, after which
// the buffers of the step before are free.
DEVICE void load_queries(const Params *params, const Worker *w, int row) {
    const int step = w->step + 1, map = MAP_Q + w->warp;
    if (!elect_one()) return;
    if (map > MAP_GRAD_OUT)
        return mbarrier_arrive_expect_tx(&smem.full[step & 1], 3 * sizeof(Block));
    load_block(params, map, smem.tensors[map].run, row,
               map == MAP_OUT ? smem.out : smem.stages[step & 1][w->warp / 2], step);
}

DEVICE void load_keys(const Params *params, const Worker *w, int row) {
    const int step = w->step + 1, map = w->warp;
    if (step == w->steps || !elect_one()) return;
    if (map == MAP_Q) mbarrier_arrive_expect_tx(&smem.full[step & 1], sizeof(Pair));
    if (map <= MAP_V)
        load_block(params, map, smem.tensors[map].run, row, pair_for_keys(w, step)[map], step);
}

DEVICE void await_step(const Worker *w) {
    mbarrier_wait(&smem.full[w->step & 1], w->step >> 1 & 1);
}
