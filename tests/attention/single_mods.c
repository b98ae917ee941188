/* The cases with exactly one score mod, for which a GPU has variants of their own. */
#include "attention/fixture.h"
#include "suites.h"

#define FAR_SLOPE 0.25

/* ---- Edits of the random inputs ---- */

/* The plain formula's 16-bit scores would be so far off that they excused any result. */
static void set_slopes(attention_inputs *in, double even_heads, double odd_heads) {
    const array slopes = in->alibi_slopes;
    FOR_EACH(slopes, s, h, r, c) * at(&slopes, s, h, r, c) = h % 2 ? odd_heads : even_heads;
    in->fp32_scores = true;
}

static void steepen_slopes(attention_inputs *in) { set_slopes(in, 4, 0.75); }
static void fix_slopes(attention_inputs *in) { set_slopes(in, FAR_SLOPE, 0.03); }
static void favour_far_keys(attention_inputs *in) { set_slopes(in, -0.25, 0); }

/* The first head's lse is coarse, though none of its scores is large. */
static void raise_first_sink(attention_inputs *in) { in->sinks.data[0] = 30000; }

/* Padded on the left, padded on the right, and empty. The other samples are whole. */
static void pad_samples(attention_inputs *in) {
    const int keys = in->mask.shape[COLUMNS];
    fill(in->mask, 1);
    fill(slice(slice(in->mask, SAMPLES, 0, 1), COLUMNS, 0, keys / 2 + 3), 0);
    fill(slice(slice(in->mask, SAMPLES, 1, 2), COLUMNS, keys / 3, keys), 0);
    fill(slice(in->mask, SAMPLES, 2, 3), 0);
}

/* A whole block of keys, a whole row, and scattered pairs. */
static void hide_by_bias(attention_inputs *in) {
    FOR_EACH(in->bias, s, h, i, j) {
        if (j < 130 || i == 77 || (i + j) % 11 == 0) *at(&in->bias, s, h, i, j) = -INFINITY;
    }
}

static void expand_samples(attention_inputs *in) { in->bias.steps[SAMPLES] = 0; }
static void expand_heads(attention_inputs *in) { in->bias.steps[HEADS] = 0; }

/* ---- The tables ---- */

/* clang-format off */

/* A bias has its variants only if 4 samples or heads share it, under 1.5e6 scores. Narrow heads and
 * short key ranges keep the reference quick. */
