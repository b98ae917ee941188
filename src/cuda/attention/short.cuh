// What the kernels for short sequences share. See short.h.
#pragma once

#include "cuda/attention/few_sequences.cuh"
#include "cuda/attention/short.h"
#include "cuda/lib/scores.cuh"
#include "cuda/lib/sm90_mma.cuh"

typedef short_params Params;
constexpr bool WIDE = MATH == MATH_TF32;
enum { ROW_HALVES = WIDE ? 2 * HEAD_SIZE : HEAD_SIZE }; // layouts count in 16-bit columns
typedef Matrix<SHORT_ROWS, ROW_HALVES> Block;

extern __shared__ __align__(1024) char dynamic_smem[];

// ---- The start of a CTA. Each of four warps does all this, and then sees to its own tensors. ----

// Gives a tile's rows of a tensor 0, or NaN.
DEVICE void blank_rows(const Params *params, int map, const tile *t, range rows, int columns) {
    const uint32_t bits = t->seq.invalid ? 0x7fff7fff : 0; // NaN in every dtype
    const int begin = rows.begin + t->rank * params->scheduler.tile_rows;
    const int end = min_int(rows.end, begin + params->scheduler.tile_rows);
    NO_UNROLL
    for (int row = begin + threadIdx.x / 8; row < end; row += blockDim.x / 8) {
        uint4 *vectors = (uint4 *)view_at(&params->views[map], t->seq.sample, t->head, row, 0);
        NO_UNROLL
        for (int i = threadIdx.x % 8; i < columns / (WIDE ? 4 : 8); i += 8)
            vectors[i] = {bits, bits, bits, bits};
        if (map == MAP_OUT && has(&params->problem.lse) && threadIdx.x % 8 == 0)
            *(float *)view_at(&params->problem.lse, t->seq.sample, t->head, row, 0) =
                t->seq.invalid ? NAN : -INFINITY;
    }
}

// Clears the bias's gradient for a tile's queries, from column `first` on.
DEVICE void blank_bias(const Params *params, const tile *t, int first) {
    const view *bias = &params->grad_bias;
    if (SCORE_MODS != ALL_MODS || !has(bias)) return;
    const int begin = t->rank * SHORT_ROWS, end = min_int(begin + SHORT_ROWS, t->seq.q_length);
    // A warp's lanes go along the axis that is contiguous.
    const bool transposed = bias->row_stride < bias->column_stride;
    const int lane = threadIdx.x % SHORT_ROWS, half = threadIdx.x / SHORT_ROWS;
    NO_UNROLL
    for (int query = begin + (transposed ? lane : half); query < end;
         query += transposed ? SHORT_ROWS : 2)
        for (int key = first + (transposed ? half : lane); key < params->bias_columns;
             key += transposed ? 2 : SHORT_ROWS)
            store_float(view_at(bias, t->seq.sample, t->head, query, key), bias->dtype, 0);
}

// The tiles of padding and invalid sequences could be many, but seldom exist. So that they need no
// CTA each, the last few share them out.
template <bool BACKWARD> DEVICE void blank_tiles(const Params *params, tile_list list) {
    const attention_problem *p = &params->problem;
    NO_UNROLL
    for (unsigned tile_id = list.valid_count + gridDim.x - 1 - blockIdx.x; tile_id < list.count;
         tile_id += SHORT_BLANKERS) {
        const unsigned place = quotient(tile_id, params->heads);
        const tile_slot slot = slots_of(params->scheduler.list)[place];
        const range keys = rows_of(&p->keys, p->samples, list.valid, slot.sequence);
        tile t = {.head = (int)(tile_id - place * params->heads.value),
                  .rank = (int)(place - slot.first_slot)};
        __builtin_assume(slot.sequence >= list.valid);
        place_sequence(p, list.valid, slot.sequence, slot.queries, keys, &t.seq);
        if (!BACKWARD) blank_rows(params, MAP_OUT, &t, slot.queries, p->v_head_size);
        if (BACKWARD) blank_bias(params, &t, 0);
        NO_UNROLL
        for (int map = MAP_GRAD_Q; BACKWARD && map < MAPS; map++)
            blank_rows(params, map, &t, map == MAP_GRAD_Q ? slot.queries : keys,
                       map == MAP_GRAD_V ? p->v_head_size : p->head_size);
    }
}

