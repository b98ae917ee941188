/* Decoding with 8-bit caches: each code, kind of scale, cache and kernel. */
#include <stdio.h>

#include "decode/fixture.h"
#include "suites.h"

/* More rows for a KV head than the few-query kernel takes. */
enum { PREFILL_QUERIES = 17 };

static const ak_dtype formats[] = {AK_E4M3, AK_I8};

/* ---- Cases against the reference ---- */

static void scale_cache(cache_format *f, array old, array fresh, double factor) {
    const array all[] = {f->fixed, old, fresh};
    for (int i = 0; i < LENGTH(all); i++) scale_array(all[i], factor);
}

static void scale_caches(decode_fixture *t, double of_k, double of_v) {
    scale_array(t->q, 1 / of_k);
    scale_cache(&t->k_format, t->old_k, t->k, of_k);
    scale_cache(&t->v_format, t->old_v, t->v, of_v);
}

static void tiny_scales(decode_fixture *t) { scale_caches(t, 0x1p-100, 0x1p-100); }
static void huge_scales(decode_fixture *t) { scale_caches(t, 0x1p100, 0x1p100); }

/* Neighbouring slots' scales are up to 2^20 apart, and some are 0. */
static void vary_rows(decode_fixture *t) {
    const array all[] = {t->old_k, t->k, t->old_v, t->v};
    for (int i = 0; i < LENGTH(all); i++) {
        FOR_EACH(all[i], s, h, r, c) {
            *at(&all[i], s, h, r, c) *= (r + h + i) % 7 ? ldexp(1, 1 - (5 * r + h) % 21) : 0;
        }
    }
}

/* Each of three samples has one bad element, and the fourth is sound. */
static void spoil(decode_fixture *t, double value) {
    *at(&t->k, 0, 1, 0, 3) = value;
    *at(&t->v, 1, 0, 0, t->c.dv - 1) = value;
    *at(&t->old_v, 2, 1, 4, 0) = -value;
}

static void add_nans(decode_fixture *t) { spoil(t, NAN); }
static void add_infinities(decode_fixture *t) { spoil(t, INFINITY); }

/* Neither counts as a token that int8 must refuse. */
static void spoil_unused_tokens(decode_fixture *t) {
    const array all[] = {t->k, t->v};
    for (int i = 0; i < LENGTH(all); i++) {
        fill(slice(all[i], ROWS, 0, 1), NAN);
        fill(slice(all[i], HEADS, 1, 2), NAN);
    }
}

static void spoil_first_sample(decode_fixture *t) {
    fill(slice(t->k, SAMPLES, 0, 1), NAN);
    fill(slice(t->v, SAMPLES, 0, 1), NAN);
}

/* Every midpoint of two codes, with the floats on either side, in both signs. */
static void write_ties(decode_fixture *t) {
    const ak_dtype dtype = t->c.cache;
    fill(t->k_format.fixed, 0.25);
    fill(t->v_format.fixed, 0.25);
    FOR_EACH(t->v, s, h, r, c) {
        const char below = (char)(c % 126), above = (char)(below + 1);
        const float middle = (float)(decode(&below, dtype) + decode(&above, dtype)) / 8;
        const float near[] = {middle, nextafterf(middle, 0), nextafterf(middle, INFINITY)};
        *at(&t->v, s, h, r, c) = *at(&t->k, s, h, r, c) = h ? -near[r % 3] : near[r % 3];
    }
    scale_array(t->q, 0x1p-6);
}

/* clang-format off */
#define GROUPED .h = 4, .hk = 2
#define UNEVEN .lengths = LIST(300, 0, 37), .slots = 336
#define SHORT .lengths = LIST(70, 3), .slots = 96
#define FOUR .lengths = LIST(9, 9, 9, 9), .slots = 32

/* Each runs in both formats, with fixed scales and with a scale for each slot, and with one query
 * and with PREFILL_QUERIES unless it says how many. */
