/* What decoding promises beyond one right result: unused memory, far strides, graphs, threads and
 * the same bits. */
#include <omp.h>

#include "decode/places.h"
#include "suites.h"
#include "support/gpu.h"

static void expect_same_outputs(decode_results got, decode_results want) {
    if (!got.out.data || !want.out.data) return;
    expect_same_bits("out again", got.out, want.out);
    expect_same_bits("lse again", got.lse, want.lse);
}

static decode_fixture with_unused_slots(decode_fixture t, double value) {
    array *const caches[] = {&t.k_cache, &t.v_cache};
    for (int i = 0; i < LENGTH(caches); i++) {
        const array a = *caches[i] = copy_of(*caches[i]);
        FOR_EACH(a, s, h, r, c) if (isnan(*at(&a, s, h, r, c))) * at(&a, s, h, r, c) = value;
    }
    return t;
}

static void ignore_unused_slots(const test *t) {
    const decode_case c = {"", .lengths = LIST(1, 33, 96), .slots = 128};
    const decode_fixture nans = new_decode_fixture(&c, t);
    const decode_fixture infinite = with_unused_slots(nans, INFINITY),
                         zero = with_unused_slots(nans, 0);
    FOR_EACH_BACKEND(on) {
        const decode_results results = run_decode(&zero, on);
        expect_same_outputs(run_decode(&nans, on), results);
        expect_same_outputs(run_decode(&infinite, on), results);
    }
}

/* Entry 4 of the view is the staged page. The others are never used, so they need no memory. */
static void append_far_away(const test *t) {
    const decode_case c = {"", .lengths = LIST(9), .slots = 16};
    const decode_fixture made = new_decode_fixture(&c, t);
    const array entry = zeros(1, 1, 1, 1);
    fill(entry, 4);
    FOR_EACH_BACKEND(on) {
        stage s = new_stage(on);
        const decode_calls near = stage_decode(&s, &made);
        decode_calls far = near;
        far.args.page_table = stage_input(&s, entry, AK_I32, "s", DENSE);
        ak_tensor *const caches[] = {&far.args.k_cache, &far.args.v_cache};
        for (int i = 0; i < LENGTH(caches); i++) {
            caches[i]->shape[0] = 5;
            caches[i]->strides[0] = 1 << 30;
            caches[i]->data = (char *)caches[i]->data - ((int64_t)4 << 31);
        }
        if (stage_run(&s, decode_steps, &far)) expect_decoded(&made, read_decode(&s, &made, &near));
    }
}

static void start_key_with_ones(decode_fixture *t) {
    for (int i = 0; i < 4; i++) *cell(&t->k, 0, i) = i % 2 == 0;
}

static void rotate_at_far_position(const test *t) {
    const double want[] = {-0.570, -0.822, 0.554, 0.832};
    const decode_case c = {"",
                           .lengths = LIST(100001),
                           .slots = 10,
                           .ring = true,
                           .rotary = 4,
                           .interleaved = true,
                           .edit = start_key_with_ones};
    const decode_fixture made = new_decode_fixture(&c, t);
    FOR_EACH_BACKEND(on) {
        const array cache = run_decode(&made, on).k_cache;
        for (int i = 0; i < 4 && cache.data; i++)
            EXPECT(fabs(*cell(&cache, 1, i) - want[i]) < 0.01);
    }
}

/* One graph serves all lengths. */
static void replay_as_lengths_grow(const test *t, bool green) {
    decode_case c = *(const decode_case *)t->data;
    decode_fixture fixtures[3];
    c.pages = 2 * c.slots / c.page_size + 1;
    for (int i = 0; i < LENGTH(fixtures); i++) {
        c.lengths = (list)LIST(i * i * 450, 3 * i);
        fixtures[i] = new_decode_fixture(&c, t);
    }
    FOR_EACH_BACKEND(on) replay_decode(fixtures, LENGTH(fixtures), on, green, expect_decoded);
}

static void replay(const test *t) { replay_as_lengths_grow(t, false); }
static void replay_on_few_sms(const test *t) { replay_as_lengths_grow(t, true); }

