/* Bad arguments, and bad values in the integer tensors. */
#include <stddef.h>

#include "attention/fixture.h"
#include "suites.h"

/* ---- Arguments ---- */

static const attention_case every_option = {"",
                                            .b = 2,
                                            .h = 4,
                                            .hk = 2,
                                            .lq = 5,
                                            .lk = 6,
                                            .d = 8,
                                            .key_end = LIST(6, 3),
                                            .mask = "rc",
                                            .bias = "hrc",
                                            .alibi = "sh",
                                            .sinks = true,
                                            .dropout = 0.5F,
                                            .grad_lse = true};

/* `a` and `g` are fresh copies of the forward's and the backward's arguments. */
#define REFUSE_WITH(status, change, words)                                                         \
    do {                                                                                           \
        ak_attention_args a = *good;                                                               \
        ak_attention_backward_args g = grads ? *grads : (ak_attention_backward_args){0};           \
        g.forward = &a;                                                                            \
        change;                                                                                    \
        expect_refusal(s, grads ? attention_backward : attention_forward, grads ? (void *)&g : &a, \
                       status, words);                                                             \
    } while (0)
#define REFUSE(change, words) REFUSE_WITH(AK_INVALID, (change), words)

static void refuse_bad_tensors(stage *s, const ak_attention_args *good,
                               const ak_attention_backward_args *grads) {
    REFUSE(a.size = 0, "size is 0");
    REFUSE(a.size -= 4, "set it to the sizeof");
    REFUSE_WITH(AK_UNSUPPORTED, a.size += 8, "later header");
    REFUSE(a.q = (ak_tensor){0}, "q is required");
    REFUSE(a.out = (ak_tensor){0}, "out is required");
    REFUSE(a.k.data = NULL, "k has elements, but its data is NULL");
    REFUSE(a.v.data = (char *)a.v.data + 1, "not aligned");
    REFUSE(a.q.dtype = AK_I32, "q has dtype int32");
    REFUSE(a.v.dtype = AK_BF16, "v has dtype bfloat16, but must be float16");
    REFUSE(a.k.dtype = (ak_dtype)99, "k has the unknown dtype 99");
    REFUSE(a.lse.dtype = AK_F16, "lse has dtype float16");
    REFUSE(a.q.rank = 3, "must have 4 axes");
    REFUSE(a.q.rank = 7, "q has rank 7");
    REFUSE(a.k.shape[1] = -1, "negative size -1");
    REFUSE(a.k.strides[1] = INT64_MAX / 2, "spans more than");
    REFUSE(a.q.shape[2] = 3, "q has 3 heads, not a multiple of k's 2");
    REFUSE(a.k.shape[0] = 1, "k has shape (1, 6, 2, 8), but must have (2, 6, 2, 8)");
    REFUSE(a.k.shape[3] = 4, "k has shape");
    REFUSE(a.v.shape[1] = 5, "v has shape");
    REFUSE(a.out.shape[3] = 4, "out has shape");
    REFUSE(a.lse.shape[2] = 4, "lse has shape");
    REFUSE(a.q.shape[3] = 0, "q has head size 0");
    REFUSE_WITH(AK_UNSUPPORTED, a.v.shape[3] = 513, "v has head size 513");
    REFUSE_WITH(AK_UNSUPPORTED, a.k.shape[1] = AK_MAX_LENGTH + 1, "an axis is limited");
}

static void refuse_bad_options(stage *s, const ak_attention_args *good,
                               const ak_attention_backward_args *grads) {
    REFUSE(a.q_offsets = a.key_end, "must have 3 axes");
    REFUSE(a.key_end.shape[0] = 3, "key_end has shape (3)");
    REFUSE(a.key_end.dtype = AK_F32, "key_end has dtype float32");
    REFUSE(a.alignment = (ak_alignment)2, "alignment is 2");
    REFUSE((a.diagonal = a.key_end, a.alignment = AK_TOP_LEFT), "diagonal replaces");
    REFUSE(a.window_left = (ak_optional_int)AK_SET(-1), "window_left is -1");
    REFUSE(a.window_right.value = 3, "window_right has a value but is not set");
    REFUSE(a.mask.dtype = AK_F16, "mask has dtype float16");
    REFUSE(a.mask.shape[1] = 5, "mask has shape (5, 5), but must broadcast");
    REFUSE(a.bias.dtype = AK_BF16, "bias has dtype bfloat16");
    REFUSE(a.bias.shape[0] = 2, "bias has shape");
    REFUSE(a.scale = (ak_optional_float)AK_SET(NAN), "scale is nan");
    REFUSE(a.scale.value = 1, "scale has a value but is not set");
    REFUSE(a.out_scale = (ak_optional_float)AK_SET(0), "out_scale is 0");
    REFUSE(a.out_scale.value = 2, "out_scale has a value but is not set");
    REFUSE(a.length_limit = (ak_optional_int)AK_SET(-1), "length_limit is -1");
    REFUSE(a.length_limit = (ak_optional_int)AK_SET(4), "length_limit is given without");
    REFUSE(a.softcap = -1, "softcap is -1");
    REFUSE(a.softcap = INFINITY, "softcap is inf");
    REFUSE(a.alibi_slopes.shape[1] = 2, "alibi_slopes has shape");
    REFUSE(a.sinks.shape[0] = 2, "sinks has shape");
    REFUSE(a.dropout = 1.5F, "dropout is 1.5");
    REFUSE(a.dropout = NAN, "dropout is nan");
    REFUSE(a.dropout_seed = (ak_tensor){0}, "dropout_seed is required");
    REFUSE(a.dropout_seed.dtype = AK_I32, "dropout_seed has dtype int32");
}

