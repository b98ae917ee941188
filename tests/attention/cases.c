/* The table of cases. Each runs forward and backward, in each precision, on each back end. */
#include "attention/fixture.h"
#include "suites.h"

/* ---- Edits of the random inputs ---- */

/* Along the keys, scores change by `total` on top of their noise. */
static void tilt_scores(attention_inputs *in, double total) {
    fill(slice(in->q, COLUMNS, 0, 1), 16);
    const array k = slice(in->k, COLUMNS, 0, 1);
    FOR_EACH(k, s, h, j, c) * at(&k, s, h, j, c) = total / (16 * in->scale) * j / k.shape[ROWS];
}

static void rise_slowly(attention_inputs *in) { tilt_scores(in, 24); }
static void rise_steeply(attention_inputs *in) { tilt_scores(in, 400); }
static void fall_steeply(attention_inputs *in) { tilt_scores(in, -400); }

/* Only a few queries meet a late, large score, so their neighbours in a tile have no cause to move
 * their row maximum. */
static void add_late_peaks(attention_inputs *in) {
    const array q = slice(in->q, COLUMNS, 0, 1), k = slice(in->k, COLUMNS, 0, 1);
    FOR_EACH(q, s, h, i, c) * at(&q, s, h, i, c) = i % 37 == 5 ? 4 + i / 8.0 : 0;
    fill(slice(k, ROWS, k.shape[ROWS] - 9, k.shape[ROWS] - 7), 4 / in->scale);
}

static void lower_all_scores(attention_inputs *in) {
    fill(slice(in->q, COLUMNS, 0, 1), 16);
    fill(slice(in->k, COLUMNS, 0, 1), -8 / in->scale);
}

/* A stale row maximum lets weights pass 1, so large values overflow sooner. */
static void rise_with_large_values(attention_inputs *in) {
    rise_slowly(in);
    normal(in->v, 2000);
    normal(in->grad_out, 0.001);
}

static void tie_two_keys(attention_inputs *in, double key) {
    fill(in->q, 0);
    fill(in->k, 0);
    fill(slice(in->q, COLUMNS, 0, 1), 512);
    fill(slice(in->k, COLUMNS, 0, 1), key);
    fill(slice(in->v, ROWS, 0, 1), 1);
    fill(slice(in->v, ROWS, 1, 2), 3);
}

static void tie_far_below_zero(attention_inputs *in) { tie_two_keys(in, -512); }
static void tie_far_above_zero(attention_inputs *in) { tie_two_keys(in, 512); }

static void hide_rows(attention_inputs *in) {
    fill(slice(in->mask, ROWS, 1, 2), 0);
    fill(slice(in->bias, ROWS, 1, 2), -INFINITY);
}

static void hide_first_tiles(attention_inputs *in) {
    fill(slice(in->mask, COLUMNS, 0, 260), 0);
    fill(slice(in->bias, COLUMNS, 0, 260), -INFINITY);
}

/* Padded on the left, padded on the right, empty, and with holes. */
static void pad_samples(attention_inputs *in) {
    fill(slice(in->mask, SAMPLES, 0, 2), 1);
    fill(slice(slice(in->mask, SAMPLES, 0, 1), COLUMNS, 0, 131), 0);
    fill(slice(slice(in->mask, SAMPLES, 1, 2), COLUMNS, 267, in->mask.shape[COLUMNS]), 0);
    fill(slice(in->mask, SAMPLES, 2, 3), 0);
}

/* Every huge row of a head has the same top score, and so has the head's sink. */
static void tie_sinks(attention_inputs *in) {
    const array q = slice(in->q, COLUMNS, 0, PATTERN_COLUMNS);
    FOR_EACH(q, s, h, i, c) {
        if (*at(&q, s, h, i, c)) *at(&q, s, h, i, c) = c ? 0 : h % 2 ? -96 : 160;
    }
    for (int h = 0; h < q.shape[HEADS]; h++)
        in->sinks.data[h] =
            in->scale * (h % 2 ? -96 * *cell(&in->k, 0, 0) : 160 * *cell(&in->k, 1, 0));
}

/* The lse is coarse, and the call's own keys do not explain it. It comes from float64, so the
 * products must be exact: tensor cores round such large sums toward zero, in a forward too. */
static void raise_merged_scores(attention_inputs *in) {
    const double rise = 2048;
    const array factors[] = {in->q, in->k};
    for (const array *a = factors; a < factors + LENGTH(factors); a++)
        FOR_EACH(*a, s, h, r, c) * at(a, s, h, r, c) = rint(*at(a, s, h, r, c) * 16) / 16;
    fill(slice(in->q, COLUMNS, 0, 1), 128);
    fill(slice(in->k, COLUMNS, 0, 1), rise / (128 * in->scale));
    FOR_EACH(in->other_lse, s, h, i, c) * at(&in->other_lse, s, h, i, c) += rise;
    in->fp32_scores = true;
}

