/* The span of a KV block that a panel has to score: what causality, the window, the key range
 * and the mask leave of it. */
#pragma once

#include "cpu/attention/kv_loop.h"
#include "cpu/attention/panel.h"

typedef struct {
    range keys;
    int count;
    bool masked; /* the mask hides some of its pairs */
    source k, v; /* from keys.begin on; the few-query kernel reads its own */
} kv_span;

/* Where a (row, key) pair is in a mask or a bias. */
INLINE const char *pair_at(const panel *n, const view *v, int row, int key) {
    return view_at(v, n->s->sample, n->head[row], n->query[row], key);
}

/* Drops the keys at either end that the mask hides from every row. */
static void trim_to_mask(const panel *n, kv_span *span) {
    const view *mask = &n->p->mask;
    const int count = length_of(span->keys);
    uint8_t any[KV_BLOCK] = {0}, all[KV_BLOCK];
    memset(all, 0xff, sizeof all);
    for (int row = 0; row < n->rows; row++) {
        const uint8_t *keeps = (const uint8_t *)pair_at(n, mask, row, span->keys.begin);
        uint8_t gathered[KV_BLOCK];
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
    span->masked = memchr(all + begin, 0, end - begin) != NULL;
    span->keys = (range){span->keys.begin + begin, span->keys.begin + end};
}

_Static_assert(KV_BLOCK == CELL && CELL % PANEL == 0,
               "a span lies within one cell of a prepared mask");

/* Whether a row sees each key of the cell that holds `key`, by the prepared mask. */
INLINE uint64_t prepared_bits(const panel *n, int row, int key) {
    const prepared_mask *m = &n->p->prepared;
    return cell_bits(m, plane_of(m, n->s->sample, n->head[row]), BY_QUERY, (unsigned)n->query[row],
                     key / CELL);
}

/* Panels start at multiples of PANEL rows, so each lies within one cell of each of its planes. */
static bool is_hidden(const panel *n, int key) {
    const prepared_mask *m = &n->p->prepared;
    for (int row = 0; row < (m->shape.heads > 1 ? min_int(n->group, n->rows) : 1); row++)
        if (cell_at(m, plane_of(m, n->s->sample, n->head[row]), BY_QUERY, n->query[0] / CELL,
                    key / CELL) != HIDDEN_CELL)
            return false;
    return true;
}

static void trim_to_prepared_mask(const panel *n, kv_span *span) {
    const int first = span->keys.begin / CELL * CELL;
    uint64_t any = 0, all = ~(uint64_t)0;
    for (int row = is_hidden(n, first) ? n->rows : 0; row < n->rows; row++) {
        const uint64_t bits = prepared_bits(n, row, first);
        any |= bits;
        all &= bits;
    }
    any &= bits_between(span->keys.begin - first, span->keys.end - first);
    const range seen = {any ? __builtin_ctzll(any) : 0, any ? CELL - __builtin_clzll(any) : 0};
    span->masked = ~all & bits_between(seen.begin, seen.end);
    span->keys = (range){first + seen.begin, first + seen.end};
}

/* Returns false if the panel sees none of the block, which is then not packed for it. */
static bool find_span(const panel *n, kv_loop *kv, kv_span *span) {
    *span = (kv_span){.keys = intersection(kv->block, n->seen_by_any)};
    if (!is_empty(span->keys) && has(&n->p->mask)) trim_to_mask(n, span);
    if (!is_empty(span->keys) && has_prepared_mask(n->p)) trim_to_prepared_mask(n, span);
    if (is_empty(span->keys)) return false;
    pack_kv_block(kv);
    span->count = length_of(span->keys);
    span->k = source_from(kv->k, span->keys.begin - kv->block.begin);
    span->v = source_from(kv->v, span->keys.begin - kv->block.begin);
    return true;
}
