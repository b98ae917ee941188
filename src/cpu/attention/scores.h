/* From a panel's queries to its scores and weights, for one span of keys. */
#pragma once

#include "cpu/attention/score_mods.h"
#include "cpu/attention/weight_mods.h"
#include "cpu/lib/softmax.h"

/* S = scale * K Q^T. The scale comes after the product: scaling q first would round it, and then
 * huge scores that are equal could come out far apart, depending on the order of their sums. */
INLINE void multiply_qk(const panel *n, const kv_span *span, const operand *q, matrix tile) {
    if (has(&n->p->bias)) prefetch_columns(n, &n->p->bias, 0, span->keys.begin, span->count);
    multiply_keys(n, tile, span->k, span->count, q, &n->p->scale);
}

/* The mods take a KV block at a time. This is the one from `skipped` keys into the span. */
INLINE kv_span block_of_span(const kv_span *span, int skipped) {
    kv_span block = *span;
    block.count = min_int(span->count - skipped, KV_BLOCK);
    block.keys = (range){span->keys.begin + skipped, span->keys.begin + skipped + block.count};
    return block;
}

/* All that a forward kernel does between its two products. Turns a tile of scaled products into
 * weights, and finds the factors that rescale each row's output so far. `dropout` is a scratch
 * tile. */
INLINE void products_to_weights(const panel *n, const kv_span *span, matrix tile,
                                const matrix *dropout, softmax_state *states,
                                float rescale[PANEL]) {
    for (int key = 0; key < span->count; key += KV_BLOCK) {
        const kv_span block = block_of_span(span, key);
        apply_score_mods(n, &block, rows_from(tile, key), NULL);
    }
    for (int lane = 0; lane < n->lanes; lane += LANES)
        vec_store(rescale + lane,
                  online_softmax(&states[lane / LANES], lanes_from(tile, lane), span->count));
    for (int key = 0; key < span->count; key += KV_BLOCK) {
        const kv_span block = block_of_span(span, key);
        if (n->p->dropout_seed) draw_dropout(n, block.keys, *dropout);
        apply_weight_mods(n, &block, rows_from(tile, key), dropout);
    }
}
