/* The cases whose masks have structure: prepared ones, and plain ones that a GPU prepares itself.
 */
#include "attention/fixture.h"
#include "suites.h"

/* Every weight is the same, so the output and the gradient of v are 1. */
static void attend_evenly_to_ones(attention_inputs *in) {
    fill(in->q, 0);
    fill(in->v, 1);
    fill(in->grad_out, 1);
}

/* Of a stripe's bitmap, the first word is empty, and so is one between two live ones. */
static void hide_words(attention_inputs *in) {
    const int axis = in->mask.shape[ROWS] > in->mask.shape[COLUMNS] ? ROWS : COLUMNS;
    fill(slice(in->mask, axis, 0, 2100), 0);
    fill(slice(in->mask, axis, 4000, 6200), 0);
}

/* clang-format off */

/* At least 128 queries, 256 keys and 2^22 pairs. Short key ranges keep the reference quick. */
static const attention_case large_cases[] = {
    {"documents", .b = 2, .h = 4, .hk = 2, .lq = 700, .lk = 750, MASK("s1rc", DOCUMENTS, PLAIN_MASK),
     .precisions = IN_BF16},
    {"blocks_d128", .b = 8, .h = 2, .hk = 1, .lq = 260, .lk = 1030, .d = 128, .causal = true,
     MASK("shrc", RANDOM_BLOCKS, PLAIN_MASK), .key_begin = LIST(0, 70, 0, 1000, 500, 0, 900, 0),
     .key_end = LIST(1030, 333, 0, 1030, 520, 9, 1029, 1), .precisions = IN_16_BITS},
    {"padding", .b = 8, .h = 2, .lq = 257, .lk = 1024, MASK("s11c", KEY_HOLES, PLAIN_MASK),
     .key_end = LIST(1024, 700, 0, 1, 70, 3, 130, 9), .sinks = true, .precisions = IN_16_BITS | IN_TF32},
    {"padding_d128", .b = 8, .h = 4, .hk = 1, .lq = 128, .lk = 1027, .d = 128, .causal = true,
     MASK("sh1c", KEY_HOLES, PLAIN_MASK), .key_begin = LIST(0, 1027, 600, 1000, 1020, 990, 1026, 900),
     .deterministic = true, .precisions = IN_BF16},
    {"transposed", .b = 8, .h = 4, .hk = 2, .lq = 513, .lk = 256, MASK("hrc", EMPTY_STRIPES, PLAIN_MASK),
     .key_end = LIST(256, 0, 1, 0, 0, 9, 0, 130), .layout = TRANSPOSED, .precisions = IN_FP16},
    {"packed", .h = 4, .hk = 2, PACKED(3, 4, 4, 30, 480, 490, 620, 621), .lq = 1030, .lk = 1100,
     MASK("rc", RANDOM_BLOCKS, PLAIN_MASK), .mask_margin = 600, .precisions = IN_BF16},
    {"general", .b = 8, .h = 2, .lq = 260, .lk = 1030, MASK("rc", SINKS_AND_WINDOW, PLAIN_MASK),
     .key_end = LIST(1030, 0, 1, 0, 0, 9, 0, 130), .bias = "h1c", .softcap = 5, .dropout = 0.1F,
     .precisions = IN_BF16},
};

