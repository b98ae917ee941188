/* A case's inputs. */
#include "decode/places.h"
#include "decode/reference.h"
#include "support/random.h"

#define NO_PAGE 1e9

/* The position of row 0 of old_k. */
static int oldest(const decode_fixture *t, int sample) {
    return (int)fmax(0, length_of(t, sample) - t->c.slots);
}

static array old_rows(const decode_fixture *t, array old, int sample) {
    return slice(sample_of(old, sample), ROWS, 0, length_of(t, sample) - oldest(t, sample));
}

static decode_case with_defaults(decode_case c) {
    c.b = size_or(c.b, c.lengths.count);
    c.h = size_or(c.h, 2);
    c.hk = size_or(c.hk, c.h);
    c.lq = size_or(c.lq, 1);
    c.ln = size_or(c.ln, c.lq);
    c.d = size_or(c.d, 64);
    c.dv = size_or(c.dv, c.d);
    c.steps = size_or(c.steps, 1);
    return c;
}

/* ---- Tokens and options ---- */

static array draw_lengths(list l, int samples) {
    const array lengths = l.count ? listed(l) : zeros(samples, 1, 1, 1);
    for (int b = 0; b < samples && !l.count; b++)
        lengths.data[b] = floor(pow(random_uniform(), 3) * (l.random_up_to + 1));
    return lengths;
}

/* Absent if the list is. */
static array draw_offsets(const decode_case *c, list l) {
    if (!l.count && !l.random_up_to) return (array){0};
    const array lengths = draw_lengths(l, c->b), offsets = zeros(c->b + 1, 1, 1, 1);
    offsets.data[0] = c->rows_before;
    for (int b = 0; b < c->b; b++) offsets.data[b + 1] = offsets.data[b] + lengths.data[b];
    return offsets;
}

static void draw_tokens(decode_fixture *t) {
    decode_case *c = &t->c;
    t->lengths = draw_lengths(c->lengths, c->b);
    for (int b = 0; b < c->b; b++) t->lengths.data[b] += c->common;
    t->q_offsets = draw_offsets(c, c->queries);
    t->k_offsets = draw_offsets(c, c->new_keys);
    const int samples = t->q_offsets.data ? 1 : c->b;
    if (t->q_offsets.data) c->lq = entry(t->q_offsets, c->b, 0) + c->rows_after;
    if (t->q_offsets.data && c->ln) c->ln = entry(key_offsets(t), c->b, 0) + c->rows_after;
    t->q = normal(zeros(samples, c->h, c->lq * c->steps, c->d), 1);
    t->k = normal(zeros(samples, c->hk, c->ln * c->steps, c->d), 1);
    t->v = normal(zeros(samples, c->hk, c->ln * c->steps, c->dv), 1);
    if (c->latent) t->qv = normal(zeros(samples, c->h, c->lq * c->steps, c->dv), 1);
    t->old_k = zeros(c->b, c->hk, c->slots, c->d);
    t->old_v = zeros(c->b, c->hk, c->slots, c->dv);
    for (int b = 0; b < c->b; b++) {
        normal(old_rows(t, t->old_k, b), 1);
        normal(old_rows(t, t->old_v, b), 1);
    }
}

static void draw_rotary_tables(decode_fixture *t) {
    const decode_case *c = &t->c;
    const int tokens = (int)fmax(c->lq, c->ln);
    t->cos = c->source == BY_TOKEN ? zeros(t->q.shape[SAMPLES], 1, tokens, c->rotary / 2)
                                   : zeros(1, 1, c->slots, c->rotary / 2);
    t->sin = zeros_like(t->cos);
    FOR_EACH(t->cos, s, h, r, column) {
        const double angle = 7 * random_uniform();
        *at(&t->cos, s, h, r, column) = cos(angle);
        *at(&t->sin, s, h, r, column) = sin(angle);
    }
}

