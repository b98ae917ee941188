/* Decoding against float64: each cache, option and size. */
#include "decode/fixture.h"
#include "suites.h"

#define DECODE_PRECISIONS (IN_FP32 | IN_FP16 | IN_BF16)

static void flat_scores(decode_fixture *t) {
    fill(t->q, 0);
    fill(t->v, 8);
    fill(t->old_v, 8);
}

static void wide_scores(decode_fixture *t) { normal(t->q, 30); }

/* Every score is about 1e8, from products that are exact in float32. */
static void tie_all_keys(decode_fixture *t) {
    fill(t->q, 3008);
    fill(t->old_k, 3008);
    FOR_EACH(t->old_v, s, h, j, c) * at(&t->old_v, s, h, j, c) = floor(j / 128.0);
}

static void fuzz_first_values(decode_fixture *t) { fill(slice(t->v, ROWS, 0, 2), NAN); }

/* clang-format off */
#define GROUPED .h = 8, .hk = 2
#define LONG .lengths = LIST(1500, 0, 37, 700), .slots = 1536
#define STEPWISE GROUPED, .d = 32, .lengths = LIST(0, 5), .causal = true, .rotary = 32
#define TIED_KEYS .h = 1, .d = 128, .ln = NONE, .slots = 2048, .edit = tie_all_keys, .precisions = IN_BF16
#define PREFILL .h = 4, .hk = 2, .lq = 150, .lengths = LIST(0, 333), .slots = 512, .causal = true

