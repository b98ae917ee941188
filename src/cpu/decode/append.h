/* The first half of a decode step: applies RoPE to the new tokens, and appends them to the
 * cache. */
#pragma once

#include "core/decode.h"
#include "cpu/attention/kv_source.h"

typedef struct {
    const decode_problem *d;
    int tokens;     /* of each sample */
    view rotated_q; /* in the workspace; absent without RoPE */
} append_job;

static append_job plan_append(const decode_problem *d, ak_call *call) {
    const attention_problem *p = &d->attention;
    if (!d->rotation.pairs) return (append_job){.d = d, .tokens = d->new_keys};
    const int64_t bytes = dtype_bytes(p->q.dtype), row = bytes * p->head_size * p->heads;
    const size_t sample = size_product(row, p->queries.rows);
    const view q = {ak_reserve(call, size_product(sample, p->samples)),
                    (int64_t)sample,
                    bytes * p->head_size,
                    row,
                    bytes,
                    p->q.dtype};
    return (append_job){d, max_int(d->new_keys, p->queries.rows), q};
}

static void find_cos_sin(const rotary *r, const decode_step *step, int token, rope_angle *cos_sin) {
    const int sample = step->s.sample, start = step->at.rotary_start;
    const int row = table_row(r, start, token);
    for (int pair = 0; pair < r->pairs; pair++)
        cos_sin[pair] = has(&r->cos) ? (rope_angle){view_float(&r->cos, sample, 0, row, pair),
                                                    view_float(&r->sin, sample, 0, row, pair)}
                                     : angle_from_base(r, start + token, pair);
}

static void apply_rope(const rotary *r, const rope_angle *cos_sin, float *row) {
    for (int pair = 0; pair < r->pairs; pair++) {
        const column_pair c = columns_of_pair(r, pair);
        rotate_pair(cos_sin[pair], row + c.first, row + c.second);
    }
}

static void append_task(const void *untyped_job, int64_t task, arena scratch) {
    (void)scratch;
    const append_job *job = untyped_job;
    const decode_problem *d = job->d;
    const attention_problem *p = &d->attention;
    const rotary *r = &d->rotation;
    const int sample = (int)(task / job->tokens), token = (int)(task % job->tokens);
    const bool is_key = token < d->new_keys, is_query = r->pairs && token < p->queries.rows;
    float row[AK_MAX_HEAD_SIZE + LANES] = {0};
    rope_angle cos_sin[AK_MAX_HEAD_SIZE / 2];
    decode_step step;
    find_step(d, sample, &step);

    if (is_key) find_cos_sin(r, &step, token, cos_sin);
    for (int head = 0; is_key && head < p->kv_heads; head++) {
        if (!runs_any(d, head * p->group, p->group)) continue;
        const int key = step.at.cached + token;
        load_row(row, &d->new_k, view_at(&d->new_k, sample, head, token, 0), p->head_size, 1);
        apply_rope(r, cos_sin, row);
        store_cache_row(&p->k, p->cache.k_chunk_stride,
                        cache_row(&p->cache, &p->k, sample, head, key), row, p->head_size);
        load_row(row, &d->new_v, view_at(&d->new_v, sample, head, token, 0), p->v_head_size, 1);
        store_row(&p->v, cache_row(&p->cache, &p->v, sample, head, key), row, p->v_head_size, 1);
    }

    if (is_query && (!is_key || token_of_query(r, token) != token))
        find_cos_sin(r, &step, token_of_query(r, token), cos_sin);
    for (int head = 0; is_query && head < p->heads; head++) {
        const view *to = &job->rotated_q;
        load_row(row, &p->q, view_at(&p->q, sample, head, token, 0), p->head_size, 1);
        apply_rope(r, cos_sin, row);
        store_row(to, view_at(to, sample, head, token, 0), row, p->head_size, 1);
    }
}

static void run_append(const append_job *job, const team *workers) {
    const attention_problem *p = &job->d->attention;
    const int64_t tasks = (int64_t)p->samples * job->tokens;
    const double elements = (double)tasks * (p->heads + 2.0 * p->kv_heads) * p->head_size;
    ak_run_tasks(workers, append_task, job, tasks, LANES * elements);
}
