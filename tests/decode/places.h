/* Where a fixture's samples have their tokens and their slots. */
#pragma once

#include "decode/fixture.h"

static inline int entry(array a, int sample, int otherwise) {
    return a.data ? (int)*at(&a, sample, 0, 0, 0) : otherwise;
}

static inline array sample_of(array a, int sample) { return slice(a, SAMPLES, sample, sample + 1); }
static inline array row_of(array a, int row) { return slice(a, ROWS, row, row + 1); }

static inline void assign(array to, array from) {
    FOR_EACH(to, s, h, r, c) * at(&to, s, h, r, c) = *at(&from, s, h, r, c);
}

static inline array rows_of(array a, array offsets, int sample) {
    if (!offsets.data) return sample_of(a, sample);
    return slice(a, ROWS, entry(offsets, sample, 0), entry(offsets, sample + 1, 0));
}

static inline array key_offsets(const decode_fixture *t) {
    return t->k_offsets.data ? t->k_offsets : t->q_offsets;
}

/* A sample's part of an array that has a row for each query, or for each new key. */
static inline array queries_of(const decode_fixture *t, array a, int sample) {
    return rows_of(a, t->q_offsets, sample);
}

static inline array keys_of(const decode_fixture *t, array a, int sample) {
    return t->c.ln ? rows_of(a, key_offsets(t), sample) : slice(a, ROWS, 0, 0);
}

static inline bool is_padded(const decode_fixture *t, int sample) {
    if (t->c.include_new && entry(t->lengths, sample, 0) == PADDING) return true;
    return t->q_offsets.data && !queries_of(t, t->q, sample).shape[ROWS] &&
           !keys_of(t, t->k, sample).shape[ROWS];
}

/* A sample's keys before the first step, and the new keys of all steps. */
static inline int length_of(const decode_fixture *t, int sample) {
    return is_padded(t, sample) ? 0 : entry(t->lengths, sample, 0);
}

static inline int new_keys_of(const decode_fixture *t, int sample) {
    return is_padded(t, sample) ? 0 : keys_of(t, t->k, sample).shape[ROWS];
}

/* The positions of a step's queries. They end where its keys do. */
static inline interval query_positions(const decode_fixture *t, int sample, int step) {
    const int end = length_of(t, sample) + new_keys_of(t, sample) / t->c.steps * (step + 1);
    return (interval){end - queries_of(t, t->q, sample).shape[ROWS] / t->c.steps, end};
}

/* No query of the step sees an earlier key. */
static inline int first_seen(const decode_fixture *t, int sample, int step) {
    const decode_case *c = &t->c;
    const interval queries = query_positions(t, sample, step);
    double first = fmax(entry(t->key_begin, sample, 0), queries.end - c->slots);
    if (c->left.set) first = fmax(first, queries.begin - (double)c->left.value);
    if (c->chunk) first = fmax(first, (double)(queries.begin - queries.begin % c->chunk));
    return (int)fmin(fmax(first, 0), queries.end);
}

static inline int page_size(const decode_case *c) { return c->page_size ? c->page_size : c->slots; }

/* The slot of the whole cache that the table gives a position. */
static inline int slot_number(const decode_fixture *t, int sample, int position) {
    const int slot = position % t->c.slots, size = page_size(&t->c);
    const array *table = &t->page_table;
    return (table->data ? (int)*at(table, sample, 0, slot / size, 0) : sample) * size + slot % size;
}

static inline int counted_entries(const decode_fixture *t, int sample) {
    return t->c.counted.count ? t->c.counted.values[sample] : t->key_slots.shape[COLUMNS];
}

static inline array slot_of(array cache, int number) {
    return row_of(sample_of(cache, number / cache.shape[ROWS]), number % cache.shape[ROWS]);
}
