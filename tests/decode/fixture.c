#include "decode/fixture.h"

#define NO_PAGE 1e9

static int entry(array a, int sample, int otherwise) {
    return a.data ? (int)*at(&a, sample, 0, 0, 0) : otherwise;
}

static int page_size(const decode_case *c) { return c->page_size ? c->page_size : c->slots; }
static int new_tokens(const decode_case *c) { return c->ln * c->steps; }
static int length_of(const decode_fixture *t, int sample) { return entry(t->lengths, sample, 0); }

/* The position of row 0 of old_k. */
static int oldest(const decode_fixture *t, int sample) {
    return (int)fmax(0, length_of(t, sample) - t->c.slots);
}

static array head_row(array a, int sample, int row) {
    return slice(slice(a, SAMPLES, sample, sample + 1), ROWS, row, row + 1);
}

static void assign(array to, array from) {
    FOR_EACH(to, s, h, r, c) * at(&to, s, h, r, c) = *at(&from, s, h, r, c);
}

static array slot_of(const decode_fixture *t, array cache, int sample, int position) {
    const int slot = position % t->c.slots, size = page_size(&t->c);
    const array *table = &t->page_table;
    return head_row(cache, table->data ? (int)*at(table, sample, 0, slot / size, 0) : sample,
                    slot % size);
}

/* ---- Inputs ---- */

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

/* Pages are shuffled, and entries that no token has reached are out of range. */
static int draw_pages(decode_fixture *t) {
    const decode_case *c = &t->c;
    if (!c->page_size && !c->indexed) return c->b;
    const int each = c->slots / page_size(c), pages = c->b * each + 1;
    const array order = zeros(1, 1, 1, pages);
    for (int i = 0; i < pages; i++) {
        const int other = (int)(random_uniform() * (i + 1));
        order.data[i] = order.data[other];
        order.data[other] = i;
    }
    t->page_table = zeros(c->b, 1, each, 1);
    FOR_EACH(t->page_table, s, h, r, column) {
        const bool reached = r * page_size(c) < length_of(t, s) + new_tokens(c);
        *at(&t->page_table, s, h, r, column) = reached ? order.data[s * each + r] : NO_PAGE;
    }
    return pages;
}

static void draw_inputs(decode_fixture *t) {
    const decode_case *c = &t->c;
    t->lengths = c->lengths.count ? listed(c->lengths) : zeros(c->b, 1, 1, 1);
    for (int b = 0; b < c->b && !c->lengths.count; b++)
        t->lengths.data[b] = floor(pow(random_uniform(), 3) * (c->lengths.random_up_to + 1));
    t->q = normal(zeros(c->b, c->h, c->lq * c->steps, c->d), 1);
    t->k = normal(zeros(c->b, c->hk, new_tokens(c), c->d), 1);
    t->v = normal(zeros(c->b, c->hk, new_tokens(c), c->dv), 1);
    t->old_k = normal(zeros(c->b, c->hk, c->slots, c->d), 1);
    t->old_v = normal(zeros(c->b, c->hk, c->slots, c->dv), 1);
    t->k_format = draw_format(c->cache, c->k_scales, c->hk);
    t->v_format = draw_format(c->cache, c->v_scales, c->hk);
    t->key_begin = listed(c->key_begin);
    t->rotary_start = listed(c->rotary_start);
    t->heads = c->no_heads ? zeros(0, 1, 1, 1) : listed(c->heads);
    if (c->alibi) t->slopes = squared(normal(zeros(c->b, c->h, 1, 1), 0.2));
    if (c->sinks) t->sinks = normal(zeros(1, c->h, 1, 1), 3);
    if (c->source == FROM_BASE) return;
    const int tokens = (int)fmax(c->lq, c->ln);
    t->cos = c->source == BY_TOKEN ? zeros(c->b, 1, tokens, c->rotary / 2)
                                   : zeros(1, 1, c->slots, c->rotary / 2);
    t->sin = zeros_like(t->cos);
    FOR_EACH(t->cos, s, h, r, column) {
        const double angle = 7 * random_uniform();
        *at(&t->cos, s, h, r, column) = cos(angle);
        *at(&t->sin, s, h, r, column) = sin(angle);
    }
}

/* A sample's pattern spans its cached keys. The new keys have one of their own. */
static void shape_values(const decode_fixture *t) {
    shape_queries(t->c.values, t->q, t->precision);
    shape_keys(t->c.values, t->k, t->v, 2 * new_tokens(&t->c) + 2, t->precision);
    for (int b = 0; b < t->c.b; b++)
        shape_keys(t->c.values, slice(t->old_k, SAMPLES, b, b + 1),
                   slice(t->old_v, SAMPLES, b, b + 1), length_of(t, b) - oldest(t, b),
                   t->precision);
}

