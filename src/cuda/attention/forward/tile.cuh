// A forward's tile, as its producer describes it to the other warps.
#pragma once

#include "cuda/attention/forward/sm90.h"
#include "cuda/attention/split_kv.cuh"
#include "cuda/attention/tile_scheduler.cuh"
#include "cuda/lib/block_iterator.cuh"

struct ForwardTile {
    sequence seq;
    int head, row;
    int first_key;
    int blocks; // 0 tells the consumers to stop
    row_run out;
    int split; // or UNSPLIT
};

// Leaves `s` only the keys of a split, and returns those that the tile visits, in at least one
// block. A cache's boxes start at multiples of their height.
DEVICE range describe_tile(const sm90_forward_params *params, const tile *found, unsigned split,
                           bool in_boxes, int block_keys, sequence *s, ForwardTile *t) {
    const attention_problem *p = &params->problem;
    const int number = take_split(&params->scheduler, s, split);
    const range queries = tile_rows(&params->scheduler, found);
    range keys = keys_to_visit(s, queries);
    if (in_boxes && has_page_ends(&p->cache)) keys.begin -= (unsigned)keys.begin % params->box_keys;
    const int blocks = max_int((keys.end - keys.begin + block_keys - 1) / block_keys, 1);
    *t = {*s,         found->head, queries.begin,
          keys.begin, blocks,      query_run(&p->out, s, found->head, queries),
          number};
    if (SCALED_SCORES && is_empty(keys)) forget_keys(&t->seq);
    return keys;
}
