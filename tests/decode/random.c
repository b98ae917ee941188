/* Random caches, lengths and options. */
#include "support/random.h"
#include "decode/fixture.h"
#include "suites.h"
#include "support/fuzz.h"

static void draw_cache(decode_case *c, precision p, bool served) {
    const int tokens = (int)fmax(c->lq, c->ln) * c->steps;
    c->slots = tokens + random_length(0, 6000 / (c->b * c->h + 3));
    if (served && one_in(4)) c->slots += 500; /* for a shared prefix */
    if (served ? !one_in(4) : one_in(3)) {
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

/* A step that is to be `served` has more queries and keys, and more often pages. */
static decode_case draw_case(precision p, int steps, bool served) {
    decode_case c = {.b = random_length(1, 9), .steps = steps};
    c.hk = random_length(1, 4);
    c.h = c.hk * random_length(1, 17 / c.hk);
    c.lq = one_in(served ? 8 : 2) ? 1 : random_length(1, one_in(served ? 2 : 3) ? 140 / steps : 9);
    c.ln = steps > 1 || !one_in(4) ? c.lq : one_in(2) ? NONE : random_length(1, 40);
    c.d = random_head_size(AK_MAX_HEAD_SIZE);
    c.dv = one_in(5) ? random_head_size(AK_MAX_HEAD_SIZE) : c.d;
    c.causal = steps > 1 || one_in(2);
    c.left = random_window(700);
    c.right = random_window(9);
    draw_cache(&c, p, served);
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
    if (one_in(3)) return c;
    /* A GPU takes only whole, aligned vectors. */
    c.d = (c.d + 15) / 16 * 16;
    c.dv = (c.dv + 15) / 16 * 16;
    c.cache_layout = (layout)between(DENSE, PADDED);
    return c;
}

/* ---- A server's steps ---- */

static int draw_queries(int most) { return one_in(6) ? 0 : one_in(2) ? 1 : random_length(1, most); }

/* The case's own lq and ln become bounds, so that its cache and tables still fit. */
static void make_ragged(decode_case *c) {
    const bool own_keys = c->ln != NONE && c->source != BY_TOKEN && one_in(4);
    const int most = c->ln == NONE || own_keys ? c->lq : (int)fmin(c->lq, c->ln);
    for (int b = 0; b < c->b; b++) {
        c->queries.values[c->queries.count++] = one_in(4) ? most : draw_queries(most);
        if (own_keys) c->new_keys.values[c->new_keys.count++] = draw_queries(c->ln);
    }
    c->rows_before = one_in(4) ? between(1, 9) : 0;
    c->rows_after = one_in(2) ? 1 : random_length(1, 70);
    c->max_queries = one_in(2) ? most + one_in(4) * between(0, 99) : 0;
}

/* Only whole pages of old keys are shared, so that no two new tokens meet. */
static void share_pages(decode_case *c) {
    for (int b = 0; b < c->b; b++) {
        const int other = one_in(2) ? 0 : between(0, (int)fmax(b - 1, 0));
        const bool is_served = !c->queries.count || c->queries.values[other];
        const int most = (int)fmin(c->lengths.values[b], c->lengths.values[other]);
        c->shared_with.values[c->shared_with.count++] = other;
        c->shared.values[c->shared.count++] =
            b && is_served && most > 0 ? (one_in(2) ? most : between(0, most)) : 0;
    }
}

static void add_tree(decode_case *c) {
    c->tree = one_in(3) ? RANDOM_BITS : DRAFT_TREE;
    c->left = c->right = (ak_optional_int){0};
    c->alibi = false;
    if (c->source != BY_TOKEN) {
        c->rotary = c->rotary_start.count = 0;
        c->source = FROM_BASE;
    }
}

static decode_case draw_served(precision p) {
    decode_case c = draw_case(p, 1, true);
    if (!one_in(5)) make_ragged(&c);
    if (!c.ring && one_in(4))
        add_tree(&c);
    else if (one_in(4))
        c.chunk = random_length(1, c.slots);
    if (c.ln != NONE && one_in(3)) c.writes = c.ring || one_in(2) ? TABLE_SLOTS : STRAY_SLOTS;
    c.include_new = !c.host_length && one_in(2);
    for (int b = 0; b < c.b && c.include_new; b++)
        if (one_in(8)) c.lengths.values[b] = PADDING;
    if (c.page_size && !c.ring && one_in(2)) share_pages(&c);
    c.free_sms = one_in(8) ? random_length(1, 200) : 0;
    if (one_in(4)) c = in_8_bits(c);
    c.earlier = one_in(2) ? OTHER_SCALE : NO_LAYER;
    return c;
}

/* ---- Latent and sparse attention ---- */

/* Half have DeepSeek's rows. Huge scores need exact products, which qv's term would spoil. */
static decode_case with_qv(decode_case c) {
    c.latent = true;
    if (c.values == HUGE_SCORES) c.values = NOISE;
    c.joined = !c.packed_k && one_in(2);
    if (one_in(2)) return c;
    c.d = 64;
    c.dv = 512;
    c.rotary = (int)fmin(c.rotary, c.d);
    c.packed_k = false;
    c.joined = !one_in(4);
    c.hk = 1;
    return c;
}

/* Wide rows make the reference slow, so the cache and the scores are kept small. */
static decode_case draw_latent(precision p) {
    for (;;) {
        const decode_case c = one_in(2) ? draw_served(p) : draw_case(p, 1, false);
        const int slots = c.b * c.slots;
        if (slots * c.hk <= 700 && slots * c.h * (c.lq + 8) <= 60000) return with_qv(c);
    }
}

static decode_case draw_sparse(precision p) {
    decode_case c = {.b = random_length(1, 4), .lq = random_length(1, 4), .ln = NONE};
    c.hk = one_in(2) ? 1 : between(2, 3);
    c.h = c.hk * random_length(1, 70 / (c.hk * c.lq));
    c.d = random_head_size(AK_MAX_HEAD_SIZE);
    c.dv = one_in(5) ? random_head_size(AK_MAX_HEAD_SIZE) : c.d;
    c.page_size = one_in(2) ? 1 << between(0, 6) : random_length(1, 100);
    c.slots = c.page_size * (1 + random_length(0, 300) / c.page_size);
    c.top_k = random_length(1, 4000 / (c.b * c.lq * c.h + 3));
    const bool counts = one_in(2);
    for (int b = 0; b < c.b; b++) {
        c.lengths.values[c.lengths.count++] = between(0, c.slots);
        if (counts) c.counted.values[c.counted.count++] = between(0, c.top_k);
    }
    c.host_length = c.b == 1 && one_in(2);
    c.packed_k = c.d * element_bytes(dtype_of(p)) % 16 == 0 && one_in(8);
    c.sinks = one_in(4);
    c.softcap = one_in(6) ? (float)random_length(1, 50) : 0;
    c.deterministic = one_in(4);
    c.wide = one_in(2);
    c.layout = random_layout();
    c.cache_layout = random_layout();
    c.values = random_value_kind(c.d);
    if (one_in(3)) c = in_8_bits(c);
    return one_in(3) ? c : with_qv(c);
}

/* ---- The tests ---- */

static decode_case draw_steps(precision p) {
    return draw_case(p, one_in(8) ? between(2, 5) : 1, false);
}

static void check_case(decode_case c, const test *t) {
    const decode_fixture made = new_decode_fixture(&c, t);
    FOR_EACH_BACKEND(on) expect_decoded(&made, run_decode(&made, on));
}

static void fuzz_case(decode_case c, const test *t) {
    const decode_fixture made = new_decode_fixture(&c, t);
    const unsigned cache = c.ln == NONE ? TIED : TIED | WRITTEN;
    const unsigned k_scale = c.k_scales == BY_SLOT ? cache & WRITTEN : 0;
    const unsigned v_scale = c.v_scales == BY_SLOT ? cache & WRITTEN : 0;
    /* Nothing of a padded sample is read. */
    const unsigned by_sample = c.queries.count || c.include_new ? 0 : BOUNDED;
    FOR_EACH_BACKEND(on) {
        stage s = new_stage(on);
        decode_calls calls = stage_decode(&s, &made);
        if (is_refused(&s, &calls)) continue;
        const target all[] = {TARGET(calls.args, q, TIED),
                              TARGET(calls.args, k, TIED),
                              TARGET(calls.args, v, TIED),
                              ATTENTION_OUTPUTS(calls.args),
                              TARGET(calls.args, k_cache, cache),
                              TARGET(calls.args, v_cache, cache),
                              TARGET(calls.args, page_table, 0),
                              TARGET(calls.args, lengths, by_sample),
                              TARGET(calls.args, key_begin, by_sample),
                              TARGET(calls.args, rotary_cos, TIED),
                              TARGET(calls.args, rotary_sin, TIED),
                              TARGET(calls.args, rotary_start, by_sample),
                              TARGET(calls.args, alibi_slopes, 0),
                              TARGET(calls.args, sinks, TIED),
                              TARGET(calls.args, heads, BOUNDED),
                              TARGET(calls.args, k_scale, k_scale),
                              TARGET(calls.args, v_scale, v_scale),
                              TARGET(calls.args, q_offsets, OFFSETS),
                              TARGET(calls.args, k_offsets, OFFSETS),
                              TARGET(calls.args, slots, TIED),
                              TARGET(calls.args, tree_mask, TIED),
                              TARGET(calls.args, qv, TIED),
                              TARGET(calls.args, key_slots, 0)};
        fuzz_arguments(&s, decode_steps, &calls, all, LENGTH(all));
    }
}

static void run_valid(const test *t) { check_case(draw_steps(t->precision), t); }
static void run_fuzzed(const test *t) { fuzz_case(draw_case(t->precision, 1, false), t); }
static void run_valid_8_bit(const test *t) { check_case(in_8_bits(draw_steps(t->precision)), t); }
static void run_fuzzed_8_bit(const test *t) {
    fuzz_case(in_8_bits(draw_case(t->precision, 1, false)), t);
}
static void run_valid_served(const test *t) { check_case(draw_served(t->precision), t); }
static void run_fuzzed_served(const test *t) { fuzz_case(draw_served(t->precision), t); }
static void run_valid_latent(const test *t) { check_case(draw_latent(t->precision), t); }
static void run_fuzzed_latent(const test *t) { fuzz_case(draw_latent(t->precision), t); }
static void run_valid_sparse(const test *t) { check_case(draw_sparse(t->precision), t); }
static void run_fuzzed_sparse(const test *t) { fuzz_case(draw_sparse(t->precision), t); }

void add_decode_random_tests(void) {
    const unsigned precisions = IN_FP32 | IN_FP16 | IN_BF16;
    add_random_tests("decode", run_valid, run_fuzzed, precisions);
    add_random_tests("decode/8_bit", run_valid_8_bit, run_fuzzed_8_bit, precisions);
    add_random_tests("decode/serving", run_valid_served, run_fuzzed_served, precisions);
    add_random_tests("decode/latent", run_valid_latent, run_fuzzed_latent, precisions);
    add_random_tests("decode/sparse", run_valid_sparse, run_fuzzed_sparse, precisions);
}
