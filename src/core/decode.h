/* A decode call after its checks, and one sample's step: where it reads and writes the cache, and
 * whether it is valid. */
#pragma once

#include "core/cache.h"
#include "core/rotary.h"
#include "core/sequence.h"

typedef struct {
    /* k and v are the cache, and keys.rows is the most positions that a sample may reach. */
    attention_problem attention;

    view new_k, new_v;
    int new_keys;
    integers lengths; /* of each sample before the step; optional */
    int length;       /* if there are no lengths */
    rotary rotation;
    integers chosen;  /* the subset of the query heads to compute */
    int chosen_count; /* -1 for all heads */
} decode_problem;

/* Where a sample's step reads and writes. It is within bounds whatever the tensors hold. */
typedef struct {
    int cached;       /* the position of the first new key */
    int rotary_start; /* of token 0 */
    range used;       /* the keys that are read or written; it never ends before it begins */
    int padding;      /* keys before this must not be attended to, though new ones are written */
} step_place;

typedef struct {
    step_place at;
    sequence s; /* over the old keys and the new */
} decode_step;

/* What the decode kernels take, on the CPU and on the GPU. The GPU's has a head for each row, and
 * so needs a new score mod in bias_row_scores before it is listed here. */
enum {
    DECODE_FEATURES = FEATURE_MASK | FEATURE_BIAS | FEATURE_ALIBI | FEATURE_SOFTCAP |
                      FEATURE_UNUSUAL_SCALE | FEATURE_SINKS | FEATURE_OUT_SCALE | FEATURE_WINDOW |
                      FEATURE_DIAGONAL | FEATURE_KEY_BEGIN | FEATURE_KEY_END | FEATURE_PAGED |
                      FEATURE_RING | FEATURE_CHUNKED_K | FEATURE_DETERMINISTIC |
                      FEATURE_HEAD_SUBSET | FEATURE_UNALIGNED_CACHE | FEATURE_ANY_CAPACITY
};

/* Whether the decode kernels can take a call of attention, and may be the best for it. */
INLINE bool is_like_decode(const attention_problem *p) {
    return !(features_of(p) & ~DECODE_FEATURES) && (p->queries.rows == 1 || p->keys.rows >= 256);
}

/* A call of attention, as a step that appends nothing. */
INLINE decode_problem as_decode(const attention_problem *p) {
    decode_problem d;
    memset(&d, 0, sizeof d);
    d.attention = *p;
    d.length = p->keys.rows;
    d.chosen_count = -1;
    return d;
}

INLINE int64_t length_before(const decode_problem *d, int sample) {
    return d->lengths.data ? integer_at(&d->lengths, sample) : d->length;
}

/* A sample's entry of an optional list, clamped. */
INLINE int entry_within(const integers *list, int sample, int otherwise, int low, int high) {
    if (__builtin_expect(!list->data, 1)) return otherwise;
    return clamp_int(integer_at(list, sample), low, high);
}

/* A bound on the keys that any sample uses, from what the host knows. */
INLINE int most_keys_used(const decode_problem *d) {
    const attention_problem *p = &d->attention;
    const int longest = d->lengths.data ? p->keys.rows : d->length + d->new_keys;
    return (int)min_i64(longest, p->window_left +
                                     p->window_right * (p->top_left || p->diagonal.data) +
                                     max_int(p->queries.rows, d->new_keys));
}

/* Clamps bad values, and leaves it to check_step to report them: a GPU can start no load of keys
 * until it has the place. */
INLINE step_place place_step(const decode_problem *d, int sample) {
    const attention_problem *p = &d->attention;
    const int queries = p->queries.rows, last = AK_MAX_LENGTH;
    step_place at;
    at.cached = clamp_int(length_before(d, sample), 0, p->keys.rows - d->new_keys);
    at.rotary_start = entry_within(&d->rotation.start, sample, at.cached, 0, last);
    at.rotary_start = min_int(at.rotary_start, d->rotation.last_start);
    const int end = at.cached + d->new_keys;
    const int position =
        entry_within(&p->diagonal, sample, p->top_left ? 0 : end - queries, -last, last);
    const int seen_end = clamp_int(position + p->window_right + queries, 0, end);
    const int seen_begin = clamp_int(position - p->window_left, 0, end);
    at.used.end = min_int(entry_within(&p->key_end, sample, end, 0, end), seen_end);
    at.padding = entry_within(&p->key_begin, sample, 0, 0, end);
    at.used.begin = max_int(at.padding, seen_begin);
    at.used.begin = min_int(at.used.begin, min_int(at.used.end, at.cached));
    return at;
}

/* Makes all checks of a sample but those of its pages. */
INLINE fault check_step(const decode_problem *d, int sample, step_place at, sequence *s) {
    const attention_problem *p = &d->attention;
    const rotary *r = &d->rotation;
    memset(s, 0, sizeof *s);
    s->sample = sample;
    s->q_length = p->queries.rows;
    s->k_length = at.cached + d->new_keys;
    fault found = place_keys(p, s);
    if (p->cache.ring.value && at.used.end - at.used.begin > p->cache.ring.value)
        found = BAD_RING_STEP;
    if (r->pairs && at.rotary_start != (r->start.data ? integer_at(&r->start, sample) : at.cached))
        found = BAD_ROTARY_POSITION;
    if (at.cached != length_before(d, sample)) found = BAD_LENGTH;
    s->invalid = found != NO_FAULT;
    return found;
}

INLINE fault find_step(const decode_problem *d, int sample, decode_step *step) {
    step->at = place_step(d, sample);
    return check_step(d, sample, step->at, &step->s);
}

/* ---- A subset of the heads ---- */

INLINE bool is_chosen_valid(const decode_problem *d, int index) {
    return (uint64_t)integer_at(&d->chosen, index) < (uint64_t)d->attention.heads;
}

/* Whether the subset has any of the `count` query heads from `first` on. */
INLINE bool runs_any(const decode_problem *d, int first, int count) {
    bool found = d->chosen_count < 0;
    for (int i = 0; i < d->chosen_count; i++)
        found |= (uint64_t)integer_at(&d->chosen, i) - (uint64_t)first < (uint64_t)count;
    return found;
}
