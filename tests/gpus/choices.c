/* The kernels that the planner picks for typical problems. A fast kernel that falls out of use
 * fails no other test, since a slower one gives the same results. Change a line here only with a
 * measurement that the new choice is quicker. */
#include "gpus/dry_run_args.h"
#include "gpus/fake_device.h"
#include "suites.h"

static void begin(int card_index) {
    dry_run_on(&cards[card_index]);
    force("");
    take_transcript();
}

/* NULL leaves the choice open. */
static void expect_kernels(ak_status status, const char *wanted) {
    const char *launched = take_transcript();
    if (status != AK_OK)
        fail("%s", ak_last_error());
    else if (wanted && strcmp(launched, wanted) != 0)
        fail("wanted \"%s\", but launched \"%s\"", wanted, launched);
}

/* ---- Attention ---- */

typedef struct {
    const char *name;
    struct {
        int b, lq, lk, h, hk, d;
        int sparsity; /* of a varlen side: its greatest length over its mean; 2 by default */
        bool causal, varlen_q, varlen_k, deterministic, tf32, on_a100, on_rtx4090, on_b200;
        bool bias, shared_bias, table, mask, padding_mask, prepared_mask, alibi, softcap, dropout;
    } is;
    const char *forward, *backward;
} attention_choice;

#define PREPARE_MASK "prepare_mask_cells prepare_mask_words prepare_mask_order "