static const attention_case cases[] = {
    /* A stripe's bitmap has a word for every 2048 keys or queries across from it. */
    {"many_keys", .h = 1, .lq = 140, .lk = 4300, MASK("rc", RANDOM_BLOCKS, FROM_PARTIAL_BLOCKS),
     .block = {64, 64}, .precisions = IN_BF16 | IN_FP32},
    {"many_keys_d128", .h = 1, .lq = 130, .lk = 2300, .d = 128, MASK("rc", SINKS_AND_WINDOW, FROM_INTERVALS),
     .key_begin = LIST(3), .deterministic = true, .precisions = IN_16_BITS},
    {"many_queries", .h = 1, .lq = 4300, .lk = 140, MASK("rc", RANDOM_BLOCKS, FROM_PAIRS),
     .block = {64, 64}, .counted = true, .precisions = IN_FP16 | IN_TF32},
    {"many_queries_d128", .hk = 1, .lq = 2200, .lk = 130, .d = 128, MASK("hrc", RANDOM_BLOCKS, FROM_BLOCKS),
     .precisions = IN_BF16},
    {"empty_words_of_keys", .h = 1, .lq = 66, .lk = 6400, .d = 32, MASK("rc", RANDOM_BLOCKS, FROM_PAIRS),
     .edit = hide_words, .precisions = IN_BF16 | IN_FP32},
    {"empty_words_of_queries", .h = 1, .lq = 6400, .lk = 66, .d = 32, MASK("rc", RANDOM_BLOCKS, FROM_PAIRS),
     .edit = hide_words, .precisions = IN_BF16 | IN_FP32},
    {"many_keys_window", .h = 1, .lq = 130, .lk = 4400, MASK("rc", RANDOM_BLOCKS, FROM_PAIRS),
     .diagonal = LIST(4000), WINDOW(1990, 100), .key_begin = LIST(1900), .precisions = IN_BF16},
    {"long_causal", .h = 1, .lq = 900, .d = 128, MASK("rc", DOCUMENTS, FROM_INTERVALS), .causal = true,
     .counted = true, .precisions = IN_BF16},

    /* With 16 whole tiles of keys, Hopper's backward starts the last pairs' longest tiles first. */
    {"early_tiles", .b = 2, .h = 3, .lq = 200, .lk = 2048, .d = 16, MASK("rc", SINKS_AND_WINDOW, FROM_INTERVALS),
     .precisions = IN_16_BITS},
    {"early_tiles_d80", .h = 4, .hk = 2, .lq = 140, .lk = 2176, .d = 80, MASK("hrc", SINKS_AND_WINDOW, FROM_PAIRS),
     .causal = true, .sinks = true, .precisions = IN_BF16},
    {"early_tiles_some_pairs", .b = 5, .h = 8, .lq = 130, .lk = 2048, .d = 8, MASK("s1rc", SINKS_AND_WINDOW, FROM_INTERVALS),
     .key_end = LIST(140, 0, 9, 70, 2048), .precisions = IN_FP16},
    {"early_tiles_square", .lq = 2048, .d = 8, MASK("rc", SINKS_AND_WINDOW, FROM_INTERVALS), .precisions = IN_BF16},

    /* Hopper's forward takes most of these tiles by halves. */
    {"halves", .hk = 1, .lq = 330, .lk = 2300, .d = 128, MASK("hrc", SPARSE_CELLS, FROM_PAIRS), .precisions = IN_16_BITS},
    {"halves_causal", .b = 3, .lq = 256, .lk = 1500, MASK("shrc", SPARSE_CELLS, FROM_PAIRS), .causal = true,
     .key_begin = LIST(0, 70, 700), .key_end = LIST(1500, 1001, 1490), .deterministic_forward = true, .precisions = IN_16_BITS},
    {"halves_many_tiles", .b = 3, .h = 96, .hk = 48, .lq = 128, .lk = 600, .d = 8, MASK("shrc", SPARSE_CELLS, FROM_PAIRS),
     .sinks = true, .precisions = IN_BF16},

    /* Too few tiles for a GPU, which divides the keys. */
    {"split_kv", .b = 2, .h = 2, .hk = 1, .lq = 20, .lk = 2777, MASK("s1rc", RANDOM_BLOCKS, FROM_PAIRS)},
    {"split_kv_empty_parts", .h = 2, .lq = 70, .lk = 2500, .d = 128, MASK("hrc", DOCUMENTS, FROM_INTERVALS),
     .sinks = true, .precisions = IN_BF16},
    {"split_kv_padding", .b = 3, .h = 4, .hk = 1, .lq = 3, .lk = 2600, MASK("s11c", KEY_HOLES, FROM_PAIRS),
     .causal = true, .no_lse = true},
    {"one_query", .b = 3, .h = 8, .hk = 2, .lq = 1, .lk = 700, .d = 128, MASK("shrc", KEY_HOLES, FROM_INTERVALS)},
    {"one_query_shared", .b = 2, .h = 8, .hk = 1, .lq = 1, .lk = 2100, MASK("rc", SINKS_AND_WINDOW, FROM_PAIRS)},
    {"one_key", .lq = 200, .lk = 1, MASK("hrc", EMPTY_STRIPES, FROM_PAIRS)},
    {"one_tile", .b = 3, .h = 4, .hk = 2, .lq = 50, MASK("shrc", DOCUMENTS, FROM_INTERVALS)},
    {"short", .b = 3, .lq = 120, .d = 128, MASK("s1rc", SHARED_PROMPT, FROM_INTERVALS), .causal = true},

    /* More tiles than a persistent grid has blocks, twice over. */
    {"many_heads", .b = 7, .h = 80, .hk = 40, .lq = 5, .lk = 140, MASK("shrc", RANDOM_BLOCKS, FROM_PARTIAL_BLOCKS),
     .block = {64, 64}, .precisions = IN_BF16 | IN_FP32},
    {"many_query_tiles", .b = 5, .h = 30, .hk = 10, .lq = 140, .lk = 9, .d = 128,
     MASK("s1rc", EMPTY_STRIPES, FROM_PAIRS), .precisions = IN_FP16},
    {"many_key_tiles", .b = 5, .h = 24, .lq = 3, .lk = 270, .d = 128, MASK("hrc", RANDOM_BLOCKS, FROM_BLOCKS),
     .precisions = IN_BF16},
    {"many_uneven_tiles", .b = 3, .h = 32, .hk = 16, .lq = 260, .lk = 140, .d = 16,
     MASK("shrc", RANDOM_BLOCKS, FROM_PAIRS), .counted = true, .precisions = IN_BF16},
    {"many_samples", .b = 150, RAGGED(70, 70), .d = 32, MASK("s1rc", DOCUMENTS, FROM_INTERVALS),
     .precisions = IN_FP16},

    {"hard46", .lq = 200, MASK("rc", ALL_VISIBLE, FROM_BLOCKS), .edit = attend_evenly_to_ones},
    {"hard46_larger_mask", .h = 1, PACKED(0, 300), MASK("rc", PREFIX, FROM_INTERVALS), .mask_margin = 212},
    {"whole_tiles", .lq = 256, .lk = 512, MASK("hrc", RANDOM_BLOCKS, FROM_BLOCKS)},
    {"blocks_48x100", .h = 1, .lq = 333, .lk = 450, MASK("rc", RANDOM_BLOCKS, FROM_BLOCKS), .block = {48, 100}},
    {"partial_blocks_48x100", .h = 1, .lq = 333, .lk = 450, MASK("rc", RANDOM_BLOCKS, FROM_PARTIAL_BLOCKS),
     .block = {48, 100}, .counted = true, .wide = true},
    {"blocks_64", .h = 1, .lq = 390, .d = 128, MASK("rc", RANDOM_BLOCKS, FROM_BLOCKS), .block = {64, 64}},

    {"causal_more_keys", .h = 1, .lq = 200, .lk = 533, MASK("rc", RANDOM_BLOCKS, FROM_PAIRS), .block = {64, 64},
     .causal = true},
    {"causal_more_queries", .h = 1, .lq = 533, .lk = 200, MASK("rc", KEY_HOLES, FROM_INTERVALS), .causal = true},
    {"top_left", .h = 1, .lq = 300, .lk = 450, MASK("rc", RANDOM_BLOCKS, FROM_PARTIAL_BLOCKS), .block = {64, 64},
     .causal = true, .top_left = true},
    {"window", .h = 1, .lq = 600, MASK("rc", DOCUMENTS, FROM_INTERVALS), WINDOW(200, 70), .precisions = IN_FP16 | IN_FP32},
    {"window_narrow", .h = 1, .lq = 400, .d = 128, MASK("rc", EMPTY_STRIPES, FROM_PAIRS), WINDOW(3, 2)},
    {"diagonal", .b = 4, .h = 1, .lq = 140, .lk = 330, MASK("s1rc", KEY_HOLES, FROM_PAIRS),
     .diagonal = LIST(0, 167, -70, 400), .causal = true},
    {"key_begin", .b = 4, .h = 1, .lq = 140, .lk = 400, MASK("rc", RANDOM_BLOCKS, FROM_PAIRS), .block = {64, 64},
     .key_begin = LIST(1, 70, 191, 400)},
    {"key_begin_whole", .b = 3, .h = 1, .lq = 130, .lk = 400, .d = 128, MASK("rc", ALL_VISIBLE, FROM_BLOCKS),
     .key_begin = LIST(5, 127, 200), .key_end = LIST(390, 129, 333)},
    {"key_end", .b = 4, .h = 1, .lq = 270, MASK("s1rc", PREFIX, FROM_INTERVALS), .key_end = LIST(270, 129, 1, 0),
     .wide = true},

    {"packed", PACKED(3, 300, 300, 301, 440), .lq = 450, .lk = 447, MASK("s1rc", DOCUMENTS, FROM_INTERVALS),
     .causal = true},
    {"packed_limit", .hk = 1, SELF(70, 400, 401, 531, 531, 740), .lq = 890, .lk = 890, .d = 128, .limit = AK_SET(200),
     MASK("hrc", RANDOM_BLOCKS, FROM_PARTIAL_BLOCKS), .block = {64, 64}},
    {"packed_larger_mask", PACKED(2, 72, 270), .lq = 275, MASK("shrc", RANDOM_BLOCKS, FROM_PAIRS),
     .mask_margin = 300, .sinks = true},
    {"packed_queries", .q_offsets = LIST(3, 140, 140, 141, 200), .lq = 207, .lk = 300,
     MASK("s11c", KEY_HOLES, FROM_PAIRS)},
    {"packed_keys", .k_offsets = LIST(3, 340, 340, 341, 400), .lq = 40, .lk = 407, MASK("rc", KEY_HOLES, FROM_INTERVALS),
     .key_begin = LIST(77, 0, 0, 9)},
    {"packed_only_empty", PACKED(3, 3, 3), .lq = 9, .lk = 9, MASK("shrc", SCATTERED, FROM_PAIRS)},

    {"gqa_by_head", .b = 2, .h = 6, .hk = 2, .lq = 140, .lk = 270, MASK("shrc", RANDOM_BLOCKS, FROM_PARTIAL_BLOCKS),
     .precisions = IN_BF16 | IN_FP32},
    {"gqa_by_sample", .b = 2, .h = 4, .hk = 1, .lq = 140, .lk = 270, .d = 128, MASK("s1rc", DOCUMENTS, FROM_INTERVALS),
     .precisions = IN_FP16 | IN_TF32},
    {"gqa_7", .h = 14, .hk = 2, .lq = 37, .lk = 270, MASK("hrc", KEY_HOLES, FROM_PAIRS), .causal = true},
    {"padding_by_head", .b = 2, .h = 4, .hk = 2, .lq = 140, .lk = 401, MASK("sh1c", KEY_HOLES, FROM_PAIRS),
     .counted = true, .precisions = IN_BF16 | IN_FP32},
    {"hidden_queries", .b = 2, .lq = 300, .lk = 140, MASK("shr1", EMPTY_STRIPES, FROM_PAIRS)},

    {"sinks", .lq = 300, MASK("hrc", EMPTY_STRIPES, FROM_INTERVALS), .sinks = true, .grad_lse = true},
    {"out_scale", .h = 1, .lq = 300, .d = 128, MASK("rc", PREFIX, FROM_INTERVALS), .out_scale = AK_SET(-3)},
    {"scale_zero", .h = 1, .lq = 200, MASK("rc", DOCUMENTS, FROM_PAIRS), .scale = AK_SET(0)},
    {"scale_negative", .h = 1, .lq = 200, MASK("rc", DOCUMENTS, FROM_PAIRS), .scale = AK_SET(-0.3F)},
    {"bias", .b = 2, .lq = 200, .lk = 270, MASK("s1rc", RANDOM_BLOCKS, FROM_PAIRS), .bias = "shrc"},
    {"bias_shared", .b = 2, .hk = 1, .lq = 270, .d = 128, MASK("shrc", EMPTY_STRIPES, FROM_INTERVALS), .bias = "hrc",
     .precisions = IN_BF16 | IN_FP32},
    {"bias_of_keys", .lq = 140, .lk = 400, MASK("hrc", DOCUMENTS, FROM_INTERVALS), .bias = "c", .wide = true},
    {"finite_mask", .h = 1, .lq = 270, MASK("rc", DOCUMENTS, FROM_INTERVALS), .bias = "rc", .finite_mask = -1e9},
    {"softcap", .h = 1, .lq = 330, MASK("rc", SINKS_AND_WINDOW, FROM_INTERVALS), .softcap = 2},
    {"alibi", .lq = 200, .lk = 330, MASK("rc", SHARED_PROMPT, FROM_INTERVALS), .alibi = "h"},
    {"dropout", .lq = 200, .lk = 330, MASK("hrc", RANDOM_BLOCKS, FROM_PAIRS), .dropout = 0.3F, .key_begin = LIST(70)},
    {"triangle", .h = 1, .lq = 270, MASK("rc", DOCUMENTS, FROM_INTERVALS), .upper_triangle = true},
    {"merged", .h = 1, .lq = 300, .d = 128, MASK("rc", EMPTY_STRIPES, FROM_PAIRS), .merged = true},
    {"deterministic", .h = 2, .hk = 1, .lq = 400, .lk = 520, .d = 128, MASK("hrc", RANDOM_BLOCKS, FROM_PAIRS),
     .deterministic = true, .deterministic_forward = true, .precisions = IN_BF16 | IN_FP32},
    {"deterministic_packed", .h = 1, PACKED(0, 400, 670), MASK("s1rc", EMPTY_STRIPES, FROM_INTERVALS), .causal = true,
     .deterministic = true},
    {"unaligned", .h = 1, .lq = 200, .lk = 270, MASK("rc", DOCUMENTS, FROM_PAIRS), .layout = SHIFTED},

    {"no_keys", .lq = 70, .lk = NONE, MASK("rc", SCATTERED, FROM_INTERVALS), .sinks = true},
    {"no_queries", .lq = NONE, .lk = 70, MASK("rc", SCATTERED, FROM_PARTIAL_BLOCKS), .counted = true},
    {"no_samples", .b = NONE, .lq = 70, MASK("shrc", SCATTERED, FROM_PAIRS)},
    {"no_heads", .h = NONE, .lq = 70, MASK("shrc", SCATTERED, FROM_BLOCKS)},
};

