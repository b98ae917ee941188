/* What the accuracy rule cannot say: results that are known exactly, bits that must not move, and
 * that the rule itself sees a bias. */
#include <float.h>

#include "attention/fixture.h"
#include "suites.h"

static void expect_near(const char *name, array got, array want, double bound) {
    long wrong = 0;
    FOR_EACH(got, s, h, r, c)
    wrong += !(fabs(*at(&got, s, h, r, c) - *at(&want, s, h, r, c)) <= bound);
    if (wrong)
        fail("%s: %ld errors > %.2g, up to %.2g", name, wrong, bound, largest_error(got, want));
}

/* One value, or one row, for every row of `like`. */
static array repeated(array row, array like) {
    memcpy(row.shape, like.shape, sizeof row.shape);
    row.steps[ROWS] = 0;
    return row;
}

static array constant(double value, array like) {
    const array one = zeros(1, 1, 1, 1);
    fill(one, value);
    return repeated(one, like);
}

/* ---- Hard input 24: one key outscores the rest by 24 or more ---- */

enum { TOP_KEY = 1000 };

static void raise_one_key(attention_inputs *in) {
    fill(in->q, 0);
    fill(in->k, 0);
    fill(slice(in->q, COLUMNS, 0, 1), 8);
    for (int h = 0; h < in->k.shape[HEADS]; h++) *at(&in->k, 0, h, TOP_KEY, 0) = 24 + h / 4.0;
}

static void copy_top_value(const test *t) {
    const fixture made = draw_fixture(t->data, t);
    const array top_value = slice(made.in.v, ROWS, TOP_KEY, TOP_KEY + 1);
    FOR_EACH_BACKEND(on) {
        const attention_results saved = run_forward(&made, on);
        if (saved.out.data) expect_same_bits("out", saved.out, repeated(top_value, saved.out));
        const array grad_q = run_backward(&made, saved, on).grad_q;
        expect_near("grad_q", grad_q, constant(0, grad_q), 1e-4);
    }
}

/* ---- Hard input 25: all scores are the same, and about 1e8 ---- */

static void tie_all_keys(attention_inputs *in) {
    fill(in->q, 3008);
    fill(in->k, 3008);
    FOR_EACH(in->v, s, h, j, c) * at(&in->v, s, h, j, c) = floor(j / 128.0);
}

static array sum_of_rows(array a) {
    const array sum = zeros(a.shape[SAMPLES], a.shape[HEADS], 1, a.shape[COLUMNS]);
    accumulate(sum, a);
    return sum;
}

static void average_values(const test *t) {
    const fixture made = draw_fixture(t->data, t);
    FOR_EACH_BACKEND(on) {
        const attention_results saved = run_forward(&made, on);
        expect_same_bits("out", saved.out, constant(7.5, saved.out));
        const attention_results got = run_backward(&made, saved, on);
        if (!got.grad_v.data) continue;
        expect_near("grad_q", got.grad_q, constant(0, got.grad_q), FLT_MAX);
        expect_near("grad_k", got.grad_k, constant(0, got.grad_k), FLT_MAX);
        /* Each weight is 2^-11, so only the result is rounded. */
        const array sum = sum_of_rows(made.in.grad_out);
        expect_near("the sum of grad_v", sum_of_rows(got.grad_v), sum,
                    0x1p-8 * largest_error(sum, zeros_like(sum)));
    }
}

/* ---- A row's bits depend only on its query and the keys that it sees ---- */

/* The last third of the tokens change, and every third query before them. */
static void keep_earlier_rows(const test *t) {
    const fixture made = draw_fixture(t->data, t);
    const array kept = zeros(1, 1, made.in.q.shape[ROWS], 1);
    const array kept_keys = zeros(1, 1, made.in.k.shape[ROWS], 1);
    const int later = kept.shape[ROWS] / 3;
    FOR_EACH_CELL(kept, i, c) * cell(&kept, i, c) = i % 3 && i < kept.shape[ROWS] - later;
    fill(slice(kept_keys, ROWS, 0, kept_keys.shape[ROWS] - later), 1);
    fixture changed[INTRUDERS];
    for (int i = 0; i < INTRUDERS; i++) {
        changed[i] = made;
        changed[i].in = with_intruders(made.in, i, kept, kept_keys, t->precision);
    }
    FOR_EACH_BACKEND(on) {
        const attention_results before = run_forward(&made, on);
        for (int i = 0; i < INTRUDERS; i++)
            expect_same_rows(run_forward(&changed[i], on), before, kept);
    }
}

