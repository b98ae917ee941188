// The block iterator under a prepared mask, for the threads that load a Hopper kernel's blocks.
//
// A tile is a stripe. The walk visits the stripe's live cells, first those that need masking and
// then the others, so that the consumers need only two counts to choose their loop. It goes in
// units of SPAN neighbouring cells.
#pragma once

#include "core/sequence.h"
#include "cuda/ptx/common.cuh"

struct CellWalk {
    const stripe_word *words;
    range live, whole;   // the cells that masking by position leaves so
    int masked, visited; // units
};

DEVICE uint32_t cells_within(range cells, int word) {
    return shifted_ones(cells.begin - WORD_CELLS * word) &
           ~shifted_ones(cells.end - WORD_CELLS * word);
}

// A bit at the first cell of each unit.
struct Units {
    uint32_t live, whole;
};

template <int SPAN> DEVICE Units units_in_word(const CellWalk *walk, int word) {
    static_assert(SPAN <= 2);
    const uint2 bits = *(const uint2 *)&walk->words[word].live;
    const uint32_t live = bits.x & cells_within(walk->live, word);
    const uint32_t whole = bits.y & live & cells_within(walk->whole, word);
    if (SPAN == 1) return {live, whole};
    return {(live | live >> 1) & 0x55555555, whole & whole >> 1 & 0x55555555};
}

// For the tile that holds row `resident` along `axis`. By position alone it would visit the rows
// `seen`, and need no masking in `unmasked`.
template <int SPAN>
DEVICE void start_walk(CellWalk *walk, const prepared_mask *m, int plane, int axis,
                       unsigned resident, range seen, range unmasked) {
    const int first = (unsigned)seen.begin / (SPAN * CELL) * SPAN;
    walk->masked = walk->visited = 0;
    if (is_empty(seen)) return; // as an unsound mask's tiles are
    const stripe *own = stripe_at(m, plane, axis, resident / STRIPE);
    walk->words = words_at(m, plane, axis, resident / STRIPE);
    walk->live = intersection({own->begin & -SPAN, own->end}, {first, (seen.end + CELL - 1) >> 6});
    walk->whole = {(unmasked.begin + CELL - 1) >> 6, unmasked.end >> 6};
    compiler_barrier();
    int live = 0, whole = 0;
    NO_UNROLL
    for (int word = walk->live.begin >> 5; WORD_CELLS * word < walk->live.end; word++) {
        const Units units = units_in_word<SPAN>(walk, word);
        live += count_bits(units.live);
        whole += count_bits(units.whole);
    }
    walk->masked = live - whole;
    walk->visited = live;
}

template <int SPAN> DEVICE bool is_masked_by_position(const CellWalk *walk, int cell) {
    return cell < walk->whole.begin || cell + SPAN > walk->whole.end;
}

// A thread's place in a walk. It starts as zeros.
struct WalkCursor {
    int word;
    uint32_t left; // the word's units of the current kind that are still to come
};

// The first cell of unit n. A thread asks for every unit, in order.
template <int SPAN> DEVICE int next_unit(const CellWalk *walk, WalkCursor *at, int n) {
    if (!at->left) {
        if (n == 0 || n == walk->masked) at->word = (walk->live.begin >> 5) - 1;
        NO_UNROLL
        do {
            const Units units = units_in_word<SPAN>(walk, ++at->word);
            at->left = n < walk->masked ? units.live & ~units.whole : units.whole;
        } while (!at->left);
    }
    const int cell = WORD_CELLS * at->word + lowest_bit(at->left);
    at->left &= at->left - 1;
    return cell;
}

// ---- A walk by halves: each half of the stripe visits only its own live cells ----

DEVICE uint32_t half_in_word(const CellWalk *walk, int half, int word) {
    return walk->words[word].halves[half] & cells_within(walk->live, word);
}

// The live cells of the half that has more.
DEVICE int count_by_halves(const CellWalk *walk) {
    int first = 0, second = 0;
    NO_UNROLL
    for (int word = walk->live.begin >> 5; WORD_CELLS * word < walk->live.end; word++) {
        first += count_bits(half_in_word(walk, 0, word));
        second += count_bits(half_in_word(walk, 1, word));
    }
    return max_int(first, second);
}

// A half's first live cell from `cell` on. It is live.end or more if there is none.
DEVICE int next_in_half(const CellWalk *walk, int half, int cell) {
    NO_UNROLL
    for (; cell < walk->live.end; cell = (cell | WORD_CELLS - 1) + 1)
        if (const uint32_t later = walk->words[cell >> 5].halves[half] >> (cell & 31))
            return cell + lowest_bit(later);
    return cell;
}
