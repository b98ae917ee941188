/* A server's steps against float64: ragged batches, slots, trees, chunks and shared pages. */
#include "decode/places.h"
#include "suites.h"

/* clang-format off */
#define GROUPED .h = 4, .hk = 1
#define PAGED .slots = 1024, .page_size = 16

/* Decodes, drafts, a middling chunk and a long one; the same without the long one; and only the first two kinds. */
#define MIX .queries = LIST(1, 4, 210, 1, 16, 33), .lengths = LIST(700, 290, 130, 0, 45, 300), .causal = true
#define SMALL .queries = LIST(1, 3, 70, 0, 9), .lengths = LIST(300, 0, 61, 7, 130), .causal = true
#define DRAFTS .queries = LIST(1, 4, 2, 8, 1), .lengths = LIST(600, 300, 0, 33, 15), .causal = true
#define OWN_KEYS .queries = LIST(1, 0, 70, 5, 3, 0), .new_keys = LIST(9, 4, 50, 0, 1, 0), \
    .lengths = LIST(300, 15, 60, 90, 0, -5)
#define E4M3 .cache = AK_E4M3, .k_scales = BY_HEAD, .v_scales = SCALAR
#define INT8 .cache = AK_I8, .k_scales = BY_SLOT, .v_scales = BY_SLOT
#define IN_ALL .precisions = IN_FP32 | IN_16_BITS