/* clang-format off */
static const attention_choice attention_choices[] = {
    {"long", {4, 4096, 4096, 16, 16, 128},
     "list_tiles sm90_forward",
     "split_lse prepare_backward sm90_fused_backward"},
    {"long_causal_d64", {4, 4096, 4096, 32, 32, 64, .causal = true},
     "list_tiles sm90_forward",
     "split_lse prepare_backward sm90_fused_backward sm90_convert_grad_q"},
    {"long_d256", {4, 4096, 4096, 8, 8, 256, .causal = true},
     "list_tiles sm90_forward",
     "split_lse prepare_backward sm90_backward_kv sm90_backward_q"},
    {"long_d512", {1, 4096, 4096, 16, 16, 512, .causal = true},
     "list_tiles sm90_sliced_forward(clusters)",
     "split_lse prepare_backward sm90_stored_scores sm90_stored_gradients sm90_stored_scores "
     "sm90_stored_gradients"},
    {"varlen_d512", {4, 4096, 4096, 16, 16, 512, .causal = true, .varlen_q = true, .varlen_k = true},
     "list_tiles sm90_sliced_forward(clusters)",
     "list_tiles split_lse prepare_backward sm90_sliced_backward_kv(clusters) "
     "sm90_sliced_backward_q(clusters)"},
    {"few_short_varlen", {8, 100, 100, 4, 4, 64, .varlen_q = true, .varlen_k = true},
     "sm90_short_forward"},
    {"one_query_d512", {16, 1, 8192, 16, 2, 512}, "schedule_step serve_sliced serve_combine_d128"},
    {"long_varlen", {16, 4096, 4096, 16, 16, 128, .causal = true,
      .varlen_q = true, .varlen_k = true},
     "list_tiles sm90_forward",
     "list_tiles split_lse prepare_backward sm90_fused_backward"},
    {"uneven_varlen", {512, 8192, 8192, 32, 8, 128, .sparsity = 128, .causal = true,
      .varlen_q = true, .varlen_k = true},
     "list_tiles list_tiles sm90_forward sm90_short_forward",
     "list_tiles split_lse prepare_backward sm90_fused_backward"},
    {"uneven_varlen_d8", {400, 2100, 2100, 4, 2, 8, .sparsity = 186, .causal = true,
      .varlen_q = true, .varlen_k = true},
     "list_tiles list_tiles sm90_forward sm90_short_forward",
     "list_tiles split_lse prepare_backward sm90_fused_backward sm90_convert_grad_q "
     "sm90_short_backward sum_heads"},
    {"varlen_decodes", {64, 2, 4096, 32, 8, 128, .causal = true,
      .varlen_q = true, .varlen_k = true},
     "schedule_step list_tiles sm90_forward serve serve_combine_d128"},
    {"long_bias", {4, 2048, 2048, 16, 16, 64, .bias = true},
     "list_tiles sm90_forward(bias)",
     "split_lse(mods) prepare_backward sm90_fused_backward(mods) sm90_convert_grad_q "
     "sm80_bias_gradient(mods)"},
    {"deterministic", {4, 4096, 4096, 16, 16, 128, .causal = true, .deterministic = true},
     "list_tiles sm90_forward",
     "split_lse prepare_backward sm90_backward_kv sm90_backward_q"},
    {"gqa_head_splits", {1, 2048, 2048, 32, 1, 128, .causal = true},
     "list_tiles sm90_forward",
     "split_lse prepare_backward sm90_fused_backward sum_heads"},
    {"short", {256, 64, 64, 12, 12, 64},
     "sm90_short_forward",
     "split_lse sm90_short_backward"},
    {"short_varlen", {1024, 100, 100, 2, 2, 64, .causal = true, .varlen_q = true, .varlen_k = true},
     "list_tiles sm90_short_forward",
     "list_tiles split_lse sm90_short_backward"},
    {"short_tf32", {64, 256, 256, 8, 8, 64, .tf32 = true},
     "sm90_short_forward",
     "split_lse sm90_short_backward"},
    {"split_kv", {1, 128, 65536, 8, 8, 128},
     "sm90_forward combine",
     "split_lse prepare_backward sm90_fused_backward sm90_convert_grad_q"},
    {"split_kv_deterministic", {1, 128, 65536, 8, 8, 128, .deterministic = true},
     "sm90_forward combine",
     "split_lse prepare_backward sm90_backward_kv sm90_backward_q sum_heads"},
    {"few_queries_varlen", {512, 16, 200, 1, 1, 64, .varlen_k = true, .bias = true},
     "list_tiles few_queries_forward(mods)"},
    {"one_query", {16, 1, 8192, 32, 8, 128}, "decode"},
    {"a100", {4, 4096, 4096, 16, 16, 128, .causal = true, .on_a100 = true},
     "sm80_forward",
     "split_lse prepare_backward sm80_fused_backward sm80_convert_grad_q"},
    {"a100_deterministic", {4, 4096, 4096, 16, 16, 128, .deterministic = true, .on_a100 = true},
     "sm80_forward",
     "split_lse prepare_backward sm80_backward_kv sm80_backward_q"},
    {"a100_split_kv", {1, 128, 65536, 8, 8, 128, .on_a100 = true},
     "sm80_forward combine",
     "split_lse prepare_backward sm80_fused_backward sm80_convert_grad_q"},
    {"a100_few_keys", {1, 65536, 77, 8, 8, 64, .on_a100 = true},
     "sm80_forward",
     "split_lse prepare_backward sm80_backward_kv sm80_backward_q"},
    {"a100_d256", {4, 4096, 4096, 8, 8, 256, .on_a100 = true}, "sm80_doubled_forward"},
    {"rtx4090", {4, 4096, 4096, 16, 16, 128, .on_rtx4090 = true},
     "sm80_doubled_forward",
     "split_lse prepare_backward sm80_fused_backward sm80_convert_grad_q"},
    {"rtx4090_short", {64, 197, 197, 16, 16, 128, .on_rtx4090 = true}, "sm80_forward"},
    {"b200", {4, 4096, 4096, 16, 16, 128, .causal = true, .on_b200 = true}, "sm80_forward"},

    {"long_mask", {4, 4096, 4096, 16, 16, 128, .mask = true},
     PREPARE_MASK "list_tiles sm90_masked_forward",
     PREPARE_MASK "split_lse prepare_backward sm90_masked_backward sm90_convert_grad_q"},
    {"small_mask", {2, 256, 256, 8, 8, 64, .mask = true},
     "sm90_short_forward(mods)",
     "split_lse(mods) sm90_short_backward(mods)"},
    {"padding_mask", {16, 1024, 1024, 12, 12, 64, .padding_mask = true},
     PREPARE_MASK "list_tiles sm90_masked_forward",
     PREPARE_MASK "split_lse prepare_backward sm90_masked_backward sm90_convert_grad_q"},
    {"prepared", {4, 4096, 4096, 16, 16, 128, .prepared_mask = true},
     "list_tiles sm90_masked_forward",
     "split_lse prepare_backward sm90_masked_backward sm90_convert_grad_q"},
    {"prepared_d256", {4, 4096, 4096, 8, 8, 256, .prepared_mask = true},
     "list_tiles sm90_masked_forward",
     "split_lse(mods) prepare_backward sm80_fused_backward(mods) sm80_convert_grad_q"},
    {"prepared_deterministic", {4, 4096, 4096, 16, 16, 128, .prepared_mask = true,
      .deterministic = true},
     "list_tiles sm90_masked_forward",
     "split_lse(mods) prepare_backward sm80_backward_kv(mods) sm80_backward_q(mods)"},
    {"prepared_softcap", {4, 4096, 4096, 16, 16, 128, .prepared_mask = true, .softcap = true},
     "sm80_forward(mods)",
     "split_lse(mods) prepare_backward sm80_fused_backward(mods) sm80_convert_grad_q"},
    {"prepared_a100", {4, 4096, 4096, 16, 16, 128, .prepared_mask = true, .on_a100 = true},
     "sm80_forward(mods)",
     "split_lse(mods) prepare_backward sm80_fused_backward(mods) sm80_convert_grad_q"},

    {"long_shared_bias", {4, 2048, 2048, 16, 16, 64, .shared_bias = true},
     "list_tiles sm90_forward(bias)",
     "tile_bias split_lse(mods) prepare_backward sm90_fused_backward(bias) sm90_convert_grad_q "
     "convert_grad_bias"},
    {"long_shared_bias_padded", {4, 2048, 2048, 16, 16, 128, .shared_bias = true,
      .padding_mask = true},
     "trim_keys list_tiles sm90_forward(bias)",
     "trim_keys tile_bias split_lse(mods) prepare_backward sm90_fused_backward(bias) "
     "convert_grad_bias"},
    {"long_shared_bias_deterministic", {4, 2048, 2048, 16, 16, 64, .shared_bias = true,
      .deterministic = true},
     "list_tiles sm90_forward(bias)",
     "tile_bias split_lse(mods) prepare_backward sm90_backward_kv(mods) sm90_backward_q(mods) "
     "sm80_bias_gradient(mods)"},
    {"by_distance", {16, 1024, 1024, 12, 12, 64, .table = true},
     "tile_bias list_tiles sm90_forward(bias)",
     "tile_bias split_lse(mods) prepare_backward sm90_fused_backward(bias) sm90_convert_grad_q "
     "convert_grad_bias"},
    {"by_distance_one_sample", {1, 4096, 4096, 12, 12, 64, .causal = true, .table = true},
     "tile_bias sm90_forward(bias)",
     "tile_bias split_lse(mods) prepare_backward sm90_fused_backward(bias) sm90_convert_grad_q "
     "convert_grad_bias"},
    {"long_alibi", {4, 4096, 4096, 16, 16, 128, .causal = true, .alibi = true},
     "list_tiles sm90_forward(alibi)",
     "split_lse(alibi) prepare_backward sm90_fused_backward(alibi)"},
    {"long_softcap", {4, 4096, 4096, 16, 16, 128, .causal = true, .softcap = true},
     "list_tiles sm90_forward(softcap)",
     "split_lse(softcap) prepare_backward sm90_fused_backward(softcap)"},
    {"long_dropout", {4, 4096, 4096, 16, 16, 128, .causal = true, .dropout = true},
     "list_tiles sm90_forward(dropout)",
     "split_lse prepare_backward sm90_fused_backward(dropout)"},
    {"long_two_mods", {4, 4096, 4096, 16, 16, 128, .alibi = true, .dropout = true},
     "list_tiles sm90_forward(mods)",
     "split_lse(mods) prepare_backward sm90_backward_kv(mods) sm90_backward_q(mods)"},
    {"short_shared_bias", {4096, 49, 49, 3, 3, 32, .shared_bias = true},
     "tile_bias sm90_short_forward(bias)",
     "tile_bias split_lse(mods) sm90_short_backward(bias) convert_grad_bias"},
    {"triangle", {384, 384, 384, 4, 4, 32, .shared_bias = true, .padding_mask = true},
     "trim_keys list_tiles sm90_forward(bias)",
     "trim_keys tile_bias split_lse(mods) sm90_short_backward(bias) convert_grad_bias"},
    {"short_alibi", {256, 128, 128, 12, 12, 64, .alibi = true},
     "sm90_short_forward(mods)",
     "split_lse(mods) sm90_short_backward(mods)"},
    {"short_softcap", {256, 128, 128, 12, 12, 64, .softcap = true},
     "sm90_short_forward(mods)",
     "split_lse(mods) sm90_short_backward(mods)"},
    {"short_dropout", {256, 128, 128, 12, 12, 64, .dropout = true},
     "sm90_short_forward(dropout)",
     "split_lse sm90_short_backward(dropout)"},
};
/* clang-format on */

