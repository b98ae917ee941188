// Flash-decoding by a schedule: out = softmax(scale * q K^T) V for each split that schedule.cu has
// listed. Beside decode.cu it costs two more launches, and takes ragged batches, shared prefixes,
// trees, 8-bit caches, key_slots, qv and wide heads.
//
// CTAs are persistent and draw tasks from a counter, so they can start late, on the SMs that a
// tiled forward leaves. All warps hold the task's rows, one or two m16 tiles, and take its tiles of
// keys round-robin. Each has its own K and V buffers and online softmax, and waits for no other
// until the task's end, where a warp for each row combines their partials.
//
// SLICED variants take wide heads and qv. Their warps all take the same keys, each in its own slice
// of the columns, and add up their products in shared memory.
#include "cuda/attention/serve/params.h"
#include "cuda/ptx/common.cuh"

constexpr serve_shape SHAPE = serve_shape_for(MATH, HEAD_SIZE, SLICED);
enum { LEAST_WARPS = SHAPE.warps, MOST_WARPS = SHAPE.most_warps };
enum { TILE_KEYS = SHAPE.tile_keys, TILE_ROWS = SHAPE.tile_rows };
constexpr bool WIDENS = CACHE_FORMAT != AK_ABSENT;

#include "cuda/attention/decode/tiles.cuh"
#include "cuda/attention/serve/task.cuh"
#include "cuda/attention/serve/widen.cuh"

enum {
    SCORES = TILE_KEYS / 2,
    ROW_BYTES = PITCH / (WIDENS ? 2 : 1), // in the cache
    PLANNED_ROWS = max_int(TILE_ROWS, WARP_ROWS),
    WARP_QUERIES = SLICED ? TILE_ROWS : TILE_ROWS / LEAST_WARPS, // the most rows that a warp brings
    Q_PARTS = SLICED ? 2 * SERVE_SLICES : 1, // the slices of qv, if any, and then those of q
    // Codes fill half of a row, so the other half takes the next tile's, if the swizzle allows.
    STAGES = WIDENS && PITCH >= 256 ? 2 : 1,
};

struct Shared {
    Row q[(SLICED ? ROOMY_PARTS : 1) * TILE_ROWS];
    float4 products[SLICED ? SERVE_SLICES : 1][SLICED ? SCORES / 4 : 1][SLICED ? 32 : 1];
    float2 stats[TILE_ROWS][MOST_WARPS]; // the row_max and sum of the warps' partials
    RowPlans<PLANNED_ROWS> plans;
    float units[Q_PARTS][PLANNED_ROWS]; // if WIDENS: what a row's products must be multiplied by
    unsigned task;
    union __align__(128) {
        Row tiles[2][TILE_KEYS];       // of K and V, in the mainloop
        float o[TILE_ROWS][HEAD_SIZE]; // of the warp's partials, after it
    }
    warps[MOST_WARPS]; // as far as the CTA has them
};
static_assert(offsetof(Shared, warps) <= SHAPE.common_bytes &&
              sizeof(Shared::warps) == MOST_WARPS * SHAPE.warp_bytes &&
              serve_smem_bytes(SHAPE, LEAST_WARPS) <= SM80_SMEM_LIMIT);
extern __shared__ __align__(128) char dynamic_smem[];
#define smem (*(Shared *)dynamic_smem)

DEVICE int warp_id() { return uniform(threadIdx.x / 32); }
DEVICE int warp_count() { return MOST_WARPS == LEAST_WARPS ? MOST_WARPS : blockDim.x / 32; }

// The warps that divide a task's keys, and then its rows, and which of them this is.
DEVICE int sharers() { return SLICED ? 1 : warp_count(); }
DEVICE int rank_of(int warp) { return SLICED ? 0 : warp; }
DEVICE int round_keys() { return sharers() * TILE_KEYS; }

DEVICE int slice_of(int warp) { return SLICED ? warp : 0; }
DEVICE bool has_qv(const Params *params) { return SLICED && has(&params->problem.qv); }

DEVICE bool has_keys(const Params *params, int warp) {
    return !SLICED || warp * HEAD_SIZE < params->problem.attention.head_size;
}

