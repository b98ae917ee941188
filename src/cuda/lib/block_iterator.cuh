// The block iterator: which blocks of keys a tile of queries visits, and which of them need
// masking.
#pragma once

#include "core/score.h"
#include "cuda/ptx/common.cuh"

// The keys to visit. A tile that sees none gets an empty range at the first key in use, and still
// scores one masked block there, so that its pipeline needs no special case.
DEVICE range keys_to_visit(const sequence *s, range queries) {
    const range seen = keys_seen_by_any(s, queries.begin, queries.end);
    return is_empty(seen) ? range{s->keys.begin, s->keys.begin} : seen;
}

// A warp's or a warpgroup's place among the blocks.
struct BlockIterator {
    range unmasked; // the keys that all its queries see
    int key;        // the current block's first
};

DEVICE BlockIterator blocks_from(const sequence *s, int key, int first_query, int queries) {
    return {keys_seen_by_all(s, first_query, first_query + queries), key};
}

// The same in uniform registers.
DEVICE BlockIterator uniform(BlockIterator block) {
    return {{uniform(block.unmasked.begin), uniform(block.unmasked.end)}, uniform(block.key)};
}

// The same blocks from last to first, as an ascending loop sees them if each one's first key is
// negated. Their starts and ends trade places.
DEVICE BlockIterator negated(BlockIterator first, int blocks, int keys) {
    return {{keys - first.unmasked.end, keys - first.unmasked.begin},
            keys - blocks * keys - first.key};
}

DEVICE bool masks_start(BlockIterator block) { return block.key < block.unmasked.begin; }
DEVICE bool masks_end(BlockIterator block, int keys) {
    return block.unmasked.end < block.key + keys;
}

DEVICE bool needs_masking(BlockIterator block, int keys) {
    return masks_start(block) || masks_end(block, keys);
}

// Whether a boolean mask hides all of a block. The whole CTA must ask together.
DEVICE bool mask_hides(const attention_problem *p, const sequence *s, int head, range queries,
                       range keys) {
    if (!SCORE_MODS || !has(&p->mask)) return false;
    enum { RUN = 16 };
    const int rows = p->mask.row_stride ? queries.end - queries.begin : 1;
    const int runs = (keys.end - keys.begin + RUN - 1) / RUN;
    bool kept = false;
    for (int i = threadIdx.x; i < rows * runs && !kept; i += blockDim.x) {
        const int query = queries.begin + i / runs, key = keys.begin + i % runs * RUN;
        const char *run = view_at(&p->mask, s->sample, head, query, key);
        if (p->mask.column_stride == 1 && (uintptr_t)run % RUN == 0 && key + RUN <= keys.end) {
            const uint4 bytes = __ldg((const uint4 *)run);
            kept = bytes.x | bytes.y | bytes.z | bytes.w;
        } else {
            UNROLL
            for (int j = 0; j < RUN; j++)
                kept |= key + j < keys.end && mask_keeps(p, s, head, query, key + j);
        }
    }
    return !__syncthreads_or(kept);
}

// The first streamed row from `row` on that a prepared mask does not hide from the stripe that
// holds row `resident`. It is `end` or more if there is none.
DEVICE int next_live_row(const attention_problem *p, const sequence *s, int head, int axis,
                         unsigned resident, int row, int end) {
    const prepared_mask *m = &p->prepared;
    const stripe_word *words = words_at(m, plane_of(m, s->sample, head), axis, resident / STRIPE);
    for (; row < end; row = (row | WORD_CELLS * CELL - 1) + 1) {
        const unsigned cell = (unsigned)row / CELL;
        if (const uint32_t later = words[cell / WORD_CELLS].live >> cell % WORD_CELLS)
            return max_int(row, (cell + lowest_bit(later)) * CELL);
    }
    return row;
}

// The first block from `key` on that the mask does not hide, found before anything is loaded.
template <int BLOCK_KEYS>
DEVICE int skip_hidden_blocks(const attention_problem *p, const sequence *s, int head,
                              const range &queries, int key, const int &end) {
    if (has_prepared_mask(p)) return next_live_row(p, s, head, BY_QUERY, queries.begin, key, end);
    while (key < end && mask_hides(p, s, head, queries, {key, min_int(key + BLOCK_KEYS, end)}))
        key += BLOCK_KEYS;
    return key;
}
