/* Random problems, from every option of a case. */
#include "support/random.h"
#include "attention/fixture.h"
#include "suites.h"
#include "support/fuzz.h"

static const char *const broadcasts[] = {"shrc", "shr1", "sh1c", "s1rc", "s11c", "s111",
                                         "1hrc", "hrc",  "h1c",  "rc",   "c",    ""};

static int or_none(int size) { return size ? size : NONE; }

/* Returns the rows of the side's tensors, and gives each sample's usable length. */
static int draw_side(const attention_case *c, list *offsets, bool packed, int longest,
                     int *lengths) {
    const int samples = c->b == NONE ? 0 : c->b, rows = random_length(!one_in(20), longest);
    for (int b = 0; b < samples; b++) lengths[b] = rows;
    if (!packed) return rows;
    *offsets = (list){samples + 1, {one_in(3) ? random_length(1, 70) : 0}};
    for (int b = 0; b < samples; b++) {
        lengths[b] = one_in(6) ? 0 : random_length(1, longest);
        offsets->values[b + 1] = offsets->values[b] + lengths[b];
        if (c->limit.set && c->limit.value < lengths[b]) lengths[b] = (int)c->limit.value;
    }
    return offsets->values[samples] + (one_in(3) ? random_length(1, 70) : 0);
}

static void draw_visibility(attention_case *c, const int *key_lengths, int longest) {
    const bool begins = one_in(6), ends = one_in(6), diagonal = one_in(8);
    for (int b = 0; b < c->b; b++) {
        const int end = ends ? between(0, key_lengths[b]) : key_lengths[b];
        if (begins) c->key_begin.values[c->key_begin.count++] = between(0, end);
        if (ends) c->key_end.values[c->key_end.count++] = end;
        if (diagonal) c->diagonal.values[c->diagonal.count++] = between(-longest, longest);
    }
    c->causal = one_in(2);
    c->top_left = !diagonal && one_in(4);
    c->left = random_window(longest);
    c->right = random_window(longest);
}

static void draw_single_mod(attention_case *c) {
    switch (between(0, 3)) {
    case 0: c->bias = ONE_OF(broadcasts); break;
    case 1: c->alibi = one_in(2) ? "h" : "sh"; break;
    case 2: c->softcap = (float)random_length(1, 300); break;
    default: c->dropout = (float)between(1, 10) / 10;
    }
}

static void draw_scoring(attention_case *c) {
    c->scale = random_scale();
    c->sinks = one_in(6);
    if (one_in(8)) c->out_scale = (ak_optional_float)AK_SET(one_in(2) ? 0.05F : -3);
    if (one_in(4)) {
        draw_single_mod(c);
        return;
    }
    if (!one_in(3)) return; /* half go to the plain kernels */
    if (one_in(3)) c->mask = ONE_OF(broadcasts);
    if (one_in(2)) c->bias = ONE_OF(broadcasts);
    if (one_in(4)) c->alibi = one_in(2) ? "h" : "sh";
    if (one_in(4)) c->softcap = (float)random_length(1, 50);
    if (one_in(4)) c->dropout = (float)between(1, 10) / 10;
    c->upper_triangle = one_in(6);
}

/* ALiBi would round huge scores, and another scale could push a product out from under a mask. */
static void draw_values(attention_case *c) {
    static const double masks[] = {-INFINITY, -1e9, -1e4};
    if (c->scale.set || c->alibi) return;
    c->values = random_value_kind(c->d);
    if (c->values == NOISE && c->bias && one_in(2)) c->finite_mask = ONE_OF(masks);
}