static const decode_case ragged_cases[] = {
    {"mix", .h = 8, .hk = 2, MIX, PAGED, .d = 128, IN_ALL},
    {"mix_no_append", GROUPED, MIX, PAGED, .ln = NONE, .max_queries = 210, IN_ALL},
    {"mix_not_causal", GROUPED, .queries = LIST(200, 1, 7, 64), .lengths = LIST(9, 500, 0, 70), PAGED},
    {"long_chunks", .h = 2, .hk = 1, .queries = LIST(600, 1, 257), .lengths = LIST(0, 77, 500), PAGED, .causal = true},
    {"every_size", .h = 2, .hk = 1, .queries = LIST(2, 7, 8, 9, 15, 16, 17, 32, 63, 64, 65, 129),
     .lengths = LIST(0, 1, 15, 16, 17, 63, 64, 65, 127, 128, 129, 31), .slots = 208, .page_size = 16, .causal = true},
    {"decodes", .h = 8, .hk = 2, .queries = LIST(1, 1, 1), .lengths = LIST(900, 0, 64), PAGED, .max_queries = 1},
    {"drafts", .h = 8, .hk = 2, DRAFTS, PAGED, .max_queries = 8, IN_ALL},
    {"middling", GROUPED, .queries = LIST(17, 64, 1, 40), .lengths = LIST(500, 0, 9, 300), PAGED, .causal = true, .max_queries = 64},
    {"loose_max_queries", GROUPED, DRAFTS, PAGED, .max_queries = 100000},
    {"long_cache", GROUPED, .queries = LIST(1, 4), .lengths = LIST(6000, 2500), .slots = 6016, .page_size = 64, .causal = true},
    {"long_cache_chunks", .h = 2, .hk = 1, .d = 32, .queries = LIST(40, 1, 200), .lengths = LIST(4000, 3000, 2000), .slots = 4096,
     .page_size = 16, .causal = true},
    {"many_samples", .b = 1300, .h = 2, .hk = 1, .d = 16, .queries = RANDOM_LENGTHS(5), .lengths = RANDOM_LENGTHS(19),
     .slots = 24, .page_size = 4, .causal = true},
    {"many_heads", .h = 70, .hk = 35, .d = 16, DRAFTS, PAGED},
    {"empty_samples", GROUPED, .queries = LIST(0, 1, 0, 0, 70, 5, 0), .lengths = LIST(-1, 300, 2000000000, 0, 9, 40, 1025), PAGED,
     .key_begin = LIST(-4, 0, 9, 1000000, 0, 3, 0), .rotary = 64, .rotary_start = LIST(-1, 0, 0, 2000000000, 5, 9, -9), .causal = true},
    {"all_empty", .queries = LIST(0, 0), .lengths = LIST(5, -1), .slots = 16, .rows_after = 3},
    {"no_rows", .queries = LIST(0, 0), .lengths = LIST(5, 0), .slots = 16},
    {"no_samples", .b = NONE, .queries = RANDOM_LENGTHS(1), .slots = 16, .rows_before = 2, .rows_after = 3},
    {"unowned_rows", GROUPED, SMALL, PAGED, .rows_before = 5, .rows_after = 150, .sinks = true, .max_queries = 70},
    {"more_queries_than_keys", GROUPED, .queries = LIST(5, 90, 1), .lengths = LIST(2, 30, 0), PAGED, .ln = NONE, .causal = true},
    {"host_length", GROUPED, .queries = LIST(1, 70, 0, 4), .lengths = LIST(90, 90, 90, 90), .host_length = true, .slots = 160},
    {"include_new", GROUPED, MIX, PAGED, .include_new = true, .rotary = 32},
    {"include_new_padded", GROUPED, .queries = LIST(1, 1, 70, 4, 70, 0), .lengths = LIST(PADDING, 300, PADDING, 0, 9, -3), PAGED,
     .include_new = true, .causal = true, .rotary = 64, .source = BY_POSITION},
    {"include_new_padded_rotary", GROUPED, .queries = LIST(900, 1), .lengths = LIST(PADDING, 30), .slots = 32, .include_new = true,
     .rotary = 32, .source = BY_POSITION},
    {"include_new_dense", GROUPED, .lq = 2, .lengths = LIST(300, PADDING, 0), PAGED, .include_new = true, .causal = true},
    {"include_new_dense_chunk", .lq = 70, .lengths = LIST(PADDING, 300, 0), PAGED, .include_new = true, .causal = true},
    {"k_offsets", GROUPED, OWN_KEYS, PAGED, .causal = true, .rows_before = 1, .rows_after = 2, .wide = true},
    {"k_offsets_rotary", GROUPED, OWN_KEYS, PAGED, .rotary = 48, .source = BY_POSITION, .include_new = true},

    {"pages_of_1", GROUPED, MIX, .slots = 701, .page_size = 1},
    {"pages_of_7", GROUPED, MIX, .slots = 707, .page_size = 7, .wide = true},
    {"pages_of_64", GROUPED, MIX, .slots = 704, .page_size = 64},
    {"unpaged", GROUPED, MIX, .slots = 701},
    {"indexed", GROUPED, SMALL, .slots = 301, .indexed = true},
    {"packed_k", GROUPED, SMALL, PAGED, .packed_k = true, .cache_layout = HEADS_FIRST, .rotary = 32},
    {"group_1", .h = 2, MIX, PAGED},
    {"group_3", .h = 6, .hk = 2, SMALL, PAGED},
    {"group_8", .h = 8, .hk = 1, MIX, PAGED},
    {"group_40", .h = 40, .hk = 1, .d = 32, SMALL, PAGED},
    {"d80", GROUPED, SMALL, PAGED, .d = 80},
    {"d256", .h = 2, .hk = 1, MIX, PAGED, .d = 256},
    {"d192_dv128", GROUPED, SMALL, PAGED, .d = 192, .dv = 128},
    {"d64_dv128", GROUPED, SMALL, PAGED, .dv = 128},
    {"d7", GROUPED, SMALL, PAGED, .d = 7, .rotary = 6},

    {"window", GROUPED, MIX, PAGED, .left = AK_SET(99)},
    {"window_both_sides", GROUPED, .queries = LIST(1, 9, 130), .lengths = LIST(300, 90, 70), PAGED, WINDOW(40, 3)},
    {"sinks", GROUPED, MIX, PAGED, .sinks = true},
    {"softcap", GROUPED, SMALL, PAGED, .softcap = 2},
    {"alibi", GROUPED, SMALL, PAGED, .alibi = true},
    {"negative_scale", GROUPED, SMALL, PAGED, .scale = AK_SET(-0.1F)},
    {"ring", GROUPED, .queries = LIST(1, 4, 100, 20), .lengths = LIST(5000, 318, 700, 3), .slots = 320, .ring = true,
     .causal = true, .left = AK_SET(220), .rotary = 64},
    {"ring_paged", GROUPED, SMALL, .slots = 112, .page_size = 16, .ring = true, .left = AK_SET(42)},
    {"key_begin", GROUPED, MIX, PAGED, .key_begin = LIST(333, 0, 140, 1, 45, 64)},
    {"heads", .h = 8, .hk = 4, SMALL, PAGED, .heads = LIST(7, 1, 6), .rows_after = 2},
    {"deterministic", GROUPED, MIX, PAGED, .deterministic = true, .sinks = true},
    {"free_sms", GROUPED, MIX, PAGED, .free_sms = 20},
    {"second_layer", GROUPED, MIX, PAGED, .rotary = 64, .earlier = OTHER_SCALE},
    {"second_layer_many_tasks", .b = 700, .h = 2, .d = 16, .queries = RANDOM_LENGTHS(2), .lengths = RANDOM_LENGTHS(19),
     .slots = 24, .page_size = 4, .max_queries = 2, .ln = NONE, .earlier = OTHER_SCALE},
    {"second_layer_no_append", GROUPED, MIX, PAGED, .ln = NONE, .earlier = OTHER_SCALE},
    {"second_layer_other_window", GROUPED, MIX, PAGED, .earlier = OTHER_WINDOW},
    {"free_all_sms", GROUPED, SMALL, PAGED, .free_sms = 100000},
    {"rotary_base", GROUPED, MIX, PAGED, .rotary = 64, .rows_before = 3},
    {"rotary_interleaved", GROUPED, SMALL, PAGED, .rotary = 22, .interleaved = true},
    {"rotary_to_table_end", GROUPED, .queries = LIST(1, 70, 4), .lengths = LIST(95, 26, 92), .slots = 96, .rotary = 32,
     .source = BY_POSITION, .causal = true},
    {"rotary_by_token", GROUPED, SMALL, PAGED, .rotary = 64, .source = BY_TOKEN, .rows_before = 2, .wide = true},
    {"rotary_start", GROUPED, SMALL, PAGED, .rotary = 64, .rotary_start = LIST(7, 100000, 0, 3, 999)},
    {"rotary_same_queries", GROUPED, SMALL, PAGED, .rotary = 32, .source = BY_TOKEN, .same_queries = true},

    {"8_bit_mix_e4m3", .h = 8, .hk = 2, MIX, PAGED, .d = 128, E4M3, .precisions = IN_16_BITS},
    {"8_bit_mix_int8", GROUPED, MIX, PAGED, INT8, .rotary = 64, .include_new = true, .precisions = IN_16_BITS},
    {"8_bit_d256", .h = 2, .hk = 1, SMALL, PAGED, .d = 256, E4M3},
    {"8_bit_d80", GROUPED, SMALL, .slots = 301, .page_size = 1, .d = 80, INT8},
    {"8_bit_scores", GROUPED, SMALL, PAGED, INT8, .left = AK_SET(50), .softcap = 2, .alibi = true, .sinks = true},
    {"8_bit_long_cache", GROUPED, .queries = LIST(1, 8), .lengths = LIST(4000, 1500), .slots = 4016, .page_size = 16,
     .causal = true, INT8},
};

