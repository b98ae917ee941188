#include "attention/fixture.h"

#include <float.h>

#include "support/scratch.h"

/* ---- Inputs ---- */

static array integers_of(list l, int samples) {
    if (!l.random_up_to) return listed(l);
    const array a = zeros(samples + 1, 1, 1, 1);
    for (int i = 0; i < samples; i++) {
        const double drawn = floor(random_uniform() * (l.random_up_to + 1));
        a.data[i + 1] = a.data[i] + (l.outlier && i == samples / 2 ? l.outlier : drawn);
    }
    return a;
}

static array random_tokens(array offsets, int samples, int heads, int rows, int columns) {
    return normal(zeros(offsets.data ? 1 : samples, heads, rows, columns), 1);
}

static array shaped(const char *axes, int samples, int heads, int rows, int columns) {
    if (!axes) return (array){0};
    return zeros(strchr(axes, 's') ? samples : 1, strchr(axes, 'h') ? heads : 1,
                 strchr(axes, 'r') ? rows : 1, strchr(axes, 'c') ? columns : 1);
}

static array uniform(array a, double low, double high) {
    FOR_EACH(a, s, h, r, c) * at(&a, s, h, r, c) = low + (high - low) * random_uniform();
    return a;
}

static int length_of(interval rows) { return rows.end - rows.begin; }

/* What a mask or a bias must cover, along ROWS or COLUMNS. Only a packed side has the margin. */
static int pair_extent(const attention_inputs *in, int axis, int margin) {
    const bool of_keys = axis == COLUMNS;
    if (!(of_keys ? in->k_offsets : in->q_offsets).data)
        return (of_keys ? in->k : in->q).shape[ROWS];
    int longest = 0;
    for (int b = 0; b < in->samples; b++)
        longest = (int)fmax(longest, length_of((of_keys ? key_rows : query_rows)(in, b)));
    return longest + margin;
}

static int table_entries(const attention_inputs *in, int margin) {
    const int queries = pair_extent(in, ROWS, margin), keys = pair_extent(in, COLUMNS, margin);
    const int width = in->bias_grid_width;
    if (width) return queries + keys < width ? 0 : ((queries + keys) / width - 1) * (2 * width - 1);
    const bool square = in->q_offsets.data && in->k_offsets.data;
    return (int)fmax((square ? 2 * fmax(queries, keys) : queries + keys) - 1, 0);
}

static const int *block_size(const attention_case *c) {
    static const int usual[] = {128, 128};
    return c->block[0] ? c->block : usual;
}

static void draw_scoring(attention_inputs *in, const attention_case *c) {
    const int samples = in->samples, heads = in->q.shape[HEADS];
    in->bias_grid_width = c->grid_width;
    const int columns =
        c->by_distance ? table_entries(in, c->mask_margin) : pair_extent(in, COLUMNS, 0);
    in->mask = shaped(c->mask, samples, heads, pair_extent(in, ROWS, c->mask_margin),
                      pair_extent(in, COLUMNS, c->mask_margin));
    draw_mask(in->mask, c->structure, block_size(c));
    in->bias = normal(shaped(c->bias, samples, heads, pair_extent(in, ROWS, 0), columns), 1);
    in->bias_by_distance = c->by_distance;
    in->alibi_slopes = uniform(shaped(c->alibi, samples, heads, 1, 1), 0.004, 0.2);
    in->sinks = uniform(shaped(c->sinks ? "h" : NULL, 1, heads, 1, 1), -1, 6);
    in->dropout_seed = uniform(shaped(c->dropout ? "" : NULL, 1, 1, 1, 1), -0x1p62, 0x1p62);
    in->scale = c->scale.set ? c->scale.value : 1 / sqrt(in->q.shape[COLUMNS]);
    in->softcap = c->softcap;
    in->dropout = c->dropout;
    in->out_scale = c->out_scale.set ? c->out_scale.value : 1;
    in->upper_triangle = c->upper_triangle;
}