/* Long problems have few heads and samples. */
static attention_case draw_problem(void) {
    const int breadth = random_length(1, 6),
              longest = (int[]){560, 300, 200, 140, 70, 34}[breadth - 1];
    attention_case c = {.b = one_in(50) ? NONE : between(1, 2 * breadth - 1)};
    c.hk = between(1, (breadth + 1) / 2);
    c.h = c.hk * (one_in(2) ? 1 : between(2, breadth + 1));
    c.d = random_head_size(AK_MAX_HEAD_SIZE);
    c.dv = one_in(5) ? random_head_size(AK_MAX_HEAD_SIZE) : c.d;

    const bool packed_queries = one_in(2), packed_keys = packed_queries != one_in(6);
    if (packed_queries || packed_keys) c.limit = random_window(longest);
    int lengths[LENGTH(c.q_offsets.values)] = {0};
    c.lq = c.lk = or_none(draw_side(&c, &c.q_offsets, packed_queries, longest, lengths));
    if (packed_queries == packed_keys && one_in(2)) {
        c.k_offsets = c.q_offsets;
        c.fused = c.d == c.dv && one_in(3);
    } else {
        c.lk = or_none(draw_side(&c, &c.k_offsets, packed_keys, longest, lengths));
    }
    draw_visibility(&c, lengths, longest);
    draw_scoring(&c);
    c.layout = random_layout();
    c.mixed_layouts = one_in(6);
    c.wide = one_in(2);
    c.merged = one_in(10);
    c.no_lse = !c.merged && one_in(10);
    c.grad_lse = one_in(4);
    c.deterministic = one_in(4);
    draw_values(&c);
    c.deterministic_forward = c.deterministic && one_in(2);
    return c;
}

static void draw_structure(attention_case *c) {
    static const char *const usual[] = {"shrc", "s1rc", "hrc", "rc", "s11c"};
    c->structure = random_structure();
    if (!c->mask) c->mask = one_in(4) ? ONE_OF(broadcasts) : ONE_OF(usual);
    for (int i = 0; i < LENGTH(c->block); i++) c->block[i] = random_block_size();
    if (one_in(4)) c->mask_margin = random_length(1, 150);
}

/* Most have several cells each way. */
static attention_case draw_prepared_case(void) {
    attention_case c = draw_problem();
    for (int tries = 0; tries < 6 && (c.lq <= 64 || c.lk <= 128); tries++) c = draw_problem();
    draw_structure(&c);
    c.form = (mask_form)between(FROM_PAIRS, MASK_FORMS - 1);
    c.counted = one_in(2);
    return c;
}

/* A GPU prepares a plain mask of 2^22 pairs itself. All samples but one have few keys in use, which
 * keeps the reference quick. */
static attention_case draw_large_mask_case(void) {
    attention_case c = {.b = 8, .h = 4, .hk = 1 << between(0, 2), .d = 32 << between(0, 2)};
    c.lq = between(128, 512);
    c.lk = (1 << 22) / (c.b * c.h * c.lq) + between(1, 64);
    int lengths[LENGTH(c.key_end.values)];
    for (int b = 0; b < c.b; b++) lengths[b] = c.lk;
    draw_visibility(&c, lengths, c.lk);
    c.key_begin.count = c.key_end.count = c.b;
    for (int b = 0, full = between(0, c.b - 1); b < c.b; b++) {
        const int keys = b == full ? c.lk : between(0, 20);
        c.key_begin.values[b] = between(0, c.lk - keys);
        c.key_end.values[b] = c.key_begin.values[b] + keys;
    }
    draw_structure(&c);
    c.layout = random_layout();
    c.deterministic = one_in(4);
    return c;
}

