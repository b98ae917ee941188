/* Whether the CPU's tasks divide evenly over a server's threads. Nothing runs: each task's work is
 * counted, and goes to the thread that has the least so far, as the task queue would give it. */
#include "core/sequence.h"
#include "cpu/attention/schedule.h"
#include "cpu/decode/splits.h"
#include "suites.h"
#include "support/runner.h"
#include "support/scratch.h"

/* A mean thread's share over the largest. */
#define LEAST_BALANCE 0.8

enum { MOST_THREADS = 128, HEAD_SIZE = 128, WORKSPACE_BYTES = 1 << 20 };

/* One long sample, which is the last, after `short_count` of `short_length`. */
typedef struct {
    const char *name;
    int heads, kv_heads, length;
    int short_count, short_length;
    bool causal, heads_first;
    bool padded; /* by key_end, with the long sample's queries cut to short_length */
} batch;

typedef struct {
    int threads;
    double of[MOST_THREADS];
} shares;

static void give(shares *s, double work) {
    int least = 0;
    for (int i = 1; i < s->threads; i++)
        if (s->of[i] < s->of[least]) least = i;
    s->of[least] += work;
}

/* Returns the total. */
static double expect_even(const shares *s, const char *pass) {
    double total = 0, largest = 0;
    for (int i = 0; i < s->threads; i++) {
        total += s->of[i];
        largest = fmax(largest, s->of[i]);
    }
    const double balance = total / s->threads / largest;
    if (!(balance >= LEAST_BALANCE))
        fail("%s on %d threads: a balance of %.2f", pass, s->threads, balance);
    return total;
}

/* Each sample's length, or with `running` the offsets. */
static integers lengths_of(const batch *b, bool running) {
    int32_t *list = scratch((b->short_count + 2U) * sizeof *list);
    for (int i = 0; i <= b->short_count; i++)
        list[i + running] =
            (running ? list[i] : 0) + (i < b->short_count ? b->short_length : b->length);
    return (integers){(const char *)list, sizeof *list, false};
}

static attention_problem problem_of(const batch *b, side queries, side keys) {
    const view cache = {.head_stride = 2L * HEAD_SIZE * (b->heads_first ? b->length : 1),
                        .dtype = AK_BF16};
    return (attention_problem){.k = cache,
                               .v = cache,
                               .samples = b->short_count + 1,
                               .heads = b->heads,
                               .kv_heads = b->kv_heads,
                               .group = b->heads / b->kv_heads,
                               .head_size = HEAD_SIZE,
                               .v_head_size = HEAD_SIZE,
                               .queries = queries,
                               .keys = keys,
                               .window_left = NO_WINDOW,
                               .window_right = b->causal ? 0 : NO_WINDOW};
}

static side dense_side(int rows) { return (side){{0}, rows, rows, rows}; }

static ak_call new_call(void) {
    ak_context *context = scratch(sizeof *context);
    context->workspace = scratch(WORKSPACE_BYTES);
    return (ak_call){context};
}

static double pairs_of(const attention_problem *p, const row_block *b) {
    double pairs = 0;
    for (int64_t row = b->first_row; row < b->first_row + b->rows; row++)
        pairs += max_int(length_of(keys_of_rows(&b->s, p->group, row, row + 1)), 0);
    return pairs;
}

static double pairs_in(const batch *b, int length) {
    return (double)b->heads * length *
           (b->padded   ? b->short_length
            : b->causal ? (length + 1) / 2.0
                        : length);
}

static void divide_attention(const test *t) {
    const batch *b = t->data;
    const int rows = b->short_count * b->short_length + b->length;
    const side packed = {lengths_of(b, true), rows, rows, rows};
    attention_problem p = b->padded
                              ? problem_of(b, dense_side(b->short_length), dense_side(b->length))
                              : problem_of(b, packed, packed);
    if (b->padded) p.key_end = lengths_of(b, false);
    for (int threads = 64; threads <= MOST_THREADS; threads *= 2) {
        for (int backward = 0; backward < 2; backward++) {
            ak_call call = new_call();
            schedule plan = ak_reserve_schedule(&p, &call, 8L * HEAD_SIZE, backward ? SLAB : PANEL);
            ak_count_tasks(&p, &plan, threads);
            EXPECT((size_t)plan.tasks <= plan.most_tasks);
            shares s = {threads};
            for (int64_t task = 0; task < plan.tasks; task++) {
                row_block block;
                ak_find_row_block(&p, &plan, task, &block);
                give(&s, pairs_of(&p, &block));
            }
            EXPECT(expect_even(&s, backward ? "backward" : "forward") ==
                   b->short_count * pairs_in(b, b->short_length) + pairs_in(b, b->length));
        }
    }
}

