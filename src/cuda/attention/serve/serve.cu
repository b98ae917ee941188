// Flash-decoding by a schedule: out = softmax(scale * q K^T) V for each split that schedule.cu has
// listed. Beside decode.cu it costs two more launches, and takes ragged batches, shared prefixes,
// trees and 8-bit caches.
//
// CTAs are persistent and draw tasks from a counter, so they can start late, on the SMs that a
// tiled forward leaves. All warps hold the task's rows, one or two m16 tiles, and take its tiles of
// keys round-robin. Each has its own K and V buffers and online softmax, and waits for no other
// until the task's end, where a warp for each row combines their partials.
#include "cuda/attention/serve/params.h"
#include "cuda/ptx/common.cuh"

constexpr serve_shape SHAPE = serve_shape_for(MATH, HEAD_SIZE);
enum { WARPS = SHAPE.warps, TILE_KEYS = SHAPE.tile_keys, TILE_ROWS = SHAPE.tile_rows };
constexpr bool WIDENS = CACHE_FORMAT != AK_ABSENT;

#include "cuda/attention/decode/partial.cuh"
#include "cuda/attention/decode/tiles.cuh"
#include "cuda/attention/serve/partials.cuh"
#include "cuda/attention/serve/widen.cuh"
#include "cuda/lib/softmax.cuh"

enum {
    SCORES = TILE_KEYS / 2,
    ROUND_KEYS = WARPS * TILE_KEYS,
    // Codes fill half of a row, so the other half takes the next tile's, if the swizzle allows.
    STAGES = WIDENS && PITCH >= 256 ? 2 : 1,
};

struct RowPlan {
    range seen;      // keys
    uint64_t hidden; // drafts
    int position;
    float slope;
    RowResult result;
};

struct Shared {
    union {
        Row tiles[2][TILE_KEYS];       // of K and V, in the mainloop
        float o[TILE_ROWS][HEAD_SIZE]; // of the warp's partials, after it
    } warps[WARPS];
    Row q[TILE_ROWS];
    float2 stats[TILE_ROWS][WARPS]; // the row_max and sum of the warps' partials
    RowPlan rows[TILE_ROWS];
    float units[TILE_ROWS]; // if WIDENS: what a row's products must be multiplied by
    range plain;            // the keys whose scores need no masking, ALiBi or softcap
    int diagonal;
    bool invalid;
    unsigned task;
};
static_assert(sizeof(Shared) <= SHAPE.smem_bytes && SHAPE.smem_bytes <= SM80_SMEM_LIMIT);
extern __shared__ __align__(128) char dynamic_smem[];
#define smem (*(Shared *)dynamic_smem)

struct Task {
    serve_split split;
    int kv_head;
};

DEVICE int warp_id() { return uniform(threadIdx.x / 32); }

// The part of a score's scale that is applied apart from a softcap.
DEVICE float plain_scale(const attention_problem *p) { return p->softcap == 0 ? p->scale : 1; }

// ---- The prologue ----

struct RowPlace {
    query_place at;
    int head;
};

// Of the row that has the lane's number. Rows past the task's last repeat it.
DEVICE RowPlace place_row(const Params *params, const Task &t) {
    const QueryHead q = query_of_row(PackedGqaRows{params->group, t.kv_head, t.split.first_row},
                                     min_int(lane_id(), t.split.rows - 1));
    if (t.split.first_query >= 0) return {{t.split.sample, t.split.first_query + q.query}, q.head};
    return {params->schedule.cohort_queries[~t.split.first_query + q.query], q.head};
}

// Each warp brings some rows of q to shared memory, at any strides.
struct LoadingQueries {
    uint32_t bits[TILE_ROWS / WARPS][LANE_COLUMNS];
    float key_scale; // if WIDENS, and it is fixed
};

DEVICE LoadingQueries start_queries(const Params *params, const Task &t, RowPlace own) {
    const attention_problem *p = &params->problem.attention;
    const uint64_t start = (uint64_t)view_at(&p->q, own.at.sample, own.head, own.at.row, 0);
    const cache_scale *scale = &p->cache.scales.k;
    LoadingQueries q = {};
    UNROLL
    for (int i = 0, row = warp_id(); i < TILE_ROWS / WARPS && row < t.split.rows;
         i++, row += WARPS) {
        const char *from = (const char *)__shfl_sync(ALL_LANES, start, row);
        UNROLL
        for (int c = 0, column = lane_id(); c < LANE_COLUMNS; c++, column += 32)
            q.bits[i][c] =
                load_if<ELEMENT_BYTES>(from + column * p->q.column_stride, column < p->head_size);
    }
    if (WIDENS)
        q.key_scale =
            float_of_bits(load_if<4>(view_at(&scale->view, 0, t.kv_head, 0, 0),
                                     has(&scale->view) && !scale->per_token, bits_of_float(1)));
    return q;
}

