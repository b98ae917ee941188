/* Latent attention, by qv, and top-k sparse attention, by key_slots, against float64. */
#include "decode/places.h"
#include "suites.h"

/* clang-format off */
#define PAGED .slots = 320, .page_size = 16
#define FEW .lengths = LIST(130, 0, 37)
#define MIX .queries = LIST(1, 4, 40, 0, 2), .lengths = LIST(150, 70, 13, 9, 0), .causal = true
#define E4M3 .cache = AK_E4M3, .k_scales = SCALAR, .v_scales = SCALAR
#define INT8 .cache = AK_I8, .k_scales = BY_SLOT, .v_scales = BY_SLOT
#define IN_ALL .precisions = IN_FP32 | IN_16_BITS

static const decode_case latent_cases[] = {
    {"h16", LATENT_ROWS, .h = 16, .lengths = LIST(300, 0, 63), PAGED, IN_ALL},
    {"h20", LATENT_ROWS, .h = 20, FEW, PAGED, IN_ALL},
    {"h64", LATENT_ROWS, .h = 64, .lengths = LIST(130, 5), .slots = 192, .page_size = 64},
    {"h128", LATENT_ROWS, .h = 128, .lengths = LIST(70), .slots = 128, .page_size = 64, .scale = AK_SET(0.072F)},
    {"split_kv", LATENT_ROWS, .h = 3, .lengths = LIST(1100), .slots = 1152, .page_size = 64, .ln = NONE},
    {"pages_of_1", LATENT_ROWS, .h = 16, FEW, .slots = 140, .page_size = 1, .wide = true},
    {"pages_of_64", LATENT_ROWS, .h = 16, FEW, .slots = 192, .page_size = 64, .ln = NONE},
    {"unpaged", LATENT_ROWS, .h = 5, FEW, .slots = 140, .key_begin = LIST(70, 0, 3)},
    {"host_length", LATENT_ROWS, .h = 5, .lengths = LIST(100), .host_length = true, .slots = 140, .indexed = true},
    {"no_keys", LATENT_ROWS, .h = 16, .lengths = LIST(0, 0), PAGED, .ln = NONE},
    {"only_append", LATENT_ROWS, .lq = NONE, .ln = 3, FEW, PAGED, .rotary = 64},
    {"drafts_2", LATENT_ROWS, .h = 16, .lq = 2, FEW, PAGED, .causal = true, IN_ALL},
    {"drafts_4", LATENT_ROWS, .h = 20, .lq = 4, .lengths = LIST(126, 1), PAGED, .causal = true, .ln = NONE},
    {"drafts_h128", LATENT_ROWS, .h = 128, .lq = 2, .lengths = LIST(63), PAGED, .causal = true},
    {"drafts_not_causal", LATENT_ROWS, .h = 4, .lq = 3, FEW, PAGED},
    {"prefill", LATENT_ROWS, .h = 3, .lq = 70, .lengths = LIST(0, 90), PAGED, .causal = true, .rotary = 64},
    {"ragged", LATENT_ROWS, .h = 4, MIX, PAGED, .rows_before = 2, .rows_after = 3, IN_ALL},
    {"ragged_h16", LATENT_ROWS, .h = 16, .queries = LIST(1, 0, 2, 1), .lengths = LIST(130, 7, 64, 0), PAGED, .causal = true,
     .max_queries = 2, .ln = NONE, .earlier = OTHER_SCALE},
    {"ragged_slots", LATENT_ROWS, .h = 4, MIX, PAGED, .writes = STRAY_SLOTS, .include_new = true},
    {"shared", LATENT_ROWS, .h = 4, .queries = LIST(1, 1, 2), .lengths = LIST(9, 0, 30), .common = 256, PAGED, .causal = true},
    {"tree", LATENT_ROWS, .h = 4, .lq = 5, FEW, PAGED, .causal = true, .tree = DRAFT_TREE},
    {"chunked", LATENT_ROWS, .h = 4, MIX, PAGED, .chunk = 48},
    {"rotary", LATENT_ROWS, .h = 16, FEW, PAGED, .rotary = 64, .interleaved = true, .source = BY_POSITION},
    {"steps", LATENT_ROWS, .h = 4, .steps = 5, .lengths = LIST(0, 14), PAGED, .causal = true, .rotary = 32},
    {"window", LATENT_ROWS, .h = 4, .lq = 2, FEW, PAGED, WINDOW(50, 0)},
    {"ring", LATENT_ROWS, .h = 4, .lengths = LIST(500, 3), .slots = 70, .ring = true},
    {"softcap_sinks", LATENT_ROWS, .h = 16, FEW, PAGED, .softcap = 2, .sinks = true},
    {"alibi", LATENT_ROWS, .h = 4, .lq = 5, FEW, PAGED, .causal = true, .alibi = true},
    {"heads", LATENT_ROWS, .h = 4, FEW, PAGED, .heads = LIST(3, 1)},
    {"deterministic", LATENT_ROWS, .h = 4, .lengths = LIST(700, 37), .slots = 704, .page_size = 64, .deterministic = true},
    {"e4m3_h16", LATENT_ROWS, .h = 16, .lengths = LIST(300, 0, 63), PAGED, E4M3, IN_ALL},
    {"e4m3_h128", LATENT_ROWS, .h = 128, .lengths = LIST(70), .slots = 128, .page_size = 64, E4M3},
    {"e4m3_unscaled", LATENT_ROWS, .h = 5, FEW, .slots = 140, .page_size = 1, .cache = AK_E4M3, .ln = NONE},
    {"e4m3_ragged", LATENT_ROWS, .h = 4, MIX, PAGED, E4M3, .rotary = 64},
    {"e4m3_by_slot", LATENT_ROWS, .h = 5, FEW, PAGED, .cache = AK_E4M3, .k_scales = BY_HEAD, .v_scales = BY_SLOT},
    {"int8_ragged", LATENT_ROWS, .h = 4, MIX, PAGED, INT8},
};

