/* A task's walk over its keys, a block at a time:
 *
 *     for (start_sweep(&walk, ...); next_block(&walk);) ...
 */
#pragma once

#include "core/sequence.h"
#include "cpu/prefetch.h"
#include "cpu/rows.h"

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
    bool reused; /* several panels read each block */

    range block;
    bool first, last;
    bool staged; /* k and v hold the block's rows */
    matrix k, v;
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
INLINE void start_sweep(sweep *walk, const sequence *s, int kv_head, range keys, bool reused) {
    if (is_empty(keys)) keys = (range){0, 0};
    walk->s = s;
    walk->kv_head = kv_head;
    walk->end = keys.end;
    walk->reused = reused;
    walk->block = (range){keys.begin, keys.begin};
    walk->last = false;
}

/* In a tensor shaped like k. */
INLINE char *key_row(const sweep *walk, const view *v, int key) {
    return view_at(v, walk->s->sample, walk->kv_head, walk->s->k_start + key, 0);
}

static void wish_for_keys(const sweep *walk, const view *v, range keys, int width) {
    wish_for(walk->wishes, v, key_row(walk, v, keys.begin), length_of(keys), width);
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

/* Left until a panel needs the block, since a mask may hide all of it. */
static void stage_block(sweep *walk) {
    if (walk->staged) return;
    const attention_problem *p = walk->p;
    const int key = walk->block.begin, count = length_of(walk->block);
    walk->k = stage_rows(walk->spare_k, &p->k, key_row(walk, &p->k, key), count, p->head_size,
                         walk->reused);
    walk->v = stage_rows(walk->spare_v, &p->v, key_row(walk, &p->v, key), count, p->v_head_size,
                         walk->reused);
    walk->staged = true;
}