static const decode_case cases[] = {
    {"one_sample", GROUPED, .d = 128, .lengths = LIST(2999), .slots = 3000, .rotary = 128},
    {"many_pieces", .h = 3, .hk = 1, .d = 32, .lengths = LIST(20000), .slots = 20001},
    {"uneven", GROUPED, LONG, .d = 128, .rotary = 64, .interleaved = true},
    {"uneven_many", .b = 300, .h = 1, .d = 16, .lengths = RANDOM_LENGTHS(399), .slots = 400},
    {"three_pieces", .h = 1, .lengths = LIST(349), .slots = 350, .d = 128, .page_size = 7},
    {"clusters", .h = 8, .d = 128, .lengths = LIST(600, 600, 30, 1200), .slots = 1201},
    {"many_heads", .h = 70, .hk = 35, .d = 16, .lengths = LIST(600, 3), .slots = 640},
    {"large_group", .h = 40, .hk = 1, .lengths = LIST(700, 20), .slots = 701, .rotary = 16},
    {"host_length", .b = 1, .lengths = LIST(600), .host_length = true, .slots = 900},
    {"no_append", GROUPED, LONG, .ln = NONE},
    {"only_append", .lq = NONE, .ln = 3, .lengths = LIST(0, 9), .slots = 12, .rotary = 8},
    {"no_samples", .b = NONE, .slots = 4},
    {"wide_scores", LONG, .edit = wide_scores},
    {"v_head_size", GROUPED, LONG, .d = 192, .dv = 128, .rotary = 64},
    {"head_size_256", GROUPED, .d = 256, .lengths = LIST(900, 2), .slots = 912, .lq = 2, .rotary = 256},

    {"paged", GROUPED, LONG, .d = 128, .page_size = 16, .rotary = 128, .source = BY_POSITION},
    {"pages_of_1", GROUPED, LONG, .page_size = 1, .wide = true},
    {"pages_of_3", LONG, .page_size = 3, .lq = 4, .causal = true},
    {"indexed", GROUPED, LONG, .indexed = true, .key_begin = LIST(1001, 0, 37, 5)},
    {"padding_hides_new_keys", .lq = 3, .lengths = LIST(4, 4), .key_begin = LIST(6, 7), .slots = 7},
    {"nan_in_new_padding", .lq = 4, .lengths = LIST(0, 5), .key_begin = LIST(2, 7), .slots = 9, .edit = fuzz_first_values},
    {"nan_in_appended_padding", .lq = 12, .lengths = LIST(0, 5), .key_begin = LIST(2, 8), .slots = 17, .edit = fuzz_first_values},
    {"packed_k", LONG, .d = 128, .packed_k = true, .cache_layout = HEADS_FIRST, .rotary = 64},
    {"ring", GROUPED, .lengths = LIST(5000, 699, 700, 12), .slots = 700, .ring = true, .rotary = 64},
    {"ring_window", .lq = 5, .lengths = LIST(998, 3), .slots = 100, .ring = true, .causal = true, .left = AK_SET(95)},
    {"ring_of_1", .lengths = LIST(0, 7), .slots = 1, .ring = true},
    {"position_million", .d = 128, .lengths = LIST(1000000, 999999000), .slots = 20, .ring = true, .rotary = 128},

    {"rotary_by_token", .lq = 3, LONG, .rotary = 6, .source = BY_TOKEN, .wide = true},
    {"rotary_start", .lq = 2, LONG, .rotary = 62, .rotary_start = LIST(7, 100000, 0, 3)},
    {"rotary_same_queries", .lq = 4, .ln = 2, LONG, .rotary = 32, .source = BY_POSITION, .same_queries = true},
    {"window", GROUPED, LONG, .lq = 3, WINDOW(600, 1), .page_size = 8},
    {"window_of_0", LONG, .lq = 2, .ln = 7, WINDOW(0, 0)},
    {"scores", GROUPED, LONG, .lq = 2, .causal = true, .softcap = 2, .alibi = true, .sinks = true},
    {"heads", .h = 8, .hk = 4, LONG, .heads = LIST(7, 1, 1, 6), .sinks = true},
    {"no_heads", LONG, .no_heads = true},
    {"deterministic", GROUPED, LONG, .deterministic = true, .lq = 5, .causal = true},
    {"tokens_8", GROUPED, LONG, .d = 128, .lq = 8, .causal = true, .rotary = 128},
    {"tokens_13", GROUPED, LONG, .lq = 13, .causal = true, .rotary = 32, .page_size = 4},

    {"steps", STEPWISE, .steps = 40, .slots = 45},
    {"steps_paged", STEPWISE, .steps = 14, .lq = 3, .slots = 48, .page_size = 4},
    {"steps_ring", STEPWISE, .steps = 45, .slots = 19, .ring = true},
    {"steps_paged_ring", STEPWISE, .steps = 25, .lq = 2, .slots = 20, .page_size = 5, .ring = true, .left = AK_SET(18)},
    {"steps_packed_ring", STEPWISE, .steps = 45, .slots = 19, .ring = true, .packed_k = true, .cache_layout = HEADS_FIRST},

    {"prefill", PREFILL, .d = 128, .rotary = 128, .source = BY_POSITION},
    {"prefill_indexed", PREFILL, .indexed = true, .key_begin = LIST(3, 130), .layout = STEPPED},
    {"prefill_paged", PREFILL, .d = 128, .page_size = 16, .rotary = 64},
    {"prefill_large_pages", PREFILL, .page_size = 256, .left = AK_SET(100)},
    {"prefill_small_pages", PREFILL, .page_size = 2, .alibi = true},
    {"prefill_paged_padded", PREFILL, .page_size = 64, .key_begin = LIST(3, 130)},
    {"prefill_paged_256", PREFILL, .d = 256, .page_size = 32, .softcap = 3, .sinks = true},
    {"prefill_single_alibi", PREFILL, .alibi = true, .key_begin = LIST(3, 130), .precisions = IN_16_BITS},
    {"prefill_single_softcap", PREFILL, .d = 128, .page_size = 16, .softcap = 3, .precisions = IN_16_BITS},
    {"prefill_ring", PREFILL, .ring = true, .left = AK_SET(300), .steps = 4, .rotary = 32},
    {"prefill_packed_k", PREFILL, .packed_k = true, .cache_layout = HEADS_FIRST, .rotary = 2},
    {"prefill_heads", PREFILL, .heads = LIST(2)},
    {"prefill_no_append", PREFILL, .ln = NONE},

    {"hard6_many_samples", .b = 70000, .h = 1, .d = 16, .lengths = RANDOM_LENGTHS(1), .slots = 2, .precisions = IN_BF16},
    {"hard10_int32", .lengths = LIST(3, 4), .slots = 5},
    {"hard10_int64", .lengths = LIST(3, 4), .slots = 5, .wide = true},
    {"hard12_long_sum", .h = 1, .d = 16, .lengths = LIST(39999), .slots = 40000, .edit = flat_scores, .precisions = IN_FP16},
    {"hard25", TIED_KEYS, .lengths = LIST(2048)},
    {"hard25_packed_k", TIED_KEYS, .lengths = LIST(2040), .packed_k = true, .cache_layout = HEADS_FIRST},
};

