/* Bad arguments are refused. Bad values are refused on the CPU; on a GPU they spoil only their
 * own sample's results, and leave its cache alone. */
#include "decode/places.h"
#include "suites.h"

static void fill_up(decode_fixture *t) { t->lengths.data[1] = t->c.slots - new_keys_of(t, 1) + 1; }
static void negate_length(decode_fixture *t) { t->lengths.data[1] = -1; }
static void pad_too_far(decode_fixture *t) { t->key_begin.data[1] = 1000; }
static void start_too_late(decode_fixture *t) { t->rotary_start.data[1] = t->c.slots; }
static void lose_first_page(decode_fixture *t) { *at(&t->page_table, 1, 0, 0, 0) = -1; }

static void lose_last_page(decode_fixture *t) {
    const int last = (length_of(t, 1) + new_keys_of(t, 1) - 1) / t->c.page_size;
    *at(&t->page_table, 1, 0, last, 0) = t->k_cache.shape[SAMPLES];
}

static void lower_offset(decode_fixture *t) { t->q_offsets.data[2] = t->q_offsets.data[1] - 1; }
static void negate_offset(decode_fixture *t) { t->q_offsets.data[2] = -1; }
static void pass_last_row(decode_fixture *t) { t->q_offsets.data[2] = t->c.lq + 1; }
static void widen_offset(decode_fixture *t) { t->q_offsets.data[2] += 0x1p32; }
static void pass_last_key(decode_fixture *t) { t->k_offsets.data[2] = t->c.ln + 1; }

/* Only the sample's last token is past the end. */
static void rotate_past_end(decode_fixture *t) {
    t->rotary_start.data[1] = t->c.slots - new_keys_of(t, 1) + 1;
}

static double *last_slot(const decode_fixture *t) {
    const array slots = keys_of(t, t->token_slots, 1);
    return cell(&slots, slots.shape[ROWS] - 1, 0);
}

static void pass_last_slot(decode_fixture *t) {
    *last_slot(t) = t->k_cache.shape[SAMPLES] * page_size(&t->c);
}

static void widen_slot(decode_fixture *t) { *last_slot(t) += 0x1p32; }

static double *last_entry(const decode_fixture *t) {
    return at(&t->key_slots, 1, 0, t->c.lq - 1, counted_entries(t, 1) - 1);
}

static void list_past_cache(decode_fixture *t) {
    *last_entry(t) = t->k_cache.shape[SAMPLES] * page_size(&t->c);
}

static void widen_entry(decode_fixture *t) { *last_entry(t) = 0x1p32 + page_size(&t->c); }
static void count_past_list(decode_fixture *t) { t->c.counted.values[1] = t->c.top_k + 1; }
static void negate_count(decode_fixture *t) { t->c.counted.values[1] = -1; }

/* clang-format off */
#define SHORT .lengths = LIST(3, 7, 15), .slots = 16
#define PAGED .lengths = LIST(900, 1600, 5), .slots = 2048, .page_size = 16
#define SPARSE LATENT_ROWS, SHORT, .page_size = 8, .ln = NONE, .top_k = 70, .counted = LIST(70, 66, 3)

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
    {"slot", PAGED, .writes = TABLE_SLOTS, .mutate = pass_last_slot, .fault = "slots"},
    {"full_with_new", SHORT, .include_new = true, .mutate = fill_up, .fault = "must fit"},
    {"latent_full", LATENT_ROWS, SHORT, .mutate = fill_up, .fault = "must fit"},
    {"latent_page", LATENT_ROWS, .lengths = LIST(9, 300, 5), .slots = 320, .page_size = 16, .ln = NONE,
     .mutate = lose_last_page, .fault = "page_table"},
    {"sparse_slot", SPARSE, .mutate = list_past_cache, .fault = "key_slots"},
    {"sparse_wide_slot", SPARSE, .wide = true, .mutate = widen_entry, .fault = "key_slots"},
    {"sparse_count", SPARSE, .mutate = count_past_list, .fault = "beyond key_slots"},
    {"sparse_negative_count", SPARSE, .mutate = negate_count, .fault = "negative"},
};