/* Each way in which the Hopper forward loads a cache, over several tiles and blocks. */
#define CHUNK .h = 2, .hk = 1, .queries = LIST(140, 1), .lengths = LIST(300, 40), .slots = 448, .causal = true, \
    .precisions = IN_16_BITS
static const decode_case load_cases[] = {
    {"gathered", CHUNK, .page_size = 1},
    {"codes_in_boxes", CHUNK, .page_size = 16, E4M3},
    {"codes_gathered", CHUNK, .page_size = 7, E4M3},
    {"codes_scaled_by_slot", CHUNK, .page_size = 16, INT8},
};

static const decode_case slot_cases[] = {
    {"mix", GROUPED, MIX, PAGED, .writes = TABLE_SLOTS, .include_new = true, .wide = true, .rows_after = 9, IN_ALL},
    {"stray", GROUPED, SMALL, PAGED, .writes = STRAY_SLOTS, .rotary = 64},
    {"stray_drafts", GROUPED, DRAFTS, PAGED, .writes = STRAY_SLOTS, .max_queries = 8},
    {"pages_of_1", GROUPED, SMALL, .slots = 301, .page_size = 1, .writes = STRAY_SLOTS},
    {"pages_of_7", GROUPED, SMALL, .slots = 301, .page_size = 7, .writes = STRAY_SLOTS, .wide = true},
    {"unpaged", GROUPED, SMALL, .slots = 301, .writes = STRAY_SLOTS},
    {"k_offsets", GROUPED, OWN_KEYS, PAGED, .writes = STRAY_SLOTS},
    {"ring", GROUPED, SMALL, .slots = 112, .page_size = 16, .ring = true, .left = AK_SET(42), .writes = TABLE_SLOTS},
    {"dense", GROUPED, .lengths = LIST(600, 0, 15, 16, 90), PAGED, .writes = STRAY_SLOTS},
    {"dense_chunk", .lq = 70, .lengths = LIST(200, 0), PAGED, .writes = STRAY_SLOTS, .causal = true},
    {"only_append", .lq = NONE, .ln = 9, .lengths = LIST(30, 0), PAGED, .writes = STRAY_SLOTS},
    {"e4m3", GROUPED, SMALL, PAGED, .writes = STRAY_SLOTS, E4M3},
    {"int8", GROUPED, SMALL, PAGED, .writes = STRAY_SLOTS, INT8},
    {"int8_fixed", GROUPED, SMALL, PAGED, .writes = STRAY_SLOTS, .cache = AK_I8, .k_scales = SCALAR, .v_scales = BY_HEAD},
};