static void refuse_bad_outputs(stage *s, const ak_attention_args *good,
                               const ak_attention_backward_args *grads) {
    if (!grads) {
        REFUSE(a.out = a.q, "out is an output, but overlaps q");
        REFUSE(a.out.strides[1] = 0, "its strides make elements overlap");
        REFUSE(a.lse.data = a.out.data, "overlaps lse");
        return;
    }
    REFUSE(g.size = 8, "size is 8");
    REFUSE(g.forward = NULL, "forward is NULL");
    REFUSE(a.lse = (ak_tensor){0}, "needs the forward's lse");
    REFUSE(g.grad_k = (ak_tensor){0}, "grad_k is required");
    REFUSE(g.grad_out.shape[1] = 4, "grad_out has shape");
    REFUSE(g.grad_v.dtype = AK_F32, "grad_v has dtype float32");
    REFUSE(g.grad_lse.rank = 2, "grad_lse has shape");
    REFUSE(g.grad_bias.shape[0] = 1, "grad_bias has shape");
    REFUSE(a.bias = (ak_tensor){0}, "grad_bias is given without a bias");
    REFUSE(a.sinks = (ak_tensor){0}, "grad_sinks is given without sinks");
    REFUSE(g.grad_q = g.grad_out, "grad_q is an output, but overlaps grad_out");
    REFUSE(g.grad_v = g.grad_k, "grad_k is an output, but overlaps grad_v");
}

static void refuse_bad_context(stage *s, operation op, const void *args) {
    size_t bytes;
    stage_send(s);
    begin_calls(s->on);
    EXPECT(stage_workspace(s, op, args) == AK_OK);
    ak_context scant = s->context, missing = s->context;
    scant.workspace_bytes--;
    missing.workspace = NULL;
    if (s->context.workspace_bytes) {
        EXPECT(op.run(args, &scant) == AK_INVALID && strstr(ak_last_error(), "workspace has"));
        EXPECT(op.run(args, &missing) == AK_INVALID && strstr(ak_last_error(), "has 0 bytes"));
    }
    EXPECT(op.run(args, NULL) == AK_INVALID && strstr(ak_last_error(), "context is NULL"));
    EXPECT(op.run(NULL, &s->context) == AK_INVALID && strstr(ak_last_error(), "struct is NULL"));
    EXPECT(op.run(args, &(ak_context){.device = (ak_device)2}) == AK_INVALID);
    EXPECT(op.measure(args, &(ak_context){AK_CUDA, .device_index = 1000}, &bytes) != AK_OK);
    EXPECT(op.measure(args, &s->context, NULL) == AK_INVALID);
    end_calls(false);
    stage_receive(s);
    expect_intact(s);
}

static void refuse_bad_arguments(const test *t) {
    const fixture made = new_fixture(&every_option, t);
    FOR_EACH_BACKEND(on) for (int pass = 0; pass < (t->forward_only ? 1 : 2); pass++) {
        stage s = new_stage(on);
        ak_attention_args args;
        ak_attention_backward_args backward, *grads = pass ? &backward : NULL;
        if (grads)
            backward = stage_backward(&s, &made, made.exact, &args);
        else
            args = stage_forward(&s, &made);
        refuse_bad_tensors(&s, &args, grads);
        refuse_bad_options(&s, &args, grads);
        refuse_bad_outputs(&s, &args, grads);
        refuse_bad_context(&s, grads ? attention_backward : attention_forward,
                           grads ? (void *)grads : &args);
    }
}

/* Their tables have 10, 9, 10 and 10 entries. */
static const attention_case with_tables[] = {
    {"dense", .b = 2, .h = 4, .lq = 5, .lk = 6, .d = 8, TABLE("hc")},
    {"packed", .h = 4, PACKED(0, 2, 7), .d = 8, TABLE("hc")},
    {"packed_queries", .h = 4, .q_offsets = LIST(0, 2, 7), .lk = 6, .d = 8, TABLE("hc")},
    {"packed_keys", .h = 4, .lq = 6, .k_offsets = LIST(0, 2, 7), .d = 8, TABLE("hc")},
};