static const attention_case bias_cases[] = {
    {"swin", .b = 209, .h = 3, .lq = 49, .d = 32, .bias = "hrc", .precisions = IN_BF16},
    {"one_tile", .b = 184, .lq = 64, .d = 8, .bias = "1hrc", .causal = true, .precisions = IN_FP16},
    {"vit", FEW_KEYS(197), .h = 5, .lq = 197, .d = 64, .bias = "hrc"},
    {"causal", FEW_KEYS(300), .h = 3, .lq = 300, .d = 128, .bias = "hrc", .causal = true},
    {"by_heads", FEW_KEYS(290), .h = 4, .hk = 2, .lq = 170, .lk = 301, .d = 40, .bias = "s1rc"},
    {"by_both", FEW_KEYS(257), .hk = 1, .lq = 333, .lk = 290, .d = 80, .bias = "rc",
     .causal = true, .sinks = true, .out_scale = AK_SET(-3), .grad_lse = true},
    {"one_tile", .b = 12, .h = 53, .hk = 1, .lq = 49, .d = 40, .bias = "s1rc",
     .key_end = LIST(49, 1, 0, 17, 5, 33, 2, 9, 48, 16, 3, 4)},
    {"whole_tiles", .b = 6, .lq = 256, .lk = 512, .d = 16, .bias = "hrc", .precisions = IN_FP16},
    {"causal_more_keys", FEW_KEYS(700), .lq = 140, .lk = 700, .d = 32, .bias = "hrc",
     .causal = true, .out_scale = AK_SET(0.05F)},
    {"right_window", FEW_KEYS(330), .lq = 300, .lk = 330, .d = 72, .bias = "rc",
     .right = AK_SET(65), .top_left = true, .precisions = IN_BF16},
    {"diagonal", .b = 5, .h = 4, .lq = 270, .lk = 280, .d = 8, .bias = "s1rc", .causal = true,
     .diagonal = LIST(0, 67, -70, 300, -300), .precisions = IN_FP16},
    {"long_keys", .b = 4, .h = 1, .lq = 100, .lk = 3777, .d = 40, .bias = "rc", .causal = true,
     .key_end = LIST(3777, 0, 700, 9), .precisions = IN_FP16},
    {"long_keys", .b = 4, .h = 1, .lq = 70, .lk = 5400, .d = 80, .bias = "rc",
     .key_end = LIST(5399, 1, 300, 9), .finite_mask = -INFINITY, .precisions = IN_BF16},
    {"many_tiles", FEW_KEYS(130), .h = 36, .hk = 12, .lq = 40, .lk = 133, .d = 72, .bias = "hrc",
     .precisions = IN_FP16},
    {"backward_only", .b = 2, .h = 4, .lq = 440, .d = 8, .bias = "hrc",
     .key_end = LIST(440, 9), .precisions = IN_BF16}, /* two suffice there */
    {"scale_negative", FEW_KEYS(310), .lq = 310, .d = 16, .bias = "hrc", .scale = AK_SET(-0.3F),
     .precisions = IN_BF16},
    {"merged", FEW_KEYS(310), .lq = 310, .d = 72, .bias = "hrc", .merged = true,
     .precisions = IN_FP16},

    {"transposed", FEW_KEYS(301), .lq = 330, .lk = 301, .d = 16, .bias = "hrc",
     .layout = TRANSPOSED, .precisions = IN_BF16},
    {"odd_rows", FEW_KEYS(310), .lq = 310, .d = 40, .bias = "hrc", .layout = ODD_ROWS,
     .precisions = IN_FP16},
    {"mirrored", FEW_KEYS(310), .lq = 310, .d = 16, .bias = "hrc", .layout = MIRRORED,
     .precisions = IN_FP16},
    {"stepped", FEW_KEYS(310), .lq = 310, .d = 16, .bias = "rc", .layout = STEPPED,
     .precisions = IN_BF16},
    {"shifted", FEW_KEYS(312), .lq = 312, .d = 16, .bias = "rc", .layout = SHIFTED,
     .precisions = IN_BF16},
    /* Key ranges would put NaN into the one copy. */
    {"expanded_samples", .b = 10, .h = 4, .lq = 197, .d = 8, .bias = "shrc",
     .edit = expand_samples, .precisions = IN_BF16},
    {"expanded_heads", FEW_KEYS(220), .h = 4, .lq = 220, .d = 40, .bias = "shrc",
     .edit = expand_heads, .precisions = IN_FP16},

    {"padded", .b = 5, .h = 4, .hk = 2, .lq = 250, .lk = 301, .d = 8, .bias = "hrc",
     .mask = "s11c", .edit = pad_samples, .precisions = IN_BF16},
    {"padded", FEW_KEYS(300), .lq = 320, .lk = 300, .d = 80, .bias = "rc", .mask = "s11c",
     .edit = pad_samples, .precisions = IN_FP16},
    {"holes", .b = 5, .h = 4, .lq = 250, .lk = 301, .d = 8, .bias = "hrc", .mask = "sh1c",
     .causal = true, .precisions = IN_FP16},
    {"holes", FEW_KEYS(310), .lq = 310, .d = 40, .bias = "hrc", .mask = "c",
     .precisions = IN_BF16},
    {"holes", FEW_KEYS(310), .lq = 310, .d = 80, .bias = "hrc", .mask = "s11c", .sinks = true,
     .precisions = IN_BF16},

    /* One row of fragments serves all the queries. */
    {"of_keys", FEW_KEYS(310), .lq = 310, .d = 40, .bias = "s11c"},
    {"of_keys", FEW_KEYS(600), .lq = 170, .lk = 600, .d = 128, .bias = "h1c", .causal = true,
     .mask = "s11c", .precisions = IN_BF16},
    {"least_of_keys", FEW_KEYS(312), .lq = 310, .lk = 312, .d = 16, .bias = "s11c", .finite_mask = -INFINITY},

    {"least", FEW_KEYS(310), .lq = 310, .d = 16, .bias = "hrc", .finite_mask = -INFINITY,
     .causal = true},
    {"least", FEW_KEYS(310), .lq = 310, .d = 80, .bias = "rc", .finite_mask = -INFINITY},
    {"1e4", FEW_KEYS(310), .lq = 310, .d = 40, .bias = "hrc", .finite_mask = -1e4},
    {"infinite", FEW_KEYS(310), .lq = 310, .d = 40, .bias = "hrc", .edit = hide_by_bias,
     .precisions = IN_FP16},
    {"infinite", FEW_KEYS(310), .lq = 310, .d = 80, .bias = "rc", .edit = hide_by_bias,
     .causal = true, .precisions = IN_BF16},
    {"huge_scores", FEW_KEYS(310), .lq = 310, .d = 32, .bias = "hrc", .values = HUGE_SCORES},
    {"huge_scores", FEW_KEYS(310), .lq = 310, .d = 80, .bias = "rc", .values = HUGE_SCORES,
     .causal = true, .precisions = IN_BF16},
    {"dominant_keys", FEW_KEYS(400), .lq = 240, .lk = 400, .d = 64, .bias = "hrc",
     .values = DOMINANT_KEYS, .precisions = IN_FP16},
    {"rising_scores", FEW_KEYS(700), .lq = 140, .lk = 700, .d = 80, .bias = "rc",
     .values = RISING_SCORES, .precisions = IN_FP16},

    {"deterministic", FEW_KEYS(310), .hk = 1, .lq = 310, .d = 40, .bias = "hrc",
     .deterministic = true, .precisions = IN_BF16},
    {"deterministic_short", .b = 209, .h = 3, .lq = 49, .d = 8, .bias = "hrc",
     .deterministic = true, .precisions = IN_FP16},
};

