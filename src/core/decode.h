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
    side new_keys;      /* has offsets exactly if the queries have */
    view slots;         /* optional; a row for each new key. The cache then has under 2^31 slots. */
    divisor page_slots; /* with slots or key_slots */
    integers lengths;   /* of each sample before the step; optional */
    int length;         /* if there are no lengths */
    bool lengths_include_new;
    rotary rotation;
    integers chosen;  /* the subset of the query heads to compute */
    int chosen_count; /* -1 for all heads */
    view tree;        /* optional; a row for each query */
    divisor chunk;    /* attention_chunk, or zeroed */
    int free_sms;
    view qv; /* optional; shaped like out. A product is then q . k + qv . v. */

    /* Optional; a row for each query and a column for each entry. The cache then has under 2^31
     * slots. A sample's "keys" are the entries, so keys.rows is their number. */
    view key_slots;
} decode_problem;

/* What a sample brings to the step. */
typedef struct {
    range queries, keys; /* rows of q, and of new_k and new_v */
    int64_t length;      /* before the step, unchecked */
    int last_start;      /* as in `rotary` */
    bool padded;         /* it has no keys, old or new, and nothing more of it is read */
} step_tokens;

/* Where a sample's step reads and writes. It is within bounds whatever the tensors hold. */
typedef struct {
    int cached;       /* the position of the first new key */
    int rotary_start; /* token 0's position, or its row in tables that go by token */
    range used;       /* the keys that are read or written; it never ends before it begins */
    int padding;      /* keys before this must not be attended to, though new ones are written */
} step_place;