static ak_tensor tokens(const attention_choice *c, ak_dtype dtype, bool varlen, int length, int h) {
    const int rows = c->is.b * length / (c->is.sparsity ? c->is.sparsity : 2);
    return varlen ? TENSOR(dtype, rows, h, c->is.d) : TENSOR(dtype, c->is.b, length, h, c->is.d);
}

static void choose_attention(const test *t) {
    const attention_choice *c = t->data;
    const int b = c->is.b, lq = c->is.lq, lk = c->is.lk, h = c->is.h;
    const ak_dtype dtype = dtype_of(t->precision);
    ak_attention_args a = {.size = sizeof a,
                           .q = tokens(c, dtype, c->is.varlen_q, lq, h),
                           .k = tokens(c, dtype, c->is.varlen_k, lk, c->is.hk),
                           .causal = c->is.causal,
                           .softcap = c->is.softcap ? 50 : 0,
                           .dropout = c->is.dropout ? 0.1F : 0,
                           .allow_tf32 = c->is.tf32,
                           .bias_by_distance = c->is.table};
    a.v = like(a.k);
    a.out = like(a.q);
    a.lse = c->is.varlen_q ? TENSOR(AK_F32, h, a.q.shape[0]) : TENSOR(AK_F32, b, h, lq);
    if (c->is.varlen_k) a.k_offsets = TENSOR(AK_I32, b + 1);
    if (c->is.varlen_k) a.length_limit = (ak_optional_int)AK_SET(lk);
    if (c->is.varlen_q) a.q_offsets = a.k_offsets;
    if (c->is.bias) a.bias = TENSOR(dtype, b, h, lq, lk);
    if (c->is.shared_bias) a.bias = TENSOR(dtype, h, lq, lk);
    if (c->is.table) a.bias = TENSOR(dtype, h, lq + lk - 1);
    if (c->is.mask) a.mask = TENSOR(AK_BOOL, lq, lk);
    if (c->is.padding_mask) a.mask = TENSOR(AK_BOOL, b, 1, 1, lk);
    if (c->is.prepared_mask) a.prepared_mask = imagine_prepared(lq, lk);
    if (c->is.alibi) a.alibi_slopes = TENSOR(AK_F32, h);
    if (c->is.dropout) a.dropout_seed = TENSOR(AK_I64, 1);
    begin(c->is.on_a100 ? A100 : c->is.on_rtx4090 ? RTX4090 : c->is.on_b200 ? B200 : H100);
    expect_kernels(ak_attention(&a, &context), c->forward);
    expect_kernels(backward(&a, c->is.deterministic), c->backward);
    dry_run_on(NULL);
}