/* Each element lies halfway between two TF32 numbers, which kernels could round differently. */
static void tie_every_rounding(attention_inputs *in) {
    fill(in->q, 8 + 0x1p-8);
    fill(in->k, 8 + 0x1p-8);
    fill(in->bias, 0);
}

static void spread_sinks(attention_inputs *in) {
    const double sinks[] = {-INFINITY, -200, 0, 60};
    memcpy(in->sinks.data, sinks, sizeof sinks);
}

static void plant_nan(array a) {
    if (a.data) *at(&a, 1, 1, 70, 3) = NAN;
}

static void nan_in_q(attention_inputs *in) { plant_nan(in->q); }
static void nan_in_k(attention_inputs *in) { plant_nan(in->k); }
static void nan_in_v(attention_inputs *in) { plant_nan(in->v); }
static void nan_in_bias(attention_inputs *in) { plant_nan(in->bias); }
static void nan_in_grad_out(attention_inputs *in) { plant_nan(in->grad_out); }

static void expand_grad_out(attention_inputs *in) {
    memset(in->grad_out.steps, 0, sizeof in->grad_out.steps);
}

static void expand_keys(attention_inputs *in) {
    in->k.steps[SAMPLES] = in->v.steps[HEADS] = in->q.steps[HEADS] = 0;
}

static void expand_rows(attention_inputs *in) { in->q.steps[ROWS] = in->v.steps[COLUMNS] = 0; }

static void make_pairs(attention_inputs *in) {
    for (int b = 0; b <= in->samples; b++) in->q_offsets.data[b] = in->k_offsets.data[b] = 2 * b;
}

/* ---- The tables ---- */

/* clang-format off */