/* One graph serves all mixes of decodes, drafts and chunks, sharing pages or not. */
static void replay_other_mixes(const test *t) {
    static const struct {
        list queries, lengths, shared;
    } mixes[] = {
        {LIST(1, 1, 1, 1, 0, 0), LIST(5, 0, 17, 3, 0, 0)},
        {LIST(1, 4, 210, 0, 30, 1), LIST(900, 300, 400, 0, 90, 15)},
        {LIST(1, 1, 8, 1, 1, 2), LIST(700, 650, 641, 900, 9, 640), LIST(0, 640, 640, 320, 0, 640)},
        {LIST(0, 0, 0, 0, 0, 0), LIST(0, 0, 0, 0, 0, 0)},
        {LIST(0, 256, 0, 0, 0, 0), LIST(0, 100, 0, 0, 0, 0)},
    };
    decode_fixture fixtures[LENGTH(mixes)];
    for (int i = 0; i < LENGTH(mixes); i++) {
        decode_case c = *(const decode_case *)t->data;
        c.queries = mixes[i].queries;
        c.lengths = mixes[i].lengths;
        c.shared = mixes[i].shared;
        c.rows_after = 256;
        for (int b = 0; b < c.queries.count; b++) c.rows_after -= c.queries.values[b];
        fixtures[i] = new_decode_fixture(&c, t);
    }
    FOR_EACH_BACKEND(on) replay_decode(fixtures, LENGTH(fixtures), on, false, expect_decoded);
}

static void lengthen_first_sample(decode_fixture *t) { t->lengths.data[0] = 4095; }

/* With the least capacity that holds it, and a length and a number of queries that the host knows.
 */
static decode_fixture alone(const decode_fixture *batch, int sample) {
    decode_fixture t = *batch;
    const int keys = length_of(batch, sample) + new_keys_of(batch, sample);
    t.c.b = 1;
    t.c.host_length = true;
    array *const by_query[] = {&t.q, &t.k, &t.v, &t.tree, &t.out.exact, &t.lse.exact};
    for (int i = 0; i < LENGTH(by_query); i++)
        *by_query[i] = queries_of(batch, *by_query[i], sample);
    t.slopes = sample_of(t.slopes, sample);
    t.lengths = sample_of(t.lengths, sample);
    if (t.q_offsets.data) {
        t.c.max_queries = t.q.shape[ROWS];
        t.q_offsets = listed((list)LIST(0, t.c.max_queries));
    }
    if (t.c.page_size) {
        const int pages = (keys - 1) / t.c.page_size + 1;
        t.page_table = slice(sample_of(t.page_table, sample), ROWS, 0, pages);
    } else {
        t.k_cache = slice(sample_of(t.k_cache, sample), ROWS, 0, keys);
        t.v_cache = slice(sample_of(t.v_cache, sample), ROWS, 0, keys);
    }
    return t;
}

static void decode_alone_and_in_batch(const test *t) {
    decode_case c = *(const decode_case *)t->data;
    c.deterministic = true;
    const decode_fixture batch = new_decode_fixture(&c, t);
    FOR_EACH_BACKEND(on) {
        const decode_results together = run_decode(&batch, on);
        expect_decoded(&batch, together);
        for (int b = 0; b < batch.c.b; b++) {
            const decode_fixture one = alone(&batch, b);
            expect_same_outputs(run_decode(&one, on),
                                (decode_results){queries_of(&batch, together.out, b),
                                                 queries_of(&batch, together.lse, b)});
        }
    }
}

static void vary_cache_layout(const test *t) {
    const decode_case c = {"",
                           .h = 32,
                           .hk = 8,
                           .d = 16,
                           .lengths = LIST(40000),
                           .slots = 40001,
                           .deterministic = true};
    decode_fixture made = new_decode_fixture(&c, t);
    FOR_EACH_BACKEND(on) {
        made.c.cache_layout = DENSE;
        const decode_results results = run_decode(&made, on);
        expect_decoded(&made, results);
        made.c.cache_layout = HEADS_FIRST;
        expect_same_outputs(run_decode(&made, on), results);
    }
}

/* A ring's tokens before position `end`, in a cache of that many slots and one more. */
static array unrolled(array ring, int end) {
    const int slots = ring.shape[ROWS];
    const array line = zeros(1, ring.shape[HEADS], end + 1, ring.shape[COLUMNS]);
    FOR_EACH(line, s, h, r, c) * at(&line, s, h, r, c) = *at(&ring, s, h, r % slots, c);
    return line;
}