/* Large cases run only on a GPU. */
static const decode_case large_latent_cases[] = {
    {"h16", LATENT_ROWS, .h = 16, .lengths = LIST(9000), .slots = 9024, .page_size = 64},
    {"h20", LATENT_ROWS, .h = 20, .lq = 3, .lengths = LIST(2000, 0, 700), .slots = 2048, .page_size = 1, .causal = true},
    {"h64", LATENT_ROWS, .h = 64, .lengths = LIST(2100, 300), .slots = 2112, .page_size = 16},
    {"h128", LATENT_ROWS, .h = 128, .lq = 2, .lengths = LIST(1500, 64), .slots = 1536, .page_size = 64, .causal = true},
    {"many_samples", LATENT_ROWS, .b = 150, .h = 16, .lengths = RANDOM_LENGTHS(191), .slots = 192, .page_size = 64},
    {"ragged", LATENT_ROWS, .h = 16, .queries = LIST(1, 200, 4, 1), .lengths = LIST(1500, 300, 700, 0), .slots = 1536,
     .page_size = 64, .causal = true},
    {"e4m3_h16", LATENT_ROWS, .h = 16, .lengths = LIST(5000, 700), .slots = 5056, .page_size = 64, E4M3},
    {"e4m3_h128", LATENT_ROWS, .h = 128, .lengths = LIST(1500, 64), .slots = 1536, .page_size = 64, E4M3},
};

/* qv beside other shapes. */
static const decode_case qv_cases[] = {
    {"apart", .latent = true, .h = 16, .hk = 1, .d = 64, .dv = 512, FEW, PAGED, IN_ALL},
    {"d32_v256", .latent = true, .h = 20, .hk = 1, .d = 32, .dv = 256, FEW, PAGED, .joined = true},
    {"d64_v256", .latent = true, .h = 8, .hk = 2, .d = 64, .dv = 256, MIX, PAGED},
    {"grouped", .latent = true, .h = 6, .hk = 3, .d = 128, .dv = 64, FEW, PAGED, .joined = true, IN_ALL},
    {"odd", .latent = true, .h = 4, .hk = 2, .d = 7, .dv = 45, MIX, PAGED, .joined = true, IN_ALL},
    {"narrow_values", .latent = true, .h = 4, .hk = 2, .d = 40, .dv = 3, MIX, PAGED},
    {"largest", .latent = true, .h = 4, .hk = 1, .d = 512, .dv = 512, MIX, PAGED},
    {"packed_k", .latent = true, .h = 4, .hk = 2, .d = 64, .dv = 128, FEW, .slots = 140, .packed_k = true, .cache_layout = HEADS_FIRST},
};

