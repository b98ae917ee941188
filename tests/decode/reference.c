#include "decode/reference.h"

#include "decode/places.h"
#include "support/scratch.h"

static void rotate_sample(const decode_fixture *t, int sample, array exact, array terms,
                          bool are_queries) {
    const decode_case *c = &t->c;
    const array cosines = c->source == BY_TOKEN ? queries_of(t, t->cos, sample) : t->cos;
    const array sines = c->source == BY_TOKEN ? queries_of(t, t->sin, sample) : t->sin;
    const array pairs = slice(exact, COLUMNS, 0, c->rotary / 2);
    const int start = entry(t->rotary_start, sample, length_of(t, sample));
    FOR_EACH(pairs, s, h, row, i) {
        const int token = are_queries && c->same_queries ? 0 : row, position = start + token;
        const int table_row = c->source == BY_TOKEN ? token : position;
        const double angle = position * pow(10000, -2.0 * i / c->rotary);
        const double cosine = cosines.data ? *cell(&cosines, table_row, i) : cos(angle);
        const double sine = sines.data ? *cell(&sines, table_row, i) : sin(angle);
        const int first = c->interleaved ? 2 * i : i;
        const int second = c->interleaved ? first + 1 : first + c->rotary / 2;
        const double x = *at(&exact, s, h, row, first), y = *at(&exact, s, h, row, second);
        *at(&exact, s, h, row, first) = x * cosine - y * sine;
        *at(&exact, s, h, row, second) = x * sine + y * cosine;
        *at(&terms, s, h, row, first) = *at(&terms, s, h, row, second) = x * x + y * y;
    }
}

expectation rotated(const decode_fixture *t, array tokens, bool are_queries) {
    array (*const part)(const decode_fixture *, array, int) = are_queries ? queries_of : keys_of;
    expectation e = {copy_of(tokens), .terms = zeros_like(tokens)};
    for (int b = 0; b < t->c.b; b++)
        if (!is_padded(t, b))
            rotate_sample(t, b, part(t, e.exact, b), part(t, e.terms, b), are_queries);
    e.plain = copy_of(e.exact);
    round_array(e.plain, t->precision);
    return e;
}

static bool runs(const decode_fixture *t, int first, int count) {
    bool found = !t->heads.data;
    FOR_EACH(t->heads, i, h, r, c)
    found |= entry(t->heads, i, 0) >= first && entry(t->heads, i, 0) < first + count;
    return found;
}

static bool is_faulty(const decode_case *c, int sample) {
    return c->fault && (c->bad_offsets ? sample >= 1 : sample == 1);
}

static void append_step(const decode_fixture *t, expectation k, int sample, int step) {
    const array caches[] = {t->k_after.exact, t->k_after.plain, t->k_after.terms, t->v_after};
    const array tokens[] = {k.exact, k.plain, k.terms, t->v};
    const array slots = keys_of(t, t->token_slots, sample);
    const int group = t->c.h / t->c.hk, count = new_keys_of(t, sample) / t->c.steps;
    for (int token = step * count; token < (step + 1) * count; token++) {
        const int slot = slots.data ? (int)*cell(&slots, token, 0)
                                    : slot_number(t, sample, length_of(t, sample) + token);
        for (int h = 0; h < t->c.hk && slot >= 0; h++) {
            if (!runs(t, h * group, group)) continue;
            fill(matrix_of(slot_of(t->written, slot), 0, h), 1);
            for (int i = 0; i < LENGTH(caches); i++)
                assign(matrix_of(slot_of(caches[i], slot), 0, h),
                       matrix_of(row_of(keys_of(t, tokens[i], sample), token), 0, h));
        }
    }
}

/* Some of a sample's queries, and what they attend to. */
typedef struct {
    int sample;
    interval rows; /* among the sample's */
    array slots;   /* one row, with each key's */
    array mask;
} query_run;

static array gathered(const cache_format *f, array cache, array slots) {
    const array rows = zeros(1, cache.shape[HEADS], slots.shape[COLUMNS], cache.shape[COLUMNS]);
    for (int key = 0; key < slots.shape[COLUMNS]; key++)
        assign(row_of(rows, key), slot_of(cache, (int)slots.data[key]));
    return store_rows(f, rows).values;
}

/* What the tree and the chunks leave. */
static array mask_of(const decode_fixture *t, int sample, interval queries, interval keys) {
    const int count = queries.end - queries.begin;
    const int64_t chunk = t->c.chunk;
    const bool has_tree = t->c.tree && count <= (t->c.wide ? 64 : 32);
    if (!has_tree && !chunk) return (array){0};
    const array mask = zeros(1, 1, count, keys.end - keys.begin);
    const array words = queries_of(t, t->tree, sample);
    FOR_EACH_CELL(mask, i, j) {
        const int position = queries.begin + i, key = keys.begin + j, bit = key - queries.begin;
        if (chunk)
            *cell(&mask, i, j) = position >= 0 && key / chunk == position / chunk;
        else
            *cell(&mask, i, j) =
                bit < 0 || (uint32_t)(int)*cell(&words, i, bit / 32) >> bit % 32 & 1;
    }
    return mask;
}

static array rows_of_run(const decode_fixture *t, array a, const query_run *run) {
    return slice(queries_of(t, a, run->sample), ROWS, run->rows.begin, run->rows.end);
}