/* ---- Decoding ---- */

typedef struct {
    const char *name;
    struct {
        int b, lq, slots;
        int page; /* 0 for a row for each sample */
        bool ragged, e4m3, deterministic, alibi, softcap;
    } is;
    const char *kernels;
} decode_choice;

/* clang-format off */
static const decode_choice decode_choices[] = {
    {"batch", {64, 1, 8192, 256}, "decode"},
    {"one_sample", {1, 1, 2048}, "decode(clusters)"},
    {"speculative", {32, 4, 8192, 256}, "decode"},
    {"deterministic", {16, 1, 8192, .deterministic = true}, "decode_deterministic"},
    {"deterministic_chunk", {1, 128, 32768, .deterministic = true}, "append sm90_forward combine"},
    {"prefill", {2, 2048, 8192, 256}, "append list_tiles sm90_forward"},
    {"prefill_alibi", {2, 2048, 8192, .alibi = true}, "append list_tiles sm90_forward(alibi)"},
    {"prefill_paged_alibi", {2, 2048, 8192, 256, .alibi = true},
     "append list_tiles sm90_forward(mods)"},
    {"prefill_paged_softcap", {2, 2048, 8192, 256, .softcap = true},
     "append list_tiles sm90_forward(softcap)"},
    {"prefill_page_1", {2, 2048, 8192, 1}, "append list_tiles sm90_gather_forward"},
    {"prefill_e4m3", {2, 2048, 8192, 16, .e4m3 = true},
     "append_8_bit list_tiles sm90_8_bit_forward"},
    {"batch_e4m3", {64, 1, 8192, 16, .e4m3 = true},
     "schedule_step append_8_bit serve_e4m3 serve_combine_d128"},
    {"ragged_decodes", {64, 1, 8192, 16, .ragged = true},
     "schedule_step append serve serve_combine_d128"},
    {"ragged_mixed", {64, 2048, 8192, 16, .ragged = true},
     "schedule_step append list_tiles sm90_forward serve serve_combine_d128"},
};
/* clang-format on */