/* Each runs with a decode, a draft and a long chunk as sample 1, among other such samples. */
static const int faulty_queries[] = {1, 5, 200};
static const decode_case ragged_faults[] = {
    {"falling_offset", .mutate = lower_offset, .fault = "q_offsets", .bad_offsets = true},
    {"negative_offset", .ln = NONE, .mutate = negate_offset, .fault = "q_offsets", .bad_offsets = true},
    {"offset_past_end", .mutate = pass_last_row, .fault = "q_offsets", .bad_offsets = true},
    {"wide_offset", .wide = true, .mutate = widen_offset, .fault = "q_offsets", .bad_offsets = true},
    {"k_offset", .new_keys = LIST(2, 3, 70, 1), .mutate = pass_last_key, .fault = "k_offsets", .bad_offsets = true},
    {"full", .mutate = fill_up, .fault = "must fit"},
    {"negative_length", .ln = NONE, .mutate = negate_length, .fault = "negative"},
    {"shorter_than_new", .include_new = true, .new_keys = LIST(1, 3, 70, 1), .mutate = negate_length, .fault = "must fit"},
    {"padding", .key_begin = LIST(0, 0, 0, 0), .mutate = pad_too_far, .fault = "key_begin"},
    {"first_page", .mutate = lose_first_page, .fault = "page_table"},
    {"first_page_no_append", .ln = NONE, .mutate = lose_first_page, .fault = "page_table"},
    {"shared_page", .shared = LIST(0, 288, 288, 288), .mutate = lose_first_page, .fault = "page_table"},
    {"new_page", .mutate = lose_last_page, .fault = "page_table"},
    {"slot", .writes = TABLE_SLOTS, .mutate = pass_last_slot, .fault = "slots"},
    {"wide_slot", .writes = TABLE_SLOTS, .wide = true, .mutate = widen_slot, .fault = "slots"},
    {"table_row", .rotary = 8, .source = BY_POSITION, .rotary_start = LIST(0, 1, 15, 3), .mutate = rotate_past_end,
     .fault = "rotary position"},
    {"8_bit_page", .cache = AK_I8, .k_scales = BY_SLOT, .v_scales = BY_SLOT, .mutate = lose_first_page, .fault = "page_table"},
};