/* With qv, the values are also a part of the keys. */
static void set_products(attention_inputs *in, const decode_fixture *t, const query_run *run,
                         array q, array k_cache) {
    in->q = rows_of_run(t, q, run);
    in->k = gathered(&t->k_format, k_cache, run->slots);
    if (!t->c.latent) return;
    in->q = side_by_side(in->q, rows_of_run(t, t->qv, run));
    in->k = side_by_side(in->k, in->v);
}

static void attend(const decode_fixture *t, expectation q, const query_run *run) {
    const decode_case *c = &t->c;
    const int depth = c->d + (c->latent ? c->dv : 0);
    attention_inputs in = {.samples = 1,
                           .v = gathered(&t->v_format, t->v_after, run->slots),
                           .causal = c->causal,
                           .window_left = c->left,
                           .window_right = c->right,
                           .mask = run->mask,
                           .alibi_slopes = sample_of(t->slopes, run->sample),
                           .sinks = t->sinks,
                           .scale = c->scale.set ? c->scale.value : 1 / sqrt(depth),
                           .softcap = c->softcap,
                           .out_scale = 1,
                           .fp32_scores = c->values != NOISE};
    attention_results terms;
    set_products(&in, t, run, q.exact, t->k_after.exact);
    const attention_results exact = reference_attention(&in, FP64, &terms);
    if (c->rotary)
        set_products(&in, t, run, q.plain, c->cache ? t->k_after.exact : t->k_after.plain);
    const attention_results plain = reference_attention(&in, t->precision, NULL);
    const array results[][2] = {{t->out.exact, exact.out}, {t->lse.exact, exact.lse},
                                {t->out.plain, plain.out}, {t->lse.plain, plain.lse},
                                {t->out.terms, terms.out}, {t->lse.terms, terms.lse}};
    for (int i = 0; i < LENGTH(results); i++)
        assign(rows_of_run(t, results[i][0], run), results[i][1]);
}

static void attend_by_table(const decode_fixture *t, expectation q, int sample, int step) {
    const size_t mark = scratch_mark();
    const interval queries = query_positions(t, sample, step);
    const interval keys = {first_seen(t, sample, step), queries.end};
    const int count = queries.end - queries.begin;
    const query_run run = {sample,
                           {step * count, (step + 1) * count},
                           zeros(1, 1, 1, keys.end - keys.begin),
                           mask_of(t, sample, queries, keys)};
    for (int key = keys.begin; key < keys.end; key++)
        run.slots.data[key - keys.begin] = slot_number(t, sample, key);
    attend(t, q, &run);
    scratch_release(mark);
}

static void attend_by_list(const decode_fixture *t, expectation q, int sample, int query) {
    const size_t mark = scratch_mark();
    const array slots = zeros(1, 1, 1, counted_entries(t, sample));
    int count = 0;
    for (int i = 0; i < slots.shape[COLUMNS]; i++) {
        const double slot = *at(&t->key_slots, sample, 0, query, i);
        if (slot >= 0) slots.data[count++] = slot;
    }
    attend(t, q, &(query_run){sample, {query, query + 1}, slice(slots, COLUMNS, 0, count)});
    scratch_release(mark);
}

static void attend_step(const decode_fixture *t, expectation q, int sample, int step) {
    if (!t->c.top_k) attend_by_table(t, q, sample, step);
    for (int query = 0; t->c.top_k && query < t->c.lq; query++) attend_by_list(t, q, sample, query);
}

static void overrule(const decode_fixture *t, int axis, interval part, double out, double lse) {
    const array all[] = {t->out.exact, t->out.plain, t->lse.exact,
                         t->lse.plain, t->out.terms, t->lse.terms};
    const double values[] = {out, out, lse, lse, 0, 0};
    for (int i = 0; i < LENGTH(all); i++)
        fill(slice(all[i], axis, part.begin, part.end), values[i]);
}

static void spoil_faulty_rows(const decode_fixture *t) {
    if (!t->q_offsets.data) {
        overrule(t, SAMPLES, (interval){1, 2}, NAN, NAN);
        return;
    }
    const int end = t->c.bad_offsets ? t->c.lq : entry(t->q_offsets, 2, 0);
    overrule(t, ROWS, (interval){entry(t->q_offsets, 1, 0), end}, NAN, NAN);
}

static expectation new_result(array q, int columns) {
    const array exact = zeros(q.shape[SAMPLES], q.shape[HEADS], q.shape[ROWS], columns);
    return (expectation){exact, zeros_like(exact), zeros_like(exact)};
}

void find_expected(decode_fixture *t) {
    const decode_case *c = &t->c;
    const expectation q = rotated(t, t->q, true), k = rotated(t, t->k, false);
    t->out = new_result(t->q, c->dv);
    t->lse = new_result(t->q, 1);
    overrule(t, HEADS, (interval){0, c->h}, 0, -INFINITY);
    t->k_after = (expectation){copy_of(t->k_cache), copy_of(t->k_cache), zeros_like(t->k_cache)};
    t->v_after = copy_of(t->v_cache);
    t->written = zeros(t->k_cache.shape[SAMPLES], c->hk, page_size(c), 1);
    for (int step = 0; step < c->steps; step++) {
        for (int b = 0; b < c->b; b++)
            if (!is_faulty(c, b)) append_step(t, k, b, step);
        for (int b = 0; b < c->b; b++)
            if (!is_faulty(c, b) && queries_of(t, t->q, b).shape[ROWS]) attend_step(t, q, b, step);
    }
    for (int h = 0; h < c->h; h++)
        if (!runs(t, h, 1)) overrule(t, HEADS, (interval){h, h + 1}, 0, -INFINITY);
    if (c->fault) spoil_faulty_rows(t);
}