/* A GPU copies a shared bias into fragments from 1.5e6 scores, unless keys may start anywhere. */
static attention_case draw_shared_bias_case(void) {
    static const char *const shared[] = {"hrc", "1hrc", "s1rc", "rc"};
    attention_case c = {.b = 8, .hk = between(1, 3), .d = 8 * between(1, 16)};
    c.lq = between(40, 400);
    c.lk = between(40, 400);
    c.h = c.hk * (int)fmax(ceil(1.5e6 / (c.b * c.hk * c.lq * c.lk)), ceil(4.0 / c.hk));
    int lengths[LENGTH(c.key_end.values)] = {0};
    draw_visibility(&c, lengths, c.lk);
    c.left = (ak_optional_int){0};
    c.key_begin.count = 0;
    c.key_end.count = c.b;
    for (int b = 0, full = between(0, c.b - 1); b < c.b; b++)
        c.key_end.values[b] = b == full ? c.lk : between(0, 20);
    c.bias = ONE_OF(shared);
    if (one_in(3)) c.mask = one_in(2) ? "s11c" : "sh1c";
    c.sinks = one_in(6);
    c.layout = random_layout();
    c.grad_lse = one_in(4);
    c.deterministic = one_in(4);
    draw_values(&c);
    return c;
}

static attention_case draw_any_kind(void) {
    attention_case c = draw_problem();
    if (one_in(4)) return draw_prepared_case();
    if (one_in(30)) return draw_large_mask_case();
    if (one_in(15)) return draw_shared_bias_case();
    if (c.mask && one_in(2)) draw_structure(&c);
    return c;
}

static bool is_packed(list offsets) { return offsets.count || offsets.random_up_to; }

/* A table may join any kind of problem, and often takes the place of a bias. */
static attention_case draw_case(void) {
    static const char *const tables[] = {"shc", "s1c", "1hc", "hc", "c"};
    attention_case c = draw_any_kind();
    if (!one_in(c.bias ? 3 : 12)) return c;
    c.bias = ONE_OF(tables);
    c.by_distance = true;
    if (one_in(3)) c.mask_margin = random_length(1, 150);
    if (is_packed(c.q_offsets) || is_packed(c.k_offsets) || c.lq < 1 || c.lk < 1 || one_in(2))
        return c;
    c.grid_width = random_length(1, (int)fmin(c.lq, c.lk));
    c.lq = (c.lq + c.grid_width - 1) / c.grid_width * c.grid_width;
    c.lk = (c.lk + c.grid_width - 1) / c.grid_width * c.grid_width;
    return c;
}

static void run_valid(const test *t) {
    const attention_case c = draw_case();
    expect_case(&c, t);
}

#define INPUTS(a)                                                                                  \
    TARGET(a, q, TIED), TARGET(a, k, TIED), TARGET(a, v, TIED),                                    \
        TARGET(a, q_offsets, TIED | OFFSETS), TARGET(a, k_offsets, TIED | OFFSETS),                \
        TARGET(a, key_begin, BOUNDED), TARGET(a, key_end, BOUNDED), TARGET(a, diagonal, BOUNDED),  \
        TARGET(a, mask, 0), TARGET(a, bias, 0), TARGET(a, alibi_slopes, 0),                        \
        TARGET(a, sinks, TIED), TARGET(a, dropout_seed, 0),                                        \
        TARGET(a, prepared_mask.storage, OPAQUE)

static void run_fuzzed(const test *t) {
    const attention_case c = draw_case();
    const fixture made = new_fixture(&c, t);
    FOR_EACH_BACKEND(on) {
        stage s = new_stage(on);
        ak_attention_args a = stage_forward(&s, &made);
        const target forward[] = {INPUTS(a), ATTENTION_OUTPUTS(a)};
        fuzz_arguments(&s, attention_forward, &a, forward, LENGTH(forward));
        if (!made.in.grad_out.data) continue;

        s = new_stage(on);
        ak_attention_backward_args g = stage_backward(&s, &made, made.exact, &a);
        const target backward[] = {INPUTS(a), ATTENTION_GRADIENTS(a, g),
                                   TARGET(g, grad_bias, WRITTEN | TIED),
                                   TARGET(g, grad_sinks, WRITTEN | TIED)};
        fuzz_arguments(&s, attention_backward, &g, backward, LENGTH(backward));
    }
}

void add_attention_random_tests(void) {
    add_random_tests("attention", run_valid, run_fuzzed, IN_FP32 | IN_TF32 | IN_FP16 | IN_BF16);
}
