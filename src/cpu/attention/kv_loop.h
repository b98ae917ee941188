/* The KV loop: steps through a task's keys and values a block at a time, packs each block when
 * it is first needed, and prefetches the next.
 *
 *     for (start_kv_loop(&kv, ...); next_kv_block(&kv);) ... */
#pragma once

#include "core/sequence.h"
#include "cpu/attention/kv_source.h"
#include "cpu/attention/schedule.h"
#include "cpu/lib/dots.h"
#include "cpu/lib/pairs.h"

/* Whether the products take bf16 dot-product instructions. Weights and their gradients are then
 * rounded to bf16, as on a GPU. An out_scale would have grad_out rounded too. */
INLINE bool uses_pairs(const attention_problem *p) {
    return BF16_DOTS && p->k.dtype == AK_BF16 && p->out_scale == 1;
}

/* Which tensor a kernel sums over the keys: V for O, and K for dQ. */
typedef enum { SUMS_NEITHER, SUMS_K, SUMS_V } summed_tensor;

typedef struct {
    const attention_problem *p;
    summed_tensor summed;
    matrix k_buffer, v_buffer;
    matrix pairs; /* of the summed rows, if uses_pairs: an even key and the next */
    prefetch_list *prefetches;
    const key_place *listed; /* optional: where each key is, in place of the cache's map */

    const sequence *s;
    int kv_head;
    int end;
    int readers; /* the rows that read each block */

    range block;
    bool first, last;
    bool closing; /* this is the last block with enough work to hide prefetches behind */
    bool packed;  /* k and v hold the block's rows */
    source k, v;
} kv_loop;

INLINE matrix take_block_rows(arena *from, const attention_problem *p, int width) {
    return take_rows(from, min_int(KV_BLOCK, p->keys.max_length), width);
}

INLINE void take_kv_loop(kv_loop *kv, arena *from, const attention_problem *p,
                         summed_tensor summed) {
    kv->p = p;
    kv->summed = summed;
    kv->k_buffer = take_block_rows(from, p, p->head_size);
    kv->v_buffer = take_block_rows(from, p, p->v_head_size);
    kv->pairs = take_rows(from, uses_pairs(p) && summed ? KV_BLOCK / 2 : 0,
                          max_int(p->head_size, p->v_head_size));
    kv->prefetches = take(from, sizeof(prefetch_list));
    kv->listed = NULL;
}

/* Without keys there is one empty block, so that every loop has a first and a last. */
INLINE void start_kv_loop(kv_loop *kv, const sequence *s, int kv_head, range keys, int readers) {
    if (is_empty(keys)) keys = (range){0, 0};
    kv->s = s;
    kv->kv_head = kv_head;
    kv->end = keys.end;
    kv->readers = readers;
    kv->block = (range){keys.begin, keys.begin};
    kv->last = false;
}

INLINE key_place place_in_loop(const kv_loop *kv, int key) {
    return kv->listed ? kv->listed[key]
                      : place_key(&kv->p->cache, kv->s->sample, kv->s->k_start + key);
}

/* How many of these keys, from the first on, are in neighbouring rows. */
INLINE int neighbouring_keys(const kv_loop *kv, range keys) {
    return kv->listed ? 1 : keys_in_page(&kv->p->cache, keys);
}

/* Where a key's row is in a tensor shaped like k. */
INLINE char *key_row(const kv_loop *kv, const view *v, int key) {
    const key_place at = place_in_loop(kv, key);
    return view_at(v, at.page, kv->kv_head, at.row, 0);
}

static void prefetch_keys(const kv_loop *kv, const view *v, range keys, int width) {
    queue_prefetch(kv->prefetches, v, key_row(kv, v, keys.begin), neighbouring_keys(kv, keys),
                   width);
}

INLINE range block_after(const kv_loop *kv) {
    const int begin = kv->block.end;
    return (range){begin, min_int(kv->end, (begin / KV_BLOCK + 1) * KV_BLOCK)};
}