template <bool BACKWARD>
DEVICE bool find_packed_tile(const Params *params, unsigned place, tile *t, range *queries,
                             range *keys) {
    const attention_problem *p = &params->problem;
    const tile_scheduler *scheduler = &params->scheduler;
    const tile_list list = load_now(scheduler->list);
    if (scheduler->unlisted) {
        t->index = place;
        t->rank = 0;
        *queries = rows_of_sample(&p->queries, place).used;
        *keys = scheduler->sides_alike ? *queries : rows_of_sample(&p->keys, place).used;
        return t->index < list.valid && (!is_empty(*queries) || (BACKWARD && !is_empty(*keys)));
    }
    const tile_slot slot = load_now(slots_of(scheduler->list) + place);
    if (blockIdx.x >= list.valid_count) return false;
    t->index = slot.sequence;
    t->rank = place - slot.first_slot;
    *queries = slot.queries;
    *keys = scheduler->sides_alike ? *queries : rows_of_sample(&p->keys, t->index).used;
    return true;
}

// In a forward with no list, the tiles of padding and invalid sequences have CTAs like any other.
DEVICE bool find_own_tile(const Params *params, unsigned place, tile *t, range *queries,
                          range *keys) {
    const attention_problem *p = &params->problem;
    const int valid = check_offsets(p, &params->scheduler);
    if (!find_place(p, &params->scheduler, valid, place, t)) return false;
    *queries = rows_of(&p->queries, p->samples, valid, t->index);
    *keys = rows_of(&p->keys, p->samples, valid, t->index);
    if (t->index < valid) return true;
    place_sequence(p, valid, t->index, *queries, *keys, &t->seq);
    blank_rows(params, MAP_OUT, t, *queries, p->v_head_size);
    return false;
}

// A leaner find_tile: heads vary fastest, and the ranks are left to the caller.
template <bool BACKWARD> DEVICE bool find_short_tile(const Params *params, tile *t) {
    const attention_problem *p = &params->problem;
    const tile_scheduler *scheduler = &params->scheduler;
    const unsigned place = quotient(blockIdx.x, params->heads);
    t->head = blockIdx.x - place * params->heads.value;
    range queries = {0, p->queries.rows}, keys = {0, p->keys.rows};
    pdl_wait();
    if (!BACKWARD && __builtin_expect(params->finds_own_tiles, 0)) {
        if (!find_own_tile(params, place, t, &queries, &keys)) return false;
    } else if (!scheduler->list) {
        t->index = quotient(place, params->ranks);
        t->rank = modulo(place, params->ranks);
    } else if (blockIdx.x + SHORT_BLANKERS >= gridDim.x) {
        blank_tiles<BACKWARD>(params, *scheduler->list);
        return false;
    } else if (!find_packed_tile<BACKWARD>(params, place, t, &queries, &keys)) {
        return false;
    }
    if (params->sees_all) { // the same rule, which the compiler now folds away
        const attention_problem open = {.samples = t->index + 1,
                                        .top_left = p->top_left,
                                        .window_left = NO_WINDOW,
                                        .window_right = NO_WINDOW};
        __builtin_assume(keys.end - keys.begin >= 0 && queries.end - queries.begin >= 0);
        place_sequence(&open, open.samples, t->index, queries, keys, &t->seq);
        return true;
    }
    const fault found = place_sequence(p, p->samples, t->index, queries, keys, &t->seq);
    if (found) record_fault(&scheduler->faults, found, t->index);
    return true;
}

template <int COUNT>
DEVICE void start_cta(const Params *params, uint64_t (&barriers)[COUNT], int maps, int warp) {
    enum { FIRST_CTAS = 264 };
    pdl_launch_dependents();
    if (warp == 0 && elect_one()) {
        UNROLL
        for (int i = 0; i < COUNT; i++) mbarrier_init(&barriers[i], 1);
        fence_mbarrier_init();
    }
    if (blockIdx.x < FIRST_CTAS && warp == 1 && elect_one()) {
        UNROLL
        for (int i = 0; i < maps; i++) prefetch_tensormap(&params->maps[i]);
    }
    __syncthreads();
}

