// The KV source: where the rows of K or V are for one head of one sequence. They are dense, or a
// page table or a ring maps each of them (core/cache.h). A mainloop asks only for keys by number.
#pragma once

#include "core/cache.h"
#include "cuda/ptx/common.cuh"
#include "cuda/tma_rows.h"

struct KvSource {
    const view *tensor;
    int columns;
    const key_map *map;
    const sequence *seq;
    int kv_head;
};

DEVICE KvSource k_source(const attention_problem *p, const sequence *seq, int kv_head) {
    return {&p->k, p->head_size, &p->cache, seq, kv_head};
}

DEVICE KvSource v_source(const attention_problem *p, const sequence *seq, int kv_head) {
    return {&p->v, p->v_head_size, &p->cache, seq, kv_head};
}

// In a mapped source. A key from `end` on has page -1, like one whose table entry is bad.
DEVICE key_place locate_key(const key_map *map, int sample, int key, int end) {
    return key < end ? place_key(map, sample, key) : key_place{-1};
}

// For TMA: up to `box_keys` keys of a mapped source, which must not cross a page's end.
DEVICE row_run box_run(KvSource from, int key, int box_keys) {
    const int count = min_int(from.seq->keys.end - key, box_keys);
    const key_place at = locate_key(from.map, from.seq->sample, key, from.seq->keys.end);
    return rows_from(from.tensor, max_int(at.page, 0), from.kv_head, at.row,
                     at.page < 0 ? 0 : count);
}