static void prefetch_next_block(const kv_loop *kv) {
    const range next = block_after(kv);
    if (is_empty(next)) return;
    prefetch_keys(kv, &kv->p->v, next, kv->p->v_head_size);
    prefetch_keys(kv, &kv->p->k, next, kv->p->head_size);
}

/* A short task would spend a fifth of its time waiting for its first rows. So the task before it
 * claims it, and prefetches its first KV block. Returns whether there is one with keys. Tasks after
 * the plan's own are another kernel's. */
static bool claim_next_block(const kv_loop *kv, const schedule *plan, row_block *next) {
    const int64_t task = ak_claim_next_task();
    if (task == NO_TASK || task >= plan->tasks) return false;
    ak_find_row_block(kv->p, plan, task, next);
    const range keys = keys_of_block(kv->p, next);
    kv_loop following = *kv;
    start_kv_loop(&following, &next->s, next->kv_head, keys, next->rows);
    prefetch_next_block(&following);
    return !is_empty(keys);
}

static bool next_kv_block(kv_loop *kv) {
    if (kv->last) return false;
    kv->first = is_empty(kv->block);
    kv->block = block_after(kv);
    kv->last = kv->block.end == kv->end;
    kv->closing = kv->end - kv->block.end < KV_BLOCK / 2 &&
                  (kv->first || kv->end - kv->block.begin >= KV_BLOCK / 2);
    kv->packed = false;
    kv->prefetches->count = 0;
    prefetch_next_block(kv);
    return true;
}

/* Several panels repay a copy with a good pitch. One panel reads fp32 in place, a few rows read any
 * dtype in place, and rows of bf16 are pairs as they lie. */
static bool reads_in_place(const kv_loop *kv, const kv_tensor *t) {
    const view *v = t->rows;
    if (!is_source(v, t->width) || t->chunk_stride || t->scale ||
        neighbouring_keys(kv, kv->block) < length_of(kv->block))
        return false;
    if (uses_pairs(kv->p)) return v->row_stride % (int64_t)sizeof(float) == 0;
    return v->dtype == AK_F32 ? kv->readers <= PANEL : suits_dots(kv->readers, t->width);
}

static source pack_kv_rows(const kv_loop *kv, kv_tensor t, matrix buffer) {
    range left = kv->block;
    if (reads_in_place(kv, &t))
        return (source){key_row(kv, t.rows, left.begin), t.rows->row_stride, t.rows->dtype};
    for (int rows; !is_empty(left); left.begin += rows) {
        rows = neighbouring_keys(kv, left);
        pack_cache_rows(rows_from(buffer, left.begin - kv->block.begin), &t, kv->kv_head,
                        place_in_loop(kv, left.begin), rows);
    }
    return uses_pairs(kv->p) ? pair_columns(buffer, buffer, length_of(kv->block), t.width)
                             : source_of(buffer);
}

/* Packing waits until a panel needs the block, since a mask may hide all of it. */
static void pack_kv_block(kv_loop *kv) {
    if (kv->packed) return;
    kv->k = pack_kv_rows(kv, k_of(kv->p), kv->k_buffer);
    kv->v = pack_kv_rows(kv, v_of(kv->p), kv->v_buffer);
    if (uses_pairs(kv->p) && kv->summed)
        pair_rows(kv->pairs, kv->summed == SUMS_K ? kv->k : kv->v, length_of(kv->block),
                  kv->summed == SUMS_K ? kv->p->head_size : kv->p->v_head_size,
                  kv->block.begin % 2);
    kv->packed = true;
}

/* The packed block's summed rows from `key` on, or their pairs. */
INLINE source summed_rows(const kv_loop *kv, int key) {
    if (uses_pairs(kv->p)) return source_of(rows_from(kv->pairs, key / 2 - kv->block.begin / 2));
    return source_from(kv->summed == SUMS_K ? kv->k : kv->v, key - kv->block.begin);
}
