/* A panel's scores and dropout for one block of keys, by the rules of score.h and dropout.h. */
#pragma once

#include "core/dropout.h"
#include "core/score.h"
#include "cpu/attention/kv_loop.h"
#include "cpu/attention/panel.h"

/* The part of a key block that a panel has to score. */
typedef struct {
    range keys;
    int count;
    bool masked; /* the mask hides some of its pairs */
    source k, v; /* from keys.begin on */
} span;

INLINE const char *pair_at(const panel *n, const view *v, int row, int key) {
    return view_at(v, n->s->sample, n->head[row], n->query[row], key);
}

/* Drops the keys at either end that the mask hides from every row. */
static void trim_to_mask(const panel *n, span *part) {
    const view *mask = &n->p->mask;
    const int count = length_of(part->keys);
    uint8_t any[KEY_BLOCK] = {0}, all[KEY_BLOCK];
    memset(all, 0xff, sizeof all);
    for (int row = 0; row < n->rows; row++) {
        const uint8_t *keeps = (const uint8_t *)pair_at(n, mask, row, part->keys.begin);
        uint8_t gathered[KEY_BLOCK];
        if (mask->column_stride != 1) {
            for (int i = 0; i < count; i++) gathered[i] = keeps[i * mask->column_stride];
            keeps = gathered;
        }
        for (int i = 0; i < count; i++) {
            any[i] |= keeps[i];
            all[i] &= keeps[i];
        }
    }
    int begin = 0, end = count;
    while (begin < end && !any[begin]) begin++;
    while (begin < end && !any[end - 1]) end--;
    part->masked = memchr(all + begin, 0, end - begin) != NULL;
    part->keys = (range){part->keys.begin + begin, part->keys.begin + end};
}

/* False if the panel sees none of the block. */
static bool find_span(const panel *n, sweep *walk, span *part) {
    *part = (span){.keys = overlap_of(walk->block, n->seen_by_any)};
    if (!is_empty(part->keys) && has(&n->p->mask)) trim_to_mask(n, part);
    if (is_empty(part->keys)) return false;
    stage_block(walk);
    part->count = length_of(part->keys);
    part->k = source_from(walk->k, part->keys.begin - walk->block.begin);
    part->v = source_from(walk->v, part->keys.begin - walk->block.begin);
    return true;
}

/* From here to `finish_scores`, a function handles the vector of lanes from `lane` on. */

static void cap_scores(const panel *n, int lane, matrix tile, int count, const matrix *slopes) {
    const float cap = n->p->softcap, inverse = 1 / cap;
    for (int key = 0; key < count; key++) {
        const vec t = vec_tanh(vec_load(row_of(tile, key) + lane) * inverse);
        vec_store(row_of(tile, key) + lane, t * cap);
        if (slopes) vec_store(row_of(*slopes, key) + lane, vec_fma(-t, t, vec_of(1)));
    }
}

/* Adds a bias or applies a mask. Their rows run along the keys, so they are transposed. */
static void apply_pairs(const panel *n, int lane, matrix tile, range keys, const view *v) {
    _Alignas(vec) float floats[LANES * KEY_BLOCK];
    const matrix staged = {floats, KEY_BLOCK};
    const int rows = min_int(LANES, n->rows - lane), count = length_of(keys);
    const bool is_mask = v->dtype == AK_BOOL;
    for (int row = 0; row < rows; row++)
        load_row(row_of(staged, row), v, pair_at(n, v, lane + row, keys.begin), count, 1);
    for (int key = 0; key < count; key += LANES) {
        vec terms[LANES];
        load_columns(terms, staged, rows, key);
        for (int i = 0; i < min_int(LANES, count - key); i++) {
            float *at = row_of(tile, key + i) + lane;
            vec_store(at, is_mask ? vec_select(terms[i] < 0, terms[i], vec_load(at))
                                  : vec_load(at) + terms[i]);
        }
    }
}

static void add_alibi(const panel *n, int lane, matrix tile, range keys) {
    float slopes[LANES];
    int positions[LANES];
    for (int i = 0; i < LANES; i++) {
        slopes[i] = alibi_slope(n->p, n->s, n->head[lane + i]);
        positions[i] = n->query[lane + i] + n->s->diagonal;
    }
    for (int key = keys.begin; key < keys.end; key++) {
        float *scores = row_of(tile, key - keys.begin) + lane;
#pragma omp simd
        for (int i = 0; i < LANES; i++)
            scores[i] = with_alibi(scores[i], slopes[i], (float)(positions[i] - key));
    }
}