typedef struct {
    step_tokens tokens;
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

INLINE bool is_ragged(const decode_problem *d) { return d->attention.queries.offsets.data; }

INLINE fault step_offsets_fault(const decode_problem *d, int sample) {
    const fault found = offsets_fault(&d->attention, sample);
    if (found) return found;
    return rows_of_sample(&d->new_keys, sample).valid ? NO_FAULT : BAD_K_OFFSETS;
}

/* For a step that has neither offsets nor lengths_include_new. */
INLINE step_tokens dense_tokens(const decode_problem *d, int sample) {
    const step_tokens t = {{0, d->attention.queries.rows},
                           {0, d->new_keys.rows},
                           d->lengths.data ? integer_at(&d->lengths, sample) : d->length,
                           d->rotation.last_start,
                           false};
    return t;
}

/* For any step, if the sample's offsets are valid. */
INLINE step_tokens tokens_of(const decode_problem *d, int sample) {
    const rotary *r = &d->rotation;
    step_tokens t = dense_tokens(d, sample);
    t.queries = rows_of_sample(&d->attention.queries, sample).used;
    t.keys = rows_of_sample(&d->new_keys, sample).used;
    if (d->attention.keys.offsets.data) /* in a call of attention */
        t.length = length_of(rows_of_sample(&d->attention.keys, sample).used);
    t.padded = (is_ragged(d) && is_empty(t.queries) && is_empty(t.keys)) ||
               (d->lengths_include_new && t.length == 0);
    if (t.padded) {
        t.keys.end = t.keys.begin;
        t.length = 0;
    }
    if (d->lengths_include_new && t.length > 0) t.length -= length_of(t.keys);
    if (is_ragged(d) && has(&r->cos) && !r->by_token)
        t.last_start -= max_int(length_of(t.keys), r->same_queries ? 1 : length_of(t.queries));
    return t;
}

/* A sample's entry of an optional list, clamped. */
INLINE int entry_within(const integers *list, int sample, int otherwise, int low, int high) {
    if (__builtin_expect(!list->data, 1)) return otherwise;
    return clamp_int(integer_at(list, sample), low, high);
}

/* A bound on the keys that any sample uses, from what the host knows. */
INLINE int most_keys_used(const decode_problem *d) {
    const attention_problem *p = &d->attention;
    const int longest =
        d->lengths.data ? p->keys.rows : min_int(d->length + d->new_keys.rows, p->keys.rows);
    return (int)min_i64(longest, p->window_left +
                                     p->window_right * (p->top_left || p->diagonal.data) +
                                     max_int(p->queries.max_length, d->new_keys.rows));
}

/* Clamps bad values, and leaves it to check_step to report them: a GPU can start no load of keys
 * until it has the place. */
INLINE step_place place_step(const decode_problem *d, int sample, step_tokens t) {
    const attention_problem *p = &d->attention;
    const int queries = length_of(t.queries), new_keys = length_of(t.keys), last = AK_MAX_LENGTH;
    step_place at;
    at.cached = clamp_int(t.length, 0, p->keys.rows - new_keys);
    at.rotary_start = entry_within(&d->rotation.start, sample, at.cached, 0, last);
    at.rotary_start =
        d->rotation.by_token ? t.queries.begin : min_int(at.rotary_start, t.last_start);
    const int end = at.cached + new_keys;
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

/* Makes all checks of a sample but those of its offsets, pages and slots. */
INLINE fault check_step(const decode_problem *d, int sample, step_tokens t, step_place at,
                        sequence *s) {
    const attention_problem *p = &d->attention;
    const rotary *r = &d->rotation;
    memset(s, 0, sizeof *s);
    s->sample = sample;
    s->q_start = t.queries.begin;
    s->q_length = length_of(t.queries);
    if (t.padded) return NO_FAULT;
    s->k_length = at.cached + length_of(t.keys);
    fault found = place_keys(p, s);
    if (p->cache.ring.value && at.used.end - at.used.begin > p->cache.ring.value)
        found = BAD_RING_STEP;
    if (r->pairs && !r->by_token &&
        (t.last_start < 0 ||
         at.rotary_start != (r->start.data ? integer_at(&r->start, sample) : at.cached)))
        found = BAD_ROTARY_POSITION;
    if (at.cached != t.length || at.cached < 0) found = BAD_LENGTH;
    s->invalid = found != NO_FAULT;
    return found;
}

/* The keys in the chunk of `position`. */
INLINE range chunk_around(const decode_problem *d, int position) {
    const int begin = position < 0 ? 0 : position - modulo(position, d->chunk);
    const range keys = {begin, position < 0 ? 0 : begin + d->chunk.value};
    return keys;
}

/* If the sample's offsets are valid. An invalid sample uses no keys. */
INLINE fault find_step(const decode_problem *d, int sample, decode_step *step) {
    step->tokens = tokens_of(d, sample);
    step->at = place_step(d, sample, step->tokens);
    const fault found = check_step(d, sample, step->tokens, step->at, &step->s);
    range *used = &step->at.used;
    if (found) used->begin = used->end = 0;
    if (d->chunk.value) {
        const int first = min_int(chunk_around(d, step->s.diagonal).begin, step->at.cached);
        used->begin = clamp_int(first, used->begin, used->end);
    }
    return found;
}

/* An entry of `slots` or `tree`. */
INLINE int64_t token_integer(const view *v, int sample, int row) {
    return integer_in(v, sample, 0, row, 0);
}

/* ---- What a query sees ---- */

/* By its window and its chunk. */
INLINE range keys_seen_in_step(const decode_problem *d, const sequence *s, int query) {
    const range seen = keys_seen_by(s, query);
    return d->chunk.value ? intersection(seen, chunk_around(d, s->diagonal + query)) : seen;
}

/* The most queries that a tree may have, or 0. */
INLINE int tree_capacity(const decode_problem *d) {
    return !has(&d->tree) ? 0 : d->tree.dtype == AK_I64 ? 64 : 32;
}

/* Bit j is set if the tree hides key s->diagonal + j from the query. */
INLINE uint64_t hidden_drafts(const decode_problem *d, const sequence *s, int query) {
    if (s->q_length > tree_capacity(d)) return 0;
    return ~(uint64_t)token_integer(&d->tree, s->sample, s->q_start + query);
}

/* `draft` is the key minus the sequence's diagonal. */
INLINE bool is_draft_hidden(uint64_t hidden, int draft) {
    return (unsigned)draft < 64 && hidden >> draft & 1;
}

/* ---- Slots ---- */

/* A negative one is valid, and names nothing. */
INLINE bool is_slot_valid(const decode_problem *d, int64_t slot) {
    return slot < (int64_t)d->attention.cache.pages * d->page_slots.value;
}

/* Of a valid slot. Its page is -1 if it is negative. */
INLINE key_place place_slot(const decode_problem *d, int64_t slot) {
    key_place at = {-1, 0};
    if (slot < 0) return at;
    at.page = quotient((int)slot, d->page_slots);
    at.row = modulo((int)slot, d->page_slots);
    return at;
}

/* An entry of a query's list in key_slots. */
INLINE int64_t listed_slot(const decode_problem *d, int sample, int query, int entry) {
    return integer_in(&d->key_slots, sample, 0, query, entry);
}

/* Its page is -1 if the entry is negative, and so skipped, or is not valid. */
INLINE key_place place_listed_key(const decode_problem *d, int sample, int query, int entry) {
    const int64_t slot = listed_slot(d, sample, query, entry);
    return place_slot(d, is_slot_valid(d, slot) ? slot : -1);
}

/* ---- Where new keys go ---- */

/* Of a valid sample's new key. Its page is -1 if its slot says that it goes nowhere. */
INLINE key_place place_new_key(const decode_problem *d, const decode_step *step, int token) {
    const int sample = step->s.sample;
    if (!has(&d->slots)) return place_key(&d->attention.cache, sample, step->at.cached + token);
    return place_slot(d, token_integer(&d->slots, sample, step->tokens.keys.begin + token));
}

/* Checks the slot of every `stride`th new key, from the `first`th on. */
INLINE bool slots_are_valid(const decode_problem *d, const decode_step *step, int first,
                            int stride) {
    if (!has(&d->slots)) return true;
    bool valid = true;
    for (int row = step->tokens.keys.begin + first; row < step->tokens.keys.end; row += stride)
        valid &= is_slot_valid(d, token_integer(&d->slots, step->s.sample, row));
    return valid;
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