#define TREES .queries = LIST(8, 1, 32, 33, 64, 65, 4), .lengths = LIST(600, 9, 100, 0, 250, 70, 0), PAGED
static const decode_case tree_cases[] = {
    {"drafts", .h = 8, .hk = 2, DRAFTS, PAGED, .d = 128, .tree = DRAFT_TREE, .max_queries = 8, IN_ALL},
    {"32_bits", GROUPED, TREES, .tree = DRAFT_TREE, .causal = true},
    {"64_bits", GROUPED, TREES, .tree = DRAFT_TREE, .causal = true, .wide = true},
    {"not_causal", .h = 2, TREES, .tree = DRAFT_TREE, .wide = true},
    {"random_bits", .h = 3, .hk = 1, TREES, .tree = RANDOM_BITS, .wide = true},
    {"long_chunk", GROUPED, MIX, PAGED, .tree = DRAFT_TREE, .sinks = true, .softcap = 3},
    {"long_cache", .h = 2, .hk = 1, .queries = LIST(8, 40), .lengths = LIST(4090, 2030), .slots = 4112, .page_size = 16,
     .tree = DRAFT_TREE, .wide = true},
    {"group_40", .h = 40, .hk = 1, .d = 32, DRAFTS, PAGED, .tree = DRAFT_TREE},
    {"no_append", GROUPED, DRAFTS, PAGED, .ln = NONE, .tree = RANDOM_BITS},
    {"key_begin", GROUPED, DRAFTS, PAGED, .tree = DRAFT_TREE, .key_begin = LIST(9, 302, 0, 33, 0)},
    {"rotary", GROUPED, DRAFTS, PAGED, .tree = DRAFT_TREE, .rotary = 64, .source = BY_TOKEN},
    {"dense", GROUPED, .lq = 4, .lengths = LIST(600, 0), PAGED, .tree = DRAFT_TREE, .causal = true},
    {"dense_64", .lq = 64, .lengths = LIST(300, 0), .slots = 364, .tree = DRAFT_TREE, .wide = true},
    {"dense_beyond_bits", .lq = 33, .lengths = LIST(300, 0), .slots = 333, .tree = RANDOM_BITS, .causal = true},
    {"8_bit", GROUPED, TREES, .tree = DRAFT_TREE, .causal = true, INT8},
};

static const decode_case chunked_cases[] = {
    {"mix", GROUPED, MIX, PAGED, .chunk = 128, IN_ALL},
    {"odd", .h = 3, .hk = 1, MIX, PAGED, .chunk = 37, .sinks = true},
    {"of_1", GROUPED, SMALL, PAGED, .chunk = 1},
    {"huge", GROUPED, SMALL, PAGED, .chunk = INT64_MAX},
    {"not_causal", GROUPED, .queries = LIST(1, 4, 200, 20), .lengths = LIST(700, 98, 130, 0), PAGED, .chunk = 100},
    {"long_cache", GROUPED, .queries = LIST(1, 4, 1), .lengths = LIST(3900, 2046, 2048), .slots = 4096, .page_size = 64,
     .causal = true, .chunk = 2048},
    {"long_chunk", .h = 1, .queries = LIST(600, 1), .lengths = LIST(300, 255), PAGED, .causal = true, .chunk = 256},
    {"window", GROUPED, MIX, PAGED, .chunk = 96, .left = AK_SET(40), .alibi = true},
    {"key_begin", GROUPED, SMALL, PAGED, .chunk = 64, .key_begin = LIST(270, 1, 70, 0, 3)},
    {"more_queries_than_keys", .queries = LIST(5, 90), .lengths = LIST(2, 30), PAGED, .ln = NONE, .chunk = 8},
    {"k_offsets", GROUPED, OWN_KEYS, PAGED, .chunk = 19},
    {"ring", GROUPED, SMALL, .slots = 112, .ring = true, .left = AK_SET(42), .chunk = 30},
    {"dense", GROUPED, .lengths = LIST(900, 255, 256, 0), PAGED, .chunk = 256, .rotary = 64},
    {"dense_chunk", .lq = 150, .lengths = LIST(0, 333), .slots = 512, .causal = true, .chunk = 70},
    {"steps", GROUPED, .d = 32, .lq = 3, .steps = 14, .lengths = LIST(0, 5), .slots = 48, .page_size = 4, .causal = true, .chunk = 10},
    {"8_bit", GROUPED, MIX, PAGED, .chunk = 100, E4M3},
};

