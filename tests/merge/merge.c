/* ak_merge and ak_merge_backward against their definition. */
#include "suites.h"
#include "support/accuracy.h"
#include "support/fuzz.h"
#include "support/random.h"
#include "support/scratch.h"

typedef struct {
    const char *name;
    int parts, b, h, rows, d; /* b = 0 is packed */
    double spread;            /* of the lse */
    layout layout;
    bool no_lse, mixed_dtypes, nan;
} merge_case;

typedef struct {
    array out, lse;
} pair;

/* The merged result and then a gradient for each part, or the inputs in the same order. */
typedef struct {
    pair merged, parts[AK_MAX_PARTS];
} pairs;

static ak_dtype dtype_of_part(const merge_case *c, precision p, int part) {
    return c->mixed_dtypes && part % 2 ? AK_F32 : dtype_of(p);
}

static pairs new_pairs(const merge_case *c) {
    pairs all = {{{0}}};
    for (int a = -1; a < c->parts; a++)
        *(a < 0 ? &all.merged : &all.parts[a]) = (pair){zeros(c->b ? c->b : 1, c->h, c->rows, c->d),
                                                        zeros(c->b ? c->b : 1, c->h, c->rows, 1)};
    return all;
}

/* A third of the parts' rows are empty, with either infinity, and their out is NaN. */
static pairs draw_inputs(const merge_case *c, precision p) {
    const pairs in = new_pairs(c);
    round_array(normal(in.merged.out, 1), p);
    round_array(normal(in.merged.lse, c->no_lse ? 0 : 1), FP32);
    for (int a = 0; a < c->parts; a++) {
        const pair part = in.parts[a];
        round_array(normal(part.out, 1), precision_of(dtype_of_part(c, p, a)));
        round_array(normal(part.lse, c->spread), FP32);
        FOR_EACH(part.lse, b, h, i, unused) {
            const double u = random_uniform();
            if (c->nan && u > 0.9) *at(u > 0.95 ? &part.lse : &part.out, b, h, i, 0) = NAN;
            if (u > 0.33) continue;
            *at(&part.lse, b, h, i, 0) = u < 0.1 ? INFINITY : -INFINITY;
            fill(slice(matrix_of(part.out, b, h), ROWS, i, i + 1), NAN);
        }
    }
    return in;
}

/* With `squares`, each sum is of its terms' squares. */
static double term(double x, bool squares) { return squares ? x * x : x; }

static void reference_row(const merge_case *c, const pairs *in, const pairs *r, precision p,
                          bool squares, const int index[3]) {
#define ROW(a) at(&(a), index[0], index[1], index[2], 0)
    double top = -INFINITY, sum = 0, delta = term(-*ROW(in->merged.lse), squares);
    double shares[AK_MAX_PARTS], dots[AK_MAX_PARTS];
    int used[AK_MAX_PARTS], count = 0;
    for (int a = 0; a < c->parts; a++)
        if (!isinf(*ROW(in->parts[a].lse))) used[count++] = a;
    for (int n = 0; n < count; n++) top = fmax(top, *ROW(in->parts[used[n]].lse));
    for (int n = 0; n < count; n++) sum += shares[n] = exp(*ROW(in->parts[used[n]].lse) - top);
    *ROW(r->merged.lse) = squares ? count : rounded(top + log(sum), p == FP64 ? FP64 : FP32);
    for (int n = 0; n < count; n++) {
        const double *out = ROW(in->parts[used[n]].out), *grad = ROW(in->merged.out);
        shares[n] = term(rounded(shares[n] / sum, p), squares);
        dots[n] = 0;
        for (int i = 0; i < c->d; i++) {
            ROW(r->merged.out)[i] += rounded(shares[n] * term(out[i], squares), p);
            ROW(r->parts[used[n]].out)[i] = rounded(shares[n] * term(grad[i], squares), p);
            dots[n] += rounded(term(grad[i] * out[i], squares), p);
        }
        delta += shares[n] * dots[n];
    }
    for (int n = 0; n < count; n++)
        *ROW(r->parts[used[n]].lse) = shares[n] * (squares ? dots[n] + delta : dots[n] - delta);
}

static pairs reference(const merge_case *c, const pairs *in, precision p, bool squares) {
    const pairs r = new_pairs(c);
    FOR_EACH(r.merged.lse, b, h, i, unused) reference_row(c, in, &r, p, squares, (int[]){b, h, i});
    round_array(r.merged.out, p);
    return r;
}

static ak_status call_forward(const void *args, const ak_context *context) {
    return ak_merge(args, context);
}

static ak_status call_backward(const void *args, const ak_context *context) {
    return ak_merge_backward(args, context);
}

static const operation forward = {call_forward}, backward = {call_backward};

static const char *out_axes(const merge_case *c) { return c->b ? "srhc" : "rhc"; }
static const char *lse_axes(const merge_case *c) { return c->b ? "shr" : "hr"; }