/* Each draft follows an earlier one, or none. Bits that cannot matter stay random. */
static void grow_tree(array words, bool causal) {
    const int count = words.shape[ROWS];
    uint64_t ancestors[64];
    for (int i = 0; i < count && count <= LENGTH(ancestors); i++) {
        const int parent = between(-1, i - 1);
        ancestors[i] = (parent < 0 ? 0 : ancestors[parent]) | (uint64_t)1 << i;
        const uint64_t unused = ~(uint64_t)1 << (causal ? i : count - 1);
        for (int half = 0; half < 2; half++) {
            const uint64_t noise = (uint32_t)(int)*cell(&words, i, half) & unused >> 32 * half;
            *cell(&words, i, half) = (int32_t)(ancestors[i] >> 32 * half | noise);
        }
    }
}

static void draw_tree(decode_fixture *t) {
    t->tree = zeros(t->q.shape[SAMPLES], 1, t->c.lq, 2);
    FOR_EACH(t->tree, s, h, r, half) {
        *at(&t->tree, s, h, r, half) = floor(0x1p32 * random_uniform()) - 0x1p31;
    }
    for (int b = 0; b < t->c.b && t->c.tree == DRAFT_TREE; b++)
        grow_tree(queries_of(t, t->tree, b), t->c.causal);
}

static void draw_options(decode_fixture *t) {
    const decode_case *c = &t->c;
    t->k_format = draw_format(c->cache, c->k_scales, c->hk);
    t->v_format = draw_format(c->cache, c->v_scales, c->hk);
    t->key_begin = listed(c->key_begin);
    t->rotary_start = listed(c->rotary_start);
    t->heads = c->no_heads ? zeros(0, 1, 1, 1) : listed(c->heads);
    if (c->alibi) t->slopes = squared(normal(zeros(c->b, c->h, 1, 1), 0.2));
    if (c->sinks) t->sinks = normal(zeros(1, c->h, 1, 1), 3);
    if (c->source != FROM_BASE) draw_rotary_tables(t);
    if (c->tree) draw_tree(t);
}

/* A sample's pattern spans its cached keys. The new keys have one of their own. */
static void shape_values(const decode_fixture *t) {
    shape_queries(t->c.values, t->q, t->precision);
    shape_keys(t->c.values, t->k, t->v, 2 * t->k.shape[ROWS] + 2, t->precision);
    for (int b = 0; b < t->c.b; b++)
        shape_keys(t->c.values, old_rows(t, t->old_k, b), old_rows(t, t->old_v, b),
                   length_of(t, b) - oldest(t, b), t->precision);
}

static void round_inputs(const decode_fixture *t) {
    const array tokens[] = {t->q, t->k, t->v, t->qv};
    const array options[] = {t->cos, t->sin, t->slopes, t->sinks};
    for (int i = 0; i < LENGTH(tokens); i++) round_array(tokens[i], t->precision);
    for (int i = 0; i < LENGTH(options); i++)
        round_array(options[i], t->c.wide ? FP32 : t->precision);
    for (int b = 0; b < t->c.b; b++) {
        round_array(old_rows(t, t->old_k, b), t->precision);
        round_array(old_rows(t, t->old_v, b), t->precision);
    }
}

/* The library rotates in float32, and so may round a key that is next to a tie the other way. */
static bool redraw_ties(const decode_fixture *t) {
    const expectation k = rotated(t, t->k, false);
    const array scales = store_rows(&t->k_format, k.exact).scales;
    bool found = false;
    FOR_EACH(t->k, s, h, r, c) {
        const double x = *at(&k.exact, s, h, r, c);
        const double margin = 0x1p-19 * (fabs(x) + sqrt(*at(&k.terms, s, h, r, c)));
        if (!is_near_tie(x, margin, *at(&scales, s, h, r, 0), t->c.cache)) continue;
        *at(&t->k, s, h, r, c) = rounded(random_normal(), t->precision);
        found = true;
    }
    return found;
}