static const decode_case cases[] = {
    {"plain", GROUPED, UNEVEN, .d = 128, .causal = true, .precisions = IN_FP32 | IN_16_BITS},
    {"long", .h = 3, .hk = 1, .d = 32, .lengths = LIST(2999), .slots = 3020},
    {"many_heads", .h = 70, .hk = 35, .d = 16, .lengths = LIST(40), .slots = 60},
    {"rows_16", .h = 8, .hk = 2, .lq = 4, SHORT, .causal = true},
    {"rows_7", .h = 7, .hk = 1, .lq = 1, UNEVEN},
    {"long_prompt", .h = 2, .hk = 1, .lq = 150, .lengths = LIST(0, 333), .slots = 512, .causal = true},
    {"v_head_size", GROUPED, SHORT, .d = 192, .dv = 40},
    {"v_head_size_128", GROUPED, SHORT, .d = 192, .dv = 128, .precisions = IN_BF16},
    {"no_append", GROUPED, SHORT, .ln = NONE},
    {"only_append", .lq = NONE, .ln = 3, SHORT, .rotary = 8},
    {"no_samples", .b = NONE, .slots = 20},
    {"paged", GROUPED, UNEVEN, .page_size = 16, .causal = true},
    {"pages_of_1", GROUPED, SHORT, .page_size = 1, .wide = true},
    {"paged_heads_first", GROUPED, SHORT, .page_size = 12, .cache_layout = HEADS_FIRST},
    {"indexed_padded", GROUPED, UNEVEN, .indexed = true, .key_begin = LIST(101, 0, 37)},
    {"window", GROUPED, UNEVEN, WINDOW(90, 1), .page_size = 8},
    {"ring", GROUPED, .lengths = LIST(500, 69, 12), .slots = 70, .ring = true, .causal = true, .left = AK_SET(53)},
    {"rotary", GROUPED, SHORT, .rotary = 64, .causal = true},
    {"rotary_tables", GROUPED, SHORT, .rotary = 22, .source = BY_POSITION, .interleaved = true},
    {"scores", GROUPED, SHORT, .causal = true, .softcap = 2, .alibi = true, .sinks = true},
    {"heads", .h = 8, .hk = 4, SHORT, .heads = LIST(7, 1, 6)},
    {"deterministic", GROUPED, UNEVEN, .deterministic = true},
    {"steps_paged_ring", GROUPED, .d = 32, .lq = 2, .steps = 25, .lengths = LIST(0, 5), .slots = 20, .page_size = 5,
     .ring = true, .causal = true, .left = AK_SET(18), .rotary = 32},
    {"dominant_keys", .h = 2, .hk = 1, UNEVEN, .values = DOMINANT_KEYS},
    {"outlier_channels", .h = 2, .hk = 1, UNEVEN, .values = OUTLIER_CHANNELS},
    {"tiny_scales", GROUPED, SHORT, .edit = tiny_scales},
    {"huge_scales", GROUPED, SHORT, .edit = huge_scales},
    {"varied_rows", GROUPED, SHORT, .causal = true, .edit = vary_rows},
    {"nan", FOUR, .d = 40, .edit = add_nans},
    {"infinity", FOUR, .d = 40, .edit = add_infinities},
    {"nan_d48", FOUR, .d = 48, .edit = add_nans, .precisions = IN_BF16},
    {"infinity_d48", FOUR, .d = 48, .edit = add_infinities, .precisions = IN_BF16},
    {"only_padding", .lq = 70, .lengths = LIST(0, 5), .key_begin = LIST(70, 6), .slots = 80, .causal = true,
     .edit = spoil_first_sample},
    {"nan_in_unused_tokens", .lq = 3, .lengths = LIST(0, 5), .key_begin = LIST(1, 6), .slots = 8, .heads = LIST(0),
     .edit = spoil_unused_tokens},
    {"ties", .d = 126, .lq = 3, .lengths = LIST(0), .slots = 3, .edit = write_ties, .precisions = IN_FP32},
};
/* clang-format on */

static void add_paths(void (*run)(const test *), decode_case c, const char *name) {
    for (int prefill = 0; prefill < (c.lq ? 1 : 2); prefill++) {
        decode_case path = c;
        if (prefill) path.lq = PREFILL_QUERIES;
        add_test(decode_test(run, path, IN_FP32 | IN_BF16), "decode/%s%s_%s_%s_%s", name,
                 prefill ? "_prefill" : "", format_name(c.cache), scale_kind_name(c.k_scales),
                 scale_kind_name(c.v_scales));
    }
}

static void add_formats(void (*run)(const test *), decode_case c, const char *name) {
    const bool is_finite = c.edit != add_nans && c.edit != add_infinities;
    for (int i = 0; i < LENGTH(formats); i++) {
        c.cache = formats[i];
        c.k_scales = c.v_scales = BY_SLOT;
        add_paths(run, c, name);
        c.k_scales = c.v_scales = BY_HEAD;
        if (is_finite || c.cache != AK_I8) add_paths(run, c, name);
    }
}

/* ---- Known results ---- */

static bool is_close(double got, double want, double tolerance) {
    return isnan(want) ? isnan(got) : fabs(got - want) <= tolerance;
}

