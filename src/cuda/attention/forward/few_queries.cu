// Attention forward for a few dense queries over varlen keys, under a bias, as a recommender uses
// to pool a history.
//
// Such samples are many and mostly tiny, so a CTA is as small as it can be: one head of one sample,
// with a warp for each 16 queries. Q stays in registers, and the keys stream past in
// double-buffered blocks, with the usual online softmax. All warps load and compute, and wait for
// each other once a block. list_tiles.cu checks all the offsets beside this kernel, which waits for
// it only to store. A few samples are checked here instead.
#include "cuda/attention/forward/few_queries.h"

#include "cuda/attention/few_sequences.cuh"
#include "cuda/lib/epilogue.cuh"
#include "cuda/lib/sm80_mma.cuh"
#include "cuda/lib/softmax.cuh"

enum {
    BLOCK_KEYS = FEW_QUERIES_BLOCK_KEYS,
    SCORES = BLOCK_KEYS / 2,
    M_TILES = BLOCK_KEYS / WARP_ROWS
};

// There are two stages, or one if no sequence has a second block.
typedef Row Stage[2][M_TILES][WARP_ROWS]; // K and V
static_assert(sizeof(Stage) == few_queries_stage_bytes(MATH, HEAD_SIZE));
static_assert(2 * BLOCK_KEYS >= FEW_QUERIES_QUERIES, "the output leaves through a stage");
extern __shared__ __align__(128) Stage stages[];

// From any layout.
DEVICE void load_queries(const few_queries_params *params, FragmentCoord at, Fragment *q) {
    const view *from = &params->problem.q;
    const char *first = view_at(from, at.seq->sample, at.head, at.query, at.key);
    uint32_t x[HEAD_SIZE / 2];
    UNROLL
    for (int i = 0; i < HEAD_SIZE / 2; i++) {
        const int down = 8 * row_of(i), column = column_of(i);
        x[i] =
            load_if<2>(first + down * from->row_stride + column * from->column_stride,
                       at.query + down < at.seq->q_length && at.key + column < params->q_columns);
    }
    UNROLL
    for (int i = 0; i < HEAD_SIZE / 4; i++) q[i / 4].r[i % 4] = x[2 * i] | x[2 * i + 1] << 16;
}

// The warps share out the m16 tiles of K and V, and each loads its own bias.
DEVICE void load_block(const few_queries_params *params, FragmentCoord at, range keys, Stage &to,
                       uint32_t *bias) {
    const attention_problem *p = &params->problem;
    const int kv_head = quotient(at.head, params->group);
    NO_UNROLL
    for (int i = threadIdx.x / 32; i < 2 * M_TILES; i += blockDim.x / 32) {
        const int side = i / M_TILES, key = keys.begin + i % M_TILES * WARP_ROWS;
        load_rows<32>(to[side][i % M_TILES],
                      rows_at(side ? &p->v : &p->k, at.seq->sample, kv_head, at.seq->k_start + key,
                              keys.end - key, side ? p->v_head_size : p->head_size));
    }
    at.key += keys.begin;
    for_each_pair<SCORES, false, uint16_t>(at, &p->bias, [&](int i, uint32_t x) { bias[i] = x; });
}

KERNEL(2 * FEW_QUERIES_QUERIES, HEAD_SIZE == 128 ? 3 : 4)
(const __grid_constant__ few_queries_params params) {
    const attention_problem *p = &params.problem;
    const int sample = quotient(blockIdx.x, params.heads), head = modulo(blockIdx.x, params.heads);
    const tile_list *list = params.scheduler.list;
    pdl_launch_dependents();
    if (!list) pdl_wait();
    const sample_rows owned = rows_of_sample(&p->keys, sample);
    sequence seq;
    const fault found = place_sequence(p, sample + owned.valid, sample, {0, p->queries.rows},
                                       owned.valid ? owned.used : range{}, &seq);
    const range seen = keys_seen_by_any(&seq, 0, seq.q_length),
                unmasked = keys_seen_by_all(&seq, 0, seq.q_length);
    const int first_query = threadIdx.x / 32 * WARP_ROWS;
    const FragmentCoord start = fragment_coord(p, &seq, head, first_query, 0);

    Fragment q[STEPS];
    uint32_t bias[SCORES]; // untouched until its step, since that waits for the load
    float o[1][HEAD_SIZE / 2] = {};
    Softmax rows = start_softmax();
    if (!is_empty(seen)) load_block(&params, start, seen, stages[0], bias);
    load_queries(&params, start, q);
    NO_UNROLL
    for (int key = seen.begin, stage = 0; key < seen.end; key += BLOCK_KEYS, stage ^= 1) {
        float s[1][SCORES] = {}, added[SCORES];
        UNROLL
        for (int i = 0; i < SCORES; i++) {
            const uint16_t bits = bias[i];
            added[i] = load_float(&bits, math_dtype(MATH));
        }
        await_loads();
        if (key + BLOCK_KEYS < seen.end)
            load_block(&params, start, {key + BLOCK_KEYS, seen.end}, stages[stage ^ 1], bias);
        UNROLL
        for (int i = 0; i < STEPS * M_TILES; i++)
            multiply_add(*s + 8 * (i % M_TILES), q[i / M_TILES],
                         right_along_columns(stages[stage][0][i % M_TILES], i / M_TILES));
        UNROLL
        for (int i = 0; i < SCORES; i++) s[0][i] = fmaf(s[0][i], p->scale, added[i]);
        apply_mask<SCORES>(fragment_coord(p, &seq, head, first_query, key), *s,
                           masks_start({unmasked, key}), masks_end({unmasked, key}, BLOCK_KEYS));
        online_softmax<SCORES>(&rows, LOG2_E, *s, *o);
        add_weighted_rows(o, s, *stages[stage][1]);
    }

    pdl_wait();
    const bool after_fault =
        sample >= (list ? __ldcg(&list->valid) : check_offsets(p, &params.scheduler));
    if (found && !after_fault) record_fault(&params.scheduler.faults, found, sample);
    seq.invalid |= after_fault;
    float norm[2];
    finish_rows(start, rows.row_max, rows.sum, norm);
    __syncthreads();
    store_sum(
        *o, norm, **stages[0] + first_query,
        rows_at(&p->out, sample, head, first_query, seq.q_length - first_query, p->v_head_size));
}