static void poison_unowned_rows(array a, array offsets) {
    if (!offsets.data || !a.shape[ROWS]) return;
    fill(slice(a, ROWS, 0, entry(offsets, 0, 0)), NAN);
    fill(slice(a, ROWS, entry(offsets, offsets.shape[SAMPLES] - 1, 0), a.shape[ROWS]), NAN);
}

static void poison_unused_tokens(const decode_fixture *t) {
    const array fresh[] = {t->k, t->v};
    poison_unowned_rows(t->q, t->q_offsets);
    poison_unowned_rows(t->qv, t->q_offsets);
    for (int i = 0; i < LENGTH(fresh); i++) {
        poison_unowned_rows(fresh[i], key_offsets(t));
        for (int b = 0; b < t->c.b; b++)
            if (is_padded(t, b)) fill(keys_of(t, fresh[i], b), NAN);
    }
}

/* ---- The cache ---- */

static int pages_reached(const decode_fixture *t, int sample) {
    const int size = page_size(&t->c);
    return ((int)fmin(length_of(t, sample) + new_keys_of(t, sample), t->c.slots) + size - 1) / size;
}

static int pages_shared(const decode_case *c, int sample) {
    return (c->shared.count ? c->shared.values[sample] : sample ? c->common : 0) / page_size(c);
}

/* A server takes back the pages that no query will see again. */
static int pages_freed(const decode_fixture *t, int sample) {
    const decode_case *c = &t->c;
    if (!c->page_size || c->ring || !(t->q_offsets.data || c->chunk)) return 0;
    return (int)fmin(first_seen(t, sample, 0), length_of(t, sample)) / c->page_size;
}

/* Pages are shuffled, page 0 is no sample's, and entries that are not in use are out of range.
 * Returns the number of pages. */
static int draw_pages(decode_fixture *t) {
    const decode_case *c = &t->c;
    if (!c->page_size && !c->indexed) return c->b;
    int pages = c->pages ? c->pages : 1;
    for (int b = 0; b < c->b && !c->pages; b++)
        pages += (int)fmax(pages_reached(t, b) - pages_shared(c, b), 0);
    double *next = zeros(1, 1, 1, pages).data;
    for (int i = 0; i < pages - 1; i++) {
        const int other = between(0, i);
        next[i] = next[other];
        next[other] = i + 1;
    }
    const array owners = listed(c->shared_with);
    const array table = t->page_table = zeros(c->b, 1, c->slots / page_size(c), 1);
    FOR_EACH(table, s, h, r, column) {
        *at(&table, s, h, r, 0) = r < pages_shared(c, s) ? *at(&table, entry(owners, s, 0), h, r, 0)
                                  : r < pages_reached(t, s) ? *next++
                                                            : NO_PAGE;
    }
    for (int b = 0; b < c->b; b++)
        fill(slice(sample_of(table, b), ROWS, 0, pages_freed(t, b)), NO_PAGE);
    return pages;
}

/* Of an 8-bit cache, the slots behind every query's window are poisoned too. */
static int first_kept(const decode_fixture *t, int sample) {
    const double first = fmax(oldest(t, sample), entry(t->key_begin, sample, 0));
    return (int)fmax(first, t->c.cache ? first_seen(t, sample, 0)
                                       : pages_freed(t, sample) * t->c.page_size);
}

/* The sample still reads the slot that its table names, so that one needs a token already. */
static void divert_token(const decode_fixture *t, int sample, int token, int *spare_slot) {
    const array slots = keys_of(t, t->token_slots, sample);
    const array caches[] = {t->k_cache, t->v_cache}, fresh[] = {t->k, t->v};
    double *slot = cell(&slots, token, 0);
    const bool nowhere = one_in(2);
    for (int i = 0; i < LENGTH(caches); i++) {
        round_array(normal(slot_of(caches[i], (int)*slot), 1), t->precision);
        if (nowhere) fill(row_of(keys_of(t, fresh[i], sample), token), NAN);
    }
    *slot = !nowhere ? --*spare_slot : one_in(4) ? INT32_MIN : -1;
}

