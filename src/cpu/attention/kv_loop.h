/* A task's walk over its keys, a block at a time:
 *
 *     for (start_sweep(&walk, ...); next_block(&walk);) ...
 */
#pragma once

#include "cpu/attention/kv_source.h"
#include "cpu/attention/schedule.h"
#include "cpu/lib/gemm.h"

/* Blocks start at multiples of this, so a row's result does not depend on the task that has it. */
#define KEY_BLOCK 64

INLINE int length_of(range r) { return r.end - r.begin; }
INLINE bool contains(range r, int i) { return r.begin <= i && i < r.end; }

INLINE range overlap_of(range a, range b) {
    return (range){max_int(a.begin, b.begin), min_int(a.end, b.end)};
}

typedef struct {
    const attention_problem *p;
    matrix spare_k, spare_v;
    wish_list *wishes;

    const sequence *s;
    int kv_head;
    int end;
    int readers; /* the rows that read each block */

    range block;
    bool first, last;
    bool staged; /* k and v hold the block's rows */
    source k, v;
} sweep;

INLINE matrix take_block_rows(arena *from, const attention_problem *p, int width) {
    return take_rows(from, min_int(KEY_BLOCK, p->keys.max_length), width);
}

INLINE void take_sweep(sweep *walk, arena *from, const attention_problem *p) {
    walk->p = p;
    walk->spare_k = take_block_rows(from, p, p->head_size);
    walk->spare_v = take_block_rows(from, p, p->v_head_size);
    walk->wishes = take(from, sizeof(wish_list));
}

/* No keys make one empty block, so that every sweep has a first and a last. */
INLINE void start_sweep(sweep *walk, const sequence *s, int kv_head, range keys, int readers) {
    if (is_empty(keys)) keys = (range){0, 0};
    walk->s = s;
    walk->kv_head = kv_head;
    walk->end = keys.end;
    walk->readers = readers;
    walk->block = (range){keys.begin, keys.begin};
    walk->last = false;
}

/* In a tensor shaped like k. */
INLINE char *key_row(const sweep *walk, const view *v, int key) {
    return cache_row(&walk->p->cache, v, walk->s->sample, walk->kv_head, walk->s->k_start + key);
}

static void wish_for_keys(const sweep *walk, const view *v, range keys, int width) {
    const int rows = keys_in_page(&walk->p->cache, keys);
    wish_for(walk->wishes, v, key_row(walk, v, keys.begin), rows, width);
}

INLINE range block_after(const sweep *walk) {
    const int begin = walk->block.end;
    return (range){begin, min_int(walk->end, (begin / KEY_BLOCK + 1) * KEY_BLOCK)};
}

static bool next_block(sweep *walk) {
    if (walk->last) return false;
    walk->first = is_empty(walk->block);
    walk->block = block_after(walk);
    walk->last = walk->block.end == walk->end;
    walk->staged = false;
    walk->wishes->count = 0;
    if (!walk->last) {
        wish_for_keys(walk, &walk->p->v, block_after(walk), walk->p->v_head_size);
        wish_for_keys(walk, &walk->p->k, block_after(walk), walk->p->head_size);
    }
    return true;
}

/* Several panels repay a copy with a good pitch. One reads fp32 where it is, and a few rows read
 * any dtype there. */
static source stage_rows(const sweep *walk, const view *v, int64_t chunk_stride, int width,
                         matrix padding) {
    const key_map *cache = &walk->p->cache;
    range left = walk->block;
    if (is_source(v, width) && !chunk_stride && keys_in_page(cache, left) == length_of(left) &&
        (v->dtype == AK_F32 ? walk->readers <= PANEL : suits_dots(walk->readers, width)))
        return (source){key_row(walk, v, left.begin), v->row_stride, v->dtype};
    for (int rows; !is_empty(left); left.begin += rows) {
        rows = keys_in_page(cache, left);
        load_cache_rows(rows_from(padding, left.begin - walk->block.begin), v, chunk_stride,
                        key_row(walk, v, left.begin), rows, width);
    }
    return source_of(padding);
}

/* Left until a panel needs the block, since a mask may hide all of it. */
static void stage_block(sweep *walk) {
    if (walk->staged) return;
    const attention_problem *p = walk->p;
    walk->k = stage_rows(walk, &p->k, p->cache.k_chunk_stride, p->head_size, walk->spare_k);
    walk->v = stage_rows(walk, &p->v, 0, p->v_head_size, walk->spare_v);
    walk->staged = true;
}