/* The samples share their first 512 keys. */
#define ONE_GROUP .lengths = LIST(600, 512, 530, 777, 513), .shared = LIST(0, 512, 512, 512, 512), .causal = true
#define DECODES .queries = LIST(1, 1, 1, 1, 1)
#define WITH_DRAFTS .queries = LIST(1, 4, 8, 2, 16)
static const decode_case shared_cases[] = {
    {"one_group", .h = 8, .hk = 2, .d = 128, ONE_GROUP, DECODES, PAGED, .max_queries = 1, IN_ALL},
    {"dense", GROUPED, ONE_GROUP, PAGED, .rotary = 64},
    {"second_layer", GROUPED, ONE_GROUP, WITH_DRAFTS, PAGED, .max_queries = 16, .earlier = OTHER_SCALE},
    {"no_append", GROUPED, ONE_GROUP, WITH_DRAFTS, PAGED, .ln = NONE},
    {"groups", GROUPED, .queries = LIST(1, 1, 1, 2, 1, 0, 1, 1, 1), .lengths = LIST(400, 700, 330, 90, 650, 700, 320, 641, 300), PAGED,
     .shared = LIST(0, 0, 320, 0, 640, 640, 320, 640, 240), .shared_with = LIST(0, 0, 0, 0, 1, 1, 0, 1, 1), .causal = true},
    {"nested", GROUPED, .queries = LIST(1, 1, 3, 1, 1, 1), .lengths = LIST(1600, 340, 1500, 1520, 300, 900), .slots = 1700, .page_size = 20,
     .shared = LIST(0, 300, 1500, 1500, 300, 300), .causal = true},
    {"nested_late", GROUPED, DECODES, .lengths = LIST(310, 1550, 400, 1501, 1500), .slots = 1600, .page_size = 20,
     .shared = LIST(0, 300, 300, 1500, 1500), .shared_with = LIST(0, 0, 0, 1, 1), .causal = true},
    {"many_samples", .b = 150, .h = 8, .hk = 1, .d = 32, .queries = RANDOM_LENGTHS(3), .lengths = RANDOM_LENGTHS(40), .slots = 368,
     .page_size = 16, .common = 320, .causal = true},
    {"long_prefix", GROUPED, DECODES, .lengths = LIST(5, 0, 70, 16, 1), .common = 4096, .slots = 4224, .page_size = 64},
    {"drafts", GROUPED, ONE_GROUP, WITH_DRAFTS, PAGED, .writes = TABLE_SLOTS, .include_new = true},
    {"tree", GROUPED, ONE_GROUP, WITH_DRAFTS, PAGED, .tree = DRAFT_TREE},
    {"tree_within", GROUPED, WITH_DRAFTS, .lengths = LIST(600, 512, 515, 300, 520), .shared = LIST(0, 512, 512, 512, 512), PAGED,
     .ln = NONE, .tree = DRAFT_TREE},
    {"sinks", GROUPED, ONE_GROUP, WITH_DRAFTS, PAGED, .sinks = true, .softcap = 3},
    {"alibi", GROUPED, ONE_GROUP, WITH_DRAFTS, PAGED, .alibi = true},
    {"window", GROUPED, ONE_GROUP, WITH_DRAFTS, PAGED, .left = AK_SET(560)},
    {"key_begin", GROUPED, ONE_GROUP, DECODES, PAGED, .key_begin = LIST(0, 5, 0, 300, 0)},
    {"attention_chunk", GROUPED, ONE_GROUP, WITH_DRAFTS, PAGED, .chunk = 535},
    {"long_chunk", GROUPED, ONE_GROUP, .queries = LIST(1, 220, 1, 40, 3), PAGED},
    {"queries_within", GROUPED, .queries = LIST(1, 16, 1, 4, 200, 1), .lengths = LIST(700, 400, 640, 642, 500, 290), PAGED,
     .shared = LIST(0, 640, 640, 640, 640, 640), .ln = NONE, .causal = true},
    /* The first sample writes keys that the others read. */
    {"written_in_call", GROUPED, .queries = LIST(220, 1, 4, 1), .lengths = LIST(300, 512, 600, 520), PAGED,
     .shared = LIST(0, 512, 512, 512), .causal = true, .rotary = 64},
    {"written_by_drafts", GROUPED, .queries = LIST(1, 1, 8, 1), .lengths = LIST(600, 512, 504, 520), PAGED,
     .shared = LIST(0, 512, 512, 512), .causal = true, .max_queries = 8},
    {"pages_of_1", GROUPED, ONE_GROUP, WITH_DRAFTS, .slots = 780, .page_size = 1, .wide = true},
    {"pages_of_7", .h = 3, .hk = 1, ONE_GROUP, WITH_DRAFTS, .slots = 784, .page_size = 7},
    {"group_1", .h = 2, ONE_GROUP, DECODES, PAGED, .d = 80},
    {"group_40", .h = 40, .hk = 1, .d = 32, ONE_GROUP, DECODES, PAGED},
    {"d256", .h = 2, .hk = 1, .d = 256, ONE_GROUP, WITH_DRAFTS, PAGED},
    {"e4m3", GROUPED, ONE_GROUP, WITH_DRAFTS, PAGED, E4M3},
    {"int8", GROUPED, ONE_GROUP, DECODES, PAGED, INT8},
};