static attention_inputs draw_inputs(const attention_case *c, bool backward) {
    const int offsets = c->q_offsets.count ? c->q_offsets.count : c->k_offsets.count;
    const int b = size_or(c->b, offsets ? offsets - 1 : 1), h = size_or(c->h, 2);
    const int hk = size_or(c->hk, h), d = size_or(c->d, 64), dv = size_or(c->dv, d);
    attention_inputs in = {.samples = b,
                           .q_offsets = integers_of(c->q_offsets, b),
                           .k_offsets = integers_of(c->k_offsets, b),
                           .key_begin = integers_of(c->key_begin, b),
                           .key_end = integers_of(c->key_end, b),
                           .diagonal = integers_of(c->diagonal, b),
                           .causal = c->causal,
                           .top_left = c->top_left,
                           .window_left = c->left,
                           .window_right = c->right,
                           .length_limit = c->limit};
    if (c->self) in.k_offsets = in.q_offsets;
    const int lq = size_or(c->lq, in.q_offsets.data ? (int)in.q_offsets.data[b] : 0);
    const int lk = size_or(c->lk, in.k_offsets.data ? (int)in.k_offsets.data[b] : lq);
    in.q = random_tokens(in.q_offsets, b, h, lq, d);
    in.k = random_tokens(in.k_offsets, b, hk, lk, d);
    in.v = random_tokens(in.k_offsets, b, hk, lk, dv);
    draw_scoring(&in, c);
    if (!backward) return in;
    in.grad_out = random_tokens(in.q_offsets, b, h, lq, dv);
    if (c->grad_lse) in.grad_lse = random_tokens(in.q_offsets, b, h, lq, 1);
    if (c->merged) {
        in.other_out = normal(zeros_like(in.grad_out), 0.3);
        in.other_lse = uniform(random_tokens(in.q_offsets, b, h, lq, 1), 2, 8);
    }
    return in;
}

/* As left padding does to a causal batch. */
static void apply_finite_mask(array bias, double value, precision p) {
    const double least = p == FP16 ? -65504 : p == BF16 ? -0x1.fep127 : -FLT_MAX;
    FOR_EACH(bias, s, h, i, j) {
        if (i % 7 == 3 || (j < 5 && bias.shape[COLUMNS] > 1))
            *at(&bias, s, h, i, j) = fmax(value, least);
    }
}

static void shape_values(attention_inputs *in, const attention_case *c, precision p) {
    const int sequences = in->k_offsets.data && in->samples ? in->samples : 1;
    shape_queries(c->values, in->q, p);
    shape_keys(c->values, in->k, in->v, in->k.shape[ROWS] / sequences, p);
    if (c->values == HUGE_SCORES) fill(in->bias, 0); /* any other would round them */
    if (c->finite_mask) apply_finite_mask(in->bias, c->finite_mask, c->wide ? FP32 : p);
    in->fp32_scores = c->values != NOISE || c->finite_mask;
}

static void poison_outside(array a, int axis, interval used) {
    if (!a.data || (axis == COLUMNS && a.shape[axis] == 1)) return;
    fill(slice(a, axis, 0, used.begin), NAN);
    fill(slice(a, axis, used.end, a.shape[axis]), NAN);
}

static void poison_spare_rows(const attention_inputs *in, array a, array offsets) {
    if (!offsets.data || !a.data) return;
    poison_outside(a, ROWS, (interval){(int)offsets.data[0], (int)offsets.data[in->samples]});
    for (int b = 0; b < in->samples && in->length_limit.set; b++) {
        const double cut = offsets.data[b] + (double)in->length_limit.value;
        if (cut < offsets.data[b + 1])
            fill(slice(a, ROWS, (int)cut, (int)offsets.data[b + 1]), NAN);
    }
}

static interval entries_in_use(const attention_inputs *in, int queries, interval keys) {
    if (queries == 0 || length_of(keys) == 0) return (interval){0, 0};
    return (interval){table_entry(in, queries - 1, keys.begin), table_entry(in, 0, keys.end)};
}