static void vary_ring_size(const test *t) {
    const decode_case c = {"",
                           .lengths = LIST(700),
                           .slots = 300,
                           .ring = true,
                           .packed_k = true,
                           .cache_layout = HEADS_FIRST,
                           .left = AK_SET(199),
                           .deterministic = true};
    const decode_fixture small = new_decode_fixture(&c, t);
    decode_fixture large = small;
    large.c.slots = 701;
    large.k_cache = unrolled(small.k_cache, 700);
    large.v_cache = unrolled(small.v_cache, 700);
    FOR_EACH_BACKEND(on) {
        const decode_results results = run_decode(&small, on);
        expect_decoded(&small, results);
        expect_same_outputs(run_decode(&large, on), results);
    }
}

/* The stream is the green context's, and the current context is not. */
static void decode_on_few_sms(const test *t) {
    const decode_fixture made = new_decode_fixture(t->data, t);
    FOR_EACH_BACKEND(on) {
        stage s = new_stage(on);
        s.context.stream = gpu_enter_green_context();
        gpu_attach();
        const decode_calls calls = stage_decode(&s, &made);
        if (stage_run(&s, decode_steps, &calls))
            expect_decoded(&made, read_decode(&s, &made, &calls));
        gpu_free_green_context();
    }
}

static void vary_thread_count(const test *t) {
    const decode_fixture made = new_decode_fixture(t->data, t);
    const int usual = omp_get_max_threads();
    FOR_EACH_BACKEND(on) {
        omp_set_num_threads(1);
        const decode_results results = run_decode(&made, on);
        expect_decoded(&made, results);
        for (int threads = 2; threads <= 17; threads = 2 * threads - 1) {
            omp_set_num_threads(threads);
            expect_same_outputs(run_decode(&made, on), results);
        }
    }
    omp_set_num_threads(usual);
}

/* clang-format off */
static const decode_case batches[] = {
    {"batch", .b = 32, .h = 2, .hk = 1, .d = 16, .lengths = RANDOM_LENGTHS(4095), .slots = 16384,
     .edit = lengthen_first_sample},
    /* So many rows leave few shares, and several whole samples to each. */
    {"few_shares", .b = 40, .h = 32, .hk = 1, .lq = 8, .d = 8, .lengths = RANDOM_LENGTHS(1990),
     .slots = 2000, .page_size = 16, .causal = true},
    {"long", .h = 16, .hk = 1, .d = 128, .lengths = LIST(300, 9000, 0, 385), .slots = 9001, .rotary = 64},
    {"window", .h = 4, .hk = 2, .lq = 3, .lengths = LIST(2500, 40, 1300), .slots = 2503,
     .left = AK_SET(1100), .alibi = true},
    {"chunk", .lq = 40, .lengths = LIST(1500, 0, 200), .slots = 1540, .causal = true},
    {"prefill", .lq = 70, .d = 32, .lengths = LIST(2500, 0, 200), .slots = 2600, .page_size = 100, .causal = true},
};

#define MIX .h = 4, .hk = 1, .queries = LIST(1, 4, 200, 16, 1, 40), .lengths = LIST(2500, 900, 300, 500, 0, 700), \
    .slots = 2560, .page_size = 16, .causal = true
static const decode_case ragged_batches[] = {
    {"ragged_same_bits", MIX, .rotary = 64},
    {"ragged_same_bits_8_bit", MIX, .cache = AK_E4M3, .k_scales = BY_SLOT, .v_scales = BY_HEAD},
    {"tree_same_bits", MIX, .tree = DRAFT_TREE},
    {"chunked_same_bits", MIX, .chunk = 450},
    {"shared_same_bits", MIX, .shared = LIST(0, 896, 288, 496, 0, 688)},
};

#define SERVED .h = 4, .hk = 1, .slots = 1024, .page_size = 16, .pages = 128, .causal = true, .include_new = true
static const decode_case ragged_replays[] = {
    {"append", SERVED, .rotary = 64},
    {"attend", SERVED, .ln = NONE, .max_queries = 256},
    {"deterministic", SERVED, .deterministic = true},
    {"8_bit", SERVED, .writes = TABLE_SLOTS, .cache = AK_I8, .k_scales = BY_SLOT, .v_scales = BY_SLOT},
};

static const decode_case threaded[] = {
    /* So long that a task takes 8, 4, 2 or 1 splits, by the thread count. */
    {"threads", .h = 4, .hk = 2, .d = 16, .lengths = LIST(23000, 600), .slots = 23001},
    {"ragged_threads", .h = 8, .hk = 4, .d = 16, .queries = LIST(1, 300, 5, 0, 2), .lengths = LIST(5000, 90, 900, 0, 3),
     .slots = 5008, .page_size = 16, .causal = true},
};

