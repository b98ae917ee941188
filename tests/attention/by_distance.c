/* The cases whose bias is a table by distance. */
#include "attention/fixture.h"
#include "suites.h"

/* A band of distances, scattered ones, and all those of the first query. */
static void hide_distances(attention_inputs *in) {
    const int first_row = table_entry(in, 0, 0);
    FOR_EACH(in->bias, s, h, r, e) {
        if (e >= first_row || (e > 40 && e < 190) || e % 11 == 0)
            *at(&in->bias, s, h, r, e) = -INFINITY;
    }
}

static void expand_samples(attention_inputs *in) { in->bias.steps[SAMPLES] = 0; }
static void expand_entries(attention_inputs *in) { in->bias.steps[COLUMNS] = 0; }

/* clang-format off */

/* A GPU copies a 16-bit table into fragments from 1.5e6 scores, unless keys may start anywhere.
 * Short key ranges keep the reference quick. These run at each head size. */
static const attention_case shapes[] = {
    {"one_tile", .b = 2, .lq = 49, TABLE("hc")},
    {"short", .b = 2, .hk = 1, .lq = 130, .lk = 197, TABLE("shc"), .causal = true},
    {"long", .h = 1, .lq = 150, .lk = 610, TABLE("c"), .precisions = IN_TF32 | IN_FP16},
    {"fragments", FEW_KEYS(601), .h = 1, .lq = 330, .lk = 601, TABLE("hc"), .precisions = IN_BF16},
    {"fragments_causal", FEW_KEYS(310), .lq = 310, TABLE("hc"), .causal = true, .precisions = IN_FP16},
};

static const attention_case cases[] = {
    {"more_queries", .lq = 620, .lk = 70, .d = 32, TABLE("hc"), .grad_lse = true},
    {"causal_more_queries", .lq = 333, .lk = 140, .d = 32, TABLE("hc"), .causal = true},
    {"causal_more_keys", .lq = 70, .lk = 700, .d = 32, TABLE("hc"), .causal = true},
    {"top_left", .lq = 140, .lk = 333, .d = 32, TABLE("hc"), .causal = true, .top_left = true},
    {"diagonal", .b = 3, .h = 1, .lq = 100, .lk = 270, .d = 32, TABLE("c"), .causal = true,
     .diagonal = LIST(67, -70, 300)},
    {"window", .h = 1, .lq = 600, .lk = 650, .d = 32, TABLE("c"), WINDOW(170, 17)},
    {"short_window", .b = 2, .lq = 100, .lk = 90, TABLE("hc"), WINDOW(9, 30), .top_left = true},
    {"key_ranges", .b = 3, .lq = 70, .lk = 300, .d = 32, TABLE("shc"),
     .key_begin = LIST(5, 200, 131), .key_end = LIST(289, 200, 140)},
    {"gqa", .b = 2, .h = 6, .hk = 2, .lq = 37, .lk = 290, .d = 40, .dv = 72, TABLE("hc"),
     .sinks = true, .out_scale = AK_SET(-3)},
    {"split_kv", .lq = 20, .lk = 2777, .d = 32, TABLE("hc"), .causal = true},
    {"many_samples", .b = 300, .h = 1, .lq = 9, .lk = 12, .d = 16, TABLE("c")},
    {"merged", .lq = 140, .lk = 300, .d = 32, TABLE("hc"), .merged = true},
    {"fp32_table", .b = 2, .lq = 70, .lk = 100, TABLE("hc"), .wide = true},
    {"fp32_table_long", FEW_KEYS(610), .lq = 170, .lk = 610, TABLE("hc"), .wide = true,
     .precisions = IN_16_BITS},
    {"expanded_samples", .b = 3, .lq = 70, .d = 32, TABLE("shc"), .edit = expand_samples},
    {"expanded_entries", .b = 2, .lq = 70, .d = 32, TABLE("hc"), .edit = expand_entries},
    {"infinite", .b = 2, .lq = 270, .lk = 140, .d = 32, TABLE("hc"), .edit = hide_distances},

    /* Here the table is a plain row or column, or no pair uses it. */
    {"one_query", .b = 2, .h = 4, .hk = 1, .lq = 1, .lk = 700, TABLE("hc")},
    {"one_key", .b = 2, .lq = 140, .lk = 1, TABLE("hc"), .sinks = true},
    {"one_pair", .b = 2, .lq = 1, TABLE("hc"), .sinks = true},
    {"two_each", .b = 2, .lq = 2, TABLE("shc")},
    {"no_queries", .lq = NONE, .lk = 9, TABLE("hc")},
    {"no_keys", .lq = 9, .lk = NONE, TABLE("hc")},
    {"no_samples", .b = NONE, .lq = 9, TABLE("hc")},

    {"varlen", .q_offsets = LIST(3, 200, 200, 201, 270, 275), .lq = 280, .d = 32, TABLE("hc"),
     .k_offsets = LIST(1, 598, 610, 740, 770, 770), .lk = 777, .causal = true},
    {"varlen_short", SELF(2, 19, 19, 83, 190), .lq = 195, .lk = 195, TABLE("shc")},
    {"varlen_margin", PACKED(0, 70, 75, 140), .d = 32, TABLE("hc"), .mask_margin = 300},
    {"varlen_limit", PACKED(0, 90, 210, 215), .d = 32, TABLE("hc"), .limit = AK_SET(70)},
    {"varlen_limit_margin", PACKED(0, 90, 210, 215), .d = 32, TABLE("hc"), .limit = AK_SET(70),
     .mask_margin = 100},
    {"varlen_single_tokens", PACKED(0, 1, 2, 3), TABLE("hc"), .sinks = true, .limit = AK_SET(1),
     .mask_margin = 5},
    {"packed_queries", .q_offsets = LIST(0, 9, 150, 180), .lk = 300, .d = 32, TABLE("shc"),
     .mask_margin = 7},
    {"packed_keys", .lq = 8, .k_offsets = LIST(0, 5, 305, 370), TABLE("hc"), .mask_margin = 7},

    {"softcap", .lq = 140, .lk = 300, .d = 32, TABLE("hc"), .softcap = 3},
    {"dropout", .lq = 140, .lk = 300, .d = 32, TABLE("hc"), .dropout = 0.3F},
    {"all_mods_short", .b = 2, .lq = 70, .lk = 100, TABLE("hc"), .softcap = 5, .dropout = 0.1F,
     .alibi = "h", .mask = "s1rc", .upper_triangle = true},
    {"prepared", .b = 2, .lq = 200, .lk = 400, .d = 32, TABLE("hc"), MASK("s1rc", RANDOM_BLOCKS, FROM_PAIRS)},
    {"prepared_all_mods", .hk = 1, .lq = 270, .lk = 330, .d = 32, TABLE("hc"), .softcap = 5,
     .dropout = 0.2F, MASK("rc", DOCUMENTS, FROM_INTERVALS)},
    {"deterministic", .b = 2, .hk = 1, .lq = 140, .lk = 300, .d = 32, TABLE("hc"), .deterministic = true},
    {"deterministic_short", .b = 9, .lq = 49, .d = 32, TABLE("c"), .deterministic = true},
};

