// Reads a warp's part of a mask or a bias, which have an element for each pair of a query and a
// key. Each reader calls use(i, element) for a thread's scores. Pairs past the sequence's end get
// 0, or from fragments anything.
#pragma once

#include "core/score.h"
#include "cuda/lib/bias_fragment.h"
#include "cuda/lib/fragment.cuh"

// For any layout.
template <int COUNT, bool TRANSPOSED, typename Element, typename Use>
DEVICE void for_each_pair(FragmentCoord at, const view *pairs, Use use) {
    enum { PIECE = COUNT % 16 ? 8 : 16 }; // requested before any is used
    const char *first = view_at(pairs, at.seq->sample, at.head, at.query, at.key);
    const int queries = at.seq->q_length - at.query, keys = at.seq->k_length - at.key;
    UNROLL
    for (int begin = 0; begin < COUNT; begin += PIECE) {
        uint32_t bits[PIECE];
        UNROLL
        for (int i = 0; i < PIECE; i++) {
            const int query = query_of<TRANSPOSED>(begin + i), key = key_of<TRANSPOSED>(begin + i);
            bits[i] = load_if<sizeof(Element)>(first + query * pairs->row_stride +
                                                   key * pairs->column_stride,
                                               query < queries && key < keys);
        }
        UNROLL
        for (int i = 0; i < PIECE; i++) use(begin + i, bits[i]);
    }
}

// Quicker, for elements of one or two bytes in rows that can be read two at a time. Returns false
// for any other layout.
template <int COUNT, bool TRANSPOSED, typename Element, typename Use>
DEVICE bool for_each_two(FragmentCoord thread, const view *pairs, Use use) {
    enum { BYTES = sizeof(Element) };
    const FragmentCoord warp = warp_coord<TRANSPOSED>(thread);
    const FragmentCoord at = fragment_coord(warp.p, warp.seq, warp.head, warp.query, warp.key);
    const char *first = view_at(pairs, at.seq->sample, at.head, at.query, at.key);
    const int queries = at.seq->q_length - at.query, keys = at.seq->k_length - at.key;
    const bool aligned = ((uintptr_t)first | pairs->row_stride | BYTES * keys) % (2 * BYTES) == 0;
    if (!uniform(pairs->column_stride == BYTES && aligned)) return false;

    uint32_t twos[COUNT / 2];
    UNROLL
    for (int i = 0; i < COUNT; i += 2) {
        const int query = query_of<TRANSPOSED>(i), key = key_of<TRANSPOSED>(i);
        twos[i / 2] = load_if<2 * BYTES>(first + query * pairs->row_stride + BYTES * key,
                                         query < queries && key < keys);
    }
    __syncwarp();
    UNROLL
    for (int i = 0; i < COUNT; i += 2) {
        uint32_t two = twos[i / 2];
        if (TRANSPOSED) two = transposed_8x8(BYTES == 1 ? __byte_perm(two, 0, 0x4140) : two);
        use(i, (Element)two);
        use(i + 1, (Element)(two >> (TRANSPOSED ? 16 : 8 * BYTES)));
    }
    return true;
}

template <int COUNT, bool TRANSPOSED, typename Element, typename Use>
DEVICE void read_pairs(FragmentCoord at, const view *pairs, Use use) {
    if (!for_each_two<COUNT, TRANSPOSED, Element>(at, pairs, use))
        for_each_pair<COUNT, TRANSPOSED, Element>(at, pairs, use);
}

// For a table by distance in a grid, of either dtype. It calls `use` with floats.
template <int COUNT, bool TRANSPOSED, typename Use>
DEVICE void for_each_in_grid(FragmentCoord at, Use use) {
    enum { PIECE = 8 };
    const view *table = &at.p->bias;
    const bool wide = math_dtype(MATH) == AK_F32 || table->dtype == AK_F32;
    const char *centre = view_at(table, at.seq->sample, at.head, 0, 0);
    UNROLL
    for (int begin = 0; begin < COUNT; begin += PIECE) {
        uint32_t bits[PIECE];
        UNROLL
        for (int i = 0; i < PIECE; i++) {
            const int query = at.query + query_of<TRANSPOSED>(begin + i);
            const int key = at.key + key_of<TRANSPOSED>(begin + i);
            const int distance = place_of(key, at.p->bias_grid) - place_of(query, at.p->bias_grid);
            const char *entry = centre + distance * table->column_stride;
            const bool exists = query < at.seq->q_length && key < at.seq->k_length;
            bits[i] = load_if<4>(entry, exists && wide) | load_if<2>(entry, exists && !wide);
        }
        UNROLL
        for (int i = 0; i < PIECE; i++) {
            const uint16_t half = bits[i];
            use(begin + i, wide ? __uint_as_float(bits[i]) : load_float(&half, math_dtype(MATH)));
        }
    }
}

