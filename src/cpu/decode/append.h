/* The first half of a decode step: applies RoPE to the new tokens, and appends them to the
 * cache. */
#pragma once

#include "core/cache_scales.h"
#include "core/decode.h"
#include "cpu/attention/kv_source.h"

typedef struct {
    const decode_problem *d;
    const cache_scales *scales;
    int tokens;     /* of each sample */
    view rotated_q; /* in the workspace; absent without RoPE */
} append_job;

static append_job plan_append(const decode_problem *d, const cache_scales *scales, ak_call *call) {
    const attention_problem *p = &d->attention;
    if (!d->rotation.pairs)
        return (append_job){.d = d, .scales = scales, .tokens = d->new_keys.rows};
    const int64_t bytes = dtype_bytes(p->q.dtype), row = bytes * p->head_size * p->heads;
    const size_t sample = size_product(row, p->queries.rows);
    const view q = {ak_reserve(call, size_product(sample, p->samples)),
                    (int64_t)sample,
                    bytes * p->head_size,
                    row,
                    bytes,
                    p->q.dtype};
    return (append_job){d, scales, max_int(d->new_keys.rows, p->queries.rows), q};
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

/* Magnitudes are in the order of their bits, with infinity and NaN last. */
static float scale_of_row(const float *row, int width, ak_dtype dtype) {
    int bits = 0;
    for (int i = 0; i < width; i++) bits = max_int(bits, (int)bits_of_float(fabsf(row[i])));
    const float largest = float_of_bits(bits);
    return isfinite(largest) ? largest / (dtype == AK_I8 ? I8_LARGEST : E4M3_LARGEST) : NAN;
}

static void quantise_row(const view *cache, char *to, const float *row, int width, float scale) {
    uint8_t codes[AK_MAX_HEAD_SIZE];
    if (scale == 0) /* a row of zeros, or too near that for a scale */
        memset(codes, 0, sizeof codes);
    else if (cache->dtype == AK_I8)
        for (int i = 0; i < width; i++) codes[i] = (uint8_t)i8_of_float(row[i] / scale);
    else
        for (int i = 0; i < width; i++) codes[i] = e4m3_of_float(row[i] / scale);
    if (cache->column_stride == 1)
        memcpy(to, codes, (unsigned)width);
    else
        for (int i = 0; i < width; i++) memcpy(to + i * cache->column_stride, codes + i, 1);
}

static void append_row(const view *cache, int64_t chunk_stride, const cache_scale *scales,
                       key_place at, int head, const float *row, int width) {
    char *to = view_at(cache, at.page, head, at.row, 0);
    if (!is_8_bit(cache->dtype)) {
        store_cache_row(cache, chunk_stride, to, row, width);
        return;
    }
    float *scale = (float *)view_at(&scales->view, at.page, head, at.row, 0);
    if (scales->per_token) *scale = scale_of_row(row, width, cache->dtype);
    quantise_row(cache, to, row, width, *scale);
}

static void append_task(const void *untyped_job, int64_t task, arena scratch) {
    (void)scratch;
    const append_job *job = untyped_job;
    const decode_problem *d = job->d;
    const attention_problem *p = &d->attention;
    const rotary *r = &d->rotation;
    const int sample = (int)(task / job->tokens), token = (int)(task % job->tokens);
    const bool is_key = token < d->new_keys.rows, is_query = r->pairs && token < p->queries.rows;
    float row[AK_MAX_HEAD_SIZE + LANES] = {0};
    rope_angle cos_sin[AK_MAX_HEAD_SIZE / 2];
    decode_step step;
    find_step(d, sample, &step);

    if (is_key) find_cos_sin(r, &step, token, cos_sin);
    for (int head = 0; is_key && head < p->kv_heads; head++) {
        if (!runs_any(d, head * p->group, p->group)) continue;
        const key_place at = place_key(&p->cache, sample, step.at.cached + token);
        load_row(row, &d->new_k, view_at(&d->new_k, sample, head, token, 0), p->head_size, 1);
        apply_rope(r, cos_sin, row);
        append_row(&p->k, p->cache.k_chunk_stride, &job->scales->k, at, head, row, p->head_size);
        load_row(row, &d->new_v, view_at(&d->new_v, sample, head, token, 0), p->v_head_size, 1);
        append_row(&p->v, 0, &job->scales->v, at, head, row, p->v_head_size);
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
