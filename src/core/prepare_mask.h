/* The rules that build a prepared mask (mask.h), in three steps: the cells and their patterns from
 * a source, the stripes' bitmaps from the cells, and the stripes' order from the bitmaps. */
#pragma once

#include "core/divisor.h"
#include "core/mask.h"
#include "core/view.h"

typedef struct {
    prepared_mask mask; /* has only a shape if the call only counts */

    /* Numbers the partial cells as they are found. NULL if each cell has a pattern of its own. */
    uint64_t *counter;

    /* One source is present. */
    view pairs;
    view key_begin, key_end; /* a column for each interval */
    int intervals;
    view blocks, partial_blocks; /* the latter has a sample for each block */
    divisor block_size[2];
    int partial_count;
} mask_problem;

typedef struct {
    int sample, head;
    int query, key; /* the first */
} cell_place;

INLINE cell_place place_of_cell(mask_shape shape, unsigned index) {
    const unsigned rows = (unsigned)cell_count(shape, BY_QUERY);
    const unsigned columns = (unsigned)cell_count(shape, BY_KEY), heads = (unsigned)shape.heads;
    const unsigned row = index / columns, plane = row / rows;
    const cell_place at = {(int)(plane / heads), (int)(plane % heads), (int)(row % rows * CELL),
                           (int)(index % columns * CELL)};
    return at;
}

/* The queries or the keys of a cell that exist. */
INLINE int cell_extent(mask_shape shape, cell_place at, int axis) {
    return min_int(shape.length[axis] - (axis == BY_QUERY ? at.query : at.key), CELL);
}

/* ---- Reading a source ---- */

/* A bit for each byte that is not 0. */
INLINE uint64_t pack_eight_bools(uint64_t bytes) {
    const uint64_t low = 0x7f7f7f7f7f7f7f7f, tops = (((bytes & low) + low) | bytes) & ~low;
    return tops * 0x0002040810204081 >> 56;
}

INLINE uint64_t pack_sixteen_bools(uint64_t first, uint64_t second) {
    return pack_eight_bools(first) | pack_eight_bools(second) << 8;
}

#ifdef __CUDACC__
#define BOOL_RUN_ALIGNMENT 16 /* a GPU has no unaligned loads */
#else
#define BOOL_RUN_ALIGNMENT 1
#endif

/* Up to 64. */
INLINE uint64_t pack_bools(const char *at, int64_t stride, int count) {
    uint64_t bits = 0;
    int i = 0;
    for (; stride == 1 && (uintptr_t)at % BOOL_RUN_ALIGNMENT == 0 && i + 16 <= count; i += 16) {
        uint64_t run[2];
        memcpy(run, __builtin_assume_aligned(at + i, BOOL_RUN_ALIGNMENT), sizeof run);
        bits |= pack_sixteen_bools(run[0], run[1]) << i;
    }
    for (; i < count; i++) bits |= (uint64_t)(at[i * stride] != 0) << i;
    return bits;
}

INLINE int64_t view_integer(const view *v, cell_place at, int row, int column) {
    const char *element = view_at(v, at.sample, at.head, row, column);
    return v->dtype == AK_I64   ? *(const int64_t *)element
           : v->dtype == AK_I32 ? *(const int32_t *)element
                                : -(*element != 0);
}

/* What `blocks` holds, beside the numbers of partial blocks. */
enum { WHOLE_BLOCK = -1, HIDDEN_BLOCK };

INLINE uint64_t interval_bits(const mask_problem *m, cell_place at, int count) {
    uint64_t bits = 0;
    for (int i = 0; i < m->intervals; i++) {
        const int begin =
            clamp_int(view_integer(&m->key_begin, at, at.query, i), at.key, at.key + count);
        const int end =
            clamp_int(view_integer(&m->key_end, at, at.query, i), at.key, at.key + count);
        bits |= bits_between(begin - at.key, end - at.key);
    }
    return bits;
}

INLINE uint64_t block_bits(const mask_problem *m, cell_place at, int count, bool *bad_block) {
    const int row = quotient(at.query, m->block_size[BY_QUERY]);
    uint64_t bits = 0;
    for (int done = 0, keys; done < count; done += keys) {
        const int key = modulo(at.key + done, m->block_size[BY_KEY]);
        const int64_t block =
            view_integer(&m->blocks, at, row, quotient(at.key + done, m->block_size[BY_KEY]));
        keys = min_int(count - done, m->block_size[BY_KEY].value - key);
        if (block < WHOLE_BLOCK || block > m->partial_count) {
            *bad_block = true;
        } else if (block == WHOLE_BLOCK) {
            bits |= bits_below(keys) << done;
        } else if (block != HIDDEN_BLOCK) {
            const view *pairs = &m->partial_blocks;
            const int query = modulo(at.query, m->block_size[BY_QUERY]);
            bits |= pack_bools(view_at(pairs, (int)block - 1, 0, query, key), pairs->column_stride,
                               keys)
                    << done;
        }
    }
    return bits;
}

/* Whether one query sees each of up to 64 keys. Pairs past the mask's edges get 0. */
INLINE uint64_t source_bits(const mask_problem *m, cell_place at, int count, bool *bad_block) {
    count = min_int(count, m->mask.shape.length[BY_KEY] - at.key);
    if (at.query >= m->mask.shape.length[BY_QUERY] || count <= 0) return 0;
    if (has(&m->pairs))
        return pack_bools(view_at(&m->pairs, at.sample, at.head, at.query, at.key),
                          m->pairs.column_stride, count);
    return has(&m->blocks) ? block_bits(m, at, count, bad_block) : interval_bits(m, at, count);
}

