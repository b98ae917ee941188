/* Decoding with head sizes over 256, against float64. */
#include "decode/fixture.h"
#include "suites.h"

/* clang-format off */
#define GROUPED .h = 4, .hk = 1
#define PAGED .slots = 320, .page_size = 16
#define FEW .lengths = LIST(130, 0, 37)
#define MIX .queries = LIST(1, 4, 70, 0, 2), .lengths = LIST(150, 70, 13, 9, 0), .causal = true

static const int sizes[][2] = {{257, 257}, {320, 320}, {384, 384}, {511, 511}, {512, 512}, {512, 64}, {64, 512}, {392, 264}};
static const decode_case size_cases[] = {
    {"plain", GROUPED, .lengths = LIST(300, 37), PAGED, .rotary = 64, .precisions = IN_FP32 | IN_16_BITS},
    {"ragged", .hk = 1, MIX, PAGED},
};

/* These have head size 512. */
static const decode_case cases[] = {
    {"split_kv", GROUPED, .lengths = LIST(1100), .slots = 1101},
    {"gemma", .h = 16, .hk = 2, FEW, PAGED, .scale = AK_SET(0.1F), .rotary = 128},
    {"large_group", .h = 20, .hk = 1, FEW, .slots = 140, .page_size = 1},
    {"rotary", GROUPED, .lq = 2, FEW, PAGED, .rotary = 512, .rotary_start = LIST(7, 100000, 0)},
    {"rotary_tables", GROUPED, FEW, PAGED, .rotary = 512, .interleaved = true, .source = BY_POSITION},
    {"drafts", GROUPED, .lq = 4, FEW, PAGED, .causal = true},
    {"scores", GROUPED, .lq = 2, FEW, PAGED, .causal = true, .softcap = 2, .alibi = true, .sinks = true},
    {"window", GROUPED, .lq = 3, FEW, .slots = 140, WINDOW(50, 1), .key_begin = LIST(100, 0, 3)},
    {"ring", GROUPED, .lengths = LIST(500, 3), .slots = 70, .ring = true},
    {"packed_k", FEW, .slots = 140, .packed_k = true, .cache_layout = HEADS_FIRST, .precisions = IN_FP32 | IN_16_BITS},
    {"heads", .h = 4, .hk = 2, FEW, PAGED, .heads = LIST(3)},
    {"deterministic", .hk = 1, .lengths = LIST(700, 37), .slots = 704, .deterministic = true},
    {"unaligned", GROUPED, FEW, PAGED, .layout = ODD_ROWS, .cache_layout = SHIFTED},
    {"prefill", .hk = 1, .lq = 150, .lengths = LIST(0, 133), PAGED, .causal = true, .rotary = 128},
    {"tree", GROUPED, .lq = 5, FEW, PAGED, .causal = true, .tree = DRAFT_TREE},
    {"chunked", .hk = 1, MIX, PAGED, .chunk = 48, .writes = STRAY_SLOTS, .include_new = true},
    {"shared", GROUPED, .queries = LIST(1, 1, 2), .lengths = LIST(9, 0, 30), .common = 256, PAGED, .causal = true},
    {"e4m3", .hk = 1, MIX, PAGED, .cache = AK_E4M3, .k_scales = BY_HEAD, .v_scales = SCALAR, .rotary = 128},
    {"int8", GROUPED, FEW, PAGED, .cache = AK_I8, .k_scales = BY_SLOT, .v_scales = BY_SLOT},
};

/* These run only on a GPU, at head sizes 384 and 512. */
static const decode_case large_cases[] = {
    {"one_sample", .h = 8, .hk = 1, .lengths = LIST(9000), .slots = 9001},
    {"uneven", .h = 16, .hk = 2, .lengths = LIST(1500, 0, 37, 700), .slots = 1536, .page_size = 16},
    {"many_samples", .b = 150, GROUPED, .lengths = RANDOM_LENGTHS(191), .slots = 192, .page_size = 64},
    {"ragged", GROUPED, .queries = LIST(1, 300, 4, 1), .lengths = LIST(1500, 500, 700, 0), .slots = 1536,
     .page_size = 64, .causal = true},
};
/* clang-format on */

void add_decode_wide_cases(void) {
    decode_case c;
    FOR_EACH_VARIANT(size_cases, c, LENGTH(sizes), i) {
        c.d = sizes[i][0];
        c.dv = sizes[i][1];
        add_test(decode_test(run_decode_case, c, IN_BF16), "decode/wide/d%d_v%d_%s", c.d, c.dv,
                 c.name);
    }
    FOR_EACH_VARIANT(cases, c, 1, i) {
        c.d = 512;
        add_test(decode_test(run_decode_case, c, IN_BF16), "decode/wide/%s", c.name);
    }
    FOR_EACH_VARIANT(large_cases, c, 2, i) {
        c.d = i ? 512 : 384;
        test t = decode_test(run_decode_case, c, IN_16_BITS);
        t.devices = ON_GPU;
        add_test(t, "decode/wide/large_d%d_%s", c.d, c.name);
    }
}
