/* With the forward's `deterministic`, a sample has the same bits alone as in its batch. */
#include "attention/fixture.h"
#include "suites.h"

static array sample_of(array a, int sample) {
    return a.shape[SAMPLES] > 1 ? slice(a, SAMPLES, sample, sample + 1) : a;
}

static array queries_of(const fixture *t, array a, int sample) {
    const interval rows = query_rows(&t->in, sample);
    return slice(sample_of(a, sample), ROWS, rows.begin, rows.end);
}

static array keys_of(const fixture *t, array a, int sample) {
    const interval rows = key_rows(&t->in, sample);
    return slice(sample_of(a, sample), ROWS, rows.begin, rows.end);
}

static attention_results results_of(const fixture *t, attention_results r, int sample) {
    return (attention_results){queries_of(t, r.out, sample), queries_of(t, r.lse, sample),
                               queries_of(t, r.grad_q, sample), keys_of(t, r.grad_k, sample),
                               keys_of(t, r.grad_v, sample)};
}

static array offsets_for(array tokens) { return listed((list)LIST(0, tokens.shape[ROWS])); }

/* A mask or bias that is no larger than the sample needs. */
static array pairs_of(const attention_inputs *alone, array a, int sample) {
    a = sample_of(a, sample);
    if (a.shape[ROWS] > 1) a = slice(a, ROWS, 0, alone->q.shape[ROWS]);
    return a.shape[COLUMNS] > 1 ? slice(a, COLUMNS, 0, alone->k.shape[ROWS]) : a;
}

static fixture alone(const fixture *batch, int sample) {
    fixture t = *batch;
    attention_inputs *in = &t.in;
    in->samples = 1;
    in->q = queries_of(batch, in->q, sample);
    in->grad_out = queries_of(batch, in->grad_out, sample);
    in->k = keys_of(batch, in->k, sample);
    in->v = keys_of(batch, in->v, sample);
    if (in->q_offsets.data) in->q_offsets = offsets_for(in->q);
    if (in->k_offsets.data) in->k_offsets = offsets_for(in->k);
    in->key_end = sample_of(in->key_end, sample);
    in->mask = pairs_of(in, in->mask, sample);
    in->bias = in->bias_by_distance ? sample_of(in->bias, sample) : pairs_of(in, in->bias, sample);
    t.exact = results_of(batch, t.exact, sample);
    return t;
}

/* The first sample, the second and the last. */
static void compare_with_alone(const test *t) {
    attention_case c = *(const attention_case *)t->data;
    c.deterministic_forward = true;
    const fixture batch = new_fixture(&c, t);
    const int samples[] = {0, 1, batch.in.samples - 1};
    FOR_EACH_BACKEND(on) {
        const attention_results results = run_forward(&batch, on);
        const attention_results gradients = run_backward(&batch, results, on);
        expect_right(&batch, results);
        expect_right(&batch, gradients);
        for (int i = 0; i < LENGTH(samples); i++) {
            attention_case unlimited = c;
            unlimited.limit = (ak_optional_int){0};
            fixture one = alone(&batch, samples[i]);
            one.c = &unlimited;
            const attention_results own = run_forward(&one, on);
            expect_same_results(own, results_of(&batch, results, samples[i]));
            expect_same_results(run_backward(&one, own, on),
                                results_of(&batch, gradients, samples[i]));
        }
    }
}

/* 700 tokens, after the first of 200 sequences of 20. */
static void place_among_short(attention_inputs *in) {
    for (int b = 0; b <= in->samples; b++) in->q_offsets.data[b] = 20 * b + (b > 1 ? 680 : 0);
}

/* clang-format off */
static const attention_case cases[] = {
    {"hard26", .b = 201, .lq = 4700, .lk = 4700, .q_offsets = RANDOM_LENGTHS(1), .self = true,
     .causal = true, .edit = place_among_short},
    {"limited", .h = 4, .hk = 1, PACKED(3, 40, 340, 341, 400), .d = 32, .limit = AK_SET(300), .left = AK_SET(150)},
    {"wide_heads", PACKED(0, 30, 230, 240), .d = 160, .causal = true},
    {"packed_mask", .q_offsets = LIST(0, 1, 200, 230), .k_offsets = LIST(0, 600, 700, 730), .mask = "rc"},
    {"packed_queries", .q_offsets = LIST(0, 9, 100, 130), .lk = 300, .mask = "s11c"},
    {"pool", .lq = 8, .k_offsets = LIST(0, 5, 305, 370), .bias = "shrc"},
    {"short", .b = 150, .h = 4, .hk = 2, .lq = 40, .d = 16, .causal = true},
    {"shared_bias", .b = 8, .h = 4, .lq = 230, .d = 16, .bias = "hrc"},
    {"by_distance", .b = 8, .h = 4, .lq = 230, .d = 16, TABLE("hc")},
    {"by_distance_packed", PACKED(0, 30, 330, 470), .d = 16, TABLE("shc"), .causal = true},
    {"one_query", .b = 40, .h = 8, .hk = 2, .lq = 1, .lk = 2100, .d = 16},
    {"one_query_padded", .h = 2, .hk = 1, .b = 3, .lq = 1, .lk = 2100, .key_end = LIST(2100, 7, 900)},
    {"few_queries", .b = 20, .h = 4, .lq = 24, .lk = 300, .d = 16},
    {"prepared", .b = 3, .lq = 140, .lk = 400, MASK("s1rc", RANDOM_BLOCKS, FROM_PAIRS)},
    {"prepared_packed", .h = 1, PACKED(0, 30, 330, 470), MASK("rc", DOCUMENTS, FROM_INTERVALS), .causal = true},
    {"large_mask", .b = 8, .h = 4, .hk = 2, .lq = 260, .lk = 512, .d = 16, MASK("s1rc", RANDOM_BLOCKS, PLAIN_MASK),
     .key_end = LIST(512, 200, 0, 0, 1, 0, 9, 70)},
    {"key_parts", .b = 9, .h = 4, .hk = 1, .lq = 70, .lk = 2100, .d = 16},
};
/* clang-format on */

void add_attention_batch_tests(void) {
    for (int i = 0; i < LENGTH(cases); i++)
        add_test((test){compare_with_alone, &cases[i], .precisions = IN_FP32 | IN_TF32 | IN_BF16},
                 "attention/batch_%s", cases[i].name);
}
