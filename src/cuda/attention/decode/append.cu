// The append as a kernel of its own, for steps that decode.cu cannot do in one launch. It checks
// each sample, applies RoPE to its new keys, and writes them and the values to the cache. If an
// attention kernel follows, it also leaves that the rotated queries and each sample's key range.
//
// A warp moves some heads of one token, and waits for no other. Each CTA checks all its sample's
// pages first, so an invalid sample's cache stays as it is.
#include "cuda/attention/decode/head_subset.cuh"
#include "cuda/attention/decode/params.h"
#include "cuda/attention/decode/tokens.cuh"

// Moves some heads of one token, a few at a time so that their loads overlap, with RoPE if `angles`
// is given. `place` gives the address of a head's column.
template <typename Place>
DEVICE void move_heads(const rotary *r, const CosSin *angles, const view *from, int sample,
                       int token, range heads, int columns, Place place) {
    enum { BATCH = 512 / HEAD_SIZE };
    NO_UNROLL
    for (int first = heads.begin; first < heads.end; first += BATCH) {
        Token rows[BATCH];
        UNROLL
        for (int i = 0; i < BATCH; i++)
            rows[i] =
                load_token(r, view_at(from, sample, min_int(first + i, heads.end - 1), token, 0),
                           from->column_stride, columns);
        UNROLL
        for (int i = 0; i < BATCH; i++) {
            if (first + i >= heads.end) break;
            if (angles) apply_rope(r, *angles, &rows[i]);
            store_token(
                r, rows[i], [&](int column) { return place(first + i, column); }, columns);
        }
    }
}

DEVICE void append_keys(const decode_problem *d, int sample, step_place step, int token,
                        range heads) {
    const attention_problem *p = &d->attention;
    const rotary *r = &d->rotation;
    const key_place at = place_key(&p->cache, sample, step.cached + token);
    const CosSin angles = load_cos_sin(r, sample, step.rotary_start, token);
    const auto in_cache = [&](const view *v, int64_t chunk_stride) {
        return [=](int head, int column) {
            return view_at(v, at.page, head, at.row, 0) + column_offset(v, chunk_stride, column);
        };
    };
    // With a subset of the heads, each is looked up and moved alone.
    const int together = d->chosen_count < 0 ? heads.end - heads.begin : 1;
    NO_UNROLL
    for (int head = heads.begin; head < heads.end; head += together) {
        if (!runs_any(d, head * p->group, p->group)) continue;
        move_heads(r, &angles, &d->new_k, sample, token, {head, head + together}, p->head_size,
                   in_cache(&p->k, p->cache.k_chunk_stride));
        move_heads(r, NULL, &d->new_v, sample, token, {head, head + together}, p->v_head_size,
                   in_cache(&p->v, 0));
    }
}

DEVICE void rotate_queries(const append_params *a, int sample, step_place step, int query,
                           range heads) {
    const attention_problem *p = &a->problem.attention;
    const rotary *r = &a->problem.rotation;
    const CosSin angles = load_cos_sin(r, sample, step.rotary_start, token_of_query(r, query));
    move_heads(r, &angles, &p->q, sample, query, heads, p->head_size, [&](int head, int column) {
        return view_at(&a->rotated_q, sample, head, query, 0) + column * dtype_bytes(Q_DTYPE);
    });
}

KERNEL(32 * APPEND_WARPS, 5)(const __grid_constant__ append_params a) {
    const decode_problem *d = &a.problem;
    const int sample = blockIdx.x / a.ctas_per_sample, rank = blockIdx.x % a.ctas_per_sample;
    decode_step step;
    pdl_launch_dependents();
    fault found = find_step(d, sample, &step);
    if (!__syncthreads_and(
            pages_are_valid(&d->attention.cache, sample, step.at.used, threadIdx.x, blockDim.x)) &&
        !found)
        found = BAD_PAGE;
    if (!chosen_are_valid(d)) found = BAD_HEAD;
    if (rank == 0 && threadIdx.x == 0) {
        if (found) record_fault(&a.faults, found, sample);
        if (a.key_end) {
            a.key_end[sample] = found ? -1 : step.s.k_length; // -1 makes the results NaN
            a.diagonal[sample] = step.s.diagonal;
        }
    }
    if (found) return;

    const unsigned warp = rank * APPEND_WARPS + threadIdx.x / 32;
    const int token = warp / a.token_warps, in_token = warp % a.token_warps;
    const auto heads_of = [](int index, int size, int count) {
        return range{index * size, min_int((index + 1) * size, count)};
    };
    if (in_token < a.kv_warps && token < d->new_keys.rows)
        append_keys(d, sample, step.at, token,
                    heads_of(in_token, a.warp_heads / 2, d->attention.kv_heads));
    if (in_token >= a.kv_warps && token < step.s.q_length)
        rotate_queries(&a, sample, step.at, token,
                       heads_of(in_token - a.kv_warps, a.warp_heads, d->attention.heads));
}