/* ---- Cells ---- */

/* A cell within one hidden or whole block needs no look at its pairs. Any other might be partial.
 */
INLINE uint32_t cell_at_a_glance(const mask_problem *m, cell_place at) {
    if (!has(&m->blocks)) return FIRST_PARTIAL_CELL;
    const divisor down = m->block_size[BY_QUERY], across = m->block_size[BY_KEY];
    if (modulo(at.query, down) + cell_extent(m->mask.shape, at, BY_QUERY) > down.value ||
        modulo(at.key, across) + cell_extent(m->mask.shape, at, BY_KEY) > across.value)
        return FIRST_PARTIAL_CELL;
    const int64_t block =
        view_integer(&m->blocks, at, quotient(at.query, down), quotient(at.key, across));
    return block == HIDDEN_BLOCK  ? HIDDEN_CELL
           : block == WHOLE_BLOCK ? WHOLE_CELL
                                  : FIRST_PARTIAL_CELL;
}

/* The bits that row `row` has if its cell is whole. */
INLINE uint64_t whole_row(mask_shape shape, cell_place at, int row) {
    return row < cell_extent(shape, at, BY_QUERY) ? bits_below(cell_extent(shape, at, BY_KEY)) : 0;
}

/* Under a padding mask, the cells of a column share a pattern. */
INLINE bool shares_patterns(const mask_problem *m) {
    return !m->counter && has(&m->pairs) && m->pairs.row_stride == 0;
}

/* The capacity that any values of the source fit in. */
static inline int most_partial_cells(const mask_problem *m) {
    const mask_shape shape = m->mask.shape;
    if (has(&m->pairs) && m->pairs.row_stride == 0)
        return plane_count(shape) * cell_count(shape, BY_KEY);
    const bool has_only_whole_cells = has(&m->blocks) && m->partial_count == 0 &&
                                      m->block_size[BY_QUERY].value % CELL == 0 &&
                                      m->block_size[BY_KEY].value % CELL == 0;
    return has_only_whole_cells ? 0 : all_cells(shape);
}

/* A partial cell's number if there is no counter. */
INLINE unsigned own_number(const mask_problem *m, cell_place at, unsigned index) {
    if (!shares_patterns(m)) return index;
    return (unsigned)(plane_of(&m->mask, at.sample, at.head) * cell_count(m->mask.shape, BY_KEY) +
                      at.key / CELL);
}

/* Of the cells that share a pattern, the first writes it. */
INLINE bool writes_pattern(const mask_problem *m, cell_place at, uint64_t number) {
    return number < (uint64_t)m->mask.capacity && !(shares_patterns(m) && at.query > 0);
}

/* Stores row `row` of both axes of a pattern, from its rows by query. */
INLINE void store_pattern_row(cell_pattern *to, const uint64_t *by_query, int row) {
    uint64_t by_key = 0;
    for (int i = 0; i < CELL; i++) by_key |= (by_query[i] >> row & 1) << i;
    to->rows[BY_QUERY][row] = by_query[row];
    to->rows[BY_KEY][row] = by_key;
}

/* ---- Stripes ---- */

/* The bits, 0 or 1, of one cell across from a stripe. */
INLINE stripe_word summarise_cell(const prepared_mask *m, int plane, int axis, int index,
                                  int across) {
    const uint32_t first = cell_at(m, plane, axis, 2 * index, across);
    const uint32_t second = cell_at(m, plane, axis, 2 * index + 1, across);
    const bool exists = across < cell_count(m->shape, !axis);
    const stripe_word bits = {exists && (first | second) != HIDDEN_CELL,
                              exists && first == WHOLE_CELL && second == WHOLE_CELL,
                              {exists && first != HIDDEN_CELL, exists && second != HIDDEN_CELL}};
    return bits;
}

INLINE void measure_stripe(const prepared_mask *m, int plane, int axis, int index) {
    const stripe_word *words = words_at(m, plane, axis, index);
    stripe found = {0, 0, 0, 0};
    for (int i = 0; i < word_count(m->shape, axis); i++) {
        const uint32_t live = words[i].live;
        if (!live) continue;
        if (!found.live_cells) found.begin = WORD_CELLS * i + lowest_bit(live);
        found.end = WORD_CELLS * i + highest_bit(live) + 1;
        found.live_cells += count_bits(live);
    }
    *stripe_at(m, plane, axis, index) = found;
}

/* After all of the plane's stripes are measured. They are sorted in runs, which keeps the time
 * linear. Ties go in the order that suits causality: the last queries and the first keys first. */
INLINE void rank_stripe(const prepared_mask *m, int plane, int axis, int index) {
    stripe *all = stripe_at(m, plane, axis, 0);
    enum { RUN = 1024 };
    const int own = all[index].live_cells, first = index / RUN * RUN;
    int rank = first;
    for (int i = first; i < min_int(first + RUN, stripe_count(m->shape, axis)); i++)
        rank += all[i].live_cells + (axis == BY_QUERY ? i > index : i < index) > own;
    all[rank].ranked = index;
}

/* ---- What no cell or stripe writes ---- */

INLINE void store_constant_row(const prepared_mask *m, int row) {
    for (int axis = BY_QUERY; axis <= BY_KEY; axis++) {
        m->patterns[HIDDEN_CELL].rows[axis][row] = 0;
        m->patterns[WHOLE_CELL].rows[axis][row] = ~(uint64_t)0;
    }
}

INLINE void store_header(const mask_problem *m) {
    m->mask.header->shape = m->mask.shape;
    if (!m->counter) m->mask.header->partial_cells = (uint64_t)m->mask.capacity;
}
