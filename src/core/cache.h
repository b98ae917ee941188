/* Where a key is in a cache. Its position gives a slot, and the slot a row of a page. Pages are the
 * sample axis of k and v. */
#pragma once

#include "core/sequence.h"

#define VECTOR_BYTES 16 /* what GPU kernels load at once, and what a chunked K is cut into */

typedef struct {
    int page; /* -1 if the table's entry is out of range */
    int row;
} key_place;

INLINE bool is_mapped(const key_map *m) { return m->table.data || m->ring.value; }
INLINE bool has_page_ends(const key_map *m) { return m->page_size.value || m->ring.value; }

INLINE int64_t table_entry(const key_map *m, int sample, int entry) {
    integers column = m->table;
    column.data += entry * m->entry_stride;
    return integer_at(&column, sample);
}

INLINE key_place place_key(const key_map *m, int sample, int key) {
    const int slot = modulo(key, m->ring), entry = quotient(slot, m->page_size);
    key_place at = {sample, slot - entry * m->page_size.value};
    if (!m->table.data) return at;
    const int64_t page = table_entry(m, sample, entry);
    at.page = (uint64_t)page < (uint64_t)m->pages ? (int)page : -1;
    return at;
}

/* The slots of a page, if positions ever leave it. */
INLINE int run_length(const key_map *m) {
    return m->page_size.value ? m->page_size.value : m->ring.value ? m->ring.value : AK_MAX_LENGTH;
}

INLINE bool pages_are_valid(const key_map *m, int sample, range keys) {
    if (!m->table.data || is_empty(keys)) return true;
    const int run = run_length(m), last = (keys.end - 1) / run;
    bool valid = true;
    for (int page = keys.begin / run; page <= last; page++)
        valid &= place_key(m, sample, page * run).page >= 0;
    return valid;
}

/* The bytes from a row's start to a column. `chunk_stride` is as in key_map. */
INLINE int64_t column_offset(const view *v, int64_t chunk_stride, int column) {
    if (!chunk_stride) return column * v->column_stride;
    const int shift = v->dtype == AK_F32 ? 2 : 3, chunk = column >> shift;
    return chunk * chunk_stride + (column - (chunk << shift)) * v->column_stride;
}