/* The slowest come first, so that they do not finish last. */
static const attention_case cases[] = {
    {"few_queries_biased", .b = 2, .h = 6, .hk = 2, .lq = 3, .lk = 901, .mask = "sh1c", .bias = "hrc",
     .alibi = "h", .key_begin = LIST(0, 77), .causal = true},
    {"hard6_dense", .b = 70000, .h = 1, .lq = 2, .d = 16, .precisions = IN_BF16},
    {"hard6_packed", .b = 70000, .h = 1, RAGGED(1, 1), .lq = 140000, .lk = 140000, .d = 16,
     .edit = make_pairs, .precisions = IN_FP16},
    {"long_causal", .h = 1, .lq = 1160, .d = 128, .causal = true},
    {"long_full", .h = 1, .lq = 1025, .lk = 1100},
    {"long_window", .h = 1, .lq = 1100, .causal = true, .left = AK_SET(400)},
    {"long_keys", .h = 4, .hk = 1, .lq = 20, .lk = 2100, .d = 128, .causal = true},
    {"long_queries", .lq = 2100, .lk = 20, .d = 128},
    {"hard21_deterministic", .h = 2, .hk = 1, PACKED(0, 700, 1000), .causal = true,
     .deterministic = true},

    /* Too few tiles for a GPU, which divides the keys. */
    {"parts_full", .b = 2, .h = 2, .hk = 1, .lq = 70, .lk = 2777, .d = 40, .dv = 33},
    {"parts_causal", .h = 1, .lq = 300, .lk = 2500, .d = 128, .causal = true, .no_lse = true},
    {"parts_empty", .b = 4, .h = 1, .lq = 66, .lk = 2600, .key_begin = LIST(0, 1301, 9, 700),
     .key_end = LIST(70, 2600, 9, 2000), .diagonal = LIST(-9, 2500, 0, 1500), .causal = true},
    {"parts_general", .h = 2, .lq = 70, .lk = 2400, .d = 160, .mask = "c", .alibi = "h",
     .dropout = 0.2F, .out_scale = AK_SET(-2), .layout = TRANSPOSED},
    {"parts_deterministic", .h = 2, .lq = 40, .lk = 2500, .causal = true, .deterministic = true},
    {"parts_rising", .h = 1, .lq = 70, .lk = 2400, .edit = rise_steeply},

    /* A bias that is shared widely enough for a GPU to copy it into squares. */
    {"squares_by_head", .b = 24, .h = 2, .lq = 210, .lk = 201, .d = 16, .bias = "hrc",
     .precisions = IN_BF16},
    {"squares_by_sample", .b = 2, .h = 24, .hk = 3, .lq = 193, .lk = 290, .d = 72, .bias = "s1rc",
     .key_end = LIST(290, 133), .causal = true, .layout = TRANSPOSED, .precisions = IN_FP16},
    {"squares_padded", .b = 4, .h = 6, .hk = 2, .lq = 230, .lk = 400, .d = 8, .bias = "hrc",
     .mask = "s11c", .dropout = 0.1F, .edit = pad_samples, .precisions = IN_BF16},
    {"squares_wide", .b = 13, .h = 8, .lq = 130, .d = 136, .bias = "rc", .deterministic = true,
     .precisions = IN_BF16},

    /* More tiles than a persistent grid has blocks, several times over. */
    {"many_heads", .b = 7, .h = 80, .lq = 9, .lk = 12},
    {"many_heads_d128", .b = 5, .h = 88, .hk = 44, .lq = 5, .d = 128, .causal = true},
    {"many_heads_d256", .b = 3, .h = 100, .lq = 3, .d = 256},
    {"many_query_tiles", .b = 5, .h = 32, .hk = 8, .lq = 200, .lk = 6, .causal = true,
     .precisions = IN_FP32 | IN_BF16},
    {"many_key_tiles", .b = 5, .h = 32, .lq = 3, .lk = 270, .precisions = IN_FP32 | IN_FP16},
    {"many_causal_tiles", .b = 3, .h = 48, .hk = 12, .lq = 200, .causal = true,
     .precisions = IN_BF16},
    {"many_samples", .b = 300, RAGGED(8, 8), .causal = true},
    {"many_uneven_samples", .b = 60, .h = 6, .hk = 2, RAGGED(150, 150), .left = AK_SET(70),
     .precisions = IN_FP16},
    {"many_heads_general", .b = 7, .h = 60, .lq = 9, .bias = "h1c", .sinks = true},

    {"one_token", .lq = 1, .h = 1},
    {"one_key", .lq = 70, .lk = 1, .d = 256},
    {"one_query", .b = 3, .h = 8, .hk = 2, .lq = 1, .lk = 300, .d = 128, .causal = true},
    {"one_query_top_left", .lq = 1, .lk = 70, .causal = true, .top_left = true},
    {"no_keys", .b = 2, .lq = 70, .lk = NONE},
    {"no_keys_sinks", .lq = 5, .lk = NONE, .sinks = true, .grad_lse = true},
    {"no_queries", .b = 2, .lq = NONE, .lk = 70, .bias = "h1c", .sinks = true},
    {"no_samples", .b = NONE, .lq = 5, .bias = "rc", .sinks = true},
    {"no_heads", .h = NONE, .lq = 5},
    {"no_heads_padded", .b = 2, .h = NONE, .lq = 32, .lk = 200, .mask = "sh1c"},
    {"no_lse", .b = 2, .lq = 140, .causal = true, .no_lse = true},
    {"no_lse_packed", PACKED(2, 9, 80), .lq = 85, .softcap = 9, .no_lse = true},

    {"causal_more_keys", .lq = 70, .lk = 333, .causal = true},
    {"causal_more_queries", .lq = 333, .lk = 70, .causal = true},
    {"top_left_more_keys", .lq = 70, .lk = 333, .causal = true, .top_left = true},
    {"top_left_more_queries", .lq = 333, .lk = 70, .causal = true, .top_left = true},
    {"hard2_causal", .lq = 5, .lk = 2, .causal = true},
    {"hard2_mask", .lq = 5, .lk = 2, .mask = "rc", .edit = hide_rows},
    {"hard2_bias", .lq = 5, .lk = 2, .bias = "rc", .edit = hide_rows},

    {"window_self", .lq = 200, WINDOW(0, 0)},
    {"window_narrow", .h = 1, .lq = 400, WINDOW(3, 2)},
    {"window_of_a_tile", .h = 1, .lq = 400, .d = 128, WINDOW(127, 0)},
    {"window_wide", .h = 1, .lq = 600, WINDOW(257, 130)},
    {"window_left_only", .h = 1, .lq = 300, .lk = 400, .left = AK_SET(64)},
    {"window_right_only", .h = 1, .lq = 400, .lk = 300, .right = AK_SET(65)},
    {"window_top_left", .h = 1, .lq = 400, .lk = 150, WINDOW(20, 9), .top_left = true},
    {"window_unseen_keys", .lq = 40, .lk = 600, .causal = true, .left = AK_SET(50)},
    {"window_and_causal", .lq = 150, WINDOW(30, 30), .causal = true},
    {"window_unbounded", .lq = 70, WINDOW(INT64_MAX, INT32_MAX)},

    {"keys_right_padded", .b = 4, .h = 1, .lq = 140, .lk = 270, .key_end = LIST(270, 129, 1, 0)},
    {"keys_left_padded", .b = 4, .h = 1, .lq = 270, .key_begin = LIST(0, 127, 269, 270),
     .causal = true},
    {"keys_both_padded", .b = 4, .hk = 1, .lq = 70, .lk = 400, .d = 128, .wide = true,
     .key_begin = LIST(5, 128, 200, 131), .key_end = LIST(390, 256, 200, 140)},
    {"keys_shared_range", .b = 2, .lq = 150, .key_begin = LIST(9), .key_end = LIST(133),
     WINDOW(40, 10)},
    {"diagonal", .b = 5, .h = 1, .lq = 140, .lk = 270, .diagonal = LIST(0, 67, -70, 300, -200),
     .causal = true},
    {"diagonal_static_cache", .b = 2, .lq = 9, .lk = 300, .diagonal = LIST(130),
     .key_begin = LIST(0, 17), .key_end = LIST(139), .causal = true, .left = AK_SET(99)},
    {"diagonal_far", .b = 2, .lq = 70, .diagonal = LIST(1000000000, -1000000000), .causal = true},
    {"diagonal_alibi", .b = 2, .lq = 70, .lk = 140, .diagonal = LIST(31, -9), .alibi = "h",
     .wide = true},

    {"hard1_empty_samples", .d = 256, .q_offsets = LIST(0, 0, 5, 8, 8),
     .k_offsets = LIST(0, 4, 9, 9, 12)},
    {"hard4_spare_rows", PACKED(0, 4, 10), .lq = 12, .lk = 12},
    {"hard10_int32", PACKED(0, 3, 7)},
    {"hard10_int64", PACKED(0, 3, 7), .wide = true},
    {"packed_long_spare_rows", PACKED(200, 270, 271), .lq = 540, .lk = 480, .sinks = true},
    {"packed_whole_tiles", .h = 1, PACKED(0, 128, 384, 448, 640), .d = 128, .causal = true},
    {"packed_only_empty", PACKED(3, 3, 3), .lq = 9, .lk = 9},
    {"packed_no_rows", PACKED(0, 0, 0)},
    {"packed_no_samples", PACKED(2), .lq = 5, .lk = 5},
    {"packed_queries", .q_offsets = LIST(3, 140, 140, 141, 200), .lq = 207, .lk = 150,
     .causal = true},
    {"packed_keys", .k_offsets = LIST(3, 140, 140, 141, 200), .lq = 70, .lk = 207, .causal = true},
    {"packed_key_ranges", PACKED(1, 150, 160, 300), .key_begin = LIST(20, 0, 139),
     .key_end = LIST(140, 0, 140), .causal = true, .top_left = true},
    {"packed_mask", PACKED(2, 72, 72, 210), .lq = 215, .mask = "shrc"},
    {"packed_bias", PACKED(2, 72, 72, 210), .lq = 215, .bias = "shrc", .sinks = true},
    {"packed_bias_spare_rows", .h = 1, .d = 136, .lq = 3000, .q_offsets = LIST(0, 64),
     .k_offsets = LIST(0, 64), .bias = "rc", .mask = "rc", .precisions = IN_BF16},
    {"packed_shared_bias", .q_offsets = LIST(0, 70, 79, 200), .k_offsets = LIST(0, 9, 150, 220),
     .bias = "hrc", .causal = true, .wide = true},
    {"packed_key_bias", PACKED(2, 72, 72, 210), .bias = "s11c", .alibi = "sh", .dropout = 0.2F},

    {"self_one_long", .h = 1, SELF(0, 3, 9, 1109, 1110, 1110, 1140, 1157, 1230, 1233), .d = 32},
    {"self_interleaved", .h = 12, .hk = 6, SELF(2, 530, 531, 1400), .lq = 1410, .lk = 1410, .d = 8,
     .causal = true, .precisions = IN_BF16},
    {"self_spare_rows", SELF(70, 75, 220, 300), .lq = 450, .lk = 450, .causal = true, .wide = true},
    {"self_one_tile", SELF(1, 17, 17, 150, 214, 247), .lq = 250, .lk = 250, .limit = AK_SET(64)},
    {"self_thousands", .b = 5000, .h = 1, .q_offsets = RANDOM_LENGTHS(5), .self = true, .d = 8,
     .precisions = IN_BF16},
    {"self_uneven", .b = 40, .h = 1, .q_offsets = RANDOM_LENGTHS(330), .self = true, .d = 25,
     .limit = AK_SET(300), .precisions = IN_FP16 | IN_TF32},

    /* A GPU gives some of these batches' sequences to a second kernel. */
    {"routed_long", .b = 400, .h = 4, .hk = 2, .d = 8, .q_offsets = ONE_LONG(12, 2100),
     .self = true, .limit = AK_SET(2100), .causal = true, .precisions = IN_BF16},
    {"routed_long_limit", .b = 400, .h = 1, .d = 72, .q_offsets = ONE_LONG(3, 2100), .self = true,
     .limit = AK_SET(2000), .sinks = true, .precisions = IN_FP16},
    {"routed_decodes", .h = 8, .hk = 2, .q_offsets = LIST(2, 3, 3, 7, 8, 25, 165, 166), .lq = 170,
     .k_offsets = LIST(5, 1800, 1900, 2700, 2700, 3400, 4100, 4101), .lk = 4110, .d = 128,
     .causal = true, .sinks = true},
    {"routed_decodes_options", .h = 6, .hk = 2, .q_offsets = LIST(0, 1, 71, 73),
     .k_offsets = LIST(0, 900, 1400, 2500), .d = 40, .key_begin = LIST(70, 3, 0),
     .limit = AK_SET(800), WINDOW(300, 5), .alibi = "sh", .softcap = 20},
    {"routed_decodes_alone", .h = 4, .hk = 1, .q_offsets = LIST(0, 1, 2), .d = 256,
     .k_offsets = LIST(0, 3000, 3100), .key_end = LIST(2990, 0), .out_scale = AK_SET(0.5F)},

    {"hard15_limit", PACKED(0, 2, 7), .limit = AK_SET(3)},
    {"limit", PACKED(3, 300, 301, 431, 431, 640), .lq = 650, .limit = AK_SET(130), .causal = true},
    {"limit_zero", PACKED(0, 5, 80), .limit = AK_SET(0), .sinks = true},
    {"limit_unreached", PACKED(0, 5, 80), .limit = AK_SET(INT64_MAX)},
    {"limit_keys_bias", .k_offsets = LIST(2, 70, 70, 400, 409), .lq = 64, .lk = 420, .d = 128,
     .limit = AK_SET(150), .bias = "shrc", .out_scale = AK_SET(0.5F), .dropout = 0.1F},
    {"limit_many", .b = 90, .hk = 1, RAGGED(40, 40), .limit = AK_SET(9), .d = 32},
    {"transposed_queries", .k_offsets = LIST(3, 100), .lq = 25, .d = 100, .bias = "shrc",
     .layout = TRANSPOSED},
    {"pool", .k_offsets = LIST(2, 70, 70, 400, 409, 441), .lq = 64, .lk = 450, .d = 128,
     .limit = AK_SET(150), .bias = "shrc", .out_scale = AK_SET(0.5F), .sinks = true},
    {"pool_one_block", .b = 500, .h = 1, .k_offsets = RANDOM_LENGTHS(40), .lq = 16, .d = 32,
     .limit = AK_SET(32), .bias = "shrc", .layout = TRANSPOSED},
    {"pool_ranges", .h = 4, .hk = 2, .k_offsets = LIST(0, 170, 171, 300), .lq = 37, .d = 50, .dv = 20,
     .key_begin = LIST(33, 1, 5), .causal = true, .left = AK_SET(60), .bias = "h1c"},
    {"limit_keys", .k_offsets = LIST(0, 70, 70, 200, 209), .lq = 100, .limit = AK_SET(66),
     .bias = "shrc", .layout = TRANSPOSED},

    {"out_scale", .lq = 140, .lk = 270, .out_scale = AK_SET(0.01F), .causal = true},
    {"out_scale_d128", .lq = 140, .d = 128, .out_scale = AK_SET(-3), .grad_lse = true,
     .deterministic = true},
    {"out_scale_general", .lq = 70, .out_scale = AK_SET(0.3F), .bias = "rc", .sinks = true,
     .dropout = 0.2F, .grad_lse = true},
    {"triangle", PACKED(0, 1, 200, 270), .upper_triangle = true, .limit = AK_SET(150),
     .out_scale = AK_SET(1.0F / 150), .scale = AK_SET(0.3F)},
    {"triangle_more_keys", .hk = 1, .lq = 70, .lk = 200, .d = 128, .upper_triangle = true},
    {"triangle_general", .lq = 140, .lk = 100, .upper_triangle = true, .left = AK_SET(30),
     .bias = "hrc", .dropout = 0.1F, .sinks = true},

    {"gqa_2", .b = 2, .h = 4, .hk = 2, .lq = 130},
    {"gqa_7", .h = 14, .hk = 2, .lq = 37, .lk = 140, .causal = true},
    {"mqa_32", .b = 2, .h = 32, .hk = 1, .lq = 5, .lk = 70, .d = 128, .causal = true},
    {"gqa_general", .b = 2, .h = 6, .hk = 2, .lq = 70, .bias = "hrc", .mask = "shrc",
     .alibi = "sh", .sinks = true, .dropout = 0.1F},

    {"scale_zero", .lq = 140, .scale = AK_SET(0), .causal = true},
    {"scale_negative", .lq = 140, .scale = AK_SET(-0.3F), .causal = true},
    {"scale_tiny", .lq = 140, .scale = AK_SET(1e-30F), .causal = true, .forward_only = true},
    {"spread", .h = 1, .lq = 300, .scale = AK_SET(1), .causal = true},
    {"spread_widely", .h = 1, .lq = 140, .lk = 520, .d = 128, .scale = AK_SET(4)},
    {"spread_general", .h = 1, .lq = 140, .lk = 400, .scale = AK_SET(2), .mask = "rc"},
    {"rising_slowly", .h = 1, .lq = 70, .lk = 900, .d = 128, .edit = rise_slowly},
    {"rising_steeply", .h = 1, .lq = 520, .causal = true, .edit = rise_steeply},
    {"rising_large_values", .h = 1, .lq = 70, .lk = 900, .edit = rise_with_large_values},
    {"falling_steeply", .h = 1, .lq = 70, .lk = 600, .edit = fall_steeply},
    {"late_peaks", .h = 1, .lq = 200, .lk = 520, .d = 128, .edit = add_late_peaks},
    {"low_scores", .h = 1, .lq = 140, .lk = 300, .causal = true, .edit = lower_all_scores},
    {"hard11_below", .lq = 1, .lk = 2, .scale = AK_SET(1), .edit = tie_far_below_zero,
     .forward_only = true},
    {"hard11_above", .lq = 1, .lk = 2, .scale = AK_SET(1), .edit = tie_far_above_zero,
     .forward_only = true},
    {"hard23", .lq = 70, .bias = "rc", .finite_mask = -INFINITY},
    {"hard23_1e9", .lq = 70, .bias = "rc", .finite_mask = -1e9, .wide = true},
    {"huge_scores_tied_sinks", .lq = 70, .lk = 40, .values = HUGE_SCORES, .sinks = true, .wide = true,
     .edit = tie_sinks, .grad_lse = true},
    {"huge_scores_tied_sinks_general", .lq = 140, .lk = 300, .values = HUGE_SCORES, .sinks = true,
     .wide = true, .edit = tie_sinks, .bias = "hrc", .causal = true},
    {"huge_scores_merged", .lq = 70, .lk = 200, .merged = true, .edit = raise_merged_scores,
     .precisions = IN_FP16},
    {"tf32_ties_key_begin", .lq = 64, .key_begin = LIST(0), .edit = tie_every_rounding, .precisions = IN_TF32},
    {"tf32_ties_gqa", .h = 4, .hk = 1, .lq = 70, .lk = 200, .edit = tie_every_rounding, .precisions = IN_TF32},
    {"tf32_ties_bias", .b = 2, .lq = 64, .bias = "rc", .edit = tie_every_rounding, .precisions = IN_TF32},

    {"softcap", .lq = 140, .softcap = 50, .causal = true},
    {"softcap_saturated", .lq = 140, .softcap = 2, .scale = AK_SET(1)},
    {"softcap_negative_scale", .lq = 70, .softcap = 5, .scale = AK_SET(-0.2F), .bias = "rc"},
    {"alibi", .lq = 140, .lk = 200, .alibi = "h"},
    {"alibi_causal", .b = 2, .lq = 200, .lk = 140, .alibi = "sh", .causal = true, .wide = true},
    {"alibi_top_left", .lq = 70, .lk = 140, .alibi = "h", .top_left = true},
    {"sinks", .b = 2, .h = 4, .hk = 2, .lq = 140, .sinks = true, WINDOW(40, 0)},
    {"sinks_spread", .h = 4, .lq = 70, .lk = 50, .sinks = true, .causal = true, .wide = true,
     .edit = spread_sinks},
    {"mask_padding", .b = 4, .lq = 70, .lk = 400, .mask = "s11c", .edit = pad_samples},
    {"mask_padding_by_head", .b = 4, .lq = 200, .lk = 401, .d = 96, .mask = "sh1c", .causal = true,
     .edit = pad_samples},
    {"mask_padding_shared", .b = 2, .lq = 70, .lk = 400, .mask = "c", .edit = hide_first_tiles},
    {"mask_first_tiles", .lq = 70, .lk = 300, .mask = "rc", .edit = hide_first_tiles},
    {"bias_first_tiles", .lq = 70, .lk = 300, .bias = "rc", .edit = hide_first_tiles},
    {"bias_aligned", .b = 2, .lq = 128, .lk = 256, .bias = "1hrc", .mask = "s1rc"},
    {"dropout", .b = 2, .lq = 140, .lk = 270, .dropout = 0.1F},
    {"dropout_most", .lq = 200, .d = 128, .dropout = 0.9F, .causal = true},
    {"dropout_all", .lq = 70, .dropout = 1, .grad_lse = true},
    {"dropout_padded", .b = 2, .lq = 140, .dropout = 0.5F, .key_begin = LIST(3, 70)},

    {"grad_lse", .b = 2, .lq = 140, .lk = 100, .causal = true, .grad_lse = true},
    {"grad_lse_packed", PACKED(2, 72, 210), .lq = 215, .sinks = true, .grad_lse = true},
    {"merged", .lq = 140, .lk = 200, .d = 128, .merged = true},
    {"merged_causal", .hk = 1, .lq = 200, .lk = 140, .causal = true, .merged = true,
     .grad_lse = true},
    {"deterministic", .h = 4, .hk = 1, .lq = 140, .lk = 520, .d = 128, .deterministic = true},
    {"deterministic_general", .b = 3, .lq = 140, .lk = 270, .bias = "c", .sinks = true,
     .wide = true, .dropout = 0.1F, .deterministic = true},

    {"nan_in_q", .b = 2, .lq = 80, .lk = 140, .edit = nan_in_q},
    {"nan_in_k", .b = 2, .lq = 80, .lk = 140, .edit = nan_in_k},
    {"nan_in_k_softcap", .b = 2, .lq = 80, .softcap = 5, .edit = nan_in_k},
    {"nan_in_v", .b = 2, .lq = 80, .lk = 140, .edit = nan_in_v},
    {"nan_in_bias", .b = 2, .lq = 80, .bias = "shrc", .edit = nan_in_bias},
    {"nan_in_grad_out", .b = 2, .lq = 80, .edit = nan_in_grad_out},

    {"fused", .b = 2, .h = 4, .hk = 2, .lq = 140, .causal = true, .fused = true},
    {"fused_packed", PACKED(0, 70, 210), .d = 40, .fused = true},
    {"hard7_transposed", .b = 2, .h = 4, .hk = 1, .lq = 32, .layout = TRANSPOSED},
    {"hard7_expanded", .b = 2, .h = 4, .hk = 1, .lq = 32, .edit = expand_grad_out},
    {"hard8_shifted", .b = 2, .lq = 17, .layout = SHIFTED},
    {"expanded_keys", .b = 2, .lq = 140, .causal = true, .edit = expand_keys},
    {"expanded_rows", .b = 2, .lq = 70, .edit = expand_rows},
};

