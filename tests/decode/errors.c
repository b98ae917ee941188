/* Bad arguments are refused. Bad values are refused on the CPU; on a GPU they spoil only their
 * own sample's results, and leave its cache alone. */
#include "decode/fixture.h"
#include "suites.h"

static void fill_up(decode_fixture *t) { t->lengths.data[1] = t->c.slots - t->c.ln + 1; }
static void negate_length(decode_fixture *t) { t->lengths.data[1] = -1; }
static void pad_too_far(decode_fixture *t) { t->key_begin.data[1] = 1000; }
static void start_too_late(decode_fixture *t) { t->rotary_start.data[1] = t->c.slots; }
static void lose_first_page(decode_fixture *t) { *at(&t->page_table, 1, 0, 0, 0) = -1; }

static void lose_last_page(decode_fixture *t) {
    const int last = ((int)t->lengths.data[1] + t->c.ln - 1) / t->c.page_size;
    *at(&t->page_table, 1, 0, last, 0) = t->k_cache.shape[SAMPLES];
}

/* clang-format off */
#define SHORT .lengths = LIST(3, 7, 15), .slots = 16
#define PAGED .lengths = LIST(900, 1600, 5), .slots = 2048, .page_size = 16

static const decode_case faults[] = {
    {"hard14_full", SHORT, .mutate = fill_up, .fault = "must fit"},
    {"prefill_full", PAGED, .lq = 100, .mutate = fill_up, .fault = "must fit"},
    {"negative_length", SHORT, .mutate = negate_length, .fault = "negative"},
    {"padding", SHORT, .key_begin = LIST(0, 0, 0), .mutate = pad_too_far, .fault = "key_begin"},
    {"row_index", SHORT, .indexed = true, .mutate = lose_first_page, .fault = "page_table"},
    {"first_page", PAGED, .mutate = lose_first_page, .fault = "page_table"},
    {"page_in_cluster", .lengths = LIST(999, 999), .slots = 1024, .page_size = 16, .mutate = lose_last_page,
     .fault = "page_table"},
    {"page_far_apart", .lengths = LIST(9, 9999), .slots = 10000, .page_size = 16, .mutate = lose_first_page,
     .fault = "page_table"},
    {"page_in_fixed_piece", .lengths = LIST(9, 2999), .slots = 3008, .page_size = 16, .deterministic = true,
     .mutate = lose_first_page, .fault = "page_table"},
    {"page_within_share", .h = 128, .hk = 1, .lq = 8, .d = 8, .lengths = LIST(9, 800, 990, 990, 990, 990, 990),
     .slots = 1008, .page_size = 16, .deterministic = true, .mutate = lose_first_page, .fault = "page_table"},
    {"new_page", PAGED, .mutate = lose_last_page, .fault = "page_table"},
    {"tokens_page", PAGED, .lq = 12, .mutate = lose_first_page, .fault = "page_table"},
    {"prefill_page", PAGED, .lq = 100, .mutate = lose_last_page, .fault = "page_table"},
    {"ring_step", .lengths = LIST(3, 7, 14), .slots = 16, .ring = true, .lq = 2, .causal = true,
     .mutate = fill_up, .fault = "ring"},
    {"table_row", SHORT, .rotary = 8, .source = BY_POSITION, .rotary_start = LIST(0, 1, 15),
     .mutate = start_too_late, .fault = "rotary position"},
};
/* clang-format on */

static void meet_fault(const test *t) {
    const decode_fixture made = new_decode_fixture(t->data, t);
    FOR_EACH_BACKEND(on) {
        stage s = new_stage(on);
        const decode_calls calls = stage_decode(&s, &made);
        if (on->device == AK_CPU) {
            expect_refusal(&s, decode_steps, &calls, AK_INVALID, made.c.fault);
        } else {
            EXPECT(stage_try(&s, decode_steps, &calls) == AK_INVALID);
            EXPECT(strstr(ak_last_error(), made.c.fault) && strstr(ak_last_error(), "decode"));
            expect_decoded(&made, read_decode(&s, &made, &calls));
        }
        EXPECT(strstr(ak_last_error(), "sample 1") != NULL);
    }
}

