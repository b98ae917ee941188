// The second kernel of the stored backward (stored.h). A task makes one slice of 128 rows of one
// gradient. It is their only writer, so the result is deterministic.
#include "cuda/attention/backward/stored.h"
#include "cuda/ptx/common.cuh"

struct Task {
    int gradient, steps;
    int first_slab;
    float factor;
    row_run out;
    // A tile of dQ may have earlier sections, and later ones.
    float4 *sums;
    bool resumes, finishes;
};

enum {
    B_ROWS = SLAB_COLUMNS,
    B_COLUMNS = HEAD_SIZE,
    SLABS = slabs_for(HEAD_SIZE),
    STAGES = HEAD_SIZE == 256 ? 4 : 5,
    OUT_SLABS = HEAD_SIZE == 256 ? 2 : 1
};
#include "cuda/attention/backward/stored_gemm.cuh"

// Each consumer has its own box of P or dS.
DEVICE void load_operands(const Params *params, Progress *at, const row_run (&a)[2], int a_row,
                          int second_row, const CUtensorMap *map, row_run b, int b_row) {
    const int first_slab = task_of(at)->first_slab;
    load_step(at, [&](Stage &to, uint64_t *full) {
        UNROLL
        for (int i = 0; i < 2; i++)
            tma_load(to.a[0][64 * i], &params->scores, a[i], a_row + i * second_row, 0, full,
                     READ_AGAIN);
        UNROLL
        for (int i = 0; i < SLABS; i++)
            tma_load(to.b[i], map, b, b_row, first_slab + i, full, READ_AGAIN);
    });
}

// For dV or dK, of the head split that starts at the section's head `index`.
DEVICE void load_keys_task(const Params *params, int gradient, int index, int rank, int slice,
                           Progress *at) {
    const backward_params *common = &params->common;
    const attention_problem *p = &common->problem;
    const SectionHead h = find_head(params, index);
    const range keys = tile_from(h.first_key + STORED_TILE * rank, h.keys.end);
    if (is_empty(keys)) return;
    const range queries = queries_seeing_any(&h.seq, keys.begin, keys.end);
    const bool of_v = gradient == GRAD_V;
    *task_of(at) = {gradient, common->heads_per_split * slabs_for(length_of(queries)),
                    slice * SLABS, of_v ? p->value_scale : p->product_scale,
                    key_run(of_v ? &common->grads.v : &common->grads.k, &h.seq,
                            (unsigned)h.head / common->heads_per_split, keys)};
    NO_UNROLL
    for (int i = 0; i < common->heads_per_split; i++) {
        const row_run first =
            stored_run(params, index + i, of_v ? STORED_P : STORED_DS, 2 * rank, queries);
        const row_run a[] = {first, heads_on(first, &params->scores_view, 1)};
        const row_run b = query_run(of_v ? &common->grads.out : &p->q, &h.seq, h.head + i, queries);
        NO_UNROLL
        for (int row = 0; row < length_of(queries); row += B_ROWS)
            load_operands(params, at, a, row, 0, of_v ? &params->grad_out : &params->q, b, row);
    }
    at->tasks++;
}

DEVICE void load_queries_task(const Params *params, int index, int tile, int slice, Progress *at) {
    const attention_problem *p = &params->common.problem;
    const SectionHead h = find_head(params, index);
    const range queries = tile_from(STORED_TILE * tile, h.seq.q_length);
    const range all = keys_seen_by_any(&h.seq, queries.begin, queries.end);
    const range seen = intersection(all, h.keys);
    // Queries that see no keys get one step of zeros, in the first section.
    const bool blank = is_empty(all) && params->section.first_key == 0;
    if (is_empty(seen) && !blank) return;
    const int slab = blank ? 0 : (seen.begin - h.first_key) / SLAB_COLUMNS;
    const range keys = blank ? range{} : range{h.first_key + slab * SLAB_COLUMNS, seen.end};
    const int steps = max_int(slabs_for(length_of(keys)), 1);
    const size_t place = ((size_t)index * params->query_tiles + tile) * 2 + slice;
    *task_of(at) = {GRAD_Q,
                    steps,
                    slice * SLABS,
                    h.seq.invalid ? NAN : p->product_scale,
                    query_run(&params->common.grads.q, &h.seq, h.head, queries),
                    (float4 *)(params->grad_q_sums + place * STORED_TILE * HEAD_SIZE),
                    !blank && all.begin < seen.begin,
                    blank || all.end == seen.end};
    const row_run first = stored_run(params, index, STORED_DS, slab, blank ? range{} : queries);
    const row_run b = key_run(&p->k, &h.seq, h.kv_head, keys);
    NO_UNROLL
    for (int step = 0; step < steps; step++) {
        const row_run a = heads_on(first, &params->scores_view, step);
        load_operands(params, at, {a, a}, 0, 64, &params->k, b, step * B_ROWS);
    }
    at->tasks++;
}

// The two slices of a tile are neighbours, and so read its P or dS from memory once. Under a causal
// mask, the first keys and the last queries have the most steps.
DEVICE void load_task(const Params *params, unsigned id, Progress *at) {
    const attention_problem *p = &params->common.problem;
    const unsigned heads = params->common.heads_per_split, splits = params->section.heads / heads;
    const int slice = take_digit(&id, 2);
    tile t;
    t.ranks = gradient_ranks(params);
    unsigned gradient = place_tile_id(id, GRADS * splits, params->group, params->last_group, &t);
    const int index = heads * take_digit(&gradient, splits);
    if (slice * HEAD_SIZE >= (gradient == GRAD_V ? p->v_head_size : p->head_size)) return;
    if (gradient != GRAD_Q) return load_keys_task(params, gradient, index, t.rank, slice, at);
    const int tile = params->query_tiles - 1 - t.rank / heads;
    if (tile >= 0) load_queries_task(params, index + t.rank % heads, tile, slice, at);
}

// A is the direction of P or dS, in which a row is a query.
template <Direction A> DEVICE void make_gradient(const Params *params, Progress *at) {
    const Task *t = task_of(at);
    const auto own_sums = [&](int i) -> float4 & { return t->sums[i * 64 + threadIdx.x - 128]; };
    float sum[HEAD_SIZE / 2] = {};
    if (A == ALONG_COLUMNS && uniform(t->resumes)) {
        UNROLL
        for (int i = 0; i < HEAD_SIZE / 2; i += 4) {
            const float4 x = __ldcs(&own_sums(i));
            sum[i] = x.x, sum[i + 1] = x.y, sum[i + 2] = x.z, sum[i + 3] = x.w;
        }
    }
    multiply<HEAD_SIZE, A, DOWN_ROWS>(at, sum, uniform(t->steps));
    if (A == DOWN_ROWS || uniform(t->finishes)) {
        UNROLL
        for (int i = 0; i < SLABS; i++)
            store_slab(at, sum + i * SLAB_COLUMNS / 2, t->factor, &params->grads[t->gradient],
                       t->out, t->first_slab + i);
    } else {
        UNROLL
        for (int i = 0; i < HEAD_SIZE / 2; i += 4)
            __stcs(&own_sums(i), {sum[i], sum[i + 1], sum[i + 2], sum[i + 3]});
    }
}

KERNEL(STORED_THREADS, 1)(const __grid_constant__ Params params) {
    run_tasks(
        &params, [&](unsigned id, Progress *at) { load_task(&params, id, at); },
        [&](Progress *at) {
            if (uniform(task_of(at)->gradient) == GRAD_Q)
                make_gradient<ALONG_COLUMNS>(&params, at);
            else
                make_gradient<DOWN_ROWS>(&params, at);
        });
}