/* These run at each head size that has kernels of its own. */
static const int bucket_sizes[] = {32, 64, 96, 128, 192, 256};
static const attention_case bucket_cases[] = {
    {"full", .h = 1, .lq = 200, .lk = 390},
    {"causal", .h = 1, .lq = 390, .causal = true},
    {"window", .h = 1, .lq = 270, .lk = 330, WINDOW(140, 17), .layout = HEADS_FIRST},
    {"packed", .h = 1, .q_offsets = LIST(3, 200, 200, 201, 270, 275), .lq = 280,
     .k_offsets = LIST(1, 198, 210, 340, 370, 370), .lk = 377, .causal = true},
    {"gqa", .b = 2, .h = 4, .hk = 2, .lq = 40, .lk = 150, .key_begin = LIST(0, 13),
     .key_end = LIST(131, 150), .sinks = true, .causal = true, .deterministic = true},
    {"dropout", .hk = 1, .lq = 140, .lk = 150, .dropout = 0.3F, .causal = true},
    {"general", .hk = 1, .lq = 140, .lk = 170, .mask = "rc", .bias = "hrc", .alibi = "h",
     .softcap = 4, .sinks = true, .dropout = 0.2F, .left = AK_SET(100), .grad_lse = true},
};

/* These run with each kind of values. Between them they have every bucket of head sizes. */
static const attention_case value_cases[] = {
    {"full", .h = 1, .lq = 70, .lk = 700},
    {"causal", .h = 1, .lq = 530, .d = 128, .causal = true, .precisions = IN_BF16 | IN_FP16},
    {"short", .b = 2, .hk = 1, .lq = 50, .d = 32, .causal = true, .grad_lse = true},
    {"short_d128", .h = 1, .lq = 120, .d = 128},
    {"varlen", .h = 1, SELF(1, 30, 30, 330), .d = 96, .causal = true, .sinks = true},
    {"split_kv", .h = 1, .lq = 66, .lk = 2100, .d = 32, .precisions = IN_BF16 | IN_FP32},
    {"few_queries", .h = 4, .hk = 2, .lq = 2, .lk = 700, .d = 128, .causal = true},
    {"deterministic", .hk = 1, .lq = 40, .lk = 400, .deterministic = true},
    {"d192", .h = 1, .lq = 70, .lk = 300, .d = 192, .causal = true},
    {"d256", .h = 1, .lq = 40, .lk = 300, .d = 256},
    {"bias", .hk = 1, .lq = 70, .lk = 400, .d = 128, .bias = "rc", .causal = true},
    {"general", .h = 1, .lq = 70, .lk = 400, .mask = "rc", .bias = "c", .dropout = 0.1F,
     .sinks = true},
    {"pool", .h = 1, .k_offsets = LIST(0, 150, 190), .lq = 16, .d = 32, .bias = "shrc"},
};