static void refuse_bad_table(stage *s, const ak_attention_args *good,
                             const ak_attention_backward_args *grads) {
    REFUSE(a.bias = (ak_tensor){0}, "bias_by_distance is set without a bias");
    REFUSE(a.bias.dtype = AK_BF16, "bias has dtype bfloat16");
    REFUSE(a.bias.shape[0] = 2, "bias has shape (2, ");
    REFUSE(a.bias = ak_contiguous(a.bias.data, AK_F16, 4, (int64_t[]){1, 1, 1, 9}),
           "bias has shape (1, 1, 1, 9)");
    /* Too few for a dense side alone, and not odd as two packed sides need. */
    REFUSE(a.bias.shape[1] = 4, "bias has 4 entries, but by distance it must have Lq + Lk - 1");
    if (!good->q_offsets.data && !good->k_offsets.data) {
        REFUSE(a.bias.shape[1] = 9, "bias has 9 entries");
        REFUSE(a.bias.shape[1] = 11, "bias has 11 entries");
        REFUSE(a.bias_grid_width = -1, "bias_grid_width is -1, but must be positive");
        REFUSE(a.bias_grid_width = 5,
               "bias_grid_width is 5, but must be positive and divide 5 queries and 6 keys");
        REFUSE((a.bias_grid_width = 1, a.bias.shape[1] = 9),
               "bias has 9 entries, but in this grid it must have 10 x 1");
    } else {
        REFUSE(a.bias_grid_width = 1, "bias_grid_width cannot be given with offsets");
    }
    REFUSE((a.bias_grid_width = 1, a.bias_by_distance = false),
           "bias_grid_width is set without bias_by_distance");
    if (!grads) return;
    REFUSE(g.grad_bias.shape[0] = 1, "grad_bias has shape");
    REFUSE(g.grad_bias.shape[1] = 6, "grad_bias has shape");
    REFUSE(g.grad_bias.dtype = AK_F32, "grad_bias has dtype float32");
    REFUSE(g.grad_bias = a.bias, "grad_bias is an output, but overlaps bias");
}

static void refuse_bad_tables(const test *t) {
    const fixture made = new_fixture(t->data, t);
    FOR_EACH_BACKEND(on) {
        stage s = new_stage(on);
        ak_attention_args args = stage_forward(&s, &made);
        refuse_bad_table(&s, &args, NULL);
        if (t->forward_only) continue;

        s = new_stage(on);
        const ak_attention_backward_args grads = stage_backward(&s, &made, made.exact, &args);
        refuse_bad_table(&s, &args, &grads);
    }
}

/* ---- Values. The CPU refuses them. A GPU gives NaN rows and reports a fault. ---- */

typedef struct {
    const char *name;
    const attention_case *sound;
    size_t list; /* within ak_attention_args */
    int index;
    double value;
    int first, last; /* the samples that become NaN */
    const char *words;
} bad_value;

/* This mask has 5 columns. */
static const attention_case masked = {"", PACKED(0, 2, 7, 10), .mask = "c"};
static const attention_case prepared = {"", PACKED(0, 2, 7, 10), MASK("rc", SCATTERED, FROM_PAIRS)};
static const attention_case tabled = {"", PACKED(0, 2, 7, 10), TABLE("hc"), .forward_only = true};
static const attention_case packed = {"",        PACKED(2, 70, 210, 215), .lq = 220,
                                      .lk = 220, .causal = true,          .wide = true};
static const attention_case limited = {"", PACKED(0, 90, 210, 215), .limit = AK_SET(70)};
static const attention_case one_tile = {"", SELF(0, 90, 110, 115), .limit = AK_SET(40)};
static const attention_case packed_keys = {"", .k_offsets = LIST(0, 70, 210, 215), .lq = 9};
static const attention_case pooled = {
    "",           .k_offsets = LIST(0, 70, 210, 215), .lq = 9,
    .bias = "rc", .key_begin = LIST(0, 0, 0),         .forward_only = true};
static const attention_case padded = {"",
                                      .b = 3,
                                      .lq = 140,
                                      .key_begin = LIST(0, 5, 9),
                                      .key_end = LIST(140, 99, 140),
                                      .diagonal = LIST(0, 0, 0),
                                      .wide = true};

#define IN(list) offsetof(ak_attention_args, list)