/* These run at each head size that has kernels of its own. */
static const int bucket_sizes[] = {64, 128, 256};
static const decode_case bucket_cases[] = {
    {"plain", GROUPED, .lengths = LIST(700, 37), .slots = 704},
    {"alibi", GROUPED, .lengths = LIST(700, 37), .slots = 704, .alibi = true},
    {"deterministic", GROUPED, .lengths = LIST(700, 37), .slots = 704, .deterministic = true},
    {"deterministic_alibi", GROUPED, .lengths = LIST(700, 37), .slots = 704, .alibi = true, .deterministic = true},
};

/* These run with each kind of values. */
static const decode_case value_cases[] = {
    {"split_kv", .h = 5, .hk = 1, .d = 128, .lengths = LIST(2999), .slots = 3000},
    {"paged", .h = 5, .hk = 1, .lengths = LIST(700, 0, 37), .slots = 704, .page_size = 16, .sinks = true},
    {"packed_k", .h = 5, .d = 96, .lengths = LIST(300), .slots = 301, .packed_k = true, .cache_layout = HEADS_FIRST},
    {"tokens_5", .hk = 1, .d = 256, .lq = 5, .lengths = LIST(500, 9), .slots = 505, .causal = true, .deterministic = true},
    {"prefill", .h = 1, .d = 32, .lq = 150, .lengths = LIST(0, 333), .slots = 512, .page_size = 64, .causal = true},
};
/* clang-format on */

static test test_of(decode_case c) { return decode_test(run_decode_case, c, DECODE_PRECISIONS); }

void add_decode_cases(void) {
    static const int head_sizes[] = {1, 7, 40, 80, 100};
    for (int i = 0; i < LENGTH(cases); i++) add_test(test_of(cases[i]), "decode/%s", cases[i].name);
    for (int i = 0; i < LENGTH(bucket_cases) * LENGTH(bucket_sizes); i++) {
        decode_case c = bucket_cases[i / LENGTH(bucket_sizes)];
        c.d = bucket_sizes[i % LENGTH(bucket_sizes)];
        add_test(test_of(c), "decode/bucket_d%d_%s", c.d, c.name);
    }
    /* Each count of rows for a KV head has its own GEMV passes. */
    for (int rows = 1; rows <= 16; rows++) {
        test t = test_of(
            (decode_case){"", .h = 2 * rows, .hk = 2, .d = 72, .lengths = LIST(70), .slots = 71});
        t.devices = ON_CPU;
        add_test(t, "decode/rows_%d", rows);
    }
    for (int i = 0; i < LENGTH(value_cases); i++)
        for (decode_case c = value_cases[i]; ++c.values < VALUE_KINDS;)
            add_test(test_of(c), "decode/%s_%s", value_kind_name(c.values), c.name);
    for (int i = 0; i < LENGTH(head_sizes); i++) {
        const int d = head_sizes[i];
        const decode_case c = {"", .d = d, .lengths = LIST(36), .slots = 37, .rotary = d / 2 * 2};
        add_test(test_of(c), "decode/hard9_d%d", d);
    }
    for (layout order = DENSE; order < LAYOUTS; order++) {
        decode_case c = {"", GROUPED, .lengths = LIST(140, 9), .slots = 180, .page_size = 12};
        c.rotary = 32;
        c.layout = c.cache_layout = order;
        add_test(test_of(c), "decode/layout_%s", layout_name(order));
        c.packed_k = true;
        add_test(test_of(c), "decode/packed_layout_%s", layout_name(order));
        c.packed_k = false;
        c.lq = 70; /* too many for the decode kernel */
        c.slots = 216;
        add_test(test_of(c), "decode/prefill_layout_%s", layout_name(order));
    }
}
