/* One kind of tensor map for every layout, dense or varlen.
 *
 * TMA clips only at the end of an axis, yet a tile must stop at the end of its own sequence: the
 * next one's rows may be NaN, and are not ours to write. So a map declares MAP_ROWS rows, and its
 * two outer axes, with strides of 2^4 and 2^34 bytes, shift them to any address modulo 2^64. Each
 * access shifts the last declared row onto the last row that it may touch. */
#pragma once

#include "core/sequence.h"

#define MAP_ROWS (1 << 30)
#define MAP_FINE_BITS 4
#define MAP_COARSE_BITS 34
#define SLAB_COLUMNS 64 /* a box is as wide as the 128-byte swizzle */
#define SLAB_ROW_BYTES 128

/* The coordinates of a run of rows' first. */
typedef struct {
    int row, fine, coarse;
} row_run;

CONSTEXPR int slabs_for(int columns) { return (columns + SLAB_COLUMNS - 1) / SLAB_COLUMNS; }

/* A tensor of one row has no stride, but a map needs one. */
INLINE uint64_t map_row_stride(const view *v) {
    return v->row_stride ? (uint64_t)v->row_stride : SLAB_ROW_BYTES;
}

INLINE row_run shifted_run(int row, uint64_t shift) {
    const row_run run = {row, (int)(shift >> MAP_FINE_BITS) & (MAP_ROWS - 1),
                         (int)(shift >> MAP_COARSE_BITS)};
    return run;
}

/* Rows [first, first + count). Those after them load as zeros, and are not stored. */
INLINE row_run rows_from(const view *v, int sample, int head, int first, int count) {
    const uint64_t shift = (uint64_t)(sample * v->sample_stride + head * v->head_stride) +
                           (uint64_t)(int64_t)(first + count - MAP_ROWS) * map_row_stride(v);
    return shifted_run(MAP_ROWS - count, shift);
}

INLINE row_run shifted_by(row_run run, uint64_t bytes) {
    const uint64_t shift = (uint64_t)run.coarse << MAP_COARSE_BITS | (uint64_t)run.fine
                                                                         << MAP_FINE_BITS;
    return shifted_run(run.row, shift + bytes);
}

/* The same rows of a later head. */
INLINE row_run heads_on(row_run run, const view *v, unsigned heads) {
    return shifted_by(run, heads * (uint64_t)v->head_stride);
}

INLINE row_run query_run(const view *v, const sequence *s, int head, range queries) {
    return rows_from(v, s->sample, head, s->q_start + queries.begin, queries.end - queries.begin);
}

INLINE row_run key_run(const view *v, const sequence *s, int head, range keys) {
    return rows_from(v, s->sample, head, s->k_start + keys.begin, keys.end - keys.begin);
}