static void poison_unused(const attention_inputs *in) {
    const array of_queries[] = {in->q, in->grad_out, in->grad_lse}, of_keys[] = {in->k, in->v};
    for (int i = 0; i < LENGTH(of_queries); i++)
        poison_spare_rows(in, of_queries[i], in->q_offsets);
    for (int i = 0; i < LENGTH(of_keys); i++) poison_spare_rows(in, of_keys[i], in->k_offsets);
    for (int b = 0; b < in->samples; b++) {
        const interval rows = key_rows(in, b), used = keys_in_use(in, b);
        for (int i = 0; i < LENGTH(of_keys); i++) {
            const array sample = slice(of_keys[i], SAMPLES, b, b + 1);
            poison_outside(slice(sample, ROWS, rows.begin, rows.end), ROWS, used);
        }
        if (in->bias.shape[SAMPLES] != in->samples || in->bias_grid_width) continue;
        const array bias = slice(in->bias, SAMPLES, b, b + 1);
        const int queries = length_of(query_rows(in, b));
        poison_outside(bias, COLUMNS,
                       in->bias_by_distance ? entries_in_use(in, queries, used) : used);
        if (bias.shape[ROWS] > 1) poison_outside(bias, ROWS, (interval){0, queries});
    }
}

fixture draw_fixture(const attention_case *c, const test *t) {
    const bool backward = c->merged || !(t->forward_only || c->forward_only || c->no_lse);
    const precision p = t->precision, of_options = c->wide ? FP32 : p;
    fixture made = {.c = c, .precision = p, .in = draw_inputs(c, backward), .values = c->values};
    attention_inputs *in = &made.in;
    shape_values(in, c, p);
    if (c->edit) c->edit(in);
    if (c->form == FROM_BLOCKS) coarsen_mask(in->mask, block_size(c));
    const array tokens[] = {in->q, in->k, in->v, in->grad_out};
    const array options[] = {in->bias, in->alibi_slopes, in->sinks};
    for (int i = 0; i < LENGTH(tokens); i++) round_array(tokens[i], p);
    for (int i = 0; i < LENGTH(options); i++) round_array(options[i], of_options);
    round_array(in->grad_lse, FP32);
    poison_unused(in);
    return made;
}

fixture new_fixture(const attention_case *c, const test *t) {
    fixture made = draw_fixture(c, t);
    made.exact = reference_attention(&made.in, FP64, &made.terms);
    made.plain = reference_attention(&made.in, made.precision, NULL);
    return made;
}

static array with_rows(array a, array from, array rows) {
    FOR_EACH(a, s, h, r, c) {
        if (*cell(&rows, r, 0)) *at(&a, s, h, r, c) = *at(&from, s, h, r, c);
    }
    return a;
}

attention_inputs with_intruders(attention_inputs in, int intruder, array kept, array kept_keys,
                                precision p) {
    static const double deviations[INTRUDERS] = {4, 30, 3000};
    array *const tokens[] = {&in.q, &in.k, &in.v};
    for (int i = 0; i < LENGTH(tokens); i++) {
        const array others = normal(zeros_like(*tokens[i]), deviations[intruder]);
        round_array(others, p);
        *tokens[i] = with_rows(others, *tokens[i], i ? kept_keys : kept);
    }
    return in;
}

/* ---- Calls ---- */

DEFINE_OPERATION(attention_forward, ak_attention);
DEFINE_OPERATION(attention_backward, ak_attention_backward);

static const char *token_axes(ak_tensor offsets) { return offsets.data ? "rhc" : "srhc"; }
static const char *lse_axes(ak_tensor offsets) { return offsets.data ? "hr" : "shr"; }

static layout next_layout(const stage *s, const fixture *t) {
    return t->c->mixed_layouts ? (t->c->layout + s->tensors) % LAYOUTS : t->c->layout;
}

static ak_tensor input(stage *s, const fixture *t, array a, ak_dtype dtype, const char *axes) {
    return stage_input(s, a, dtype, axes, next_layout(s, t));
}

static ak_tensor output(stage *s, const fixture *t, array like, ak_dtype dtype, const char *axes) {
    return stage_output(s, like, dtype, axes, next_layout(s, t));
}

/* Places tensors shaped like q, k and v side by side in the heads of one. */
static void fuse(stage *s, const fixture *t, const char *axes, ak_tensor *const parts[3]) {
    const int heads[] = {t->in.q.shape[HEADS], t->in.k.shape[HEADS], t->in.v.shape[HEADS]};
    array whole = t->in.q;
    whole.shape[HEADS] = heads[0] + heads[1] + heads[2];
    ak_tensor rest = output(s, t, whole, dtype_of(t->precision), axes);
    for (int i = 0, axis = rest.rank - 2; i < 3; i++) {
        rest.shape[axis] = heads[i];
        *parts[i] = rest;
        rest.data = (char *)rest.data + heads[i] * rest.strides[axis] * element_bytes(rest.dtype);
    }
}