/* ---- The rule ---- */

static void expect_bias_seen(const char *name, array got, expectation want, result_kind kind,
                             precision p) {
    if (!got.data) return;
    for (int sign = -1; sign <= 1; sign++) {
        const array scaled = copy_of(got);
        scale_array(scaled, 1 + sign * 0.005);
        round_array(scaled, p);
        if (is_biased(find_bias(scaled, want, kind, p, dtype_of(p))) != (sign != 0))
            fail("the rule misjudges %s times %g", name, 1 + sign * 0.005);
    }
}

static void see_half_a_percent(const test *t) {
    const fixture made = new_fixture(t->data, t);
    FOR_EACH_BACKEND(on) {
        const attention_results saved = run_forward(&made, on);
        const attention_results got = run_backward(&made, saved, on);
#define EXPECT_SEEN(results, name, kind)                                                           \
    expect_bias_seen(#name, (results).name, EXPECTATION(made, name), kind, t->precision)
        EXPECT_SEEN(saved, out, RESULT);
        EXPECT_SEEN(got, grad_q, GRADIENT);
        EXPECT_SEEN(got, grad_k, GRADIENT);
        EXPECT_SEEN(got, grad_v, GRADIENT);
    }
}

/* clang-format off */
#define HARD24 .h = 32, .lk = 2048, .edit = raise_one_key, .precisions = IN_BF16
#define HARD25 .h = 1, .lk = 2048, .edit = tie_all_keys, .precisions = IN_BF16

/* A CPU takes too long over all 2048 copies of the query. */
static const attention_case hard24 = {"hard24", HARD24, .lq = 2048};

static const attention_case hard24_cases[] = {
    {"few_queries", HARD24, .lq = 40},
    {"one_query", HARD24, .lq = 1},
};

static const attention_case hard25_cases[] = {
    {"d64", HARD25, .lq = 2048},
    {"d128", HARD25, .lq = 2048, .d = 128},
    {"few_queries", HARD25, .lq = 35, .d = 128},
    {"one_query", HARD25, .lq = 1, .d = 128},
    {"general", HARD25, .lq = 130, .d = 96, .dropout = 1e-9F},
};

static const attention_case independent_cases[] = {
    {"d64", .lq = 700, .causal = true},
    {"d128", .h = 1, .lq = 700, .d = 128, .causal = true, .values = DOMINANT_KEYS},
    {"d256", .h = 1, .lq = 400, .d = 256, .causal = true, .values = RISING_SCORES},
    {"d32", .h = 4, .hk = 1, .lq = 400, .d = 32, .causal = true, .values = EARLY_SINK},
    {"short", .b = 3, .lq = 60, .causal = true},
    {"window", .lq = 600, .causal = true, .left = AK_SET(300), .sinks = true},
    {"varlen", SELF(0, 70, 71, 700), .d = 96, .causal = true},
    {"split_kv", .h = 1, .lq = 70, .lk = 2500, .causal = true},
    {"few_queries", .h = 2, .hk = 1, .lq = 6, .lk = 900, .causal = true},
    {"general", .lq = 500, .causal = true, .bias = "hrc", .alibi = "h"},
};

static const attention_case rule_cases[] = {
    {"full", .lq = 100},
    {"causal", .h = 1, .lq = 200, .d = 128, .causal = true},
    {"sharp", .lq = 200, .scale = AK_SET(0.3F)},
};
/* clang-format on */

static void add_table(void (*run)(const test *), const char *name, const attention_case *cases,
                      int count) {
    for (const attention_case *c = cases; c < cases + count; c++)
        add_test((test){run, c, .precisions = c->precisions}, "attention/%s_%s", name, c->name);
}

void add_attention_numerics_tests(void) {
    add_test((test){copy_top_value, &hard24, ON_GPU, IN_BF16}, "attention/hard24");
    add_table(copy_top_value, "hard24", hard24_cases, LENGTH(hard24_cases));
    add_table(average_values, "hard25", hard25_cases, LENGTH(hard25_cases));
    add_table(keep_earlier_rows, "independent", independent_cases, LENGTH(independent_cases));
    add_table(see_half_a_percent, "rule_sees_bias", rule_cases, LENGTH(rule_cases));
}