/* These run under each finite mask. */
static const struct {
    const char *name;
    double value;
} finite_masks[] = {{"least", -INFINITY}, {"1e9", -1e9}, {"1e4", -1e4}};
static const attention_case finite_mask_cases[] = {
    {"causal", .h = 1, .lq = 300, .d = 128, .bias = "rc", .causal = true},
    {"padding", .b = 2, .hk = 1, .lq = 70, .d = 32, .bias = "s11c", .causal = true, .wide = true},
    {"long_keys", .h = 1, .lq = 35, .lk = 1100, .bias = "hrc", .grad_lse = true, .wide = true},
    {"varlen", PACKED(2, 72, 140), .d = 192, .bias = "shrc", .dropout = 0.1F, .deterministic = true},
    {"sinks", .lq = 70, .d = 96, .bias = "r1", .sinks = true},
    {"shared", .b = 24, .h = 1, .lq = 200, .d = 16, .bias = "rc", .precisions = IN_BF16},
    {"pool", .h = 1, .k_offsets = LIST(0, 150, 190), .lq = 16, .d = 32, .bias = "shrc"},
};

static const int head_sizes[][2] = {
    {1, 1}, {7, 7}, {8, 8}, {40, 40}, {80, 80}, {100, 100}, {160, 160}, {200, 200}, {255, 255},
    {192, 128}, {64, 128}, {128, 64}, {256, 32}, {24, 256}, {33, 5}};