// Where the queries are that multiply a warp's tiles of K or V.
DEVICE int q_part(const Params *params, int warp, int side) {
    return (side == K && has_qv(params) ? SERVE_SLICES : 0) + slice_of(warp);
}

DEVICE Row *queries_of(const Params *params, int part) { return smem.q + part * params->tile_rows; }

DEVICE const cache_scale *scale_of(const Params *params, int side) {
    const cache_scales *scales = &params->problem.attention.cache.scales;
    return side == K ? &scales->k : &scales->v;
}

// ---- The prologue ----

// Each warp brings some rows of q to shared memory, at any strides. Side V has qv.
struct LoadingQueries {
    uint32_t bits[WARP_QUERIES][LANE_COLUMNS];
    float cache_scale; // if WIDENS, and it is fixed
};

DEVICE LoadingQueries start_queries(const Params *params, const Task &t, RowPlace own, int side) {
    const attention_problem *p = &params->problem.attention;
    const view *q = side == K ? &p->q : &params->problem.qv;
    const int warp = warp_id(), first = slice_of(warp) * HEAD_SIZE;
    const int columns = (side == K ? p->head_size : p->v_head_size) - first;
    const uint64_t start = (uint64_t)view_at(q, own.at.sample, own.head, own.at.row, first);
    LoadingQueries loading = {};
    UNROLL
    for (int i = 0, row = rank_of(warp); i < WARP_QUERIES && row < t.split.rows;
         i++, row += sharers()) {
        const char *from = (const char *)__shfl_sync(ALL_LANES, start, row);
        UNROLL
        for (int c = 0, column = lane_id(); c < LANE_COLUMNS; c++, column += 32)
            loading.bits[i][c] =
                load_if<ELEMENT_BYTES>(from + column * q->column_stride, column < columns);
    }
    const cache_scale *scale = scale_of(params, side);
    if (WIDENS)
        loading.cache_scale =
            float_of_bits(load_if<4>(view_at(&scale->view, 0, t.kv_head, 0, 0),
                                     has(&scale->view) && !scale->per_token, bits_of_float(1)));
    return loading;
}

DEVICE void finish_queries(const Params *params, const Task &t, LoadingQueries *q, int side) {
    const attention_problem *p = &params->problem.attention;
    const int warp = warp_id(), part = q_part(params, warp, side);
    UNROLL
    for (int i = 0, row = rank_of(warp); i < WARP_QUERIES && row < t.split.rows;
         i++, row += sharers()) {
        if constexpr (WIDENS)
            smem.units[part][row] =
                narrow_query(q->bits[i], p->q.dtype) * q->cache_scale * plain_scale(p);
        UNROLL
        for (int c = 0, column = lane_id(); c < LANE_COLUMNS; c++, column += 32)
            copy_element(row_byte(queries_of(params, part), row,
                                  (WIDENS ? widened_column(column) : column) * ELEMENT_BYTES, 0),
                         (const char *)&q->bits[i][c], true);
    }
}

// ---- The mainloop ----

// A lane's key of a tile.
struct LaneKey {
    key_place at;
    float scales[2]; // of K and V, if each slot has its own
};

struct WarpWalk : Walk {
    int warp, kv_head;
    TableEntry next;
};

DEVICE int lane_key(int first) { return first + lane_id() % TILE_KEYS; }

DEVICE Row *tile_of(const WarpWalk &w, int side, int stage) {
    return (Row *)(smem.warps[w.warp].tiles[side][0] + stage * (PITCH / STAGES));
}

// The warp's columns of K or V.
DEVICE Cache cache_of(const WarpWalk &w, int side) {
    const bool in_vectors = side == K ? w.params->k_in_vectors : w.params->v_in_vectors;
    Cache c = cache_of(&w.params->problem.attention, side, WIDENS || in_vectors);
    if (WIDENS) c.chunk_stride = 0;
    c.offset = SLICED ? column_offset(c.v, c.chunk_stride, w.warp * HEAD_SIZE) : 0;
    c.columns -= slice_of(w.warp) * HEAD_SIZE;
    if (WIDENS) c.columns /= 2;
    return c;
}

// DRAM is about 3% quicker if both halves of 256 bytes are asked for together.
DEVICE void prefetch_neighbour(const WarpWalk &w, int side, key_place at) {
    const char *row = view_at(cache_of(w, side).v, at.page, w.kv_head, at.row, 0);
    if (at.page >= 0) prefetch_to_l2((const char *)((uint64_t)row ^ 128));
}

