/* Where a sequence lives, and which keys its queries see.
 *
 * Every row of every tensor belongs to exactly one sequence. With offsets there are two more
 * sequences than samples: the rows before the first sample, and those after the last. Under a
 * length limit, the excess rows of each sample follow as one more each. These padding sequences
 * have no keys in use, so a back end that treats them like any other writes every output. */
#pragma once

#include "core/fault.h"
#include "core/problem.h"

typedef struct {
    int begin, end;
} range;

typedef struct {
    int sample;
    int q_start, q_length; /* query i is row q_start + i of q, out and lse */
    int k_start, k_length; /* key j is row k_start + j of k and v */
    range keys;            /* in use; the others must not be read */
    int diagonal;          /* the position of query 0 among the keys */
    range band;            /* query i sees i + band.begin <= j < i + band.end */
    bool padding;          /* rows of no sample, which must not be read */
    bool invalid;          /* its results are NaN; on the CPU this is an error instead */
} sequence;

INLINE bool is_varlen(const attention_problem *p) {
    return p->queries.offsets.data || p->keys.offsets.data;
}

/* Whether finding a sequence reads memory. */
INLINE bool has_sequence_tensors(const attention_problem *p) {
    return is_varlen(p) || p->key_begin.data || p->key_end.data || p->diagonal.data ||
           has_prepared_mask(p);
}

INLINE bool is_limited(const attention_problem *p) {
    return p->queries.limit < p->queries.rows || p->keys.limit < p->keys.rows;
}

INLINE int sequence_count(const attention_problem *p) {
    return p->samples + 2 * is_varlen(p) + (is_limited(p) ? p->samples : 0);
}

/* What a sample's own offsets say. */
typedef struct {
    range used;
    int end; /* of its excess rows */
    bool valid;
} sample_rows;

INLINE sample_rows rows_of_sample(const side *s, int sample) {
    sample_rows rows = {{0, s->rows}, s->rows, true};
    if (!s->offsets.data) return rows;
    const int64_t begin = integer_at(&s->offsets, sample);
    const int64_t end = integer_at(&s->offsets, sample + 1);
    const int length = min_int((int)((uint64_t)end - (uint64_t)begin), s->limit);
    rows.used.begin = (int)begin;
    rows.used.end = (int)((unsigned)begin + (unsigned)length);
    rows.end = (int)end;
    /* As unsigned numbers, negative offsets are past the end. */
    rows.valid = ((uint64_t)begin <= (uint64_t)end) & ((uint64_t)end <= (uint64_t)s->rows) &
                 (length <= s->max_length);
    return rows;
}

INLINE fault offsets_fault(const attention_problem *p, int sample) {
    if (!rows_of_sample(&p->queries, sample).valid) return BAD_Q_OFFSETS;
    return rows_of_sample(&p->keys, sample).valid ? NO_FAULT : BAD_K_OFFSETS;
}

/* The sample whose rows, or excess rows, a sequence holds. It is `samples` or more for none. */
INLINE int owner_of(int samples, int index) {
    return index < samples + 2 ? index : index - samples - 2;
}

/* `valid` counts the samples before the first with bad offsets. Later offsets mean nothing, so the
 * sequence after the last sample takes all rows from there on. */
INLINE range rows_of(const side *s, int samples, int valid, int index) {
    const int owner = owner_of(samples, index);
    range rows = {0, 0};
    if (!s->offsets.data) {
        if (index < samples) rows.end = s->rows;
    } else if (owner < valid) {
        const sample_rows owned = rows_of_sample(s, owner);
        rows.begin = owner == index ? owned.used.begin : owned.used.end;
        rows.end = owner == index ? owned.used.end : owned.end;
    } else if (index == samples) {
        rows.end = clamp_int(integer_at(&s->offsets, 0), 0, s->rows);
    } else if (index == samples + 1) {
        rows.begin = clamp_int(integer_at(&s->offsets, valid), 0, s->rows);
        rows.end = s->rows;
    }
    return rows;
}