/* These run in each layout, with each kind of values, and with each kind of scale. */
static const decode_case laid_out = {"", .h = 4, .hk = 2, .d = 32, SMALL, .slots = 312, .page_size = 12, .rotary = 32,
    .source = BY_TOKEN, .writes = TABLE_SLOTS, .tree = DRAFT_TREE, .rows_before = 1, .rows_after = 2};
static const decode_case valued = {"", .h = 3, .hk = 1, ONE_GROUP, .queries = LIST(1, 70, 4, 1, 1), PAGED};
static const decode_case scaled = {"", .h = 4, .hk = 2, .d = 32, SMALL, PAGED};

static const decode_case padded_graph = {"", GROUPED, .slots = 912, .page_size = 16, .pages = 80, .causal = true,
    .include_new = true, .writes = TABLE_SLOTS, .wide = true};
/* clang-format on */

/* ---- Known results ---- */

/* Spare rows of the table hold 0, then -1, then the pages of sample 0. */
static void replay_with_padding(const test *t) {
    decode_case c = padded_graph;
    c.queries = (list)LIST(2, 2, 2, 2, 2, 2, 2, 2);
    c.lengths = (list)LIST(0, 1, 2, 3, 4, 5, 6, 7);
    decode_fixture fixtures[4] = {new_decode_fixture(&c, t)};
    c.queries = (list)LIST(1, 5, 1, 0, 0, 0, 0, 0);
    c.lengths = (list)LIST(32, 0, 899, 0, 0, 0, 0, 0);
    c.rows_after = 9;
    for (int i = 1; i < LENGTH(fixtures); i++) {
        const decode_fixture *made = &fixtures[i];
        fixtures[i] = new_decode_fixture(&c, t);
        const array spare_rows = slice(made->page_table, SAMPLES, 3, 8);
        fill(slice(made->token_slots, ROWS, 7, 16), -1);
        fill(spare_rows, 1 - i);
        for (int b = 0; b < 5 && i == 3; b++)
            assign(sample_of(spare_rows, b), sample_of(made->page_table, 0));
    }
    FOR_EACH_BACKEND(on) replay_decode(fixtures, LENGTH(fixtures), on, false, expect_decoded);
}

/* Each result is then the mean of the positions that its query sees. */
static void count_positions(decode_fixture *t) {
    fill(t->q, 0);
    FOR_EACH(t->old_v, s, h, j, c) * at(&t->old_v, s, h, j, c) = j;
}