typedef ak_tensor placer(stage *s, array a, ak_dtype dtype, const char *axes, layout order);

static ak_partial stage_pair(stage *s, const merge_case *c, placer *place, pair p, ak_dtype dtype) {
    ak_partial staged = {.out = place(s, p.out, dtype, out_axes(c), c->layout)};
    staged.lse = place(s, p.lse, AK_F32, lse_axes(c), c->layout);
    return staged;
}

static const ak_partial *stage_parts(stage *s, const merge_case *c, placer *place, const pairs *in,
                                     precision p) {
    ak_partial *parts = scratch(c->parts * sizeof *parts);
    for (int a = 0; a < c->parts; a++)
        parts[a] = stage_pair(s, c, place, in->parts[a], dtype_of_part(c, p, a));
    return parts;
}

static void expect_pair(stage *s, const merge_case *c, ak_partial got, const pair want[3],
                        result_kind kind, precision p) {
    expect_accurate(kind == RESULT ? "out" : "grad_out", stage_read(s, got.out, out_axes(c)),
                    (expectation){want[0].out, want[1].out, want[2].out}, kind, p, got.out.dtype);
    if (!got.lse.data) return;
    expect_accurate(kind == RESULT ? "lse" : "grad_lse", stage_read(s, got.lse, lse_axes(c)),
                    (expectation){want[0].lse, want[1].lse, want[2].lse}, kind,
                    kind == RESULT ? FP32 : p, AK_F32);
}

static void run_case(const test *t) {
    const merge_case *c = t->data;
    const precision p = t->precision;
    pairs in = draw_inputs(c, p);
    const pairs exact = reference(c, &in, FP64, false), plain = reference(c, &in, p, false);
    const pairs terms = reference(c, &in, FP64, true);
    if (c->no_lse) in.merged.lse.data = NULL;
    FOR_EACH_BACKEND(on) {
        stage s = new_stage(on);
        ak_merge_args args = {sizeof args, stage_parts(&s, c, stage_input, &in, p), c->parts};
        args.merged = stage_pair(&s, c, stage_output, in.merged, dtype_of(p));
        if (!stage_run(&s, forward, &args)) continue;
        expect_pair(&s, c, args.merged, (pair[]){exact.merged, plain.merged, terms.merged}, RESULT,
                    p);
        expect_intact(&s);
        if (t->forward_only) continue;

        ak_merge_backward_args grads = {sizeof grads, &args};
        grads.grad_merged = stage_pair(&s, c, stage_input, in.merged, dtype_of(p));
        grads.grad_parts = stage_parts(&s, c, stage_output, &in, p);
        if (!stage_run(&s, backward, &grads)) continue;
        for (int a = 0; a < c->parts; a++)
            expect_pair(&s, c, grads.grad_parts[a],
                        (pair[]){exact.parts[a], plain.parts[a], terms.parts[a]}, GRADIENT, p);
        expect_intact(&s);
    }
}

static void refuse_bad_arguments(const test *t) {
    static const merge_case c = {"", 2, 2, 2, 3, 8, 1};
    const pairs in = draw_inputs(&c, t->precision);
    FOR_EACH_BACKEND(on) {
        stage s = new_stage(on);
        ak_merge_args args = {sizeof args, stage_parts(&s, &c, stage_input, &in, FP16), 2};
        args.merged = stage_pair(&s, &c, stage_output, in.merged, AK_F16);
        const ak_merge_args good_args = args;
        const ak_partial *good_outputs = stage_parts(&s, &c, stage_output, &in, FP16);
#define REFUSE(op, change, status, words)                                                          \
    do {                                                                                           \
        ak_partial parts[] = {good_args.parts[0], good_args.parts[1]};                             \
        ak_partial outputs[] = {good_outputs[0], good_outputs[1]};                                 \
        ak_merge_backward_args grads = {sizeof grads, &args, good_args.merged, outputs};           \
        args = good_args;                                                                          \
        args.parts = parts;                                                                        \
        change;                                                                                    \
        expect_refusal(&s, op, (op).run == call_forward ? (void *)&args : &grads, status, words);  \
    } while (0)
        REFUSE(forward, args.part_count = 0, AK_INVALID, "part_count is 0");
        REFUSE(forward, args.part_count = 33, AK_UNSUPPORTED, "part_count is 33");
        REFUSE(forward, args.parts = NULL, AK_INVALID, "parts is NULL");
        REFUSE(forward, parts[0].out.shape[3] = 513, AK_UNSUPPORTED, "head size 513");
        REFUSE(forward, parts[1].out.shape[1] = 2, AK_INVALID, "parts[1].out has shape");
        REFUSE(forward, parts[1].lse = (ak_tensor){0}, AK_INVALID, "parts[1].lse is required");
        REFUSE(forward, args.merged.lse.dtype = AK_F16, AK_INVALID, "merged.lse has dtype");
        REFUSE(forward, args.merged.out = parts[1].out, AK_INVALID, "overlaps parts[1].out");
        REFUSE(backward, grads.forward = NULL, AK_INVALID, "forward is NULL");
        REFUSE(backward, grads.grad_parts = NULL, AK_INVALID, "grad_parts is NULL");
        REFUSE(backward, outputs[1].out.dtype = AK_BF16, AK_INVALID, "grad_parts[1].out has dtype");
        REFUSE(backward, outputs[1].lse = parts[0].lse, AK_INVALID, "overlaps parts[0].lse");
        REFUSE(backward, outputs[0].out = args.merged.out, AK_INVALID, "overlaps grad_merged.out");
    }
}