DEVICE void finish_queries(const Params *params, const Task &t, LoadingQueries *q) {
    UNROLL
    for (int i = 0, row = warp_id(); i < TILE_ROWS / WARPS && row < t.split.rows;
         i++, row += WARPS) {
        if constexpr (WIDENS)
            smem.units[row] = narrow_query(q->bits[i], params->problem.attention.q.dtype) *
                              q->key_scale * plain_scale(&params->problem.attention);
        UNROLL
        for (int c = 0, column = lane_id(); c < LANE_COLUMNS; c++, column += 32)
            copy_element(row_byte(smem.q, row,
                                  (WIDENS ? widened_column(column) : column) * ELEMENT_BYTES, 0),
                         (const char *)&q->bits[i][c], true);
    }
}

// One warp plans the rows, with a lane for each. A cohort's rows see all of its prefix.
DEVICE void plan_rows(const Params *params, const Task &t, RowPlace own, const sequence *s,
                      int key_end) {
    const decode_problem *d = &params->problem;
    const attention_problem *p = &d->attention;
    RowPlan row = {t.split.keys};
    bool invalid = false;
    if (t.split.first_query >= 0) {
        invalid = key_end < 0;
        const int query = own.at.row - s->q_start;
        row = {intersection(keys_seen_in_step(d, s, query), t.split.keys),
               hidden_drafts(d, s, query), s->diagonal + query, alibi_slope(p, s, own.head),
               result_of(p, own.at, own.head)};
    }
    if (WIDENS && !(is_scale_valid(&p->cache.scales.k, t.kv_head) &&
                    is_scale_valid(&p->cache.scales.v, t.kv_head))) {
        invalid = true;
        record_fault(&params->faults, BAD_SCALE, t.split.sample);
    }
    if (lane_id() < TILE_ROWS) smem.rows[lane_id()] = row;
    const int end = row.hidden ? min_int(row.seen.end, s->diagonal) : row.seen.end;
    smem.plain = {__reduce_max_sync(ALL_LANES, row.seen.begin),
                  has(&p->alibi) || p->softcap != 0 ? 0 : __reduce_min_sync(ALL_LANES, end)};
    smem.diagonal = s->diagonal;
    smem.invalid = invalid;
}

// ---- The mainloop ----

// For the m16 tile whose rows start at `first_row`.
DEVICE void mask_scores(int first_row, int first_key, float *s) {
    const int key = first_key + lane_id() % 4 * 2;
    UNROLL
    for (int r = 0; r < 2; r++) {
        const RowPlan *row = &smem.rows[first_row + 8 * r + lane_id() / 4];
        UNROLL
        for (int i = 0; i < SCORES; i++) {
            if (row_of(i) != r) continue;
            const int own = key + column_of(i);
            const bool visible =
                contains(row->seen, own) && !is_draft_hidden(row->hidden, own - smem.diagonal);
            s[i] = visible ? with_alibi(s[i], row->slope, row->position - own) : -INFINITY;
        }
    }
}

// Moves a branch out of the mainloop's way, since each jump over code costs a miss.
DEVICE bool is_rare(bool condition) { return __builtin_expect(condition, 0); }

template <int M_TILES>
DEVICE void finish_step_scores(const attention_problem *p, int key, float (&s)[M_TILES][SCORES]) {
    UNROLL
    for (int m = 0; m < M_TILES; m++) {
        UNROLL
        for (int i = 0; i < SCORES; i++)
            s[m][i] = __fmul_rn(s[m][i],
                                WIDENS ? smem.units[WARP_ROWS * m + 8 * row_of(i) + lane_id() / 4]
                                       : plain_scale(p));
    }
    const bool plain = key >= smem.plain.begin && key + TILE_KEYS <= smem.plain.end;
    if (!is_rare(!plain)) return;
    UNROLL
    for (int m = 0; m < M_TILES; m++) {
        if (p->softcap != 0) scale_scores<SCORES>(p, s[m]);
        mask_scores(WARP_ROWS * m, key, s[m]);
    }
}

// A lane's key of a tile.
struct LaneKey {
    key_place at;
    float scales[2]; // of K and V, if each slot has its own
};

// A lane's entry of the page table, on its way from memory a round before it is needed.
struct TableEntry {
    uint32_t low, high;
};

struct Walk {
    const Params *params;
    int warp, sample, kv_head, end;
    int k_start; // if the keys are varlen, as in a call of attention
    bool bad_page;
    TableEntry next;
};

