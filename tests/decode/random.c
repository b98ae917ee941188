/* Random caches, lengths and options. */
#include "support/random.h"
#include "decode/fixture.h"
#include "suites.h"
#include "support/fuzz.h"

static void draw_cache(decode_case *c, precision p) {
    const int tokens = (int)fmax(c->lq, c->ln) * c->steps;
    c->slots = tokens + random_length(0, 6000 / (c->b * c->h + 3));
    if (one_in(3)) {
        c->page_size = one_in(2) ? 1 << between(0, 8) : random_length(1, 300);
        c->slots = (c->slots + c->page_size - 1) / c->page_size * c->page_size;
    }
    c->indexed = !c->page_size && one_in(4);
    c->packed_k = c->d * element_bytes(dtype_of(p)) % 16 == 0 && one_in(5);
    c->cache_layout = c->packed_k && one_in(2) ? HEADS_FIRST : random_layout();

    /* On a ring, new keys must not replace one that a query sees. */
    c->ring = one_in(5);
    if (c->ring && tokens > 1) c->left = (ak_optional_int)AK_SET(between(0, c->slots - tokens));
    if (c->ring && tokens == 1) c->left = (ak_optional_int){0};
    const int longest = c->ring ? 3 * c->slots : c->slots - tokens;
    const bool padded = one_in(4);
    for (int b = 0; b < c->b; b++) {
        const int length =
            one_in(2) ? random_length(0, longest) : longest - random_length(0, longest);
        c->lengths.values[c->lengths.count++] = length;
        if (padded) c->key_begin.values[c->key_begin.count++] = between(0, length);
    }
    c->host_length = c->b == 1 && c->steps == 1 && one_in(2);
}

static void draw_rotary(decode_case *c) {
    if (c->ln == NONE || c->d < 2 || one_in(2)) return;
    c->rotary = 2 * (one_in(2) ? c->d / 2 : between(1, c->d / 2));
    c->interleaved = one_in(2);
    if (!c->ring && one_in(3)) c->source = BY_POSITION;
    if (c->steps > 1) return;
    if (one_in(5)) c->source = BY_TOKEN;
    c->same_queries = one_in(5);
    if (c->source == FROM_BASE && one_in(4))
        for (int b = 0; b < c->b; b++)
            c->rotary_start.values[c->rotary_start.count++] = random_length(0, 1000000);
}

static decode_case draw_case(precision p, int steps) {
    decode_case c = {.b = random_length(1, 9), .steps = steps};
    c.hk = random_length(1, 4);
    c.h = c.hk * random_length(1, 17 / c.hk);
    c.lq = one_in(2) ? 1 : random_length(1, one_in(3) ? 140 / steps : 9);
    c.ln = steps > 1 || !one_in(4) ? c.lq : one_in(2) ? NONE : random_length(1, 40);
    c.d = random_head_size();
    c.dv = one_in(5) ? random_head_size() : c.d;
    c.causal = steps > 1 || one_in(2);
    c.left = random_window(700);
    c.right = random_window(9);
    draw_cache(&c, p);
    draw_rotary(&c);
    c.alibi = one_in(8);
    c.sinks = one_in(6);
    c.softcap = one_in(8) ? (float)random_length(1, 50) : 0;
    for (int count = one_in(8) ? between(1, 5) : 0; c.heads.count < count;)
        c.heads.values[c.heads.count++] = between(0, c.h - 1);
    c.deterministic = one_in(4);
    c.wide = one_in(2);
    c.layout = random_layout();
    if (!c.rotary && !c.alibi) c.values = random_value_kind(c.d);
    return c;
}

static decode_case in_8_bits(decode_case c) {
    c.cache = one_in(2) ? AK_E4M3 : AK_I8;
    c.packed_k = false;
    const int first = c.cache == AK_I8 ? SCALAR : NO_SCALE;
    /* With one slot, the fuzzer could turn a fixed scale into one that is rightly written. */
    c.k_scales = one_in(3) || c.slots == 1 ? BY_SLOT : between(first, BY_SLOT);
    c.v_scales = one_in(2) || c.slots == 1 ? c.k_scales : (scale_kind)between(first, BY_SLOT);
    if (c.values == HUGE_SCORES) c.values = NOISE; /* they need exact products */
    return c;
}

static decode_case draw_steps(precision p) { return draw_case(p, one_in(8) ? between(2, 5) : 1); }

static void check_case(decode_case c, const test *t) {
    const decode_fixture made = new_decode_fixture(&c, t);
    FOR_EACH_BACKEND(on) expect_decoded(&made, run_decode(&made, on));
}

static void fuzz_case(decode_case c, const test *t) {
    const decode_fixture made = new_decode_fixture(&c, t);
    const unsigned cache = c.ln == NONE ? TIED : TIED | WRITTEN;
    const unsigned k_scale = c.k_scales == BY_SLOT ? cache & WRITTEN : 0;
    const unsigned v_scale = c.v_scales == BY_SLOT ? cache & WRITTEN : 0;
    FOR_EACH_BACKEND(on) {
        stage s = new_stage(on);
        decode_calls calls = stage_decode(&s, &made);
        const target all[] = {TARGET(calls.args, q, TIED),
                              TARGET(calls.args, k, TIED),
                              TARGET(calls.args, v, TIED),
                              ATTENTION_OUTPUTS(calls.args),
                              TARGET(calls.args, k_cache, cache),
                              TARGET(calls.args, v_cache, cache),
                              TARGET(calls.args, page_table, 0),
                              TARGET(calls.args, lengths, BOUNDED),
                              TARGET(calls.args, key_begin, BOUNDED),
                              TARGET(calls.args, rotary_cos, TIED),
                              TARGET(calls.args, rotary_sin, TIED),
                              TARGET(calls.args, rotary_start, BOUNDED),
                              TARGET(calls.args, alibi_slopes, 0),
                              TARGET(calls.args, sinks, TIED),
                              TARGET(calls.args, heads, BOUNDED),
                              TARGET(calls.args, k_scale, k_scale),
                              TARGET(calls.args, v_scale, v_scale)};
        /* Only 8-bit caches have the last two, and the count decides what a seed draws. */
        fuzz_arguments(&s, decode_steps, &calls, all, LENGTH(all) - (c.cache ? 0 : 2));
    }
}

static void run_valid(const test *t) { check_case(draw_steps(t->precision), t); }
static void run_fuzzed(const test *t) { fuzz_case(draw_case(t->precision, 1), t); }
static void run_valid_8_bit(const test *t) { check_case(in_8_bits(draw_steps(t->precision)), t); }
static void run_fuzzed_8_bit(const test *t) { fuzz_case(in_8_bits(draw_case(t->precision, 1)), t); }

void add_decode_random_tests(void) {
    const unsigned precisions = IN_FP32 | IN_FP16 | IN_BF16;
    add_random_tests("decode", run_valid, run_fuzzed, precisions);
    add_random_tests_on(ON_CPU, "decode/8_bit", run_valid_8_bit, run_fuzzed_8_bit, precisions);
}