// Quickest, for a bias that was copied into fragments. It is only if every warp starts at a
// multiple of 16 queries and keys.
template <int COUNT, bool TRANSPOSED>
DEVICE void load_fragments(FragmentCoord thread, uint32_t *twos) {
    const FragmentCoord at = warp_coord<TRANSPOSED>(thread);
    const view *fragments = &at.p->bias_fragments;
    const char *row =
        view_at(fragments, at.seq->sample, at.head, (unsigned)at.query / WARP_ROWS, 0);
    const char *first =
        (const char *)((const bias_fragment *)row)[(unsigned)at.key / WARP_ROWS].lanes[lane_id()];
    const int64_t step = TRANSPOSED ? fragments->row_stride : sizeof(bias_fragment);
    const int queries = at.seq->q_length - at.query, keys = at.seq->k_length - at.key;
    const int columns = (TRANSPOSED ? keys : queries) <= 0 ? 0 : TRANSPOSED ? queries : keys;
    UNROLL
    for (int i = 0; i < COUNT / 8; i++)
        load_vector_if(twos + 4 * i, first + i * step, WARP_ROWS * i < columns);
}

// A forward keeps this through a tile: the thread's part of its row's first fragment.
DEVICE const uint32_t *first_fragment(FragmentCoord thread) {
    const FragmentCoord at = warp_coord<false>(thread);
    const unsigned row = max_int(min_int(at.query, at.seq->q_length - 1), 0);
    const char *first = view_at(&at.p->bias_fragments, at.seq->sample, at.head, row / WARP_ROWS, 0);
    return (const uint32_t *)((const bias_fragment *)first)->lanes[lane_id()];
}

// With that, a block takes nothing but its loads. Past the last key they give anything.
template <int COUNT>
DEVICE void load_fragments(const uint32_t *first, unsigned key, uint32_t *twos) {
    static_assert(2 * COUNT / 8 <= SPARE_FRAGMENTS);
    const bias_fragment *own = (const bias_fragment *)first + key / WARP_ROWS;
    UNROLL
    for (int i = 0; i < COUNT / 8; i++) load_vector(twos + 4 * i, own + i);
}

template <int COUNT, bool TRANSPOSED, typename Use>
DEVICE void for_each_in_fragments(const uint32_t *twos, Use use) {
    __syncwarp();
    UNROLL
    for (int i = 0; i < COUNT / 2; i++) {
        // A fragment is transposed quarter by quarter, and two of its quarters trade places.
        const uint32_t two =
            TRANSPOSED ? transposed_8x8(twos[i / 4 * 4 + i % 2 * 2 + i / 2 % 2]) : twos[i];
        use(2 * i, (uint16_t)two);
        use(2 * i + 1, (uint16_t)(two >> 16));
    }
}

template <int COUNT, bool TRANSPOSED, typename Use>
DEVICE void for_each_fragment(FragmentCoord thread, Use use) {
    uint32_t twos[COUNT / 2];
    load_fragments<COUNT, TRANSPOSED>(thread, twos);
    for_each_in_fragments<COUNT, TRANSPOSED>(twos, use);
}

// Brings the bias of the block that is `ahead` columns on to the L2. Fragments gain nothing by it.
template <int COUNT, bool TRANSPOSED = false>
DEVICE void prefetch_bias(FragmentCoord thread, int ahead) {
    if (SCORE_MODS != ALL_MODS || !has(&thread.p->bias) || has(&thread.p->bias_fragments)) return;
    const FragmentCoord at = warp_coord<TRANSPOSED>(thread);
    UNROLL
    for (int i = 0; i < (TRANSPOSED ? 2 * COUNT : 32); i += 32) {
        const int query = at.query + (TRANSPOSED ? ahead + i + lane_id() : lane_id() / 2);
        const int key = at.key + (TRANSPOSED ? 0 : ahead + lane_id() % 2 * COUNT);
        if ((unsigned)query < at.seq->q_length && key < at.seq->keys.end)
            prefetch_to_l2(view_at(&at.p->bias, at.seq->sample, at.head, query, key));
    }
}

DEVICE bool has_holes(FragmentCoord at) {
    const integers *holes = &at.p->mask_holes;
    return has(&at.p->mask) &&
           load_if<4>(holes->data + at.seq->sample * holes->stride, holes->data != nullptr, 1);
}

// A padding mask is the same for every query, so the lanes read a key each. It mostly hides none.
template <int COUNT, bool TRANSPOSED> DEVICE void apply_padding_mask(FragmentCoord at, float *s) {
    enum { KEYS = TRANSPOSED ? WARP_ROWS : 2 * COUNT, WORDS = (KEYS + 31) / 32 };
    const view *mask = &at.p->mask;
    const int first = warp_coord<TRANSPOSED>(at).key, key = first + lane_id();
    const int keys = min_int(first + KEYS, at.seq->keys.end) - key;
    const char *own = view_at(mask, at.seq->sample, at.head, 0, key);
    uint32_t hidden[WORDS], any = 0;
    UNROLL
    for (int i = 0; i < WORDS; i++)
        hidden[i] = load_if<1>(own + 32 * i * mask->column_stride, 32 * i < keys);
    UNROLL
    for (int i = 0; i < WORDS; i++)
        any |= hidden[i] = __ballot_sync(ALL_LANES, !hidden[i] && 32 * i < keys);
    if (!any) return;
    UNROLL
    for (int i = 0; i < COUNT; i++) {
        const int later = key_of<TRANSPOSED>(i);
        if (hidden[later / 32] >> (at.key - first) & 1U << later % 32) s[i] = -INFINITY;
    }
}