static const attention_case head_size_cases[] = {
    {"hard9", .lq = 37},
    {"causal", .hk = 1, .lq = 130, .lk = 150, .causal = true},
    {"general", PACKED(1, 20, 90), .softcap = 4, .layout = PADDED},
};

static const int lengths[] = {15, 16, 17, 63, 64, 65, 127, 128, 129, 191, 192, 193, 255, 256, 257};
static const attention_case length_cases[] = {
    {"full", .h = 1},
    {"causal", .h = 1, .d = 128, .causal = true},
};

/* Long enough for the doubled sm80 forward, on the cards that take it: see AK_TEST_CARD. */
static const int doubled_sizes[] = {96, 128, 256};
static const attention_case doubled_cases[] = {
    {"window", .h = 1, .lq = 530, .lk = 600, WINDOW(300, 0), .precisions = IN_16_BITS},
    {"split_kv", .h = 1, .lq = 530, .lk = 1100, .forward_only = true, .precisions = IN_BF16},
};

static const char *const broadcasts[] = {
    "shrc", "shr1", "sh1c", "sh11", "s1rc", "s1r1", "s11c", "s111",
    "hrc", "hr1", "h1c", "h11", "rc", "r1", "c", ""};
static const attention_case broadcast_cases[] = {
    {"bias", .b = 2, .h = 2, .hk = 1, .lq = 67, .lk = 133, .d = 32, .grad_lse = true},
    {"mask", .b = 2, .h = 3, .lq = 19, .lk = 70, .d = 32, .precisions = IN_FP32 | IN_BF16},
};