// Each tile is a group of copies, which is empty past the split's end.
DEVICE void start_tile(const WarpWalk &w, int side, int stage, int key, LaneKey *own) {
    if (key >= w.end) return cp_async_commit();
    if (WIDENS && ROW_BYTES == 128 && w.params->pairs_lines) prefetch_neighbour(w, side, own->at);
    if (side == V || has_keys(w.params, w.warp))
        load_tile<ROW_VECTORS / (WIDENS ? 2 : 1)>(tile_of(w, side, stage), cache_of(w, side),
                                                  w.kv_head, own->at);
    else
        cp_async_commit();
    UNROLL
    for (int of = K; of <= V && WIDENS && side == K; of++) {
        const cache_scale *scale = scale_of(w.params, of);
        if (is_rare(scale->per_token))
            own->scales[of] = float_of_bits(load_if<4>(
                view_at(&scale->view, own->at.page, w.kv_head, own->at.row, 0), own->at.page >= 0));
    }
}

DEVICE void await_oldest_tile() {
    cp_async_wait<2 * STAGES - 1>();
    __syncwarp();
}

template <int M_TILES>
DEVICE void multiply_tile(const WarpWalk &w, int side, int stage, float (&s)[M_TILES][SCORES]) {
    Row *q = queries_of(w.params, q_part(w.params, w.warp, side)), *tile = tile_of(w, side, stage);
    if constexpr (WIDENS) {
        multiply_codes(s, q, tile);
    } else {
        if (side == K && is_rare(is_chunked_k(cache_of(w, K)))) transpose_chunked_tile(tile);
        multiply_rows(s, q, tile);
    }
}

// Gives those products the cache's scales, and plain_scale.
template <int M_TILES>
DEVICE void scale_products(const WarpWalk &w, int side, LaneKey own, float (&s)[M_TILES][SCORES]) {
    if (is_rare(WIDENS && scale_of(w.params, side)->per_token)) scale_keys(s, own.scales[side]);
    const float *units = smem.units[q_part(w.params, w.warp, side)] + lane_id() / 4;
    UNROLL
    for (int m = 0; m < M_TILES; m++) {
        UNROLL
        for (int i = 0; i < SCORES; i++)
            s[m][i] = __fmul_rn(s[m][i], WIDENS ? units[WARP_ROWS * m + 8 * row_of(i)]
                                                : plain_scale(&w.params->problem.attention));
    }
}

// Turns the warp's q . k into the whole product, with the same bits in every warp.
template <int M_TILES>
DEVICE void add_slices(const WarpWalk &w, int stage, LaneKey own, float (&s)[M_TILES][SCORES]) {
    if (has_qv(w.params)) {
        float latent[1][SCORES];
        await_oldest_tile();
        multiply_tile(w, V, stage, latent);
        scale_products(w, V, own, latent);
        UNROLL
        for (int i = 0; i < SCORES; i++) s[0][i] += latent[0][i];
    }
    __syncthreads();
    UNROLL
    for (int i = 0; i < SCORES; i += 4)
        smem.products[w.warp][i / 4][lane_id()] = {s[0][i], s[0][i + 1], s[0][i + 2], s[0][i + 3]};
    __syncthreads();
    UNROLL
    for (int i = 0; i < SERVE_SLICES * SCORES; i++) {
        const float x = (&smem.products[i / SCORES][i % SCORES / 4][lane_id()].x)[i % 4];
        s[0][i % SCORES] = i < SCORES ? x : s[0][i % SCORES] + x;
    }
}