static void choose_decode(const test *t) {
    enum { H = 32, HK = 8, D = 128 };
    const decode_choice *c = t->data;
    const int b = c->is.b, pages = c->is.page ? c->is.slots / c->is.page : 1;
    const ak_dtype stored = c->is.e4m3 ? AK_E4M3 : AK_BF16;
    ak_decode_args a = {.size = sizeof a,
                        .q = TENSOR(AK_BF16, b, c->is.lq, H, D),
                        .k = TENSOR(AK_BF16, b, c->is.lq, HK, D),
                        .k_cache = TENSOR(stored, b * pages, c->is.slots / pages, HK, D),
                        .lengths = TENSOR(AK_I32, b),
                        .causal = true,
                        .softcap = c->is.softcap ? 50 : 0,
                        .deterministic = c->is.deterministic};
    if (c->is.ragged) {
        a.q = TENSOR(AK_BF16, b + c->is.lq - 1, H, D);
        a.k = TENSOR(AK_BF16, b + c->is.lq - 1, HK, D);
        a.q_offsets = TENSOR(AK_I32, b + 1);
        a.max_queries = (ak_optional_int)AK_SET(c->is.lq);
    }
    a.v = like(a.k);
    a.v_cache = like(a.k_cache);
    a.out = like(a.q);
    if (c->is.alibi) a.alibi_slopes = TENSOR(AK_F32, H);
    if (c->is.page) a.page_table = TENSOR(AK_I32, b, pages);
    begin(H100);
    uint64_t schedule_key = 0;
    a.schedule_key = &schedule_key;
    expect_kernels(ak_decode(&a, &context), c->kernels);

    /* The next layer has other caches, and needs no schedule. */
    const char *const schedule = "schedule_step ";
    a.k_cache = like(a.k_cache);
    a.v_cache = like(a.v_cache);
    expect_kernels(ak_decode(&a, &context),
                   c->kernels + (strstr(c->kernels, schedule) ? strlen(schedule) : 0));
    dry_run_on(NULL);
}

/* ---- Windows ---- */

typedef struct {
    const char *name;
    int card, d;
    const char *forward, *backward;
} window_choice;

/* clang-format off */
static const window_choice window_choices[] = {
    {"d32", H100, 32,
     "sm90_window_forward",
     "window_split_lse sm90_window_q sm90_window_kv"},
    {"d128", H100, 128,
     "sm90_window_forward",
     "window_split_lse sm90_window_q sm90_window_kv"},
    {"a100", A100, 64,
     "sm80_window_forward",
     "window_split_lse sm80_window_q sm80_window_kv"},
};
/* clang-format on */

static void choose_window(const test *t) {
    enum { B = 8, SIDE = 64, H = 8 };
    const window_choice *c = t->data;
    const ak_tensor q = TENSOR(AK_BF16, B, SIDE * SIDE, H, c->d);
    const ak_window_attention_args a = {.size = sizeof a,
                                        .q = q,
                                        .k = like(q),
                                        .v = like(q),
                                        .out = like(q),
                                        .lse = TENSOR(AK_F32, B, H, SIDE * SIDE),
                                        .grid = {SIDE, SIDE},
                                        .window = {7, 7}};
    begin(c->card);
    expect_kernels(ak_window_attention(&a, &context), c->forward);
    expect_kernels(window_backward(&a), c->backward);
    dry_run_on(NULL);
}

/* ---- Jagged tensors ---- */