/* These run with ALiBi, a softcap and dropout in turn, at their head size and at twice that. */
static const attention_case shapes[] = {
    {"full", .h = 1, .lq = 200, .lk = 530, .d = 64},
    {"causal", .h = 1, .lq = 400, .d = 64, .causal = true},
    {"causal_more_keys", .hk = 1, .lq = 70, .lk = 333, .d = 40, .causal = true},
    {"causal_more_queries", .h = 1, .lq = 401, .lk = 150, .d = 40, .causal = true, .grad_lse = true},
    {"window", .h = 1, .lq = 450, .lk = 500, .d = 40, WINDOW(270, 17), .top_left = true},
    {"key_ranges", .b = 4, .h = 1, .lq = 70, .lk = 530, .d = 40, .wide = true,
     .key_begin = LIST(5, 128, 200, 131), .key_end = LIST(519, 256, 200, 140)},
    {"diagonal", .b = 4, .h = 1, .lq = 100, .lk = 270, .d = 40, .causal = true,
     .diagonal = LIST(67, -70, 300, -200)},
    {"varlen", .h = 1, .q_offsets = LIST(3, 200, 200, 201, 270, 275), .lq = 280, .d = 64,
     .k_offsets = LIST(1, 298, 310, 440, 470, 470), .lk = 477, .causal = true},
    {"gqa", .b = 2, .h = 6, .hk = 2, .lq = 37, .lk = 150, .d = 40, .sinks = true,
     .out_scale = AK_SET(-3), .grad_lse = true},
    {"split_kv", .b = 2, .h = 1, .lq = 20, .lk = 2777, .d = 40, .causal = true,
     .key_begin = LIST(0, 2500)},
    {"many_tiles", .b = 7, .h = 60, .hk = 30, .lq = 5, .lk = 9, .d = 40},
    {"merged", .h = 1, .lq = 140, .lk = 200, .d = 64, .merged = true},
    {"scale_negative", .h = 1, .lq = 140, .d = 40, .scale = AK_SET(-0.3F)},
    {"deterministic", .hk = 1, .lq = 70, .lk = 270, .d = 40, .deterministic = true},
    {"dominant_keys", .h = 1, .lq = 70, .lk = 530, .d = 64, .values = DOMINANT_KEYS},
    {"rising_scores", .h = 1, .lq = 70, .lk = 530, .d = 40, .values = RISING_SCORES},
};

/* These also run at both head sizes. */
static const attention_case cases[] = {
    {"alibi_steep", .lq = 300, .lk = 400, .d = 40, .alibi = "h", .edit = steepen_slopes},
    {"alibi_steep_causal", .lq = 400, .d = 40, .alibi = "h", .causal = true, .sinks = true,
     .edit = steepen_slopes},
    {"alibi_negative", .lq = 140, .lk = 530, .d = 40, .alibi = "h", .causal = true,
     .edit = favour_far_keys},
    {"alibi_steep_more_queries", .lq = 400, .lk = 140, .d = 64, .alibi = "h", .top_left = true,
     .edit = steepen_slopes},
    {"alibi_scale_zero", .h = 1, .lq = 140, .d = 40, .alibi = "h", .scale = AK_SET(0)},

    {"softcap_1", .h = 1, .lq = 140, .lk = 270, .d = 64, .softcap = 1},
    {"softcap_50", .h = 1, .lq = 270, .d = 64, .softcap = 50, .scale = AK_SET(1), .causal = true},
    {"softcap_256", .h = 1, .lq = 140, .lk = 270, .d = 40, .softcap = 256},
    {"softcap_257", .h = 1, .lq = 70, .d = 40, .softcap = 257}, /* the first that is general */
    {"softcap_huge_scores", .h = 1, .lq = 70, .lk = 400, .d = 64, .softcap = 256,
     .values = HUGE_SCORES},
    {"softcap_huge_sink", .lq = 140, .lk = 200, .d = 40, .softcap = 50, .sinks = true,
     .causal = true, .grad_lse = true, .edit = raise_first_sink},
    {"softcap_scale_zero", .h = 1, .lq = 140, .d = 40, .softcap = 5, .scale = AK_SET(0)},

    {"dropout_all", .lq = 70, .lk = 140, .d = 40, .dropout = 1, .grad_lse = true},
    {"dropout_huge_scores", .h = 1, .lq = 140, .lk = 400, .d = 64, .dropout = 0.5F,
     .values = HUGE_SCORES, .causal = true},
};