static const decode_case other_ragged_faults[] = {
    {"max_queries", .queries = LIST(4, 5, 1), .lengths = LIST(9, 300, 0), .slots = 320, .max_queries = 4,
     .fault = "max_queries", .bad_offsets = true},
    {"max_queries_chunk", .queries = LIST(1, 200, 1), .lengths = LIST(9, 30, 0), .slots = 320, .max_queries = 1,
     .fault = "max_queries", .bad_offsets = true},
    {"more_than_slots", .queries = LIST(1, 17, 1), SHORT, .fault = "must fit"},
    {"ring_step", .queries = LIST(1, 2, 2), .lengths = LIST(30, 7, 14), .slots = 16, .ring = true, .causal = true,
     .mutate = fill_up, .fault = "ring"},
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
        REFUSE(a->k_offsets = a->lengths, "k_offsets is given without q_offsets");
        REFUSE(a->max_queries = (ak_optional_int)AK_SET(1), "max_queries is given without");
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

static void refuse_ragged_arguments(const test *t) {
    const decode_case c = {
        "",          .queries = LIST(1, 3, 1), SHORT, .writes = TABLE_SLOTS, .tree = DRAFT_TREE,
        .rotary = 8, .source = BY_TOKEN};
    const decode_fixture made = new_decode_fixture(&c, t);
    const ak_tensor absent = {0};
    const ak_optional_int one = AK_SET(1);
    FOR_EACH_BACKEND(on) {
        stage s = new_stage(on);
        const decode_calls good = stage_decode(&s, &made);
        const ak_tensor slopes = stage_input(&s, zeros(1, 2, 1, 1), AK_F32, "h", DENSE);
        const ak_tensor by_position = stage_input(&s, zeros(1, 1, 16, 4), AK_F32, "rc", DENSE);
        REFUSE(a->q_offsets = absent, "q has shape (5, 2, 64), but must have 4 axes");
        REFUSE(a->q_offsets.shape[0] = 0, "q_offsets is empty");
        REFUSE(a->q_offsets.shape[0]--, "lengths has shape (3)");
        REFUSE((a->k.shape[0]--, a->v.shape[0]--), "k has shape (4, 2, 64)");
        REFUSE(a->k_offsets = a->lengths, "k_offsets has shape (3)");
        REFUSE(a->k_offsets = a->q_offsets, "k_offsets excludes rotary tables");
        REFUSE((a->k = a->v = absent, a->k_offsets = a->q_offsets), "k_offsets is given without k");
        REFUSE(a->rotary_cos.shape[1] = a->rotary_sin.shape[1] = 3, "broadcast to (1, 5, 4)");
        REFUSE(a->max_queries = (ak_optional_int)AK_SET(-1), "max_queries is -1");
        REFUSE(a->max_queries.value = 3, "max_queries has a value");
        REFUSE((a->lengths = absent, a->length = one, a->lengths_include_new = true),
               "lengths_include_new is set without lengths");
        REFUSE((a->lengths = absent, a->length = (ak_optional_int)AK_SET(17)), "must fit");
        REFUSE(a->k = a->v = absent, "slots is given without k");
        REFUSE(a->slots.shape[0]--, "slots has shape (4)");
        REFUSE(a->slots.dtype = AK_F32, "slots has dtype");
        REFUSE(a->slots.data = a->out.data, "out is an output, but overlaps slots");
        REFUSE_AS(AK_UNSUPPORTED, a->k_cache.shape[0] = a->v_cache.shape[0] = 1 << 27,
                  "under 2^31");
        REFUSE(a->tree_mask.shape[0]--, "tree_mask has shape (4)");
        REFUSE(a->tree_mask.dtype = AK_BOOL, "tree_mask has dtype");
        REFUSE(a->window_left = one, "tree_mask excludes a window");
        REFUSE(a->window_right = one, "tree_mask excludes a window");
        REFUSE(a->attention_chunk = 8, "tree_mask excludes attention_chunk");
        REFUSE(a->ring = true, "tree_mask excludes a ring");
        REFUSE(a->alibi_slopes = slopes, "tree_mask excludes alibi_slopes");
        REFUSE(a->rotary_cos = a->rotary_sin = by_position, "tree_mask excludes rotary");
        REFUSE(
            (a->rotary_cos = a->rotary_sin = absent, a->rotary_size = (ak_optional_int)AK_SET(8)),
            "tree_mask excludes rotary");
        REFUSE(a->attention_chunk = -1, "attention_chunk is -1");
        REFUSE(a->free_sms = -2, "free_sms is -2");
    }
}

static void refuse_latent_arguments(const test *t) {
    const decode_case c = {"", LATENT_ROWS, SHORT};
    const decode_fixture made = new_decode_fixture(&c, t);
    FOR_EACH_BACKEND(on) {
        stage s = new_stage(on);
        const decode_calls good = stage_decode(&s, &made);
        REFUSE(a->qv.shape[3] = 64, "qv has shape (3, 1, 2, 64), but must have (3, 1, 2, 512)");
        REFUSE(a->qv.dtype = AK_F16, "qv has dtype float16");
        REFUSE(a->qv = a->out, "out is an output, but overlaps qv");
        REFUSE(a->k_cache.data = (char *)a->k_cache.data - 2, "overlaps v_cache");
        REFUSE_AS(AK_UNSUPPORTED, a->q.shape[3] = 576, "head size 576, but it must be 1 to 512");
    }
}

static void refuse_sparse_arguments(const test *t) {
    const decode_case c = {"", SPARSE};
    const decode_fixture made = new_decode_fixture(&c, t);
    const ak_optional_int one = AK_SET(1);
    FOR_EACH_BACKEND(on) {
        stage s = new_stage(on);
        const decode_calls good = stage_decode(&s, &made);
        REFUSE(a->key_slots.shape[0]--, "key_slots has shape (2, 1, 70)");
        REFUSE(a->key_slots.rank--, "key_slots has shape (3, 1), but must have 3 axes");
        REFUSE(a->key_slots.dtype = AK_F32, "key_slots has dtype");
        REFUSE(a->key_slots.data = a->out.data, "out is an output, but overlaps key_slots");
        REFUSE((a->lengths = (ak_tensor){0}, a->length = (ak_optional_int)AK_SET(71)),
               "beyond key_slots");
        REFUSE_AS(AK_UNSUPPORTED, a->k_cache.shape[0] = a->v_cache.shape[0] = 1 << 28,
                  "with `key_slots` it must have under 2^31");
        REFUSE(a->page_table = a->lengths, "key_slots excludes page_table");
        REFUSE((a->k = a->q, a->v = a->qv), "key_slots excludes k,");
        REFUSE(a->q_offsets = a->lengths, "key_slots excludes q_offsets");
        REFUSE(a->key_begin = a->lengths, "key_slots excludes key_begin");
        REFUSE(a->tree_mask = a->lengths, "key_slots excludes tree_mask");
        REFUSE(a->heads = a->lengths, "key_slots excludes heads");
        REFUSE(a->alibi_slopes = a->lse, "key_slots excludes alibi_slopes");
        REFUSE(a->causal = true, "key_slots excludes causal");
        REFUSE(a->window_left = one, "key_slots excludes a window");
        REFUSE(a->window_right = one, "key_slots excludes a window");
        REFUSE(a->ring = true, "key_slots excludes a ring");
        REFUSE(a->attention_chunk = 8, "key_slots excludes attention_chunk");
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

static void zero_k_scale(decode_fixture *t) { t->k_format.fixed.data[1] = 0; }
static void spoil_v_scale(decode_fixture *t) { t->v_format.fixed.data[1] = NAN; }

/* Query heads 2 and 3 use the bad scale. Nothing is appended. */
static void meet_bad_scale(const test *t) {
    const decode_fixture made = new_decode_fixture(t->data, t);
    FOR_EACH_BACKEND(on) {
        stage s = new_stage(on);
        const decode_calls calls = stage_decode(&s, &made);
        stage_clear(&s, calls.args.out);
        if (!expect_bad_value(&s, decode_steps, &calls, "must be positive")) continue;
        const array out = slice(stage_read(&s, calls.args.out, "rhc"), HEADS, 2, 4);
        const array spoilt = slice(out, ROWS, made.c.rows_before, made.c.lq - made.c.rows_after);
        stage_read(&s, calls.args.lse, "hr");
        expect_intact(&s);
        FOR_EACH(spoilt, b, h, r, i) EXPECT(isnan(*at(&spoilt, b, h, r, i)));
    }
}

static void spoil_new_key(decode_fixture *t) { *keys_of(t, t->k, 1).data = INFINITY; }
static void spoil_new_value(decode_fixture *t) {
    *at(&t->v, 0, 1, entry(t->q_offsets, 2, 0) - 1, 5) = NAN;
}

/* The sample's other new tokens may have been written. */
static void meet_bad_int8_token(const test *t) {
    const decode_fixture made = new_decode_fixture(t->data, t);
    FOR_EACH_BACKEND(on) {
        stage s = new_stage(on);
        const decode_calls calls = stage_decode(&s, &made);
        if (expect_bad_value(&s, decode_steps, &calls, made.c.fault))
            expect_attended(&made, read_decode(&s, &made, &calls));
        EXPECT(strstr(ak_last_error(), "sample 1") != NULL);
    }
}

static void add_ragged_fault(void (*meet)(const test *), decode_case c) {
    c.lengths = (list)LIST(300, 400, 290, 330);
    c.slots = 608;
    c.page_size = 16;
    c.causal = true;
    c.rows_before = c.rows_after = 2;
    for (int i = 0; i < LENGTH(faulty_queries); i++) {
        c.queries = (list)LIST(2, faulty_queries[i], 70, 1);
        add_test(decode_test(meet, c, IN_BF16), "decode/ragged_fault_%s_%d", c.name,
                 faulty_queries[i]);
    }
}

static void add_ragged_error_tests(void) {
    /* clang-format off */
#define FIXED .h = 4, .hk = 2, .d = 16, .k_scales = BY_HEAD, .v_scales = BY_HEAD
    static const decode_case bad_scales[] = {
        {"k_scale", FIXED, .cache = AK_E4M3, .mutate = zero_k_scale},
        {"v_scale", FIXED, .cache = AK_I8, .ln = NONE, .mutate = spoil_v_scale},
    };
    static const decode_case bad_tokens[] = {
        {"int8_key", FIXED, .cache = AK_I8, .mutate = spoil_new_key, .fault = "finite"},
        {"int8_value", FIXED, .cache = AK_I8, .mutate = spoil_new_value, .fault = "finite"},
    };
    /* clang-format on */
    for (int i = 0; i < LENGTH(ragged_faults); i++) add_ragged_fault(meet_fault, ragged_faults[i]);
    for (int i = 0; i < LENGTH(bad_scales); i++) add_ragged_fault(meet_bad_scale, bad_scales[i]);
    for (int i = 0; i < LENGTH(bad_tokens); i++)
        add_ragged_fault(meet_bad_int8_token, bad_tokens[i]);
    for (int i = 0; i < LENGTH(other_ragged_faults); i++)
        add_test(decode_test(meet_fault, other_ragged_faults[i], IN_BF16), "decode/ragged_fault_%s",
                 other_ragged_faults[i].name);
    add_test((test){refuse_ragged_arguments, .precisions = IN_BF16}, "decode/ragged_bad_arguments");
}

void add_decode_error_tests(void) {
    static const ak_dtype e4m3 = AK_E4M3, int8 = AK_I8;
    for (int i = 0; i < LENGTH(faults); i++)
        add_test((test){meet_fault, &faults[i], .precisions = IN_BF16}, "decode/fault_%s",
                 faults[i].name);
    add_test((test){choose_missing_head, .precisions = IN_BF16}, "decode/fault_head");
    add_test((test){refuse_arguments, .precisions = IN_BF16}, "decode/bad_arguments");
    add_ragged_error_tests();
    add_test((test){refuse_latent_arguments, .precisions = IN_BF16}, "decode/latent/bad_arguments");
    add_test((test){refuse_sparse_arguments, .precisions = IN_BF16}, "decode/sparse/bad_arguments");
    add_test((test){refuse_8_bit_arguments, NULL, ANYWHERE, IN_BF16}, "decode/8_bit/bad_arguments");
    add_test((test){share_scales, NULL, ANYWHERE, IN_BF16}, "decode/8_bit/shared_scales");
    add_test((test){refuse_8_bit_values, &e4m3, ON_CPU, IN_BF16}, "decode/8_bit/bad_values_e4m3");
    add_test((test){refuse_8_bit_values, &int8, ON_CPU, IN_FP32 | IN_16_BITS},
             "decode/8_bit/bad_values_int8");
}