// Leaves the warp's partials in shared memory. Its first tiles, at `key`, are already on their way.
template <int M_TILES> DEVICE void mainloop(WarpWalk *w, int rows, int key, LaneKey *own) {
    const attention_problem *p = &w->params->problem.attention;
    const cache_scales *scales = &p->cache.scales;
    const int warp = w->warp;
    float o[M_TILES][HEAD_SIZE / 2] = {};
    Softmax softmax[M_TILES];
    UNROLL
    for (int m = 0; m < M_TILES; m++) softmax[m] = {{LOWEST_MAX, LOWEST_MAX}, {0, 0}};
    int value_exponent = 1;
    NO_UNROLL
    for (int stage = 0; key < w->end; key += round_keys(), stage ^= STAGES - 1) {
        const int next_key = key + STAGES * round_keys();
        const LaneKey now = own[0];
        own[0] = own[STAGES - 1];
        LaneKey *next = &own[STAGES - 1];
        *next = {locate(w, lane_key(next_key), w->next)};
        w->next = start_entry(*w, lane_key(next_key + round_keys()));
        float s[M_TILES][SCORES] = {};
        await_oldest_tile();
        if (has_keys(w->params, warp)) multiply_tile(*w, K, stage, s);
        start_tile(*w, K, stage, next_key, next);
        if (has_keys(w->params, warp)) scale_products(*w, K, now, s);
        if constexpr (SLICED) add_slices(*w, stage, now, s);
        finish_step_scores(p, &smem.plans, smem.plans.plain, key,
                           __ballot_sync(ALL_LANES, now.at.page < 0), s);
        UNROLL
        for (int m = 0; m < M_TILES; m++) online_softmax<SCORES>(&softmax[m], LOG2_E, s[m], o[m]);
        if (is_rare(WIDENS && scales->v.per_token)) {
            fold_value_scales(s, o, now.scales[V], &value_exponent);
        } else if (WIDENS) {
            UNROLL
            for (int i = 0; i < M_TILES * SCORES; i++) s[i / SCORES][i % SCORES] *= HEADROOM;
        }
        await_oldest_tile();
        if constexpr (WIDENS) {
            if (is_rare(scales->v.per_token && p->out.dtype == AK_F16))
                add_rounding_errors(o, s, tile_of(*w, V, stage));
            add_weighted_codes(o, s, tile_of(*w, V, stage));
        } else {
            add_weighted_rows(o, s, tile_of(*w, V, stage));
        }
        start_tile(*w, V, stage, next_key, next);
    }
    const float unit = !WIDENS               ? 1
                       : scales->v.per_token ? power_with(value_exponent) / HEADROOM
                                             : scale_at(&scales->v, 0, w->kv_head, 0) / HEADROOM;
    UNROLL
    for (int m = 0; m < M_TILES; m++) {
        UNROLL
        for (int i = 0; i < HEAD_SIZE / 2 && WIDENS; i++) o[m][i] *= unit;
        store_warp_partials<WIDENS>(softmax[m].row_max, softmax[m].sum, o[m], rows - WARP_ROWS * m,
                                    smem.warps[warp].o + WARP_ROWS * m, smem.stats + WARP_ROWS * m,
                                    warp);
    }
}

// ---- A task ----

// Keeps the memory busy while the kernel before ends. That may still be writing, but it cannot
// leave the L2 stale.
DEVICE void prefetch_first_tiles(const WarpWalk &w, RowPlace row, key_place at) {
    const attention_problem *p = &w.params->problem.attention;
    prefetch_to_l2(
        view_at(&p->q, row.at.sample, row.head, row.at.row, w.warp % 2 * (p->head_size - 1)));
    UNROLL
    for (int side = K; side <= (WIDENS ? V : K) && at.page >= 0; side++) {
        const Cache c = cache_of(w, side);
        const char *from = view_at(c.v, at.page, w.kv_head, at.row, 0) + c.offset;
        UNROLL
        for (int byte = 0; byte < ROW_BYTES; byte += 128)
            if (c.in_vectors && !c.chunk_stride && byte < c.columns * ELEMENT_BYTES)
                prefetch_to_l2(from + byte);
    }
}