/* This runs with each structure, in each form. */
static const attention_case any_structure = {"", .hk = 1, .lq = 270, .lk = 330, .mask = "hrc"};

/* These run at each head size. */
static const int head_sizes[] = {32, 64, 80, 128, 192, 256};
static const attention_case head_size_cases[] = {
    {"blocks", .h = 1, .lq = 270, .lk = 460, MASK("rc", RANDOM_BLOCKS, FROM_PARTIAL_BLOCKS)},
    {"causal", .h = 1, .lq = 390, MASK("rc", DOCUMENTS, FROM_INTERVALS), .causal = true, .counted = true},
    {"gqa", .b = 2, .hk = 1, .lq = 140, .lk = 270, MASK("shrc", RANDOM_BLOCKS, FROM_PAIRS), .block = {64, 64},
     .key_begin = LIST(0, 77), .key_end = LIST(201, 270), .sinks = true, .deterministic = true},
    {"general", .h = 1, .lq = 140, .lk = 270, MASK("rc", SHARED_PROMPT, FROM_PAIRS), .bias = "rc", .alibi = "h",
     .softcap = 4, .dropout = 0.2F, .grad_lse = true},
};

/* These run with each kind of values. */
static const attention_case value_cases[] = {
    {"blocks", .h = 1, .lq = 140, .lk = 700, MASK("rc", RANDOM_BLOCKS, FROM_PAIRS), .block = {64, 64}},
    {"halves", .h = 1, .lq = 128, .lk = 900, MASK("rc", SPARSE_CELLS, FROM_PAIRS), .precisions = IN_16_BITS},
    {"documents", .h = 1, .lq = 400, .d = 128, MASK("rc", DOCUMENTS, FROM_INTERVALS), .causal = true,
     .precisions = IN_16_BITS},
};

