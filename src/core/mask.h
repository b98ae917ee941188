/* A prepared mask: which queries see which keys, in a form that lets kernels skip what is hidden.
 *
 * Each sample and head that it tells apart has a plane, cut into cells of 64 x 64 pairs. A cell is
 * hidden, whole or partial, and live unless it is hidden. It holds the number of its pattern of
 * bits. Patterns 0 and 1 are all zeros and all ones, so a lookup needs no branch.
 *
 * A stripe is 128 queries, or 128 keys, with all the cells across from them. Its bitmaps say which
 * of those a tile of its rows must visit, and which of them need no masking. */
#pragma once

#include <stddef.h>

#include "core/portable.h"

/* GPU variants are compiled without the code for prepared masks, unless their job asks for it. */
#ifndef PREPARED_MASKS
#ifdef __CUDACC__
#define PREPARED_MASKS 0
#else
#define PREPARED_MASKS 1
#endif
#endif

#define CELL 64
#define STRIPE 128
#define WORD_CELLS 32

/* Whose rows a stripe or a pattern has. A pass that keeps keys resident needs the transpose. */
enum { BY_QUERY, BY_KEY };

enum { HIDDEN_CELL, WHOLE_CELL, FIRST_PARTIAL_CELL };

typedef struct {
    uint64_t rows[2][CELL]; /* bit j of rows[BY_QUERY][i] is bit i of rows[BY_KEY][j] */
} cell_pattern;

/* A bit for each of WORD_CELLS cells across. */
typedef struct __attribute__((aligned(16))) {
    uint32_t live, whole; /* for any of the stripe's rows; for all */
    uint32_t halves[2];   /* live for any of its first 64 rows; of its last */
} stripe_word;

typedef struct __attribute__((aligned(16))) {
    int begin, end; /* the cells from the first live one to the last */
    int live_cells;
    int ranked; /* in entry i of a plane's list: the stripe that has the i-th most live cells */
} stripe;

typedef struct {
    int samples, heads; /* 1 if all share a plane */
    int length[2];      /* in queries and in keys */
} mask_shape;

/* The host cannot read a GPU's mask, so kernels check this before they trust the rest. */
typedef struct __attribute__((aligned(16))) {
    mask_shape shape;
    uint64_t partial_cells; /* the patterns that it needs room for, or SPOILT_MASK */
} mask_header;

#define SPOILT_MASK ((uint64_t)1 << 62)

typedef struct {
    mask_header *header;
    stripe *stripes[2];    /* (planes, stripes) */
    stripe_word *words[2]; /* (planes, stripes, words) */
    uint32_t *cells;       /* (planes, cells of queries, cells of keys); NULL if there is no mask */
    cell_pattern *patterns; /* FIRST_PARTIAL_CELL + capacity */
    int capacity;
    mask_shape shape;
} prepared_mask;

/* ---- Sizes ---- */

/* An index that is not constant would put a GPU thread's copy of the shape in memory. */
INLINE int length_along(mask_shape shape, int axis) {
    return axis == BY_QUERY ? shape.length[BY_QUERY] : shape.length[BY_KEY];
}

INLINE int cell_count(mask_shape shape, int axis) {
    return (int)((unsigned)(length_along(shape, axis) + CELL - 1) / CELL);
}

INLINE int stripe_count(mask_shape shape, int axis) {
    return (int)((unsigned)(length_along(shape, axis) + STRIPE - 1) / STRIPE);
}

/* Of one stripe. */
INLINE int word_count(mask_shape shape, int axis) {
    return (int)((unsigned)(cell_count(shape, !axis) + WORD_CELLS - 1) / WORD_CELLS);
}

/* Each is under 2^31 in a mask that is_within_limits. */
INLINE int plane_count(mask_shape shape) { return shape.samples * shape.heads; }
INLINE int all_cells(mask_shape shape) {
    return plane_count(shape) * cell_count(shape, BY_QUERY) * cell_count(shape, BY_KEY);
}
INLINE int all_stripes(mask_shape shape, int axis) {
    return plane_count(shape) * stripe_count(shape, axis);
}
INLINE int all_words(mask_shape shape, int axis) {
    return all_stripes(shape, axis) * word_count(shape, axis);
}

#define MAX_MASK_CELLS (1 << 30)

static inline bool is_within_limits(mask_shape shape) {
    return (double)shape.samples * shape.heads * max_int(cell_count(shape, BY_QUERY), 1) *
               max_int(cell_count(shape, BY_KEY), 1) <=
           MAX_MASK_CELLS;
}

/* Divides storage, which is aligned to 16 bytes, among the parts of a mask with this shape and
 * capacity. Returns the bytes that they take. */
size_t ak_lay_out_mask(void *storage, prepared_mask *m);

/* ---- Lookups ---- */

INLINE uint64_t bits_below(int count) {
    return count >= 64 ? ~(uint64_t)0 : count <= 0 ? 0 : ((uint64_t)1 << count) - 1;
}

INLINE uint64_t bits_between(int begin, int end) { return bits_below(end) & ~bits_below(begin); }

INLINE bool is_sound(const prepared_mask *m) {
    const mask_header own = *m->header;
    return (own.shape.samples == m->shape.samples) & (own.shape.heads == m->shape.heads) &
           (own.shape.length[BY_QUERY] == m->shape.length[BY_QUERY]) &
           (own.shape.length[BY_KEY] == m->shape.length[BY_KEY]) &
           (own.partial_cells <= (uint64_t)m->capacity);
}

INLINE int plane_of(const prepared_mask *m, int sample, int head) {
    return (m->shape.samples > 1 ? sample : 0) * m->shape.heads + (m->shape.heads > 1 ? head : 0);
}

/* Past an edge it is the last cell's: what lies there is past the end of every sequence, and so
 * hidden anyway. */
INLINE int cell_index(mask_shape shape, int plane, int row, int column) {
    const int rows = cell_count(shape, BY_QUERY), columns = cell_count(shape, BY_KEY);
    return (plane * rows + min_int(row, rows - 1)) * columns + min_int(column, columns - 1);
}

/* The cell that is `own` along `axis`, and `across` along the other. */
INLINE uint32_t cell_at(const prepared_mask *m, int plane, int axis, int own, int across) {
    return m->cells[axis == BY_QUERY ? cell_index(m->shape, plane, own, across)
                                     : cell_index(m->shape, plane, across, own)];
}

/* The bits of a query or a key in one of its cells. */
INLINE const uint64_t *pattern_row(const prepared_mask *m, uint32_t cell, int axis, unsigned row) {
    return &m->patterns[cell].rows[axis][row % CELL];
}

INLINE uint64_t cell_bits(const prepared_mask *m, int plane, int axis, unsigned row, int across) {
    return *pattern_row(m, cell_at(m, plane, axis, (int)(row / CELL), across), axis, row);
}

INLINE stripe *stripe_at(const prepared_mask *m, int plane, int axis, int index) {
    return m->stripes[axis] + (plane * stripe_count(m->shape, axis) + index);
}

INLINE stripe_word *words_at(const prepared_mask *m, int plane, int axis, int index) {
    return m->words[axis] +
           (ptrdiff_t)(plane * stripe_count(m->shape, axis) + index) * word_count(m->shape, axis);
}