// Returns whether an entry of the table was out of range.
DEVICE bool attend(const Params *params, const Task &t, bool is_early) {
    const int warp = warp_id(), key = t.split.keys.begin + rank_of(warp) * TILE_KEYS;
    WarpWalk w = {start_walk(params, t), warp, t.kv_head};
    // A key head that no chosen head reads has not been appended to.
    if (!runs_any(&params->problem, t.kv_head * params->group.value, params->group.value))
        w.end = 0;
    TableEntry entries[STAGES + 1];
    UNROLL
    for (int i = 0; i <= STAGES; i++) entries[i] = start_entry(w, lane_key(key + i * round_keys()));
    const RowPlace row = place_row(params, t, lane_id());
    const bool plans = warp == warp_count() - 1;
    decode_step step = {};
    if (plans && t.split.first_query >= 0) find_step(&params->problem, t.split.sample, &step);
    LaneKey own[STAGES];
    UNROLL
    for (int i = 0; i < STAGES; i++)
        own[i] = {locate(&w, lane_key(key + i * round_keys()), entries[i])};
    w.next = entries[STAGES];
    if (is_early) prefetch_first_tiles(w, row, own[0].at);
    await_inputs(params);
    // Small loads go ahead of the tiles', or they would queue behind all of them.
    const int main_side = has_qv(params) ? V : K;
    LoadingQueries queries = start_queries(params, t, row, main_side);
    const int key_end = plans ? __ldcg(&params->schedule.samples[t.split.sample].key_end) : 0;
    UNROLL
    for (int i = 0; i < 2 * STAGES; i++)
        start_tile(w, i % 2, i / 2, key + i / 2 * round_keys(), &own[i / 2]);
    if (plans) plan_rows(params, t, row, &step.s, key_end, &smem.plans);
    NO_UNROLL
    for (int side = main_side;; side = K) {
        finish_queries(params, t, &queries, side);
        if (side == K || !has_keys(params, warp)) break;
        queries = start_queries(params, t, row, K);
    }
    __syncthreads();
    if (TILE_ROWS > WARP_ROWS && t.split.rows > WARP_ROWS)
        mainloop<PLANNED_ROWS / WARP_ROWS>(&w, t.split.rows, key, own);
    else
        mainloop<1>(&w, t.split.rows, key, own);
    return w.bad_entry;
}

// An invalid partial's sum is NaN, which spreads to the row's results.
DEVICE void epilogue(const Params *params, const Task &t, bool invalid) {
    const attention_problem *p = &params->problem.attention;
    const partial_run run = t.split.partials;
    const int warp = warp_id(), slice = slice_of(warp);
    if (SLICED && slice >= params->slices) return;
#pragma unroll 2
    for (int row = rank_of(warp); row < t.split.rows; row += sharers()) {
        Partial partial = empty_partial();
        add_partials<SLICED ? 1 : MOST_WARPS, sizeof smem.warps[0] / sizeof(float), 2>(
            &partial, swizzled(smem.warps[slice].o, row, lane_id() * LANE_COLUMNS),
            &smem.stats[row][slice].x, sharers());
        if (partial.sum == 0) partial.o = {}; // whatever the values that other rows see
        if (invalid) partial.sum = NAN;
        if (run.count)
            store_partial(partial_at(params, t.kv_head, slice, run.first + row * run.count),
                          partial);
        else
            store_result(p, smem.plans.rows[row].result, partial,
                         WIDENS && p->out.dtype == AK_BF16 ? AK_BF16 : O_DTYPE, slice * HEAD_SIZE);
    }
}

KERNEL(32 * LEAST_WARPS * SHAPE.ctas_per_sm, 1)(const __grid_constant__ Params params) {
    if (!starts_early(&params) || params.beside) await_inputs(&params);
    // A CTA that may start late must not keep a task waiting for it.
    const unsigned dealt = params.beside ? 0 : gridDim.x, tasks = count_tasks(&params);
    unsigned task = blockIdx.x;
    if (params.beside) {
        if (threadIdx.x == 0) smem.task = draw_task(&params, dealt, tasks);
        __syncthreads();
        task = smem.task;
    }
    while (task < tasks) {
        const Task t = task_at(&params, task);
        const bool own_bad_entry = attend(&params, t, task < dealt && starts_early(&params));
        if (threadIdx.x == 0) task = draw_task(&params, dealt, tasks);
        const bool bad_entry = __syncthreads_or(own_bad_entry);
        if (bad_entry) record_bad_entry(&params, t.split.sample);
        epilogue(&params, t, bad_entry || smem.plans.invalid);
        if (threadIdx.x == 0) smem.task = task;
        __syncthreads();
        task = smem.task;
    }
    await_inputs(&params);
    // The next kernel awaits only this one, which therefore must not end before the tiled forward.
    if (params.beside && blockIdx.x == gridDim.x - 1) pdl_wait();
}