static const decode_case sparse_cases[] = {
    {"h16", LATENT_ROWS, .h = 16, .lq = 2, FEW, PAGED, .top_k = 100, IN_ALL},
    {"h20", LATENT_ROWS, .h = 20, FEW, .slots = 140, .page_size = 1, .top_k = 65, .wide = true},
    {"h64", LATENT_ROWS, .h = 64, .lengths = LIST(130, 5), .slots = 192, .page_size = 64, .top_k = 64},
    {"h128", LATENT_ROWS, .h = 128, .lengths = LIST(130), .slots = 192, .page_size = 64, .top_k = 70},
    {"long_list", LATENT_ROWS, .h = 3, .lengths = LIST(300), PAGED, .top_k = 1100},
    {"many_queries", LATENT_ROWS, .h = 2, .lq = 40, .lengths = LIST(90), PAGED, .top_k = 16},
    {"counted", LATENT_ROWS, .h = 5, .lq = 2, .lengths = LIST(130, 9, 37), PAGED, .top_k = 128, .counted = LIST(65, 0, 128)},
    {"host_length", LATENT_ROWS, .h = 5, .lengths = LIST(130), PAGED, .top_k = 128, .counted = LIST(70), .host_length = true},
    {"one_entry", LATENT_ROWS, .h = 5, .lq = 4, FEW, PAGED, .top_k = 1},
    {"no_entries", LATENT_ROWS, .h = 5, FEW, PAGED, .top_k = NONE, .sinks = true},
    {"softcap_sinks", LATENT_ROWS, .h = 16, FEW, PAGED, .top_k = 70, .softcap = 2, .sinks = true},
    {"e4m3", LATENT_ROWS, .h = 16, .lq = 2, FEW, PAGED, .top_k = 70, E4M3, IN_ALL},
    {"int8", LATENT_ROWS, .h = 5, .lq = 2, FEW, PAGED, .top_k = 70, INT8},
};

static const decode_case large_sparse_cases[] = {
    {"h64", LATENT_ROWS, .h = 64, .lq = 2, .lengths = LIST(4000), .slots = 4096, .page_size = 64, .top_k = 2048},
    {"h128", LATENT_ROWS, .h = 128, .lengths = LIST(4000, 300), .slots = 4096, .page_size = 64, .top_k = 2048, .counted = LIST(2048, 301)},
    {"prompt", LATENT_ROWS, .h = 16, .lq = 200, .lengths = LIST(1000), .slots = 1000, .page_size = 1, .top_k = 128},
    {"e4m3", LATENT_ROWS, .h = 64, .lengths = LIST(4000, 300), .slots = 4096, .page_size = 64, .top_k = 2048, E4M3},
};

/* key_slots without qv. */
static const decode_case plain_sparse_cases[] = {
    {"grouped", .h = 8, .hk = 2, .d = 128, .lq = 3, FEW, PAGED, .top_k = 150, IN_ALL},
    {"d512", .h = 16, .hk = 1, .d = 512, FEW, PAGED, .top_k = 70, .sinks = true},
    {"odd", .h = 3, .d = 7, .dv = 45, .lq = 2, FEW, .slots = 133, .page_size = 7, .top_k = 33, IN_ALL},
    {"e4m3", .h = 8, .hk = 2, FEW, PAGED, .top_k = 70, .cache = AK_E4M3, .k_scales = BY_HEAD, .v_scales = BY_SLOT},
    {"packed_k", .h = 4, .hk = 2, FEW, PAGED, .top_k = 70, .packed_k = true, .cache_layout = HEADS_FIRST},
};

/* These run in each layout, and with each kind of values. */
static const decode_case laid_out = {"", LATENT_ROWS, .h = 3, .lq = 2, .lengths = LIST(40, 9), .slots = 48, .page_size = 12};
static const decode_case valued = {"", LATENT_ROWS, .h = 5, .lengths = LIST(600), .slots = 640, .page_size = 64, .scale = AK_SET(0.125F)};
/* clang-format on */

/* ---- A known result ---- */

enum { HALF = 128 };

/* The first half of the keys score 0 and have the latent 1. The others score 1, and have 3. */
static void two_halves(decode_fixture *t) {
    const int last = t->c.d - 1;
    fill(t->q, 0);
    fill(t->qv, 0);
    fill(t->old_k, 0);
    fill(slice(t->q, COLUMNS, last, last + 1), 10);
    fill(slice(slice(t->old_k, COLUMNS, last, last + 1), ROWS, HALF, 2 * HALF), 1);
    fill(slice(t->old_v, ROWS, 0, HALF), 1);
    fill(slice(t->old_v, ROWS, HALF, 2 * HALF), 3);
}