/* These are large enough for fragments. */
static const attention_case large_cases[] = {
    {"t5", .lq = 1030, TABLE("hc"), .scale = AK_SET(0.2F), .precisions = IN_BF16},
    {"whole_tiles", FEW_KEYS(512), .lq = 256, .lk = 512, .d = 16, TABLE("hc")},
    {"one_past_tiles", FEW_KEYS(513), .lq = 257, .lk = 513, .d = 16, TABLE("hc")},
    {"more_queries", FEW_KEYS(90), .lq = 1100, .lk = 90, .d = 80, TABLE("hc"), .causal = true},
    {"top_left", FEW_KEYS(700), .lq = 140, .lk = 700, .d = 32, TABLE("hc"), .top_left = true,
     .right = AK_SET(65)},
    {"gqa", FEW_KEYS(290), .h = 4, .hk = 2, .lq = 170, .lk = 301, .d = 40, TABLE("hc"), .sinks = true,
     .out_scale = AK_SET(-3), .grad_lse = true},
    {"few_queries", FEW_KEYS(1100), .h = 16, .hk = 4, .lq = 11, .lk = 1100, .d = 16, TABLE("hc")},
    {"one_tile", .b = 209, .h = 3, .lq = 49, .d = 32, TABLE("hc"), .precisions = IN_BF16},
    {"short", FEW_KEYS(197), .h = 5, .lq = 197, TABLE("hc")},
    {"short_d128", FEW_KEYS(100), .h = 16, .lq = 120, .lk = 100, .d = 128, TABLE("c"), .causal = true,
     .precisions = IN_FP16},
    {"holes", FEW_KEYS(310), .lq = 310, .d = 40, TABLE("hc"), .mask = "s11c"},
    {"holes_d80", FEW_KEYS(310), .lq = 310, .d = 80, TABLE("hc"), .mask = "s11c", .precisions = IN_BF16},
    {"infinite", FEW_KEYS(310), .lq = 310, .d = 40, TABLE("hc"), .edit = hide_distances},
    {"expanded_samples", .b = 10, .h = 4, .lq = 197, .d = 8, TABLE("shc"), .edit = expand_samples,
     .precisions = IN_BF16},
    {"dropout", FEW_KEYS(310), .lq = 310, .d = 40, TABLE("hc"), .dropout = 0.1F, .precisions = IN_BF16},
    {"deterministic", FEW_KEYS(310), .lq = 310, .d = 40, TABLE("hc"), .deterministic = true},
};