/* clang-format on */

static void add_structure_cases(void) {
    static const unsigned precisions[] = {IN_BF16, IN_FP32, IN_FP16};
    attention_case c = any_structure;
    for (c.structure = SCATTERED; c.structure < MASK_STRUCTURES; c.structure++)
        for (c.form = PLAIN_MASK; c.form < MASK_FORMS; c.form++) {
            const int turn = (int)c.structure + (int)c.form;
            c.precisions = precisions[turn % LENGTH(precisions)];
            c.counted = turn % 2;
            c.d = turn / 2 % 2 ? 128 : 64;
            add_test(test_of_case(c), "attention/%s_%s_%s", c.form ? "prepared" : "mask",
                     form_name(c.form), structure_name(c.structure));
        }
}

void add_attention_mask_cases(void) {
    attention_case c;
    for (int i = 0; i < LENGTH(large_cases); i++)
        add_test(test_of_case(large_cases[i]), "attention/large_mask_%s", large_cases[i].name);
    for (int i = 0; i < LENGTH(cases); i++)
        add_test(test_of_case(cases[i]), "attention/prepared_%s", cases[i].name);
    add_structure_cases();
    FOR_EACH_VARIANT(head_size_cases, c, LENGTH(head_sizes), i) {
        c.d = head_sizes[i];
        add_test(test_of_case(c), "attention/prepared_d%d_%s", c.d, c.name);
    }
    FOR_EACH_VARIANT(value_cases, c, VALUE_KINDS - 1, i) {
        c.values = (value_kind)(i + 1);
        add_test(test_of_case(c), "attention/prepared_%s_%s", value_kind_name(c.values), c.name);
    }
}