static void expect_both_halves(array out, array lse) {
    FOR_EACH(out, s, h, r, c) EXPECT(fabs(*at(&out, s, h, r, c) - 2.462) < 0.01);
    FOR_EACH(lse, s, h, r, c) EXPECT(fabs(*at(&lse, s, h, r, c) - 6.165) < 0.001);
}

static ak_status call_merge(const void *args, const ak_context *context) {
    return ak_merge(args, context);
}

static void expect_merged_halves(const decode_results halves[2], ak_dtype dtype,
                                 const backend *on) {
    stage s = new_stage(on);
    ak_partial parts[2];
    for (int i = 0; i < LENGTH(parts); i++) {
        parts[i].out = stage_input(&s, halves[i].out, dtype, "srhc", DENSE);
        parts[i].lse = stage_input(&s, halves[i].lse, AK_F32, "shr", DENSE);
    }
    ak_merge_args args = {sizeof args, parts, LENGTH(parts)};
    args.merged.out = stage_output(&s, halves->out, dtype, "srhc", DENSE);
    args.merged.lse = stage_output(&s, halves->lse, AK_F32, "shr", DENSE);
    if (!stage_run(&s, (operation){call_merge}, &args)) return;
    const array out = stage_read(&s, args.merged.out, "srhc");
    expect_both_halves(out, stage_read(&s, args.merged.lse, "shr"));
}

static void attend_whole_and_in_halves(const test *t) {
    decode_case c = *(const decode_case *)t->data;
    const decode_fixture whole = new_decode_fixture(&c, t);
    c.key_begin = (list)LIST(HALF);
    const decode_fixture second = new_decode_fixture(&c, t);
    c.key_begin = (list){0};
    c.lengths = (list)LIST(HALF);
    const decode_fixture first = new_decode_fixture(&c, t);
    FOR_EACH_BACKEND(on) {
        const decode_results got = run_decode(&whole, on);
        const decode_results halves[] = {run_decode(&first, on), run_decode(&second, on)};
        expect_both_halves(got.out, got.lse);
        if (halves[0].out.data && halves[1].out.data)
            expect_merged_halves(halves, dtype_of(t->precision), on);
    }
}

/* ---- The tables ---- */

static test test_of(decode_case c, unsigned devices) {
    if (c.top_k) c.ln = NONE;
    test t = decode_test(run_decode_case, c, devices == ON_GPU ? IN_16_BITS : IN_BF16);
    t.devices = devices;
    return t;
}

static void add_table(const char *prefix, const decode_case *cases, int count, unsigned devices) {
    for (int i = 0; i < count; i++)
        add_test(test_of(cases[i], devices), "decode/%s%s", prefix, cases[i].name);
}

static void add_variants(const char *kind, int top_k) {
    decode_case c = laid_out;
    for (c.top_k = top_k; c.layout < LAYOUTS; c.cache_layout = ++c.layout)
        add_test(test_of(c, ANYWHERE), "decode/%s/layout_%s", kind, layout_name(c.layout));
    /* Huge scores need exact products, which qv's term would spoil. */
    c = valued;
    for (c.top_k = 10 * top_k; ++c.values < HUGE_SCORES;)
        add_test(test_of(c, ANYWHERE), "decode/%s/%s", kind, value_kind_name(c.values));
}

void add_decode_latent_tests(void) {
    add_table("latent/", latent_cases, LENGTH(latent_cases), ANYWHERE);
    add_table("latent/large_", large_latent_cases, LENGTH(large_latent_cases), ON_GPU);
    add_table("latent/shape_", qv_cases, LENGTH(qv_cases), ANYWHERE);
    add_table("sparse/", sparse_cases, LENGTH(sparse_cases), ANYWHERE);
    add_table("sparse/large_", large_sparse_cases, LENGTH(large_sparse_cases), ON_GPU);
    add_table("sparse/plain_", plain_sparse_cases, LENGTH(plain_sparse_cases), ANYWHERE);
    add_variants("latent", 0);
    add_variants("sparse", 30);
    for (int heads = 16; heads <= 20; heads += 4) {
        const decode_case c = {
            "",         LATENT_ROWS,           .h = heads,        .lengths = LIST(2 * HALF), PAGED,
            .ln = NONE, .scale = AK_SET(0.1F), .edit = two_halves};
        add_test(decode_test(attend_whole_and_in_halves, c, IN_16_BITS), "decode/latent/hard43_h%d",
                 heads);
    }
}