/* Rows have a ragged height, and blocks are ragged both ways. */
typedef enum {
    ROWS_BY_DENSE,
    ROWS_BY_ROWS, /* the first transposed, so that the sum is ragged */
    BLOCKS_BY_ROWS,
    ROWS_PLUS_ROWS,
    BLOCKS_TO_DENSE
} jagged_form;

typedef struct {
    const char *name;
    jagged_form form;
    int b, length, columns;
    const char *kernels;
} jagged_choice;

/* clang-format off */
static const jagged_choice jagged_choices[] = {
    {"product_small", ROWS_BY_DENSE, 1024, 50, 64, "jagged_product_small_simple"},
    {"product_large", ROWS_BY_DENSE, 64, 1000, 256, "jagged_product_large"},
    {"product_of_blocks", BLOCKS_BY_ROWS, 1024, 50, 64, "jagged_product_small"},
    {"product_long_sums", ROWS_BY_ROWS, 8, 20000, 64,
     "jagged_product_small_simple jagged_split_k_product jagged_split_k_combine"},
    {"add", ROWS_PLUS_ROWS, 1024, 50, 64, "jagged_map_vectors"},
    {"pad_small", BLOCKS_TO_DENSE, 1024, 25, 0, "jagged_map_elements"},
    {"pad_large", BLOCKS_TO_DENSE, 256, 500, 0, "jagged_map_regions"},
};
/* clang-format on */

static ak_status call_jagged(const jagged_choice *c) {
    const int64_t total = (int64_t)c->b * c->length, longest = 2L * c->length;
    const ak_optional_int limit = AK_SET(longest);
    const ak_tensor offsets = TENSOR(AK_I64, c->b + 1);
    const ak_jagged rows = {TENSOR(AK_BF16, total, c->columns), offsets};
    const ak_jagged out = {like(rows.values), offsets};
    const ak_jagged columns = {rows.values, offsets, .transposed = true};
    const ak_jagged blocks = {TENSOR(AK_BF16, total * c->length), offsets,
                              .block_offsets = like(offsets)};
    const ak_jagged dense = {TENSOR(AK_BF16, c->b, c->columns, c->columns)};
    const ak_jagged padded = {TENSOR(AK_BF16, c->b, longest, longest)};
    const ak_jagged_product_args products[] = {
        [ROWS_BY_DENSE] = {sizeof *products, out, rows, dense, limit},
        [ROWS_BY_ROWS] = {sizeof *products, dense, columns, rows, limit},
        [BLOCKS_BY_ROWS] = {sizeof *products, out, blocks, rows, limit}};
    const ak_jagged_map_args add = {sizeof add, AK_ADD, out, rows, rows};
    const ak_jagged_map_args pad = {sizeof pad, AK_ADD, padded, blocks, .max_length = limit};
    if (c->form < LENGTH(products)) return ak_jagged_product(&products[c->form], &context);
    return ak_jagged_map(c->form == ROWS_PLUS_ROWS ? &add : &pad, &context);
}

static void choose_jagged(const test *t) {
    const jagged_choice *c = t->data;
    begin(H100);
    expect_kernels(call_jagged(c), c->kernels);
    dry_run_on(NULL);
}

static void add_choice(void (*run)(const test *), const void *data, unsigned precisions,
                       const char *operation, const char *name) {
    add_test((test){run, data, .precisions = precisions, .alone = true}, "gpus/choice_%s_%s",
             operation, name);
}

#define FOR_EACH_CHOICE(type, c, table) for (const type *c = table; c < table + LENGTH(table); c++)

void add_choice_tests(void) {
    FOR_EACH_CHOICE(attention_choice, c, attention_choices) {
        add_choice(choose_attention, c, c->is.tf32 ? IN_FP32 : IN_BF16, "attention", c->name);
    }
    FOR_EACH_CHOICE(decode_choice, c, decode_choices) {
        add_choice(choose_decode, c, IN_BF16, "decode", c->name);
    }
    FOR_EACH_CHOICE(window_choice, c, window_choices) {
        add_choice(choose_window, c, IN_BF16, "window", c->name);
    }
    FOR_EACH_CHOICE(jagged_choice, c, jagged_choices) {
        add_choice(choose_jagged, c, IN_BF16, "jagged", c->name);
    }
}
