/* What changes the weights after the softmax: dropout and the upper triangle. The forward, the
 * backward and the few-query kernel all go through apply_weight_mods. */
#pragma once

#include "core/dropout.h"
#include "core/score.h"
#include "cpu/attention/panel.h"
#include "cpu/attention/span.h"

/* Finds the factor that dropout multiplies each weight by. */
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

/* Zeroes what lies outside the upper triangle. */
static void apply_triangle(const panel *n, matrix tile, range keys) {
    const int end = min_int(keys.end, first_kept_key(n->s, n->query[n->rows - 1]));
    for (int lane = 0; lane < n->lanes; lane += LANES) {
        const ivec first = (ivec)vec_load(n->query + lane) + first_kept_key(n->s, 0);
        for (int key = keys.begin; key < end; key++) {
            float *at = row_of(tile, key - keys.begin) + lane;
            vec_store(at, vec_select(first > key, vec_of(0), vec_load(at)));
        }
    }
}

static void multiply_elements(const panel *n, matrix tile, matrix factors, int count) {
    for (int lane = 0; lane < n->lanes; lane += LANES) {
        for (int key = 0; key < count; key++) {
            float *at = row_of(tile, key) + lane;
            vec_store(at, vec_load(at) * vec_load(row_of(factors, key) + lane));
        }
    }
}

/* Each mod multiplies a weight by a factor, so the backward applies the same to the weights'
 * gradients. With dropout, `dropout` holds the factors from draw_dropout. */
INLINE void apply_weight_mods(const panel *n, const kv_span *span, matrix tile,
                              const matrix *dropout) {
    if (n->p->dropout_seed) multiply_elements(n, tile, *dropout, span->count);
    if (n->p->upper_triangle) apply_triangle(n, tile, span->keys);
}