mask_source mask_source_of(const fixture *t) {
    const attention_case *c = t->c;
    mask_source source =
        source_of(t->in.mask, pair_extent(&t->in, ROWS, c->mask_margin),
                  pair_extent(&t->in, COLUMNS, c->mask_margin), c->form, block_size(c));
    source.wide = c->wide;
    source.layout = c->layout;
    return source;
}

static ak_prepared_mask prepare_and_stage(stage *s, const fixture *t) {
    const mask_source source = mask_source_of(t);
    if (t->storage.data) return stage_prepared(s, source.shape, t->storage);
    const ak_optional_int capacity =
        t->c->counted ? count_partial_cells(*s, &source) : (ak_optional_int){0};
    return stage_prepared(s, source.shape, prepare_mask(*s, &source, capacity));
}

static ak_attention_args stage_inputs(stage *s, const fixture *t) {
    const attention_case *c = t->c;
    const attention_inputs *in = &t->in;
    const ak_dtype dtype = dtype_of(t->precision), of_options = c->wide ? AK_F32 : dtype;
    const ak_dtype integer = c->wide ? AK_I64 : AK_I32;
    ak_attention_args args = {.size = sizeof args,
                              .alignment = c->top_left ? AK_TOP_LEFT : AK_BOTTOM_RIGHT,
                              .causal = c->causal,
                              .window_left = c->left,
                              .window_right = c->right,
                              .scale = c->scale,
                              .softcap = c->softcap,
                              .dropout = c->dropout,
                              .length_limit = c->limit,
                              .out_scale = c->out_scale,
                              .upper_triangle = c->upper_triangle,
                              .allow_tf32 = t->precision == TF32,
                              .deterministic = c->deterministic_forward,
                              .bias_by_distance = c->by_distance,
                              .bias_grid_width = c->grid_width};
    if (c->form != PLAIN_MASK) args.prepared_mask = prepare_and_stage(s, t);
    args.q_offsets = input(s, t, in->q_offsets, integer, "s");
    args.k_offsets = c->self ? args.q_offsets : input(s, t, in->k_offsets, integer, "s");
    const char *q_axes = token_axes(args.q_offsets), *k_axes = token_axes(args.k_offsets);
    if (c->fused) {
        fuse(s, t, q_axes, (ak_tensor *[]){&args.q, &args.k, &args.v});
        stage_write(s, args.q, q_axes, in->q);
        stage_write(s, args.k, k_axes, in->k);
        stage_write(s, args.v, k_axes, in->v);
    } else {
        args.q = input(s, t, in->q, dtype, q_axes);
        args.k = input(s, t, in->k, dtype, k_axes);
        args.v = input(s, t, in->v, dtype, k_axes);
    }
    args.key_begin = input(s, t, in->key_begin, integer, "s");
    args.key_end = input(s, t, in->key_end, integer, "s");
    args.diagonal = input(s, t, in->diagonal, integer, "s");
    if (c->form == PLAIN_MASK) args.mask = input(s, t, in->mask, AK_BOOL, c->mask);
    args.bias = input(s, t, in->bias, of_options, c->bias);
    args.alibi_slopes = input(s, t, in->alibi_slopes, of_options, c->alibi);
    args.sinks = input(s, t, in->sinks, of_options, "h");
    args.dropout_seed = input(s, t, in->dropout_seed, AK_I64, "s");
    return args;
}

ak_attention_args stage_forward(stage *s, const fixture *t) {
    ak_attention_args args = stage_inputs(s, t);
    const array out = slice(t->in.q, COLUMNS, 0, t->in.v.shape[COLUMNS]); /* only for its shape */
    args.out = output(s, t, out, args.q.dtype, token_axes(args.q_offsets));
    if (!t->c->no_lse) args.lse = output(s, t, out, AK_F32, lse_axes(args.q_offsets));
    return args;
}