INLINE fault place_keys(const attention_problem *p, sequence *s) {
    const int64_t begin = p->key_begin.data ? integer_at(&p->key_begin, s->sample) : 0;
    const int64_t end = p->key_end.data ? integer_at(&p->key_end, s->sample) : s->k_length;
    const int64_t aligned = p->top_left ? 0 : s->k_length - s->q_length;
    const int64_t diagonal = p->diagonal.data ? integer_at(&p->diagonal, s->sample) : aligned;
    if (begin < 0 || begin > end || end > s->k_length) return BAD_KEY_RANGE;
    if (diagonal < -AK_MAX_LENGTH || diagonal > AK_MAX_LENGTH) return BAD_DIAGONAL;
    if (has_prepared_mask(p) && !is_sound(&p->prepared)) return BAD_MASK;
    s->keys.begin = (int)begin;
    s->keys.end = (int)end;
    s->diagonal = (int)diagonal;
    s->band.begin = clamp_int(diagonal - p->window_left, -s->q_length, s->k_length);
    s->band.end = clamp_int(diagonal + p->window_right + 1, -s->q_length, s->k_length);
    return NO_FAULT;
}

/* Fills in sequence `index`, and returns what is wrong with its key range, diagonal or mask. */
INLINE fault place_sequence(const attention_problem *p, int valid, int index, range queries,
                            range keys, sequence *s) {
    memset(s, 0, sizeof *s);
    s->padding = index >= p->samples;
    s->sample = s->padding ? 0 : index;
    s->q_start = queries.begin;
    s->q_length = queries.end - queries.begin;
    s->k_start = keys.begin;
    s->k_length = keys.end - keys.begin;
    if (index >= valid) {
        s->invalid = valid < p->samples && (!s->padding || index == p->samples + 1);
        return NO_FAULT;
    }
    const fault problem = place_keys(p, s);
    s->invalid = problem != NO_FAULT;
    return problem;
}

INLINE fault find_sequence(const attention_problem *p, int valid, int index, sequence *s) {
    return place_sequence(p, valid, index, rows_of(&p->queries, p->samples, valid, index),
                          rows_of(&p->keys, p->samples, valid, index), s);
}

/* Ranges below may be empty with end < begin. */
INLINE bool is_empty(range r) { return r.end <= r.begin; }

INLINE int length_of(range r) { return r.end - r.begin; }
INLINE bool contains(range r, int i) { return r.begin <= i && i < r.end; }

INLINE range intersection(range a, range b) {
    const range both = {max_int(a.begin, b.begin), min_int(a.end, b.end)};
    return both;
}

/* The keys that any of queries [begin, end) sees, and those that all of them see. */
INLINE range keys_seen_by_any(const sequence *s, int begin, int end) {
    const range keys = {max_int(s->keys.begin, begin + s->band.begin),
                        min_int(s->keys.end, min_int(end, s->q_length) - 1 + s->band.end)};
    return keys;
}

INLINE range keys_seen_by_all(const sequence *s, int begin, int end) {
    const range keys = {max_int(s->keys.begin, min_int(end, s->q_length) - 1 + s->band.begin),
                        min_int(s->keys.end, begin + s->band.end)};
    return keys;
}

INLINE range keys_seen_by(const sequence *s, int query) {
    const range keys = {max_int(s->keys.begin, query + s->band.begin),
                        min_int(s->keys.end, query + s->band.end)};
    return keys;
}

/* The inverse: the queries that see any of keys [begin, end), and those that see all of them. */
INLINE range queries_seeing_any(const sequence *s, int begin, int end) {
    const int first = max_int(begin, s->keys.begin), last = min_int(end, s->keys.end) - 1;
    const range queries = {max_int(0, first - s->band.end + 1),
                           first > last ? 0 : min_int(s->q_length, last - s->band.begin + 1)};
    return queries;
}

INLINE range queries_seeing_all(const sequence *s, int begin, int end) {
    const bool in_use = begin >= s->keys.begin && end <= s->keys.end;
    const range queries = {max_int(0, end - s->band.end),
                           in_use ? min_int(s->q_length, begin - s->band.begin + 1) : 0};
    return queries;
}