static void choose_missing_head(const test *t) {
    const decode_case c = {"", SHORT, .heads = LIST(0, 2)};
    const decode_fixture made = new_decode_fixture(&c, t);
    FOR_EACH_BACKEND(on) {
        stage s = new_stage(on);
        const decode_calls calls = stage_decode(&s, &made);
        EXPECT(stage_try(&s, decode_steps, &calls) == AK_INVALID);
        EXPECT(strstr(ak_last_error(), "heads") != NULL);
        const decode_results got = read_decode(&s, &made, &calls);
        expect_same_bits("v_cache", got.v_cache, made.v_cache);
        FOR_EACH(got.out, b, h, r, i) EXPECT(isnan(*at(&got.out, b, h, r, i)));
    }
}

/* Changes `a`, a copy of the arguments of `good`, which are on stage `s`. */
#define REFUSE_AS(status, change, words)                                                           \
    do {                                                                                           \
        decode_calls bad = good;                                                                   \
        ak_decode_args *a = &bad.args;                                                             \
        (void)(change);                                                                            \
        expect_refusal(&s, decode_steps, &bad, status, words);                                     \
    } while (0)
#define REFUSE(change, words) REFUSE_AS(AK_INVALID, (change), words)

static void refuse_arguments(const test *t) {
    const decode_case c = {"", SHORT, .rotary = 8, .source = BY_POSITION};
    const decode_fixture made = new_decode_fixture(&c, t);
    const ak_tensor absent = {0};
    FOR_EACH_BACKEND(on) {
        stage s = new_stage(on);
        const decode_calls good = stage_decode(&s, &made);
        REFUSE(a->k_cache = absent, "k_cache is required");
        REFUSE(a->v = absent, "v is required");
        REFUSE(a->k_cache.dtype = AK_F16, "k_cache has dtype");
        REFUSE(a->k_cache.shape[1]--, "k_cache has shape");
        REFUSE((a->k_cache.rank = 5, a->k_cache.shape[4] = 1), "chunks of 8");
        REFUSE((a->k_cache.shape[0]--, a->v_cache.shape[0]--), "fewer than q's");
        REFUSE(a->v_cache = a->k_cache, "overlaps");
        REFUSE(a->lengths = absent, "need lengths");
        REFUSE(a->length.set = true, "not both");
        REFUSE((a->lengths = absent, a->length = (ak_optional_int)AK_SET(16)), "must fit");
        REFUSE((a->page_table = a->lengths, a->page_table.shape[0]--), "page_table has shape");
        REFUSE(a->rotary_sin.shape[1]--, "rotary_sin has shape");
        REFUSE(a->rotary_size = (ak_optional_int)AK_SET(6), "rotary size");
        REFUSE(a->rotary_base = (ak_optional_float)AK_SET(5), "not both");
        REFUSE(a->k = a->v = absent, "needs k and v");
        REFUSE(
            (a->rotary_cos = a->rotary_sin = absent, a->rotary_size = (ak_optional_int)AK_SET(66)),
            "rotary size");
    }
}

/* ---- 8-bit caches ---- */

static void refuse_8_bit_arguments(const test *t) {
    const decode_case c = {"", SHORT, .cache = AK_I8, .k_scales = BY_SLOT, .v_scales = BY_HEAD};
    const decode_fixture made = new_decode_fixture(&c, t);
    const ak_tensor absent = {0};
    FOR_EACH_BACKEND(on) {
        stage s = new_stage(on);
        const decode_calls good = stage_decode(&s, &made);
        REFUSE(a->k_cache.dtype = AK_E4M3, "k_cache has dtype float8_e4m3fn, but must be int8");
        REFUSE(a->v_cache = a->v, "k_cache has dtype int8, but must be bfloat16");
        REFUSE(a->k.dtype = a->v.dtype = AK_I8, "k has dtype int8");
        REFUSE(a->q.dtype = a->out.dtype = a->k.dtype = a->v.dtype = AK_I8, "q has dtype int8");
        REFUSE_AS(AK_UNSUPPORTED,
                  (a->k_cache.rank = 5, a->k_cache.shape[3] = 4, a->k_cache.shape[4] = 16),
                  "five axes");
        REFUSE(a->k_scale = absent, "k_scale is required");
        REFUSE(a->v_scale = absent, "v_scale is required");
        REFUSE(a->k_cache.dtype = a->v_cache.dtype = AK_BF16, "k_scale is given");
        REFUSE((a->k_cache.dtype = a->v_cache.dtype = AK_BF16, a->k_scale = absent),
               "v_scale is given");
        REFUSE(a->v_scale.dtype = AK_BF16, "v_scale has dtype bfloat16, but must be float32");
        REFUSE(a->v_scale.shape[0]++, "v_scale has shape (3)");
        REFUSE(a->k_scale.rank = 2, "k_scale has 2 axes");
        REFUSE(a->k_scale.shape[1] = 1, "k_scale has shape (3, 1, 2)");
        REFUSE(a->k_scale.strides[2] = 0, "k_scale is an output");
        REFUSE(a->v_scale = a->k_scale, "k_scale is an output, but overlaps v_scale");
        REFUSE(a->v_scale.data = a->k_scale.data, "k_scale is an output, but overlaps v_scale");
        REFUSE(a->k_scale.data = a->q.data, "k_scale is an output, but overlaps q");
        REFUSE(a->v_scale.data = a->v_cache.data, "v_cache is an output, but overlaps v_scale");
    }
}