static merge_case draw_case(void) {
    merge_case c = {.parts = one_in(10) ? between(1, AK_MAX_PARTS) : between(1, 4)};
    c.b = between(0, 3);
    c.h = between(1, 4);
    c.rows = random_length(0, 130 / c.parts);
    c.d = random_head_size(AK_MAX_HEAD_SIZE);
    c.spread = random_length(1, 100);
    c.layout = random_layout();
    c.no_lse = one_in(4);
    c.mixed_dtypes = one_in(4);
    c.nan = one_in(8);
    return c;
}

static void run_valid(const test *t) {
    const merge_case c = draw_case();
    test drawn = *t;
    drawn.data = &c;
    run_case(&drawn);
}

static int add_targets(target *all, int count, const char *name, const ak_partial *parts,
                       int part_count, unsigned traits) {
    for (ak_partial *part = (ak_partial *)parts; part < parts + part_count; part++) {
        all[count++] = (target){name, &part->out, traits | TIED};
        all[count++] = (target){name, &part->lse, traits | TIED};
    }
    return count;
}

static void run_fuzzed(const test *t) {
    const merge_case c = draw_case();
    const precision p = t->precision;
    const pairs in = draw_inputs(&c, p);
    FOR_EACH_BACKEND(on) {
        stage s = new_stage(on);
        target all[4 * AK_MAX_PARTS + 2];
        ak_merge_args args = {sizeof args, stage_parts(&s, &c, stage_input, &in, p), c.parts};
        args.merged = stage_pair(&s, &c, stage_output, in.merged, dtype_of(p));
        const int inputs = add_targets(all, 0, "parts", args.parts, c.parts, 0);
        int count = add_targets(all, inputs, "merged", &args.merged, 1, WRITTEN);
        fuzz_arguments(&s, forward, &args, all, count);

        ak_merge_backward_args grads = {sizeof grads, &args};
        grads.grad_merged = stage_pair(&s, &c, stage_input, in.merged, dtype_of(p));
        grads.grad_parts = stage_parts(&s, &c, stage_output, &in, p);
        count = add_targets(all, inputs, "grad_merged", &grads.grad_merged, 1, 0);
        count = add_targets(all, count, "grad_parts", grads.grad_parts, c.parts, WRITTEN);
        fuzz_arguments(&s, backward, &grads, all, count);
    }
}

static const merge_case cases[] = {
    {"two_parts", 2, 3, 5, 70, 128, 2},
    {"one_part", 1, 1, 1, 9, 64, 2},
    {"most_parts", AK_MAX_PARTS, 1, 2, 19, 32, 2},
    {"packed", 3, 0, 3, 101, 96, 2},
    {"no_rows", 2, 2, 2, 0, 8, 2},
    {"far_apart", 4, 2, 2, 40, 256, 300},
    {"no_lse", 2, 2, 2, 33, 40, 2, .no_lse = true},
    {"mixed_dtypes", 3, 2, 2, 33, 64, 2, .mixed_dtypes = true},
    {"nan", 3, 2, 2, 70, 16, 2, .nan = true},
    {"d1", 2, 2, 3, 50, 1, 2},
    {"d7", 2, 2, 3, 50, 7, 2},
    {"d100", 2, 2, 3, 11, 100, 2},
    {"d129", 2, 2, 3, 11, 129, 2},
    {"d257", 2, 2, 3, 11, 257, 2},
    {"d512", 3, 0, 5, 19, 512, 2},
};

void add_merge_tests(void) {
    test t = {.run = run_case, .precisions = IN_FP32 | IN_FP16 | IN_BF16};
    for (int i = 0; i < LENGTH(cases); i++) {
        t.data = &cases[i];
        add_test(t, "merge/%s", cases[i].name);
    }
    for (layout order = DENSE; order < LAYOUTS; order++) {
        merge_case *c = scratch(sizeof *c);
        *c = (merge_case){layout_name(order), 3, 2, 3, 17, 72, 2, order};
        t.data = c;
        add_test(t, "merge/layout_%s", c->name);
    }
    add_test((test){refuse_bad_arguments, .precisions = IN_FP16}, "merge/bad_arguments");
    add_random_tests("merge", run_valid, run_fuzzed, t.precisions);
}