ak_attention_backward_args stage_backward(stage *s, const fixture *t, attention_results saved,
                                          ak_attention_args *forward) {
    *forward = stage_inputs(s, t);
    const ak_dtype dtype = forward->q.dtype;
    const char *q_axes = token_axes(forward->q_offsets), *k_axes = token_axes(forward->k_offsets);
    const array out = copy_of(saved.out), lse = copy_of(saved.lse);
    poison_spare_rows(&t->in, out, t->in.q_offsets);
    poison_spare_rows(&t->in, lse, t->in.q_offsets);
    forward->out = input(s, t, out, dtype, q_axes);
    forward->lse = input(s, t, lse, AK_F32, lse_axes(forward->q_offsets));
    ak_attention_backward_args args = {
        .size = sizeof args, .forward = forward, .deterministic = t->c->deterministic};
    args.grad_out = input(s, t, t->in.grad_out, dtype, q_axes);
    args.grad_lse = input(s, t, t->in.grad_lse, AK_F32, lse_axes(forward->q_offsets));
    if (t->c->fused) {
        fuse(s, t, q_axes, (ak_tensor *[]){&args.grad_q, &args.grad_k, &args.grad_v});
    } else {
        args.grad_q = output(s, t, t->in.q, dtype, q_axes);
        args.grad_k = output(s, t, t->in.k, dtype, k_axes);
        args.grad_v = output(s, t, t->in.v, dtype, k_axes);
    }
    args.grad_bias = output(s, t, t->in.bias, forward->bias.dtype, t->c->bias);
    args.grad_sinks = output(s, t, t->in.sinks, forward->sinks.dtype, "h");
    return args;
}

attention_results read_forward(stage *s, const ak_attention_args *args) {
    const attention_results r = {.out = stage_read(s, args->out, token_axes(args->q_offsets)),
                                 .lse = stage_read(s, args->lse, lse_axes(args->q_offsets))};
    expect_intact(s);
    return r;
}

attention_results read_backward(stage *s, const ak_attention_backward_args *args) {
    const char *k_axes = token_axes(args->forward->k_offsets);
    const char *bias_axes = args->forward->bias_by_distance ? "shc" : "shrc";
    bias_axes += strlen(bias_axes) - args->grad_bias.rank;
    const attention_results r = {
        .grad_q = stage_read(s, args->grad_q, token_axes(args->forward->q_offsets)),
        .grad_k = stage_read(s, args->grad_k, k_axes),
        .grad_v = stage_read(s, args->grad_v, k_axes),
        .grad_bias = stage_read(s, args->grad_bias, bias_axes),
        .grad_sinks = stage_read(s, args->grad_sinks, "h")};
    expect_intact(s);
    return r;
}

attention_results run_forward(const fixture *t, const backend *on) {
    stage s = new_stage(on);
    const ak_attention_args args = stage_forward(&s, t);
    if (!stage_run(&s, attention_forward, &args)) return (attention_results){0};
    return read_forward(&s, &args);
}

attention_results run_backward(const fixture *t, attention_results saved, const backend *on) {
    if (!t->in.grad_out.data || !saved.out.data) return (attention_results){0};
    stage s = new_stage(on);
    ak_attention_args forward_args;
    const ak_attention_backward_args args = stage_backward(&s, t, saved, &forward_args);
    if (!stage_run(&s, attention_backward, &args)) return (attention_results){0};
    return read_backward(&s, &args);
}

/* ---- Verdicts ---- */

/* Each result's name, kind, whether it is stored in fp32 whatever q's dtype, and whether it has the
 * columns of q and k. */
#define RESULTS(X)                                                                                 \
    X(out, RESULT, false, false)                                                                   \
    X(lse, RESULT, true, false)                                                                    \
    X(grad_q, GRADIENT, false, true)                                                               \
    X(grad_k, GRADIENT, false, true)                                                               \
    X(grad_v, GRADIENT, false, false)                                                              \
    X(grad_bias, GRADIENT, t->c->wide, false)                                                      \
    X(grad_sinks, GRADIENT, t->c->wide, false)

static expectation columns_of(expectation e, int begin, int end) {
    return (expectation){slice(e.exact, COLUMNS, begin, end), slice(e.plain, COLUMNS, begin, end),
                         slice(e.terms, COLUMNS, begin, end)};
}