static void expect_even_splits(const batch *b, side queries, double keys) {
    decode_problem d = {problem_of(b, queries, dense_side(b->length)),
                        .lengths = lengths_of(b, false), .chosen_count = -1};
    for (int threads = 64; threads <= MOST_THREADS; threads *= 2) {
        for (int choice = 0; choice < 6; choice++) {
            const int deterministic = choice % 2, lanes = 4 << choice / 2;
            d.attention.deterministic = deterministic;
            ak_call call = new_call();
            split_plan plan = ak_reserve_splits(&d, lanes, &call);
            ak_count_splits(&d, &plan, threads);
            EXPECT((size_t)plan.partials <= plan.most_partials);
            shares s = {threads};
            for (int64_t task = 0; task < plan.tasks; task++) {
                split_task found;
                ak_find_split_task(&d, &plan, task, &found);
                give(&s, (double)found.heads * length_of(found.keys));
            }
            EXPECT(expect_even(&s, deterministic ? "deterministic decode" : "decode") ==
                   b->kv_heads * keys);
        }
    }
}

static void divide_decode(const test *t) {
    const batch *b = t->data;
    expect_even_splits(b, dense_side(1), b->short_count * b->short_length + b->length);
}

/* Decodes and drafts of two among chunks, which are the forward's and get no task. */
static void divide_ragged_step(const test *t) {
    const batch *b = t->data;
    const int samples = b->short_count + 1;
    static const int queries[] = {1, 2, 500};
    int32_t *offsets = scratch((samples + 1U) * sizeof *offsets);
    double keys = 0;
    for (int i = 0; i < samples; i++) {
        const int kind = (b->short_count - i) % LENGTH(queries);
        offsets[i + 1] = offsets[i] + queries[kind];
        keys += kind == 2 ? 0 : i < b->short_count ? b->short_length : b->length;
    }
    side packed = dense_side(offsets[samples]);
    packed.offsets = (integers){(const char *)offsets, sizeof *offsets, false};
    expect_even_splits(b, packed, keys);
}

/* clang-format off */
static const batch attention_batches[] = {
    {"one_head", 1, 1, 32768, .causal = true},
    {"one_head_full", 1, 1, 16384},
    {"one_sequence", 32, 8, 4096, .causal = true},
    {"one_sequence_odd", 12, 12, 5000},
    {"skewed", 8, 8, 8192, 1000, 64, .causal = true},
    {"skewed_padding", 32, 8, 65536, 63, 512, .padded = true},
};

static const batch decode_batches[] = {
    {"two_heads", 14, 2, 32768, .heads_first = true},
    {"two_heads_odd", 14, 2, 50000},
    {"two_heads_short", 14, 2, 16384},
    {"eight_heads_odd", 32, 8, 9000, .heads_first = true},
    {"uniform", 32, 8, 6000, 4, 6000},
    {"uniform_many", 32, 8, 2000, 149, 2000},
    {"skewed", 32, 8, 65536, 63, 300},
    {"skewed_heads_first", 32, 8, 65536, 255, 500, .heads_first = true},
};
/* clang-format on */

void add_balance_tests(void) {
    for (int i = 0; i < LENGTH(attention_batches); i++)
        add_test((test){divide_attention, &attention_batches[i], ON_CPU, IN_FP32},
                 "balance/attention_%s", attention_batches[i].name);
    for (int i = 0; i < LENGTH(decode_batches); i++)
        add_test((test){divide_decode, &decode_batches[i], ON_CPU, IN_FP32}, "balance/decode_%s",
                 decode_batches[i].name);
    for (int i = 0; i < LENGTH(decode_batches); i++)
        add_test((test){divide_ragged_step, &decode_batches[i], ON_CPU, IN_FP32},
                 "balance/ragged_%s", decode_batches[i].name);
}