static ak_tensor stage_bytes(stage *s, array bytes, ak_dtype dtype) {
    ak_tensor t = stage_input(s, bytes, AK_I8, "srhc", DENSE);
    t.dtype = dtype;
    return t;
}

/* Sample b has one key, which is 0 but for code b, so lse is that. out is its row of V, in which
 * each code comes to each column. */
static void read_every_code(const test *t) {
    const decode_case *c = t->data;
    const int samples = 256, queries = size_or(c->lq, 1), size = c->d;
    const array q = zeros(samples, 1, queries, size), scales = zeros(samples, 1, 1, 1);
    const array k = zeros(samples, 1, 1, size), v = zeros_like(k);
    const ak_dtype dtype = dtype_of(t->precision);
    fill(q, 1);
    fill(scales, 0.5);
    FOR_EACH(k, b, h, r, i) {
        *at(&k, b, h, r, i) = i == b % size ? (int8_t)b : 0;
        *at(&v, b, h, r, i) = (int8_t)(b + i);
    }
    FOR_EACH_BACKEND(on) {
        stage s = new_stage(on);
        const ak_tensor scale =
            c->k_scales == BY_SLOT
                ? stage_input(&s, scales, AK_F32, "srh", DENSE)
                : stage_input(&s, slice(scales, SAMPLES, 0, 1), AK_F32, "h", DENSE);
        const decode_calls calls = {{.size = sizeof calls.args,
                                     .q = stage_input(&s, q, dtype, "srhc", DENSE),
                                     .out = stage_output(&s, q, dtype, "srhc", DENSE),
                                     .lse = stage_output(&s, q, AK_F32, "shr", DENSE),
                                     .k_cache = stage_bytes(&s, k, c->cache),
                                     .v_cache = stage_bytes(&s, v, c->cache),
                                     .scale = AK_SET(1),
                                     .k_scale = scale,
                                     .v_scale = scale},
                                    1};
        if (is_refused(&s, &calls) || !stage_run(&s, decode_steps, &calls)) continue;
        if (on->device == AK_CPU)
            EXPECT(strstr(ak_last_kernel(), queries == 1 ? "cpu_decode" : "cpu_forward") != NULL);
        /* A GPU takes lse to base 2 and back. */
        const double rounding = on->device == AK_CPU ? 0x1p-22 : 0x1p-21;
        const array out = stage_read(&s, calls.args.out, "srhc");
        const array lse = stage_read(&s, calls.args.lse, "shr");
        const array want = zeros_like(out);
        expect_intact(&s);
        FOR_EACH(want, b, h, r, i) {
            const double key = decode(&(char){(char)b}, c->cache) / 2;
            const double value = decode(&(char){(char)(b + i)}, c->cache) / 2;
            *at(&want, b, h, r, i) = isnan(key) ? NAN : value;
            if (i == 0 && !is_close(*at(&lse, b, h, r, 0), key, rounding * fabs(key)))
                fail("key %#x gave %g, not %g", (unsigned)b, *at(&lse, b, h, r, 0), key);
        }
        expect_same_bits("out", out, want);
    }
}

static void two_keys(decode_fixture *t) {
    fill(t->k_format.fixed, 0.25);
    fill(t->v_format.fixed, 0.5);
    fill(t->q, 0);
    fill(slice(t->q, COLUMNS, 0, 1), 2);
    fill(t->old_k, 0);
    *cell(&t->old_k, 0, 0) = 2 * 0.25;
    fill(slice(t->old_v, ROWS, 0, 1), 4 * 0.5);
    fill(slice(t->old_v, ROWS, 1, 2), 8 * 0.5);
}

static void double_v_scale(decode_fixture *t) {
    two_keys(t);
    scale_cache(&t->v_format, t->old_v, t->v, 2);
}

static void expect_both_scales(const decode_fixture *t, decode_results got) {
    const double tolerance = t->precision == FP32 ? 1e-3 : 2e-2;
    FOR_EACH(got.out, b, h, r, i) {
        EXPECT(is_close(*at(&got.out, b, h, r, i), 5.076 * *t->v_format.fixed.data, tolerance));
        EXPECT(is_close(*at(&got.lse, b, h, r, 0), 1.313, 1e-3));
    }
}

static void apply_both_scales(const test *t) {
    decode_case c = *(const decode_case *)t->data;
    c.edit = two_keys;
    decode_fixture fixtures[2] = {new_decode_fixture(&c, t)};
    c.edit = double_v_scale;
    fixtures[1] = new_decode_fixture(&c, t);
    FOR_EACH_BACKEND(on) replay_decode(fixtures, LENGTH(fixtures), on, false, expect_both_scales);
}

static const double constants[] = {0, 3, -1000};

