/* The first half of a decode step: applies RoPE to the new tokens, and appends them to the
 * cache. */
#pragma once

#include "core/cache_scales.h"
#include "core/decode.h"
#include "cpu/attention/kv_source.h"
#include "cpu/attention/schedule.h"

/* A task is one token of one sample. */
typedef struct {
    const decode_problem *d;
    int64_t *first_task; /* of each sample */
    view rotated_q;      /* in the workspace; absent without RoPE */
} append_job;

static append_job plan_append(const decode_problem *d, ak_call *call) {
    const attention_problem *p = &d->attention;
    append_job job = {.d = d};
    if (has(&d->new_k)) job.first_task = ak_reserve(call, sizeof(int64_t) * p->samples);
    if (!d->rotation.pairs) return job;
    const int64_t bytes = dtype_bytes(p->q.dtype), row = bytes * p->head_size * p->heads;
    job.rotated_q = (view){ak_reserve(call, size_product(row, total_rows(p, &p->queries))),
                           is_ragged(d) ? 0 : (int64_t)size_product(row, p->queries.rows),
                           bytes * p->head_size,
                           row,
                           bytes,
                           p->q.dtype};
    return job;
}

/* A padded sample's queries are never read, and its positions may be anything. */
INLINE int rotated_queries(const decode_problem *d, step_tokens t) {
    return d->rotation.pairs && !t.padded ? length_of(t.queries) : 0;
}

static void find_cos_sin(const rotary *r, const decode_step *step, int token, rope_angle *cos_sin) {
    const int sample = step->s.sample, start = step->at.rotary_start;
    const int row = start + token;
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

static float scale_of_row(const float *row, int width, ak_dtype dtype) {
    int bits = 0;
    for (int i = 0; i < width; i++) bits = max_int(bits, (int)bits_of_float(fabsf(row[i])));
    return scale_for_largest(bits, dtype);
}

static void quantise_row(const view *cache, char *to, const float *row, int width, float scale) {
    uint8_t codes[AK_MAX_HEAD_SIZE];
    if (cache->dtype == AK_I8)
        for (int i = 0; i < width; i++) codes[i] = code_of(row[i], scale, AK_I8);
    else
        for (int i = 0; i < width; i++) codes[i] = code_of(row[i], scale, AK_E4M3);
    if (cache->column_stride == 1)
        memcpy(to, codes, (unsigned)width);
    else
        for (int i = 0; i < width; i++) memcpy(to + i * cache->column_stride, codes + i, 1);
}

static void append_row(kv_tensor t, key_place at, int head, const float *row) {
    char *to = view_at(t.rows, at.page, head, at.row, 0);
    if (!t.scale) {
        store_cache_row(t.rows, t.chunk_stride, to, row, t.width);
        return;
    }
    if (t.scale->per_token)
        *(float *)view_at(&t.scale->view, at.page, head, at.row, 0) =
            scale_of_row(row, t.width, t.rows->dtype);
    quantise_row(t.rows, to, row, t.width, scale_at(t.scale, at.page, head, at.row));
}

static void append_token(const decode_problem *d, const decode_step *step, int token,
                         const rope_angle *cos_sin, float *row) {
    const attention_problem *p = &d->attention;
    const int sample = step->s.sample, from = step->tokens.keys.begin + token;
    const key_place at = place_new_key(d, step, token);
    for (int head = 0; at.page >= 0 && head < p->kv_heads; head++) {
        if (!runs_any(d, head * p->group, p->group)) continue;
        load_row(row, &d->new_k, view_at(&d->new_k, sample, head, from, 0), p->head_size, 1);
        apply_rope(&d->rotation, cos_sin, row);
        append_row(k_of(p), at, head, row);
        load_row(row, &d->new_v, view_at(&d->new_v, sample, head, from, 0), p->v_head_size, 1);
        append_row(v_of(p), at, head, row);
    }
}

static void append_task(const void *untyped_job, int64_t task, arena scratch) {
    (void)scratch;
    const append_job *job = untyped_job;
    const decode_problem *d = job->d;
    const attention_problem *p = &d->attention;
    const rotary *r = &d->rotation;
    const int sample = last_at_most(job->first_task, p->samples, task);
    const int token = (int)(task - job->first_task[sample]);
    float row[AK_MAX_HEAD_SIZE + LANES] = {0};
    rope_angle cos_sin[AK_MAX_HEAD_SIZE / 2];
    decode_step step;
    find_step(d, sample, &step);

    const bool is_key = token < length_of(step.tokens.keys);
    if (is_key) {
        find_cos_sin(r, &step, token, cos_sin);
        append_token(d, &step, token, cos_sin, row);
    }
    if (token >= rotated_queries(d, step.tokens)) return;
    if (!is_key || token_of_query(r, token) != token)
        find_cos_sin(r, &step, token_of_query(r, token), cos_sin);
    const view *to = &job->rotated_q;
    for (int head = 0, query = step.s.q_start + token; head < p->heads; head++) {
        load_row(row, &p->q, view_at(&p->q, sample, head, query, 0), p->head_size, 1);
        apply_rope(r, cos_sin, row);
        store_row(to, view_at(to, sample, head, query, 0), row, p->head_size, 1);
    }
}

static void run_append(const append_job *job, const team *workers) {
    const decode_problem *d = job->d;
    const attention_problem *p = &d->attention;
    if (!has(&d->new_k)) return;
    int64_t tasks = 0;
    for (int sample = 0; sample < p->samples; sample++) {
        const step_tokens t = tokens_of(d, sample);
        job->first_task[sample] = tasks;
        tasks += max_int(length_of(t.keys), rotated_queries(d, t));
    }
    const double elements = (double)tasks * (p->heads + 2.0 * p->kv_heads) * p->head_size;
    ak_run_tasks(workers, append_task, job, tasks, LANES * elements);
}