static void hide_outside_band(const panel *n, int lane, matrix tile, range keys) {
    const ivec queries = (ivec)vec_load(n->query + lane);
    const range inside = n->seen_by_all;
    for (int key = keys.begin; key < keys.end; key++) {
        if (contains(inside, key)) {
            key = inside.end - 1;
            continue;
        }
        const range seeing = queries_seeing_any(n->s, key, key + 1);
        const ivec hidden = (queries < seeing.begin) | (queries >= seeing.end);
        float *at = row_of(tile, key - keys.begin) + lane;
        vec_store(at, vec_select(hidden, vec_of(-INFINITY), vec_load(at)));
    }
}

/* From scaled products. `cap_slopes`, if given, receives the softcap's derivative. */
static void finish_scores(const panel *n, const span *part, matrix tile, const matrix *cap_slopes) {
    const attention_problem *p = n->p;
    for (int lane = 0; lane < n->lanes; lane += LANES) {
        if (p->softcap != 0) cap_scores(n, lane, tile, part->count, cap_slopes);
        if (has(&p->bias)) apply_pairs(n, lane, tile, part->keys, &p->bias);
        if (has(&p->alibi)) add_alibi(n, lane, tile, part->keys);
        if (part->masked) apply_pairs(n, lane, tile, part->keys, &p->mask);
        hide_outside_band(n, lane, tile, part->keys);
    }
}

/* The scale comes after the product. Scaling q first would round it, and then huge scores that are
 * equal could come out far apart, depending on the order of their sums. */
static void score(const panel *n, const span *part, const operand *q, matrix tile,
                  const matrix *cap_slopes) {
    if (has(&n->p->bias)) wish_for_rows(n, &n->p->bias, 0, part->keys.begin, part->count);
    multiply_keys(n, tile, part->k, part->count, q, &n->p->scale);
    finish_scores(n, part, tile, cap_slopes);
}

/* What dropout multiplies each weight by. */
static void draw_dropout(const panel *n, range keys, matrix factors) {
    const uint32_t drop_below = n->p->drop_below;
    const float keep_scale = n->p->keep_scale;
    for (int lane = 0; lane < n->lanes; lane += LANES) {
        uint32_t queries[LANES], first_keys[LANES];
        dropout_stream stream = {0, 0};
        for (int i = 0; i < LANES; i++) {
            if (i == 0 || n->head[lane + i] != n->head[lane + i - 1])
                stream = dropout_stream_of(*n->p->dropout_seed, n->s->sample, n->head[lane + i]);
            queries[i] = dropout_stream_at(stream, n->query[lane + i], 0).query;
            first_keys[i] = stream.key;
        }
        for (int key = keys.begin; key < keys.end; key++) {
            float *row = row_of(factors, key - keys.begin) + lane;
#pragma omp simd
            for (int i = 0; i < LANES; i++) {
                const dropout_stream at =
                    dropout_stream_at((dropout_stream){queries[i], first_keys[i]}, 0, key);
                row[i] = dropout_keeps(at, drop_below) ? keep_scale : 0;
            }
        }
    }
}

/* Zeroes what lies outside the upper triangle, if the problem has one. */
static void keep_triangle(const panel *n, matrix tile, range keys) {
    if (!n->p->upper_triangle) return;
    const int end = min_int(keys.end, first_kept_key(n->s, n->query[n->rows - 1]));
    for (int lane = 0; lane < n->lanes; lane += LANES) {
        const ivec first = (ivec)vec_load(n->query + lane) + first_kept_key(n->s, 0);
        for (int key = keys.begin; key < end; key++) {
            float *at = row_of(tile, key - keys.begin) + lane;
            vec_store(at, vec_select(first > key, vec_of(0), vec_load(at)));
        }
    }
}

static void scale_tile(const panel *n, matrix tile, matrix factors, int count) {
    for (int lane = 0; lane < n->lanes; lane += LANES) {
        for (int key = 0; key < count; key++) {
            float *at = row_of(tile, key) + lane;
            vec_store(at, vec_load(at) * vec_load(row_of(factors, key) + lane));
        }
    }
}