/* Of an 8-bit cache, the slots behind every query's window are poisoned too. */
static int first_kept(const decode_fixture *t, int sample) {
    const decode_case *c = &t->c;
    const double first = fmax(oldest(t, sample), entry(t->key_begin, sample, 0));
    if (!c->cache || !c->left.set) return (int)first;
    return (int)fmax(first, length_of(t, sample) + c->ln - c->lq - (double)c->left.value);
}

static void fill_cache(decode_fixture *t) {
    const decode_case *c = &t->c;
    const int pages = draw_pages(t);
    t->k_cache = zeros(pages, c->hk, page_size(c), c->d);
    t->v_cache = zeros(pages, c->hk, page_size(c), c->dv);
    fill(t->k_cache, NAN);
    fill(t->v_cache, NAN);
    for (int b = 0; b < c->b; b++) {
        const int first = oldest(t, b);
        for (int p = first_kept(t, b); p < length_of(t, b); p++) {
            assign(slot_of(t, t->k_cache, b, p), head_row(t->old_k, b, p - first));
            assign(slot_of(t, t->v_cache, b, p), head_row(t->old_v, b, p - first));
        }
    }
}

/* ---- The reference ---- */

static expectation rotated(const decode_fixture *t, array tokens, bool are_queries) {
    const decode_case *c = &t->c;
    expectation e = {copy_of(tokens), .terms = zeros_like(tokens)};
    const array pairs = slice(tokens, COLUMNS, 0, c->rotary / 2);
    FOR_EACH(pairs, s, h, row, i) {
        const int token = are_queries && c->same_queries ? 0 : row;
        const int position = entry(t->rotary_start, s, length_of(t, s)) + token;
        const int table_row = c->source == BY_TOKEN ? token : position;
        const double angle = position * pow(10000, -2.0 * i / c->rotary);
        const double cosine = t->cos.data ? *at(&t->cos, s, 0, table_row, i) : cos(angle);
        const double sine = t->sin.data ? *at(&t->sin, s, 0, table_row, i) : sin(angle);
        const int first = c->interleaved ? 2 * i : i;
        const int second = c->interleaved ? first + 1 : first + c->rotary / 2;
        const double x = *at(&tokens, s, h, row, first), y = *at(&tokens, s, h, row, second);
        *at(&e.exact, s, h, row, first) = x * cosine - y * sine;
        *at(&e.exact, s, h, row, second) = x * sine + y * cosine;
        *at(&e.terms, s, h, row, first) = *at(&e.terms, s, h, row, second) = x * x + y * y;
    }
    e.plain = copy_of(e.exact);
    round_array(e.plain, t->precision);
    return e;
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

static array joined(const decode_fixture *t, array old, array fresh) {
    const int slots = t->c.slots, count = fresh.shape[ROWS];
    const array all = zeros(t->c.b, t->c.hk, slots + count, old.shape[COLUMNS]);
    assign(slice(all, ROWS, 0, slots), old);
    for (int b = 0; b < t->c.b; b++) {
        const int first = length_of(t, b) - oldest(t, b);
        assign(slice(slice(all, SAMPLES, b, b + 1), ROWS, first, first + count),
               slice(fresh, SAMPLES, b, b + 1));
    }
    return all;
}

static attention_results attend(const decode_fixture *t, array q, array k, precision p,
                                attention_results *terms) {
    const decode_case *c = &t->c;
    attention_inputs in = {.samples = c->b,
                           .q = q,
                           .k = store_rows(&t->k_format, joined(t, t->old_k, k)).values,
                           .v = store_rows(&t->v_format, joined(t, t->old_v, t->v)).values,
                           .key_begin = zeros_like(t->lengths),
                           .key_end = zeros_like(t->lengths),
                           .diagonal = zeros_like(t->lengths),
                           .causal = c->causal,
                           .window_left = c->left,
                           .window_right = c->right,
                           .alibi_slopes = t->slopes,
                           .sinks = t->sinks,
                           .scale = 1 / sqrt(c->d),
                           .softcap = c->softcap,
                           .out_scale = 1,
                           .fp32_scores = c->values != NOISE};
    if (c->ring && !c->left.set) in.window_left = (ak_optional_int)AK_SET(c->slots - 1);
    for (int b = 0; b < c->b; b++) {
        in.key_begin.data[b] = fmax(0, entry(t->key_begin, b, 0) - oldest(t, b));
        in.key_end.data[b] = length_of(t, b) + new_tokens(c) - oldest(t, b);
        in.diagonal.data[b] = in.key_end.data[b] - q.shape[ROWS];
    }
    return reference_attention(&in, p, terms);
}

static bool runs(const decode_fixture *t, int first, int count) {
    bool found = !t->heads.data;
    FOR_EACH(t->heads, i, h, r, c)
    found |= entry(t->heads, i, 0) >= first && entry(t->heads, i, 0) < first + count;
    return found;
}

static array appended(const decode_fixture *t, array cache, array tokens) {
    const int group = t->c.h / t->c.hk;
    const array after = copy_of(cache);
    for (int b = 0; b < t->c.b; b++) {
        for (int i = 0; i < new_tokens(&t->c) && !(t->c.mutate && b == 1); i++) {
            const array slot = slot_of(t, after, b, length_of(t, b) + i);
            for (int h = 0; h < t->c.hk; h++)
                if (runs(t, h * group, group))
                    assign(matrix_of(slot, 0, h), matrix_of(head_row(tokens, b, i), 0, h));
        }
    }
    return after;
}

static void overrule(const decode_fixture *t, int axis, int index, double out, double lse) {
    const array outs[] = {t->out.exact, t->out.plain}, lses[] = {t->lse.exact, t->lse.plain};
    for (int i = 0; i < 2; i++) {
        fill(slice(outs[i], axis, index, index + 1), out);
        fill(slice(lses[i], axis, index, index + 1), lse);
    }
    fill(slice(t->out.terms, axis, index, index + 1), 0);
}

static void find_expected(decode_fixture *t) {
    const expectation q = rotated(t, t->q, true), k = rotated(t, t->k, false);
    attention_results terms;
    const attention_results exact = attend(t, q.exact, k.exact, FP64, &terms);
    const attention_results plain =
        attend(t, q.plain, t->c.cache ? k.exact : k.plain, t->precision, NULL);
    t->out = (expectation){exact.out, plain.out, terms.out};
    t->lse = (expectation){exact.lse, plain.lse, terms.lse};
    t->k_after = (expectation){appended(t, t->k_cache, k.exact), appended(t, t->k_cache, k.plain),
                               appended(t, zeros_like(t->k_cache), k.terms)};
    t->v_after = appended(t, t->v_cache, t->v);
    for (int h = 0; h < t->c.h; h++)
        if (!runs(t, h, 1)) overrule(t, HEADS, h, 0, -INFINITY);
    if (t->c.mutate) overrule(t, SAMPLES, 1, NAN, NAN);
}

decode_fixture new_decode_fixture(const decode_case *c, const test *t) {
    decode_fixture made = {.c = with_defaults(*c), .precision = t->precision};
    draw_inputs(&made);
    shape_values(&made);
    if (c->edit) c->edit(&made);
    const array tokens[] = {made.q, made.k, made.v, made.old_k, made.old_v};
    const array options[] = {made.cos, made.sin, made.slopes, made.sinks};
    for (int i = 0; i < LENGTH(tokens); i++) round_array(tokens[i], t->precision);
    for (int i = 0; i < LENGTH(options); i++)
        round_array(options[i], c->wide ? FP32 : t->precision);
    for (bool again = c->cache && c->rotary; again;) again = redraw_ties(&made);
    fill_cache(&made);
    find_expected(&made);
    if (c->mutate) c->mutate(&made);
    return made;
}

/* ---- Calls ---- */

static void narrow(ak_tensor *t, int axis, int step, int steps) {
    if (!t->data) return;
    t->shape[axis] /= steps;
    t->data = (char *)t->data + step * t->shape[axis] * t->strides[axis] * element_bytes(t->dtype);
}

static ak_decode_args args_of_step(const decode_calls *calls, int step) {
    ak_decode_args args = calls->args;
    if (calls->steps == 1) return args;
    ak_tensor *const by_token[] = {&args.q, &args.k, &args.v, &args.out, &args.lengths};
    for (int i = 0; i < LENGTH(by_token); i++) narrow(by_token[i], 1, step, calls->steps);
    narrow(&args.lse, 2, step, calls->steps);
    args.lengths.rank = 1;
    return args;
}

static ak_status call_steps(const void *data, const ak_context *context) {
    const decode_calls *calls = data;
    ak_status status = AK_OK;
    for (int step = 0; step < calls->steps && status == AK_OK; step++) {
        const ak_decode_args args = args_of_step(calls, step);
        status = ak_decode(&args, context);
    }
    return status;
}

static ak_status measure_steps(const void *calls, const ak_context *context, size_t *bytes) {
    const ak_decode_args args = args_of_step(calls, 0);
    return ak_decode_workspace(&args, context, bytes);
}

const operation decode_steps = {call_steps, measure_steps};

/* Copies between a cache's rows and FasterTransformer's order, as rows of one chunk each. */
static void repack(array rows, array chunks, bool to_chunks) {
    const int width = chunks.shape[COLUMNS];
    FOR_EACH(rows, s, h, r, c) {
        double *in_chunk = at(&chunks, s, h, c / width * rows.shape[ROWS] + r, c % width);
        double *in_row = at(&rows, s, h, r, c);
        *(to_chunks ? in_chunk : in_row) = *(to_chunks ? in_row : in_chunk);
    }
}

static ak_tensor stage_8_bits(stage *s, const cache_format *f, array values, layout order,
                              ak_tensor *scale) {
    const stored_rows stored = store_rows(f, values);
    *scale = f->kind == BY_SLOT
                 ? stage_input(s, stored.scales, AK_F32, "srh", order)
                 : stage_input(s, f->fixed, AK_F32, f->kind == SCALAR ? "" : "h", order);
    return stage_input(s, stored.codes, f->dtype, "srhc", order);
}

static void stage_caches(stage *s, const decode_fixture *t, decode_calls *calls) {
    const ak_dtype dtype = dtype_of(t->precision);
    const layout order = t->c.cache_layout;
    if (t->c.cache) {
        ak_decode_args *a = &calls->args;
        a->k_cache = calls->k_rows = stage_8_bits(s, &t->k_format, t->k_cache, order, &a->k_scale);
        a->v_cache = stage_8_bits(s, &t->v_format, t->v_cache, order, &a->v_scale);
        return;
    }
    calls->args.v_cache = stage_input(s, t->v_cache, dtype, "srhc", order);
    if (!t->c.packed_k) {
        calls->args.k_cache = calls->k_rows = stage_input(s, t->k_cache, dtype, "srhc", order);
        return;
    }
    const int *shape = t->k_cache.shape, width = 16 / element_bytes(dtype), count = t->c.d / width;
    const array chunks = zeros(shape[SAMPLES], shape[HEADS], shape[ROWS] * count, width);
    repack(t->k_cache, chunks, true);
    const ak_tensor k = calls->k_rows = stage_input(s, chunks, dtype, "srhc", order);
    calls->args.k_cache = (ak_tensor){
        k.data,
        dtype,
        5,
        {shape[SAMPLES], shape[ROWS], shape[HEADS], count, width},
        {k.strides[0], k.strides[1], k.strides[2], shape[ROWS] * k.strides[1], k.strides[3]}};
}

decode_calls stage_decode(stage *s, const decode_fixture *t) {
    const decode_case *c = &t->c;
    const ak_dtype dtype = dtype_of(t->precision), of_options = c->wide ? AK_F32 : dtype;
    const ak_dtype integer = c->wide ? AK_I64 : AK_I32;
    decode_calls calls = {{.size = sizeof calls.args,
                           .ring = c->ring,
                           .rotary_interleaved = c->interleaved,
                           .rotary_same_queries = c->same_queries,
                           .causal = c->causal,
                           .window_left = c->left,
                           .window_right = c->right,
                           .softcap = c->softcap,
                           .deterministic = c->deterministic},
                          c->steps};
    ak_decode_args *args = &calls.args;
    stage_caches(s, t, &calls);
    args->q = stage_input(s, t->q, dtype, "srhc", c->layout);
    if (c->ln) args->k = stage_input(s, t->k, dtype, "srhc", c->layout);
    if (c->ln) args->v = stage_input(s, t->v, dtype, "srhc", c->layout);
    args->out = stage_output(s, t->out.exact, dtype, "srhc", c->layout);
    args->lse = stage_output(s, t->lse.exact, AK_F32, "shr", c->layout);

    const array lengths = zeros(c->b, 1, c->steps, 1);
    FOR_EACH(lengths, b, h, step, i) * at(&lengths, b, h, step, i) = length_of(t, b) + step * c->ln;
    if (c->host_length)
        args->length = (ak_optional_int)AK_SET(length_of(t, 0));
    else
        args->lengths = stage_input(s, lengths, integer, c->steps > 1 ? "sr" : "s", c->layout);
    args->page_table = stage_input(s, t->page_table, integer, c->indexed ? "s" : "sr", c->layout);
    args->key_begin = stage_input(s, t->key_begin, integer, "s", c->layout);
    args->heads = stage_input(s, t->heads, integer, "s", c->layout);
    args->alibi_slopes = stage_input(s, t->slopes, of_options, "sh", c->layout);
    args->sinks = stage_input(s, t->sinks, of_options, "h", c->layout);

    const char *table_axes = c->source == BY_TOKEN ? "src" : "rc";
    if (c->rotary && c->source == FROM_BASE) args->rotary_size = (ak_optional_int)AK_SET(c->rotary);
    args->rotary_cos = stage_input(s, t->cos, of_options, table_axes, c->layout);
    args->rotary_sin = stage_input(s, t->sin, of_options, table_axes, c->layout);
    args->rotary_start = stage_input(s, t->rotary_start, integer, "s", c->layout);
    return calls;
}

decode_results read_decode(stage *s, const decode_fixture *t, const decode_calls *calls) {
    decode_results r = {.out = stage_read(s, calls->args.out, "srhc"),
                        .lse = stage_read(s, calls->args.lse, "shr"),
                        .k_cache = stage_read(s, calls->k_rows, "srhc"),
                        .v_cache = stage_read(s, calls->args.v_cache, "srhc")};
    if (t->c.k_scales == BY_SLOT) r.k_scales = stage_read(s, calls->args.k_scale, "srh");
    if (t->c.v_scales == BY_SLOT) r.v_scales = stage_read(s, calls->args.v_scale, "srh");
    expect_intact(s);
    if (t->c.packed_k) {
        const array chunks = r.k_cache;
        r.k_cache = zeros_like(t->k_cache);
        repack(r.k_cache, chunks, false);
    }
    return r;
}

decode_results run_decode(const decode_fixture *t, const backend *on) {
    stage s = new_stage(on);
    const decode_calls calls = stage_decode(&s, t);
    if (!stage_run(&s, decode_steps, &calls)) return (decode_results){0};
    return read_decode(&s, t, &calls);
}

/* Unused slots keep their poison. A new NaN may have any code, unless e4m3 has to carry it. */
static void expect_codes(const char *name, const decode_fixture *t, array got, stored_rows want) {
    const array new_rows = zeros(t->c.b, t->c.hk, new_tokens(&t->c), 1);
    fill(new_rows, 1);
    const array written = appended(t, zeros_like(want.scales), new_rows);
    FOR_EACH(want.codes, s, h, r, c) {
        double *code = at(&want.codes, s, h, r, c);
        if (!isnan(*code)) continue;
        const bool is_free = t->c.cache == AK_I8 || isnan(*at(&want.scales, s, h, r, 0));
        if (t->c.cache == AK_I8) *code = INT8_MIN;
        if (is_free && *at(&written, s, h, r, 0)) *code = *at(&got, s, h, r, c);
    }
    expect_same_bits(name, got, want.codes);
}

static void expect_8_bits(const decode_fixture *t, decode_results got) {
    const stored_rows k = store_rows(&t->k_format, t->k_after.exact);
    const stored_rows v = store_rows(&t->v_format, t->v_after);
    expect_codes("k_cache", t, got.k_cache, k);
    expect_codes("v_cache", t, got.v_cache, v);
    if (got.v_scales.data) expect_same_bits("v_scale", got.v_scales, v.scales);
    if (got.k_scales.data && t->c.rotary)
        expect_accurate("k_scale", got.k_scales,
                        (expectation){k.scales, k.scales, squared(k.scales)}, RESULT, FP32, AK_F32);
    else if (got.k_scales.data)
        expect_same_bits("k_scale", got.k_scales, k.scales);
}

void expect_decoded(const decode_fixture *t, decode_results got) {
    if (!got.out.data) return;
    const ak_dtype dtype = dtype_of(t->precision);
    expect_accurate("out", got.out, t->out, RESULT, t->precision, dtype);
    expect_one_hot_exact(got.out, t->out.exact, t->lse.terms, t->precision);
    expect_accurate("lse", got.lse, t->lse, RESULT, t->precision, AK_F32);
    if (t->c.cache) {
        expect_8_bits(t, got);
        return;
    }
    expect_same_bits("v_cache", got.v_cache, t->v_after);
    if (t->c.rotary)
        expect_accurate("k_cache", got.k_cache, t->k_after, RESULT, FP32, dtype);
    else
        expect_same_bits("k_cache", got.k_cache, t->k_after.exact);
}