/* On Hopper the first two are planned in clusters, without a workspace and with one. */
static const decode_case on_few_sms[] = {
    {"one_cluster", .h = 8, .hk = 2, .d = 128, .lengths = LIST(1000), .slots = 1024},
    {"clusters", .h = 8, .hk = 2, .d = 128, .lengths = LIST(4000, 90), .slots = 4096},
    {"many_pieces", .h = 3, .hk = 1, .d = 32, .lengths = LIST(20000), .slots = 20001},
    {"deterministic", .h = 8, .d = 32, .lengths = LIST(5000, 9, 2000), .slots = 5001, .deterministic = true},
    {"ragged", MIX, .shared = LIST(0, 896, 288, 496, 0, 688)},
    {"sliced", .h = 2, .d = 512, .lq = 300, .lengths = LIST(100), .slots = 400, .causal = true},
};

/* A sample has from one fixed split to several. In the full batch, one CTA takes them all. */
#define LONG_CHUNKS .hk = 1, .d = 16, .page_size = 16, .causal = true
static const decode_case chunk_batches[] = {
    {"few", LONG_CHUNKS, .h = 2, .lq = 40, .lengths = LIST(5000, 0, 2100), .slots = 5056},
    {"full", LONG_CHUNKS, .h = 40, .lq = 17, .lengths = LIST(3100, 0, 5, 60, 2040, 9, 9, 300), .slots = 3120},
    {"ragged", LONG_CHUNKS, .h = 2, .queries = LIST(40, 30, 40, 70), .lengths = LIST(16500, 2000, 900, 100),
     .slots = 16544},
};
/* clang-format on */

void add_decode_runtime_tests(void) {
    static const decode_case replays[] = {
        {"step", .h = 4, .hk = 2, .slots = 2048, .page_size = 16, .rotary = 64},
        {"deterministic", .h = 4, .hk = 2, .slots = 2048, .page_size = 16, .deterministic = true},
        {"prefill", .lq = 100, .slots = 2048, .page_size = 16, .rotary = 64, .causal = true},
    };
    const unsigned halves = IN_FP16 | IN_BF16;
    add_test((test){ignore_unused_slots, .precisions = IN_FP32 | halves}, "decode/hard3_unused");
    add_test((test){append_far_away, .precisions = IN_FP16}, "decode/hard5_far_entry");
    add_test((test){rotate_at_far_position, .precisions = halves}, "decode/hard13_rotary");
    for (int i = 0; i < LENGTH(replays); i++)
        add_test((test){replay, &replays[i], ON_GPU, IN_BF16, .alone = true},
                 "decode/hard17_graph_%s", replays[i].name);
    for (int i = 0; i < LENGTH(batches); i++)
        add_test((test){decode_alone_and_in_batch, &batches[i], .precisions = IN_FP32 | IN_BF16},
                 "decode/hard21_%s", batches[i].name);
    for (int i = 0; i < LENGTH(chunk_batches); i++)
        add_test((test){decode_alone_and_in_batch, &chunk_batches[i], ON_GPU, IN_FP32 | IN_BF16},
                 "decode/hard21_chunks_%s", chunk_batches[i].name);
    for (int i = 0; i < LENGTH(on_few_sms); i++)
        add_test((test){decode_on_few_sms, &on_few_sms[i], ON_GPU, IN_BF16, .alone = true},
                 "decode/hard29_green_%s", on_few_sms[i].name);
    add_test((test){replay_on_few_sms, replays, ON_GPU, IN_BF16, .alone = true},
             "decode/hard29_green_graph");
    add_test((test){vary_cache_layout, NULL, ON_CPU, IN_FP32 | IN_BF16}, "decode/same_bits_layout");
    add_test((test){vary_ring_size, NULL, ON_CPU, IN_FP32 | IN_BF16}, "decode/same_bits_ring_size");
    for (int i = 0; i < LENGTH(threaded); i++)
        add_test((test){vary_thread_count, &threaded[i], ON_CPU, IN_FP32 | IN_BF16, .alone = true},
                 "decode/%s", threaded[i].name);
    for (int i = 0; i < LENGTH(ragged_batches); i++)
        add_test((test){decode_alone_and_in_batch, &ragged_batches[i], .precisions = IN_BF16},
                 "decode/%s", ragged_batches[i].name);
    for (int i = 0; i < LENGTH(ragged_replays); i++)
        add_test(
            (test){replay_other_mixes, &ragged_replays[i], .precisions = IN_BF16, .alone = true},
            "decode/ragged_graph_%s", ragged_replays[i].name);
}