// Asks the L2 for a block's bias, which would otherwise be awaited from memory in mid-step. Two
// threads take the ends of each of its lines.
DEVICE void prefetch_block_bias(const attention_problem *p, const sequence *s, int head, int query,
                                int key) {
    if (SCORE_MODS != ALL_MODS || !has(&p->bias) || has(&p->bias_fragments)) return;
    const int line = threadIdx.x % 128 / 2, along = threadIdx.x % 2 * (SHORT_ROWS - 1);
    const bool transposed = p->bias.row_stride < p->bias.column_stride;
    query = min_int(query + (transposed ? along : line), s->q_length - 1);
    key = min_int(key + (transposed ? line : along), s->keys.end - 1);
    if (query >= 0 && key >= s->keys.begin)
        prefetch_to_l2(view_at(&p->bias, s->sample, head, query, key));
}

// ---- Products ----

template <int N> struct Width {
    enum { ROWS = N };
};

// Calls step(Width) with the narrowest product that covers a block's rows.
template <typename Step> DEVICE void at_width(int rows, Step step) {
    if (rows > 32)
        step(Width<SHORT_ROWS>{});
    else if (rows > 16 || WIDE || SCORE_MODS)
        step(Width<32>{});
    else
        step(Width<16>{});
}

// Issues s = own (ROWS rows of block)^T.
template <int ROWS> DEVICE void issue_scores(float *s, Block &own, Block &block) {
    issue_row_products<ROWS, ROW_HALVES>(s, operand<ALONG_COLUMNS>(own),
                                         operand<ALONG_COLUMNS>(block));
}

#if MATH == MATH_TF32

// sum += weights (ROWS rows of block). wgmma cannot run down rows of TF32, so mma.sync does. As in
// lib/sm80_mma.cuh, the terms go in the order in which a thread holds its weights.
template <int ROWS>
DEVICE void add_weighted_rows(float *sum, const float *weights, Block &block, bool accumulate) {
    const int row = lane_id() % 4 * 2, column = lane_id() / 4;
    const unsigned own = row * SLAB_ROW_BYTES + (4 * column ^ 16 * row);
    UNROLL
    for (int i = 0; i < HEAD_SIZE / 2 && !accumulate; i++) sum[i] = 0;
    UNROLL
    for (int k = 0; k < ROWS / 8; k++) {
        uint32_t a[4];
        UNROLL
        for (int i = 0; i < 4; i++) a[i] = cvt_rn_tf32(weights[4 * k + i % 2 * 2 + i / 2]);
        UNROLL
        for (int n = 0; n < HEAD_SIZE / 8; n++) {
            uint32_t b[2];
            UNROLL
            for (int i = 0; i < 2; i++)
                b[i] = *(const uint32_t *)(block[n / 4][8 * k + i] + (own ^ (n % 4 * 32 + 16 * i)));
            mma_m16n8k8(sum + 4 * n, a, b);
        }
    }
}

DEVICE void store_rows(const float *x, const float *factor, Block &buffer, int buffer_row,
                       const CUtensorMap *map, const row_run *run, int row) {
    const int own = lane_id() / 4 * SLAB_ROW_BYTES + (lane_id() % 4 * 8 ^ lane_id() / 4 * 16);
    UNROLL
    for (int i = 0; i < HEAD_SIZE / 2; i += 2)
        *(float2 *)(buffer[i / 16][buffer_row + 8 * row_of(i)] + (own ^ i / 4 % 4 * 32)) = {
            x[i] * factor[row_of(i)], x[i + 1] * factor[row_of(i)]};
    send_m_tile<ROW_HALVES>(buffer, buffer_row, map, run, row);
}

#else

template <int ROWS>
DEVICE void add_weighted_rows(float *sum, const float *weights, Block &block, bool accumulate) {
    uint32_t packed[ROWS / 4];
    pack_operand<ROWS / 2>(packed, weights);
    pin<ROWS / 4>(packed);
    if (!accumulate) forget<HEAD_SIZE / 2>(sum);
    pin<HEAD_SIZE / 2>(sum);
    wgmma_fence();
    issue_weighted_rows<ROWS, HEAD_SIZE>(sum, packed, block, accumulate);
    wgmma_commit();
    wgmma_wait<0>();
    pin<HEAD_SIZE / 2>(sum);
}

DEVICE void store_rows(const float *x, const float *factor, Block &buffer, int buffer_row,
                       const CUtensorMap *map, const row_run *run, int row) {
    store_m_tile<HEAD_SIZE>(x, factor, buffer, buffer_row, map, run, row);
}

#endif