static void expect_means(const test *t, double (*mean)(const decode_case *c, int row)) {
    const decode_fixture made = new_decode_fixture(t->data, t);
    const double tolerance = t->precision == BF16 ? 0x1p-7 : 0x1p-10;
    FOR_EACH_BACKEND(on) {
        const decode_results got = run_decode(&made, on);
        expect_decoded(&made, got);
        FOR_EACH(got.out, s, h, row, c) {
            EXPECT(fabs(*at(&got.out, s, h, row, c) / mean(&made.c, row) - 1) <= tolerance);
        }
    }
}

static double mean_in_shared_pages(const decode_case *c, int row) {
    const int position = row == 0 ? 39 : 23 + row;
    return c->left.set ? position - 4.5 : position / 2.0;
}

static void query_shared_pages(const test *t) { expect_means(t, mean_in_shared_pages); }

/* b and c follow a, and d follows c. */
static void four_drafts(decode_fixture *t) {
    static const int bits[] = {0x1, 0x3, 0x5, 0xd};
    count_positions(t);
    for (int i = 0; i < LENGTH(bits); i++) {
        fill(row_of(t->v, i), 100 * (i + 1));
        *cell(&t->tree, i, 0) = bits[i];
    }
}

static double mean_in_tree(const decode_case *c, int row) {
    static const double means[] = {13.18, 28.75, 37.08, 65};
    (void)c;
    return means[row];
}

static void verify_tree(const test *t) { expect_means(t, mean_in_tree); }

static void add_known_results(void) {
    const unsigned all = IN_FP32 | IN_16_BITS;
    add_test((test){replay_with_padding, .precisions = all, .alone = true}, "decode/hard38");
    decode_case c = {"", GROUPED, .queries = LIST(1, 16), .lengths = LIST(40, 40), PAGED};
    c.shared = (list)LIST(0, 32);
    c.ln = NONE;
    c.causal = true;
    c.edit = count_positions;
    add_test(decode_test(query_shared_pages, c, all), "decode/hard39");
    c.left = (ak_optional_int)AK_SET(9);
    add_test(decode_test(query_shared_pages, c, all), "decode/hard39_window");
    c = (decode_case){"", GROUPED, .queries = LIST(4), .lengths = LIST(10), PAGED};
    c.tree = DRAFT_TREE;
    c.edit = four_drafts;
    add_test(decode_test(verify_tree, c, all), "decode/hard40");
}

/* ---- The tables ---- */

static test test_of(decode_case c) { return decode_test(run_decode_case, c, IN_BF16); }

static void add_table(const char *kind, const decode_case *cases, int count) {
    for (int i = 0; i < count; i++)
        add_test(test_of(cases[i]), "decode/%s_%s", kind, cases[i].name);
}

void add_decode_serving_tests(void) {
    add_table("ragged", ragged_cases, LENGTH(ragged_cases));
    decode_case loading;
    FOR_EACH_VARIANT(load_cases, loading, 6, i) {
        loading.d = 64 << i / 2;
        loading.alibi = i % 2;
        add_test(test_of(loading), "decode/ragged_%s_d%d%s", loading.name, loading.d,
                 loading.alibi ? "_alibi" : "");
    }
    add_table("slots", slot_cases, LENGTH(slot_cases));
    add_table("tree", tree_cases, LENGTH(tree_cases));
    add_table("chunked", chunked_cases, LENGTH(chunked_cases));
    add_table("shared", shared_cases, LENGTH(shared_cases));
    for (decode_case c = laid_out; c.layout < LAYOUTS; c.cache_layout = ++c.layout) {
        c.wide = c.layout % 2;
        add_test(test_of(c), "decode/ragged_layout_%s", layout_name(c.layout));
    }
    for (decode_case c = valued; ++c.values < VALUE_KINDS;)
        add_test(test_of(c), "decode/shared_%s", value_kind_name(c.values));
    for (decode_case c = scaled; c.k_scales < SCALE_KINDS; c.k_scales++) {
        c.v_scales = c.k_scales;
        for (c.cache = AK_E4M3; c.cache <= (c.k_scales ? AK_I8 : AK_E4M3); c.cache++)
            add_test(test_of(c), "decode/ragged_8_bit_%s_%s", format_name(c.cache),
                     scale_kind_name(c.k_scales));
    }
    add_known_results();
}
