/* What turns scaled products into scores, by the rules of core/score.h. The forward, the
 * backward, the few-query kernel and so decode all go through apply_score_mods. Each function
 * above it takes the one vector of lanes from `lane` on. */
#pragma once

#include "core/score.h"
#include "cpu/attention/panel.h"
#include "cpu/attention/span.h"

static void apply_softcap(const panel *n, int lane, matrix tile, int count, const matrix *slopes) {
    const float cap = n->p->softcap, inverse = 1 / cap;
    for (int key = 0; key < count; key++) {
        const vec t = vec_tanh(vec_load(row_of(tile, key) + lane) * inverse);
        vec_store(row_of(tile, key) + lane, t * cap);
        if (slopes) vec_store(row_of(*slopes, key) + lane, vec_fma(-t, t, vec_of(1)));
    }
}

/* In a grid, the entries of a row's keys are in runs, with gaps between. */
static void gather_from_grid(const panel *n, int row, range keys, float *to) {
    const view *table = &n->p->bias;
    const divisor grid = n->p->bias_grid;
    const int bytes = dtype_bytes(table->dtype);
    char entries[KV_BLOCK * sizeof(float)];
    for (int key = keys.begin, count; key < keys.end; key += count) {
        const char *run = view_at(table, n->s->sample, n->head[row], place_of(n->query[row], grid),
                                  place_of(key, grid));
        count = min_int(keys.end - key, grid.value - modulo(key, grid));
        const int each = table->column_stride == bytes ? count : 1;
        for (int i = 0; i < count; i += each)
            memcpy(entries + (ptrdiff_t)(key - keys.begin + i) * bytes,
                   run + i * table->column_stride, (size_t)each * bytes);
    }
    load_row(to, &(view){.column_stride = bytes, .dtype = table->dtype}, entries, length_of(keys),
             1);
}

/* The rows of a bias or a boolean mask run along the keys, so they are transposed. */
static void apply_bias_or_mask(const panel *n, int lane, matrix tile, range keys, const view *v) {
    _Alignas(vec) float floats[LANES * KV_BLOCK];
    const matrix packed = {floats, KV_BLOCK};
    const int rows = min_int(LANES, n->rows - lane), count = length_of(keys);
    const bool is_mask = v->dtype == AK_BOOL;
    for (int row = 0; row < rows; row++)
        if (!is_mask && n->p->bias_grid.value)
            gather_from_grid(n, lane + row, keys, row_of(packed, row));
        else
            load_row(row_of(packed, row), v, pair_at(n, v, lane + row, keys.begin), count, 1);
    for (int key = 0; key < count; key += LANES) {
        vec terms[LANES];
        load_columns(terms, packed, rows, key);
        for (int i = 0; i < min_int(LANES, count - key); i++) {
            float *at = row_of(tile, key + i) + lane;
            vec_store(at, is_mask ? vec_select(terms[i] < 0, terms[i], vec_load(at))
                                  : vec_load(at) + terms[i]);
        }
    }
}

static void apply_prepared_mask(const panel *n, int lane, matrix tile, range keys) {
    uvec halves[2];
    for (int i = 0; i < LANES; i++) {
        const uint64_t bits = prepared_bits(n, lane + i, keys.begin) >> keys.begin % CELL;
        halves[0][i] = (uint32_t)bits;
        halves[1][i] = (uint32_t)(bits >> 32);
    }
    for (int key = 0; key < length_of(keys); key++) {
        const ivec hidden = (halves[key / 32] & 1U << key % 32) == 0;
        float *at = row_of(tile, key) + lane;
        vec_store(at, vec_select(hidden, vec_of(-INFINITY), vec_load(at)));
    }
}

static void apply_alibi(const panel *n, int lane, matrix tile, range keys) {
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

/* The causal and sliding-window mask. Keys that every row sees are skipped. */
static void apply_band_mask(const panel *n, int lane, matrix tile, range keys) {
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

/* A decode step's tree or attention chunks, and with them the band. */
static void apply_step_mask(const panel *n, int lane, matrix tile, range keys) {
    if (n->seen_by_all.begin <= keys.begin && keys.end <= n->seen_by_all.end) return;
    for (int i = lane; i < lane + LANES; i++) {
        const range seen = keys_seen_in_step(n->step, n->s, n->query[i]);
        const uint64_t hidden = hidden_drafts(n->step, n->s, n->query[i]);
        for (int key = keys.begin; key < keys.end; key++)
            if (!contains(seen, key) || is_draft_hidden(hidden, key - n->s->diagonal))
                row_of(tile, key - keys.begin)[i] = -INFINITY;
    }
}

/* `cap_slopes`, if given, receives the softcap's derivative. */
static void apply_score_mods(const panel *n, const kv_span *span, matrix tile,
                             const matrix *cap_slopes) {
    const attention_problem *p = n->p;
    for (int lane = 0; lane < n->lanes; lane += LANES) {
        if (p->softcap != 0) apply_softcap(n, lane, tile, span->count, cap_slopes);
        if (has(&p->bias)) apply_bias_or_mask(n, lane, tile, span->keys, &p->bias);
        if (has(&p->alibi)) apply_alibi(n, lane, tile, span->keys);
        if (span->masked && has(&p->mask)) apply_bias_or_mask(n, lane, tile, span->keys, &p->mask);
        if (span->masked && has_prepared_mask(p)) apply_prepared_mask(n, lane, tile, span->keys);
        if (n->step)
            apply_step_mask(n, lane, tile, span->keys);
        else
            apply_band_mask(n, lane, tile, span->keys);
    }
}