/* So do these, for the short kernels, whose general variants take all but dropout. */
static const attention_case short_cases[] = {
    {"dropout_one_tile", .b = 3, .lq = 49, .d = 32, .dropout = 0.3F},
    {"dropout_128", .b = 2, .h = 1, .lq = 128, .d = 32, .dropout = 0.1F, .causal = true},
    {"dropout_uneven", .b = 2, .hk = 1, .lq = 70, .lk = 197, .d = 24, .dropout = 0.5F,
     WINDOW(90, 5), .key_end = LIST(197, 150), .sinks = true, .out_scale = AK_SET(0.3F)},
    {"dropout_short_varlen", SELF(2, 19, 19, 83, 230), .lq = 235, .lk = 235, .d = 32,
     .dropout = 0.2F},
    {"dropout_short_all", .lq = 64, .d = 32, .dropout = 1, .grad_lse = true},
    {"dropout_short_huge_scores", .lq = 70, .d = 32, .dropout = 0.2F, .values = HUGE_SCORES},
    {"alibi_short", .b = 2, .lq = 49, .lk = 130, .d = 32, .alibi = "sh", .causal = true},
    {"softcap_short", .b = 2, .hk = 1, .lq = 130, .lk = 49, .d = 24, .softcap = 2},
    {"bias_unshared", .b = 2, .lq = 49, .d = 32, .bias = "shrc"},
};

/* ALiBi, with every key so far from its query that the first head's lse is coarse. Each diagonal
 * moves outward by the distance at which that begins. */
static const attention_case far_cases[] = {
    {"some_rows", .lq = 300, .lk = 140, .d = 64, .diagonal = LIST(0)},
    {"both_sides", .b = 2, .lq = 70, .lk = 300, .d = 40, .diagonal = LIST(400, -200),
     .grad_lse = true},
    {"varlen", .hk = 1, .q_offsets = LIST(1, 71, 100), .k_offsets = LIST(0, 300, 350), .d = 40,
     .diagonal = LIST(400, 40), .key_begin = LIST(7, 0), .key_end = LIST(250, 50), .causal = true},
    {"split_kv", .lq = 20, .lk = 2100, .d = 40, .diagonal = LIST(2200)},
    {"short", .lq = 49, .d = 32, .diagonal = LIST(100)},
};

/* clang-format on */

static void add_case(attention_case c, const char *prefix) {
    if (!c.precisions) c.precisions = IN_16_BITS;
    add_test(test_of_case(c), "attention/single_%s%s_d%d", prefix, c.name, c.d);
}

static void add_at_two_sizes(attention_case c, const char *prefix) {
    add_case(c, prefix);
    c.d *= 2;
    add_case(c, prefix);
}

/* `coarse_lse` is the least one in that precision, as in core/score.h. */
static void add_far_case(attention_case c, precision p, double coarse_lse) {
    const int distance = (int)(coarse_lse / FAR_SLOPE);
    for (int b = 0; b < c.diagonal.count; b++)
        c.diagonal.values[b] += c.diagonal.values[b] < 0 ? -distance : distance;
    c.alibi = "h";
    c.edit = fix_slopes;
    c.precisions = 1U << p;
    add_at_two_sizes(c, "alibi_far_");
}

void add_attention_single_mod_cases(void) {
    for (int i = 0; i < LENGTH(bias_cases); i++) add_case(bias_cases[i], "bias_");
    for (int i = 0; i < LENGTH(shapes); i++) {
        attention_case alibi = shapes[i], softcap = shapes[i], dropout = shapes[i];
        alibi.alibi = i % 2 ? "sh" : "h";
        softcap.softcap = i % 2 ? 30 : 3;
        dropout.dropout = i % 2 ? 0.1F : 0.6F;
        add_at_two_sizes(alibi, "alibi_");
        add_at_two_sizes(softcap, "softcap_");
        add_at_two_sizes(dropout, "dropout_");
    }
    for (int i = 0; i < LENGTH(cases); i++) add_at_two_sizes(cases[i], "");
    for (int i = 0; i < LENGTH(short_cases); i++) add_at_two_sizes(short_cases[i], "");
    for (int i = 0; i < LENGTH(far_cases); i++) {
        add_far_case(far_cases[i], FP16, 0x1p10);
        add_far_case(far_cases[i], BF16, 0x1p14);
    }
}