static const bad_value bad_values[] = {
    {"negative_offset", &packed_keys, IN(k_offsets), 0, -1, 0, 2, "k_offsets must not"},
    {"decreasing_q_offsets", &packed, IN(q_offsets), 2, 69, 1, 2, "q_offsets must not"},
    {"decreasing_k_offsets", &packed_keys, IN(k_offsets), 2, -5, 1, 2, "k_offsets must not"},
    {"decreasing_in_pool", &pooled, IN(k_offsets), 1, -5, 0, 2, "k_offsets must not"},
    {"key_range_in_pool", &pooled, IN(key_begin), 1, 141, 1, 1, "key_begin <= key_end"},
    {"offset_past_the_end", &packed, IN(k_offsets), 3, 221, 2, 2, "k_offsets must not"},
    {"offset_past_32_bits", &packed, IN(q_offsets), 2, 0x1p32 + 210, 1, 2, "q_offsets must not"},
    {"decreasing_under_limit", &limited, IN(q_offsets), 2, 5, 1, 2, "q_offsets must not"},
    {"decreasing_one_tile", &one_tile, IN(q_offsets), 2, 5, 1, 2, "q_offsets must not"},
    {"hard15_longer_than_mask", &masked, IN(k_offsets), 2, 8, 1, 2, "longer than the mask"},
    {"longer_than_prepared_mask", &prepared, IN(k_offsets), 2, 8, 1, 2, "longer than the mask"},
    {"by_distance_more_keys", &tabled, IN(k_offsets), 2, 8, 1, 2, "longer than the mask"},
    {"by_distance_more_queries", &tabled, IN(q_offsets), 2, 8, 1, 2, "longer than the mask"},
    {"negative_key_begin", &padded, IN(key_begin), 0, -1, 0, 0, "key_begin <= key_end"},
    {"reversed_key_range", &padded, IN(key_begin), 1, 100, 1, 1, "key_begin <= key_end"},
    {"key_end_past_the_end", &padded, IN(key_end), 2, 141, 2, 2, "key_begin <= key_end"},
    {"far_diagonal", &padded, IN(diagonal), 1, -0x1p40, 1, 1, "diagonal must be"},
};

static void mutate(stage *s, const bad_value *bad, const ak_attention_args *args) {
    ak_tensor element = *(const ak_tensor *)((const char *)args + bad->list);
    const array value = zeros(1, 1, 1, 1);
    *value.data = bad->value;
    element.data = (char *)element.data + (ptrdiff_t)bad->index * element_bytes(element.dtype);
    element.shape[0] = 1;
    stage_write(s, element, "s", value);
}

/* After bad offsets, all later rows are NaN, spare ones too. */
static void expect_nan(const bad_value *bad, array rows, array offsets) {
    if (offsets.data)
        fill(slice(rows, ROWS, (int)offsets.data[bad->first], rows.shape[ROWS]), NAN);
    else
        fill(slice(rows, SAMPLES, bad->first, bad->last + 1), NAN);
}

static void use_bad_value(const test *t) {
    const bad_value *bad = t->data;
    const fixture made = new_fixture(bad->sound, t);
    const attention_results *exact = &made.exact;
    const array of_queries[] = {exact->out, exact->lse, exact->grad_q};
    for (int i = 0; i < LENGTH(of_queries); i++) expect_nan(bad, of_queries[i], made.in.q_offsets);
    expect_nan(bad, exact->grad_k, made.in.k_offsets);
    expect_nan(bad, exact->grad_v, made.in.k_offsets);
    FOR_EACH_BACKEND(on) {
        stage s = new_stage(on);
        ak_attention_args args = stage_forward(&s, &made);
        mutate(&s, bad, &args);
        stage_clear(&s, args.out);
        stage_clear(&s, args.lse);
        if (expect_bad_value(&s, attention_forward, &args, bad->words))
            expect_right(&made, read_forward(&s, &args));
        if (t->forward_only || bad->sound->forward_only) continue;

        s = new_stage(on);
        const ak_attention_backward_args grads = stage_backward(&s, &made, *exact, &args);
        mutate(&s, bad, &args);
        stage_clear(&s, grads.grad_q);
        stage_clear(&s, grads.grad_k);
        stage_clear(&s, grads.grad_v);
        if (expect_bad_value(&s, attention_backward, &grads, bad->words))
            expect_right(&made, read_backward(&s, &grads));
    }
}

void add_attention_error_tests(void) {
    add_test((test){refuse_bad_arguments, .precisions = IN_FP16}, "attention/bad_arguments");
    for (int i = 0; i < LENGTH(with_tables); i++)
        add_test((test){refuse_bad_tables, &with_tables[i], .precisions = IN_FP16},
                 "attention/by_distance_bad_arguments_%s", with_tables[i].name);
    for (int i = 0; i < LENGTH(bad_values); i++)
        add_test((test){use_bad_value, &bad_values[i], .precisions = IN_FP32 | IN_BF16},
                 "attention/bad_value_%s", bad_values[i].name);
}