DEVICE TableEntry start_entry(const Walk &w, int first) {
    const key_map *m = &w.params->problem.attention.cache;
    const int key = first + lane_id() % TILE_KEYS;
    const char *at = m->table.data + w.sample * m->table.stride +
                     quotient(modulo(key, m->ring), m->page_size) * m->entry_stride;
    const bool exists = key < w.end && m->table.data;
    return {load_if<4>(at, exists, w.sample), load_if<4>(at + 4, exists && m->table.wide)};
}

DEVICE LaneKey locate(Walk *w, int first, TableEntry entry) {
    const key_map *m = &w->params->problem.attention.cache;
    const int key = first + lane_id() % TILE_KEYS;
    const bool valid = !m->table.data || (entry.low < (unsigned)m->pages && !entry.high);
    w->bad_page |= key < w->end && !valid;
    return {{key < w->end && valid ? (int)entry.low : -1,
             w->k_start + modulo(modulo(key, m->ring), m->page_size)}};
}

DEVICE Row *tile_of(const Walk &w, int side, int stage) {
    return (Row *)(smem.warps[w.warp].tiles[side][0] + stage * (PITCH / STAGES));
}

// Each tile is a group of copies, which is empty past the split's end.
DEVICE void start_tile(const Walk &w, int side, int stage, int key, LaneKey *own) {
    const attention_problem *p = &w.params->problem.attention;
    if (key >= w.end) return cp_async_commit();
    Cache c =
        cache_of(p, side, WIDENS || (side == K ? w.params->k_in_vectors : w.params->v_in_vectors));
    if (WIDENS) c.columns /= 2, c.chunk_stride = 0;
    load_tile<ROW_VECTORS / (WIDENS ? 2 : 1)>(tile_of(w, side, stage), c, w.kv_head, own->at);
    UNROLL
    for (int of = K; of <= V && WIDENS && side == K; of++) {
        const cache_scale *scale = of == K ? &p->cache.scales.k : &p->cache.scales.v;
        if (is_rare(scale->per_token))
            own->scales[of] = float_of_bits(load_if<4>(
                view_at(&scale->view, own->at.page, w.kv_head, own->at.row, 0), own->at.page >= 0));
    }
}

DEVICE void await_oldest_tile() {
    cp_async_wait<2 * STAGES - 1>();
    __syncwarp();
}