static const attention_case layout_cases[] = {
    {"plain", .b = 2, .h = 4, .hk = 2, .lq = 40, .lk = 135, .causal = true},
    {"packed", PACKED(2, 20, 90), .lq = 93, .lk = 95, .key_begin = LIST(1, 9), .grad_lse = true},
    {"general", .b = 2, .lq = 20, .lk = 70, .d = 40, .mask = "shrc", .bias = "shrc", .alibi = "sh",
     .sinks = true, .precisions = IN_FP32 | IN_FP16},
    {"mixed", .b = 2, .lq = 20, .lk = 70, .grad_lse = true, .mixed_layouts = true,
     .precisions = IN_FP32 | IN_BF16},
};

/* clang-format on */

void add_attention_cases(void) {
    attention_case c;
    for (int i = 0; i < LENGTH(cases); i++)
        add_test(test_of_case(cases[i]), "attention/%s", cases[i].name);
    FOR_EACH_VARIANT(bucket_cases, c, LENGTH(bucket_sizes), i) {
        c.d = bucket_sizes[i];
        add_test(test_of_case(c), "attention/bucket_d%d_%s", c.d, c.name);
    }
    FOR_EACH_VARIANT(value_cases, c, VALUE_KINDS - 1, i) {
        c.values = (value_kind)(i + 1);
        add_test(test_of_case(c), "attention/%s_%s", value_kind_name(c.values), c.name);
    }
    FOR_EACH_VARIANT(finite_mask_cases, c, LENGTH(finite_masks), i) {
        c.finite_mask = finite_masks[i].value;
        add_test(test_of_case(c), "attention/finite_mask_%s_%s", finite_masks[i].name, c.name);
    }
    FOR_EACH_VARIANT(head_size_cases, c, LENGTH(head_sizes), i) {
        c.d = head_sizes[i][0];
        c.dv = head_sizes[i][1];
        add_test(test_of_case(c), "attention/size_d%d_v%d_%s", c.d, c.dv, c.name);
    }
    FOR_EACH_VARIANT(length_cases, c, LENGTH(lengths), i) {
        c.lq = lengths[i];
        add_test(test_of_case(c), "attention/length_%d_%s", c.lq, c.name);
    }
    FOR_EACH_VARIANT(doubled_cases, c, LENGTH(doubled_sizes), i) {
        c.d = doubled_sizes[i];
        test t = test_of_case(c);
        t.devices = ON_GPU;
        add_test(t, "attention/doubled_d%d_%s", c.d, c.name);
    }
    FOR_EACH_VARIANT(broadcast_cases, c, LENGTH(broadcasts), i) {
        *(strcmp(c.name, "bias") == 0 ? &c.bias : &c.mask) = broadcasts[i];
        c.wide = i % 3 == 1;
        add_test(test_of_case(c), "attention/broadcast_%s_%s", c.name, broadcasts[i]);
    }
    FOR_EACH_VARIANT(layout_cases, c, LAYOUTS, i) {
        c.layout = (layout)i;
        add_test(test_of_case(c), "attention/layout_%s_%s", layout_name(c.layout), c.name);
    }
}