/* A pattern's columns are judged apart, or their large errors would excuse all others. */
static void expect_result(const fixture *t, const char *name, array got, expectation want,
                          result_kind kind, bool in_fp32, bool has_pattern) {
    const int edges[] = {0, has_pattern && t->values != NOISE ? PATTERN_COLUMNS : 0,
                         got.shape[COLUMNS]};
    for (int i = 0; i < 2; i++)
        expect_accurate(name, slice(got, COLUMNS, edges[i], edges[i + 1]),
                        columns_of(want, edges[i], edges[i + 1]), kind, t->precision,
                        in_fp32 ? AK_F32 : dtype_of(t->precision));
}

void expect_one_hot_exact(array out, array exact, array weight_squares, precision p) {
    if (p != FP16 && p != BF16) return;
    long wrong = 0;
    FOR_EACH(out, s, h, i, c) {
        const double value = *at(&exact, s, h, i, c), slack = 1e-6 * fabs(value);
        /* A small output may be what a sink has left, and an output scale may need rounding. */
        if (*at(&weight_squares, s, h, i, 0) > 1 - 1e-9 && fabs(value) > 1e-3 &&
            fabs(rounded(value, p) - value) < slack)
            wrong += fabs(*at(&out, s, h, i, c) - value) > slack;
    }
    if (wrong) fail("out: %ld elements of one-hot rows are not their key's value", wrong);
}

void expect_right(const fixture *t, attention_results got) {
#define EXPECT_RIGHT(name, kind, in_fp32, has_pattern)                                             \
    if (got.name.data)                                                                             \
        expect_result(t, #name, got.name, EXPECTATION(*t, name), kind, in_fp32, has_pattern);
    RESULTS(EXPECT_RIGHT)
    expect_one_hot_exact(got.out, t->exact.out, t->terms.lse, t->precision);
}

void expect_same_results(attention_results got, attention_results want) {
#define EXPECT_SAME(name, ...)                                                                     \
    if (got.name.data && want.name.data) expect_same_bits(#name " again", got.name, want.name);
    RESULTS(EXPECT_SAME)
}

void expect_same_rows(attention_results got, attention_results want, array rows) {
    if (!got.out.data || !want.out.data) return;
    expect_same_bits("out", got.out, with_rows(copy_of(got.out), want.out, rows));
    expect_same_bits("lse", got.lse, with_rows(copy_of(got.lse), want.lse, rows));
}

/* TF32 rounds q and k, so a weight comes back only from the lse of a forward that did too. */
static attention_results merged_forward(const fixture *t, const backend *on) {
    if (t->precision != TF32) return t->exact;
    const attention_results r = run_forward(t, on);
    if (!r.out.data) return r;
    FOR_EACH(r.lse, s, h, i, unused) {
        const double exact = *at(&t->exact.lse, s, h, i, 0);
        if (exact == -INFINITY) continue;
        const double own = exp(*at(&r.lse, s, h, i, 0) - exact);
        const double other = exp(*at(&t->in.other_lse, s, h, i, 0) - exact);
        *at(&r.lse, s, h, i, 0) = exact + log(own + other);
        for (int c = 0; c < r.out.shape[COLUMNS]; c++) {
            double *out = at(&r.out, s, h, i, c);
            *out = (own * *out + other * *at(&t->in.other_out, s, h, i, c)) / (own + other);
        }
    }
    return r;
}

void expect_case(const attention_case *c, const test *t) {
    const fixture made = new_fixture(c, t);
    FOR_EACH_BACKEND(on) {
        const attention_results saved =
            c->merged ? merged_forward(&made, on) : run_forward(&made, on);
        expect_right(&made, saved);
        const attention_results gradients = run_backward(&made, saved, on);
        expect_right(&made, gradients);
        /* The CPU's bits are tested at several thread counts instead. */
        const int repeats = !c->deterministic || on->device == AK_CPU ? 0
                            : c->q_offsets.count                      ? 10
                                                                      : 2;
        for (int i = 0; i < repeats; i++)
            expect_same_results(run_backward(&made, saved, on), gradients);
    }
}

static void run_case(const test *t) { expect_case(t->data, t); }

test test_of_case(attention_case c) {
    attention_case *kept = scratch(sizeof c);
    *kept = c;
    return (test){.run = run_case, .data = kept, .precisions = c.precisions};
}