/* Scales that a call only reads may broadcast, and may be one tensor. */
static void share_scales(const test *t) {
    const decode_case c = {"", SHORT, .cache = AK_I8, .k_scales = BY_HEAD, .v_scales = BY_HEAD};
    const decode_fixture made = new_decode_fixture(&c, t);
    FOR_EACH_BACKEND(on) {
        stage s = new_stage(on);
        decode_calls calls = stage_decode(&s, &made);
        ak_decode_args *a = &calls.args;
        a->k_scale.strides[0] = 0;
        a->v_scale = a->k_scale;
        stage_run(&s, decode_steps, &calls);
        a->k = a->v = (ak_tensor){0};
        a->k_scale = a->v_scale = (ak_tensor){a->k_scale.data, AK_F32, 3, {3, 16, 2}};
        stage_run(&s, decode_steps, &calls);
    }
}

/* Puts a value in a float tensor's last element, for one call. */
static void refuse_value(stage *s, const decode_calls *calls, ak_tensor t, double value,
                         const char *words) {
    char *element = s->sent + stage_offset(s, t.data), before[sizeof(float)];
    for (int axis = 0; axis < t.rank; axis++)
        element += (t.shape[axis] - 1) * t.strides[axis] * element_bytes(t.dtype);
    memcpy(before, element, sizeof before);
    encode(element, t.dtype, value);
    expect_refusal(s, decode_steps, calls, AK_INVALID, words);
    memcpy(element, before, sizeof before);
}

static void refuse_8_bit_values(const test *t) {
    const double bad[] = {NAN, INFINITY, -INFINITY, 0, -1, 1e37};
    const decode_case c = {"",
                           SHORT,
                           .rotary = 8,
                           .source = BY_TOKEN,
                           .cache = *(const ak_dtype *)t->data,
                           .k_scales = SCALAR,
                           .v_scales = BY_HEAD};
    const decode_fixture made = new_decode_fixture(&c, t);
    FOR_EACH_BACKEND(on) {
        stage s = new_stage(on);
        const decode_calls calls = stage_decode(&s, &made);
        const ak_decode_args *a = &calls.args;
        for (int i = 0; i < LENGTH(bad); i++) {
            refuse_value(&s, &calls, a->k_scale, bad[i], "k_scale is");
            refuse_value(&s, &calls, a->v_scale, bad[i],
                         "head 1, but must be positive and at most");
            if (c.cache != AK_I8 || isfinite(bad[i])) continue;
            refuse_value(&s, &calls, a->k, bad[i], "k has");
            refuse_value(&s, &calls, a->v, bad[i], "sample 2, but an int8 cache");
            refuse_value(&s, &calls, a->rotary_cos, bad[i], "rotary_cos has");
            refuse_value(&s, &calls, a->rotary_sin, bad[i], "rotary_sin has");
        }
    }
}

void add_decode_error_tests(void) {
    static const ak_dtype e4m3 = AK_E4M3, int8 = AK_I8;
    for (int i = 0; i < LENGTH(faults); i++)
        add_test((test){meet_fault, &faults[i], .precisions = IN_BF16}, "decode/fault_%s",
                 faults[i].name);
    add_test((test){choose_missing_head, .precisions = IN_BF16}, "decode/fault_head");
    add_test((test){refuse_arguments, .precisions = IN_BF16}, "decode/bad_arguments");
    add_test((test){refuse_8_bit_arguments, NULL, ON_CPU, IN_BF16}, "decode/8_bit/bad_arguments");
    add_test((test){share_scales, NULL, ON_CPU, IN_BF16}, "decode/8_bit/shared_scales");
    add_test((test){refuse_8_bit_values, &e4m3, ON_CPU, IN_BF16}, "decode/8_bit/bad_values_e4m3");
    add_test((test){refuse_8_bit_values, &int8, ON_CPU, IN_FP32 | IN_16_BITS},
             "decode/8_bit/bad_values_int8");
}