static void draw_slots(decode_fixture *t) {
    int spare_slot = t->k_cache.shape[SAMPLES] * page_size(&t->c);
    t->token_slots = zeros(t->k.shape[SAMPLES], 1, t->c.ln, 1);
    fill(t->token_slots, NO_PAGE);
    for (int b = 0; b < t->c.b; b++) {
        const array slots = keys_of(t, t->token_slots, b);
        for (int token = 0; token < new_keys_of(t, b); token++) {
            *cell(&slots, token, 0) = slot_number(t, b, length_of(t, b) + token);
            if (t->c.writes == STRAY_SLOTS && one_in(2)) divert_token(t, b, token, &spare_slot);
        }
    }
}

/* Any list has repeats and scattered gaps. Some also lack a long run at either end, or all. */
static void draw_list(const decode_fixture *t, int sample, array entries) {
    const int count = counted_entries(t, sample), length = length_of(t, sample);
    const int begin = one_in(4) ? between(0, count) : 0;
    const int end = one_in(4) ? between(0, count) : count;
    fill(entries, NO_PAGE);
    for (int i = 0; i < count; i++) {
        const bool skipped = i < begin || i >= end || !length || one_in(16);
        *cell(&entries, 0, i) = !skipped    ? slot_number(t, sample, between(0, length - 1))
                                : one_in(4) ? INT32_MIN
                                            : -1;
    }
}

/* The slots that no query lists are poisoned. */
static void draw_key_slots(decode_fixture *t) {
    const int slots = t->k_cache.shape[SAMPLES] * page_size(&t->c);
    const array is_listed = zeros(1, 1, 1, slots);
    t->key_slots = zeros(t->c.b, 1, t->c.lq, size_or(t->c.top_k, 0));
    for (int b = 0; b < t->c.b; b++)
        for (int query = 0; query < t->c.lq; query++)
            draw_list(t, b, row_of(sample_of(t->key_slots, b), query));
    FOR_EACH(t->key_slots, b, h, query, i) {
        const double slot = *at(&t->key_slots, b, h, query, i);
        if (slot >= 0 && slot < slots) is_listed.data[(int)slot] = true;
    }
    for (int slot = 0; slot < slots; slot++) {
        if (is_listed.data[slot]) continue;
        fill(slot_of(t->k_cache, slot), NAN);
        fill(slot_of(t->v_cache, slot), NAN);
    }
}

static void fill_cache(decode_fixture *t) {
    const decode_case *c = &t->c;
    const int strays = c->writes == STRAY_SLOTS ? t->k.shape[SAMPLES] * c->ln : 0;
    const int pages = draw_pages(t) + (strays + page_size(c) - 1) / page_size(c);
    t->k_cache = zeros(pages, c->hk, page_size(c), c->d);
    t->v_cache = zeros(pages, c->hk, page_size(c), c->dv);
    fill(t->k_cache, NAN);
    fill(t->v_cache, NAN);
    for (int b = 0; b < c->b; b++) {
        const int first = oldest(t, b), end = length_of(t, b);
        for (int p = first_kept(t, b); p < end; p++) {
            const int slot = slot_number(t, b, p);
            assign(slot_of(t->k_cache, slot), row_of(sample_of(t->old_k, b), p - first));
            assign(slot_of(t->v_cache, slot), row_of(sample_of(t->old_v, b), p - first));
        }
    }
    if (c->writes) draw_slots(t);
    if (c->top_k) draw_key_slots(t);
}

decode_fixture new_decode_fixture(const decode_case *c, const test *t) {
    decode_fixture made = {.c = with_defaults(*c), .precision = t->precision};
    draw_tokens(&made);
    draw_options(&made);
    shape_values(&made);
    if (c->edit) c->edit(&made);
    round_inputs(&made);
    for (bool again = c->cache && c->rotary; again;) again = redraw_ties(&made);
    poison_unused_tokens(&made);
    fill_cache(&made);
    find_expected(&made);
    if (c->mutate) c->mutate(&made);
    return made;
}
