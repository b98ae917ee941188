/* Head sizes over 256, and QK and V of different sizes. Each case runs forward and backward. */
#include "attention/fixture.h"
#include "suites.h"

/* clang-format off */
static const int sizes[][2] = {{257, 257}, {320, 320}, {384, 384}, {392, 264}, {511, 511}, {512, 512}, {512, 64},
                               {64, 512}, {300, 5}};
static const attention_case size_cases[] = {
    {"hard9", .h = 1, .lq = 37},
    {"causal", .hk = 1, .lq = 70, .lk = 90, .causal = true, .precisions = IN_BF16},
    {"general", .h = 1, PACKED(1, 20, 90), .softcap = 4, .layout = PADDED, .precisions = IN_FP16},
};

/* These run at each of these sizes. */
static const int option_sizes[][2] = {{512, 512}, {384, 384}, {192, 128}};
static const attention_case option_cases[] = {
    {"full", .h = 1, .lq = 70, .lk = 150},
    {"window", .h = 1, .lq = 140, WINDOW(40, 7), .layout = HEADS_FIRST},
    {"packed", .h = 1, .q_offsets = LIST(3, 70, 70, 71, 90), .lq = 95, .k_offsets = LIST(1, 68, 75, 150, 150),
     .lk = 155, .causal = true, .limit = AK_SET(70)},
    {"gqa", .b = 2, .h = 4, .hk = 2, .lq = 10, .lk = 70, .key_begin = LIST(0, 13), .key_end = LIST(51, 70),
     .sinks = true, .causal = true, .deterministic = true, .deterministic_forward = true},
    {"key_ranges", .b = 3, .h = 2, .hk = 1, .lq = 40, .lk = 300, .key_begin = LIST(0, 77, 90),
     .key_end = LIST(290, 300, 90), .causal = true},
    {"diagonal", .b = 2, .h = 1, .lq = 20, .lk = 70, .diagonal = LIST(-3, 30), .causal = true},
    {"one_query", .h = 4, .hk = 1, .lq = 1, .lk = 300, .mask = "c"},
    {"split_kv", .h = 1, .lq = 20, .lk = 600, .forward_only = true},
    {"bias", .hk = 1, .lq = 40, .lk = 70, .bias = "rc", .grad_lse = true},
    {"by_distance", .h = 1, .lq = 40, .lk = 70, TABLE("hc")},
    {"grid", .h = 1, .lq = 49, TABLE("hc"), .grid_width = 7},
    {"prepared", .h = 1, .lq = 70, .lk = 140, MASK("rc", DOCUMENTS, FROM_PAIRS)},
    {"softcap", .h = 1, .lq = 70, .softcap = 4, .causal = true},
    {"alibi", .h = 1, .lq = 70, .alibi = "h", .causal = true},
    {"dropout", .h = 1, .lq = 70, .dropout = 0.3F, .causal = true},
    {"general", .hk = 1, .lq = 40, .lk = 70, .mask = "rc", .bias = "hrc", .alibi = "h", .softcap = 4, .sinks = true,
     .dropout = 0.2F, .left = AK_SET(50), .grad_lse = true},
    {"upper_triangle", .h = 1, .lq = 40, .upper_triangle = true, .out_scale = AK_SET(0.05F), .top_left = true},
    {"merged", .h = 1, .lq = 40, .merged = true},
    {"layouts", .b = 2, .h = 1, .lq = 20, .lk = 40, .grad_lse = true, .mixed_layouts = true},
};

/* These run only on a GPU, at the same sizes. */
static const attention_case large_cases[] = {
    {"full", .b = 2, .lq = 500, .lk = 900},
    {"causal", .h = 4, .hk = 2, .lq = 1100, .causal = true},
    {"deterministic", .h = 4, .hk = 1, .lq = 700, .causal = true, .deterministic = true},
    {"window", .lq = 900, .lk = 1000, WINDOW(300, 17)},
    {"packed", .hk = 1, SELF(1, 700, 700, 765, 1100), .causal = true, .sinks = true},
    {"split_kv", .h = 1, .lq = 66, .lk = 4200},
    {"many_tiles", .b = 6, .h = 12, .lq = 130, .causal = true, .precisions = IN_BF16},
    {"two_sections", .b = 90, .h = 92, .hk = 46, .lq = 2, .causal = true, .precisions = IN_BF16},
    {"general", .hk = 1, .lq = 400, .lk = 500, .mask = "rc", .bias = "hrc", .softcap = 4, .dropout = 0.2F},
    {"prepared", .lq = 700, MASK("rc", DOCUMENTS, FROM_PAIRS)},
};

/* This runs with each kind of values. */
static const attention_case valued = {"", .h = 1, .lq = 40, .lk = 200, .d = 512, .precisions = IN_16_BITS};
/* clang-format on */

static void add_sized(attention_case c, const int size[2], const char *prefix, unsigned devices) {
    c.d = size[0];
    c.dv = size[1];
    test t = test_of_case(c);
    t.devices = devices;
    add_test(t, "attention/wide/%sd%d_v%d_%s", prefix, c.d, c.dv, c.name);
}

void add_attention_wide_cases(void) {
    attention_case c;
    FOR_EACH_VARIANT(size_cases, c, LENGTH(sizes), i) add_sized(c, sizes[i], "size_", ANYWHERE);
    /* A GPU has kernels for each precision, but a CPU converts as it packs. */
    FOR_EACH_VARIANT(option_cases, c, LENGTH(option_sizes), i) {
        c.precisions = IN_BF16;
        add_sized(c, option_sizes[i], "", ANYWHERE);
        c.precisions = IN_FP32 | IN_TF32 | IN_FP16;
        add_sized(c, option_sizes[i], "", ON_GPU);
    }
    FOR_EACH_VARIANT(large_cases, c, LENGTH(option_sizes), i) {
        if (!c.precisions) c.precisions = IN_16_BITS;
        add_sized(c, option_sizes[i], "large_", ON_GPU);
    }
    for (c = valued; ++c.values < VALUE_KINDS;)
        add_test(test_of_case(c), "attention/wide/%s", value_kind_name(c.values));
}