static void constant_tokens(decode_fixture *t) {
    fill(t->k_format.fixed, 0.5);
    fill(t->v_format.fixed, 0.5);
    for (int b = 0; b < LENGTH(constants); b++) {
        fill(slice(t->k, SAMPLES, b, b + 1), constants[b]);
        fill(slice(t->v, SAMPLES, b, b + 1), constants[b]);
    }
}

static void write_constants(const test *t) {
    const decode_fixture made = new_decode_fixture(t->data, t);
    const double least = made.c.v_scales == BY_SLOT ? -INFINITY : -0.5 * largest_code(made.c.cache);
    FOR_EACH_BACKEND(on) {
        const decode_results got = run_decode(&made, on);
        expect_decoded(&made, got);
        FOR_EACH(got.out, b, h, r, i) {
            const double want = fmax(constants[b], least);
            EXPECT(is_close(*at(&got.out, b, h, r, i), want, 1e-6 * fabs(want)));
        }
    }
}

void add_decode_8_bit_tests(void) {
    static const int head_sizes[] = {1, 7, 12, 24, 33, 100, 256}, queries[] = {1, 6, 300};
    char name[48];
    for (int i = 0; i < LENGTH(cases); i++) {
        (void)snprintf(name, sizeof name, "8_bit/%s", cases[i].name);
        add_formats(run_decode_case, cases[i], name);
    }
    for (int i = 0; i < LENGTH(head_sizes); i++) {
        const decode_case c = {"", .d = head_sizes[i], .lengths = LIST(36), .slots = 53};
        (void)snprintf(name, sizeof name, "8_bit/hard9_d%d", c.d);
        add_formats(run_decode_case, c, name);
    }
    for (layout order = DENSE; order < LAYOUTS; order++) {
        decode_case c = {"", GROUPED, SHORT, .d = 40, .page_size = 12, .precisions = IN_BF16};
        c.layout = c.cache_layout = order;
        (void)snprintf(name, sizeof name, "8_bit/layout_%s", layout_name(order));
        add_formats(run_decode_case, c, name);
        c.d = 48; /* whole vectors, which a GPU takes in some layouts */
        (void)snprintf(name, sizeof name, "8_bit/layout_%s_d48", layout_name(order));
        if (order <= BACKWARDS) add_formats(run_decode_case, c, name);
    }
    for (int i = 0; i < LENGTH(formats) * SCALE_KINDS * SCALE_KINDS; i++) {
        decode_case c = {"", GROUPED, SHORT, .d = 32, .precisions = IN_FP16};
        c.cache = formats[i / SCALE_KINDS / SCALE_KINDS];
        c.k_scales = i / SCALE_KINDS % SCALE_KINDS;
        c.v_scales = i % SCALE_KINDS;
        if (c.cache == AK_E4M3 || (c.k_scales && c.v_scales))
            add_paths(run_decode_case, c, "8_bit/scales");
    }
    for (int size = 5; size <= 128; size += 41) {
        (void)snprintf(name, sizeof name, "8_bit/every_code_d%d", size);
        add_formats(
            read_every_code,
            (decode_case){.d = size, .precisions = size % 16 ? IN_FP32 : IN_FP32 | IN_16_BITS},
            name);
    }
    for (int i = 0; i < LENGTH(queries); i++) {
        decode_case c = {"", .h = 1, .lq = queries[i], .ln = NONE, .lengths = LIST(2), .slots = 2};
        c.cache = AK_E4M3;
        c.k_scales = c.v_scales = SCALAR;
        c.scale = (ak_optional_float)AK_SET(1);
        test t = decode_test(apply_both_scales, c, IN_BF16);
        t.alone = true;
        add_test(t, "decode/hard41_queries_%d", c.lq);
        t.precisions = IN_FP32;
        t.devices = ON_CPU;
        add_test(t, "decode/hard41_queries_%d", c.lq);
    }
    /* Each row sees one key, whose scale must not cost its value a bit. */
    const decode_case one_key = {"",
                                 .h = 16,
                                 .hk = 8,
                                 .d = 128,
                                 .lengths = LIST(0, 0, 0, 0),
                                 .slots = 4,
                                 .cache = AK_E4M3,
                                 .k_scales = BY_SLOT,
                                 .v_scales = BY_SLOT};
    add_test(decode_test(run_decode_case, one_key, IN_FP16), "decode/8_bit/one_key_by_slot");
    const decode_case c = {"", .ln = 1, .lengths = LIST(0, 0, 0), .slots = 1,
                           .edit = constant_tokens};
    add_formats(write_constants, c, "hard42");
}