// Leaves the warp's partials in shared memory. Its first tiles, at `key`, are already on their way.
template <int M_TILES> DEVICE void mainloop(Walk *w, int rows, int key, LaneKey *own) {
    const attention_problem *p = &w->params->problem.attention;
    const cache_scales *scales = &p->cache.scales;
    const int warp = w->warp;
    float o[M_TILES][HEAD_SIZE / 2] = {}, s[M_TILES][SCORES];
    Softmax softmax[M_TILES];
    UNROLL
    for (int m = 0; m < M_TILES; m++) softmax[m] = {{LOWEST_MAX, LOWEST_MAX}, {0, 0}};
    int value_exponent = 1;
    NO_UNROLL
    for (int stage = 0; key < w->end; key += ROUND_KEYS, stage ^= STAGES - 1) {
        const int next_key = key + STAGES * ROUND_KEYS;
        const LaneKey now = own[0];
        own[0] = own[STAGES - 1];
        LaneKey *next = &own[STAGES - 1];
        *next = locate(w, next_key, w->next);
        w->next = start_entry(*w, next_key + ROUND_KEYS);
        Row *const tiles[] = {tile_of(*w, K, stage), tile_of(*w, V, stage)};
        await_oldest_tile();
        if constexpr (WIDENS) {
            multiply_codes(s, smem.q, tiles[K]);
        } else {
            if (is_rare(is_chunked_k(cache_of(p, K, w->params->k_in_vectors))))
                transpose_chunked_tile(tiles[K]);
            multiply_rows(s, smem.q, tiles[K]);
        }
        start_tile(*w, K, stage, next_key, next);
        if (is_rare(WIDENS && scales->k.per_token)) scale_keys(s, now.scales[K]);
        finish_step_scores(p, key, s);
        UNROLL
        for (int m = 0; m < M_TILES; m++) online_softmax<SCORES>(&softmax[m], LOG2_E, s[m], o[m]);
        if (is_rare(WIDENS && scales->v.per_token)) {
            fold_value_scales(s, o, now.scales[V], &value_exponent);
        } else if (WIDENS) {
            UNROLL
            for (int i = 0; i < M_TILES * SCORES; i++) s[i / SCORES][i % SCORES] *= HEADROOM;
        }
        await_oldest_tile();
        if constexpr (WIDENS)
            add_weighted_codes(o, s, tiles[V]);
        else
            add_weighted_rows(o, s, tiles[V]);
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

// Only the first call can wait.
DEVICE void await_inputs(const Params *params) {
    if (!params->beside) pdl_wait();
    pdl_launch_dependents();
}

// Returns whether a page was out of range.
DEVICE bool attend(const Params *params, const Task &t) {
    const int warp = warp_id(), key = t.split.keys.begin + warp * TILE_KEYS;
    Walk w = {params,
              warp,
              t.split.sample,
              t.kv_head,
              t.split.keys.end,
              rows_of_sample(&params->problem.attention.keys, t.split.sample).used.begin,
              false};
    TableEntry entries[STAGES + 1];
    UNROLL
    for (int i = 0; i <= STAGES; i++) entries[i] = start_entry(w, key + i * ROUND_KEYS);
    const RowPlace row = place_row(params, t);
    const bool plans = warp == WARPS - 1;
    decode_step step = {};
    if (plans && t.split.first_query >= 0) find_step(&params->problem, t.split.sample, &step);
    LaneKey own[STAGES];
    UNROLL
    for (int i = 0; i < STAGES; i++) own[i] = locate(&w, key + i * ROUND_KEYS, entries[i]);
    w.next = entries[STAGES];
    await_inputs(params);
    // Small loads go ahead of the tiles', or they would queue behind all of them.
    LoadingQueries queries = start_queries(params, t, row);
    const int key_end = plans ? __ldcg(&params->schedule.samples[t.split.sample].key_end) : 0;
    UNROLL
    for (int i = 0; i < 2 * STAGES; i++)
        start_tile(w, i % 2, i / 2, key + i / 2 * ROUND_KEYS, &own[i / 2]);
    if (plans) plan_rows(params, t, row, &step.s, key_end);
    finish_queries(params, t, &queries);
    __syncthreads();
    if (TILE_ROWS > WARP_ROWS && t.split.rows > WARP_ROWS)
        mainloop<TILE_ROWS / WARP_ROWS>(&w, t.split.rows, key, own);
    else
        mainloop<1>(&w, t.split.rows, key, own);
    return w.bad_page;
}

// An invalid partial's sum is NaN, which spreads to the row's results.
DEVICE void epilogue(const Params *params, const Task &t, bool invalid) {
#pragma unroll 2
    for (int row = warp_id(); row < t.split.rows; row += WARPS) {
        Partial partial = empty_partial();
        add_partials<WARPS, sizeof smem.warps[0] / sizeof(float), 2>(
            &partial, swizzled(smem.warps[0].o, row, lane_id() * LANE_COLUMNS),
            &smem.stats[row][0].x, WARPS);
        if (invalid) partial.sum = NAN;
        const partial_run run = t.split.partials;
        if (run.count)
            store_partial(partial_at(params, t.kv_head, run.first + row * run.count), partial);
        else
            store_result(&params->problem.attention, smem.rows[row].result, partial,
                         params->problem.attention.out.dtype);
    }
}

KERNEL(32 * WARPS, SHAPE.ctas_per_sm)(const __grid_constant__ Params params) {
    schedule_header *header = params.schedule.header;
    if (!params.reuses || params.beside) await_inputs(&params);
    // A CTA that may start late must not keep a task waiting for it.
    const unsigned dealt = params.beside ? 0 : gridDim.x;
    unsigned task = blockIdx.x;
    if (params.beside) {
        if (threadIdx.x == 0) smem.task = atomicAdd(&header->drawn, 1);
        __syncthreads();
        task = smem.task;
    }
    const unsigned tasks = __ldcg(&header->splits) * params.kv_heads.value;
    while (task < tasks) {
        const Task t = {params.schedule.splits[quotient(task, params.kv_heads)],
                        modulo(task, params.kv_heads)};
        const bool own_bad_page = attend(&params, t);
        if (threadIdx.x == 0) task = tasks > dealt ? dealt + atomicAdd(&header->drawn, 1) : tasks;
        const bool bad_page = __syncthreads_or(own_bad_page);
        if (bad_page) record_fault(&params.faults, BAD_PAGE, t.split.sample);
        epilogue(&params, t, bad_page || smem.invalid);
        if (threadIdx.x == 0) smem.task = task;
        __syncthreads();
        task = smem.task;
    }
    await_inputs(&params);
    // The next kernel awaits only this one, which therefore must not end before the tiled forward.
    if (params.beside && blockIdx.x == gridDim.x - 1) pdl_wait();
}