#define GRID(axes, width, query_rows, key_rows) \
    TABLE(axes), .grid_width = (width), .lq = (query_rows) * (width), .lk = (key_rows) * (width)

static const attention_case grid_cases[] = {
    {"swin", .b = 5, .h = 3, GRID("hc", 7, 7, 7), .d = 32},
    {"one_row", .b = 2, GRID("hc", 150, 1, 1), .d = 32},
    {"one_column", .b = 2, GRID("hc", 1, 70, 90), .d = 32},
    {"two_columns", .b = 2, GRID("shc", 2, 70, 41), .d = 128},
    {"wide", .h = 1, GRID("c", 131, 2, 5), .wide = true},
    {"whole_tiles", .hk = 1, GRID("hc", 16, 16, 8), .d = 256, .causal = true},
    {"more_queries", GRID("hc", 13, 47, 3), .d = 32, .sinks = true, .out_scale = AK_SET(-3)},
    {"few_queries", .b = 2, .h = 4, .hk = 1, GRID("hc", 3, 1, 200), .d = 32},
    {"window", .b = 2, .h = 1, GRID("s1c", 19, 17, 17), .d = 32, WINDOW(70, 30), .key_begin = LIST(0, 99)},
    {"all_mods", .b = 2, GRID("hc", 11, 9, 14), .softcap = 5, .dropout = 0.1F, .alibi = "h",
     MASK("s1rc", RANDOM_BLOCKS, FROM_PAIRS)},
    {"deterministic", .b = 3, GRID("hc", 12, 12, 12), .d = 32, .deterministic = true, .deterministic_forward = true},
    {"no_keys", TABLE("hc"), .grid_width = 3, .lq = 9, .lk = NONE},
    {"large_swin", .b = 209, .h = 3, GRID("hc", 7, 7, 7), .d = 32, .precisions = IN_16_BITS},
    {"large", FEW_KEYS(357), GRID("hc", 17, 19, 21), .d = 40, .out_scale = AK_SET(-3), .precisions = IN_16_BITS},
    {"large_d128", FEW_KEYS(576), GRID("c", 24, 9, 24), .d = 128, .mask = "s11c", .precisions = IN_BF16},
    {"large_deterministic", FEW_KEYS(324), GRID("hc", 18, 18, 18), .d = 40, .deterministic = true, .precisions = IN_BF16},
    {"large_dropout", FEW_KEYS(324), GRID("hc", 18, 18, 18), .d = 40, .dropout = 0.1F, .precisions = IN_FP16},
};

/* These run with each of a table's shapes, and in each layout. */
static const attention_case small_and_large[] = {
    {"small", .b = 2, .lq = 40, .lk = 71, .d = 32, TABLE("shc"), .precisions = IN_FP32 | IN_FP16},
    {"small_grid", .b = 2, GRID("shc", 5, 8, 15), .d = 32, .precisions = IN_FP32 | IN_FP16},
    {"large", FEW_KEYS(301), .lq = 330, .lk = 301, .d = 16, TABLE("hc"), .precisions = IN_BF16},
};

/* clang-format on */

void add_attention_by_distance_cases(void) {
    static const char *const axes[] = {"shc", "s1c", "1hc", "c"};
    attention_case c;
    FOR_EACH_VARIANT(shapes, c, 4, i) {
        c.d = 32 << i;
        add_test(test_of_case(c), "attention/by_distance_%s_d%d", c.name, c.d);
    }
    for (int i = 0; i < LENGTH(cases); i++)
        add_test(test_of_case(cases[i]), "attention/by_distance_%s", cases[i].name);
    for (int i = 0; i < LENGTH(grid_cases); i++)
        add_test(test_of_case(grid_cases[i]), "attention/by_distance_grid_%s", grid_cases[i].name);
    FOR_EACH_VARIANT(large_cases, c, 1, i) {
        if (!c.precisions) c.precisions = IN_16_BITS;
        add_test(test_of_case(c), "attention/by_distance_large_%s", c.name);
    }
    FOR_EACH_VARIANT(small_and_large, c, LENGTH(axes), i) {
        c.bias = axes[i];
        add_test(test_of_case(c), "attention/by_distance_%s_%s", c.name, c.bias);
    }
    FOR_EACH_VARIANT(small_and_large, c, LAYOUTS, i) {
        c.layout = (layout)i;
        add_test(test_of_case(c), "attention/by_distance_%s_%s", c.name, layout_name(c.layout));
    }
}
