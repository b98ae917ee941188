/* What each card would be asked to launch. These need no GPU. */
#include <stdio.h>

#include "cuda/attention/table.h"
#include "cuda/runtime/tensor_map.h"
#include "gpus/dry_run_args.h"
#include "gpus/fake_device.h"
#include "suites.h"
#include "support/runner.h"

static bool ran(const char *part) { return strstr(ak_last_kernel(), part); }

/* Those up to DETERMINISTIC leave the scores plain. */
typedef enum {
    CAUSAL,
    SLIDING,
    PACKED,
    SINKS,
    DETERMINISTIC,
    MASK,
    PREPARED_MASK,
    BIAS,
    BIAS_BY_DISTANCE,
    ALIBI,
    SOFTCAP,
    DROPOUT,
    OPTIONS
} option;

static ak_attention_args problem(precision p, int64_t queries, int64_t keys, int64_t size,
                                 option o) {
    enum { B = 3, H = 8, HK = 2 };
    const ak_dtype dtype = dtype_of(p);
    ak_attention_args a = {
        .size = sizeof a,
        .q = o == PACKED ? TENSOR(dtype, B * queries, H, size) : TENSOR(dtype, B, queries, H, size),
        .k = o == PACKED ? TENSOR(dtype, B * keys, HK, size) : TENSOR(dtype, B, keys, HK, size),
        .lse = o == PACKED ? TENSOR(AK_F32, H, B * queries) : TENSOR(AK_F32, B, H, queries),
        .causal = o == CAUSAL,
        .window_left = {o == SLIDING ? 200 : 0, o == SLIDING},
        .softcap = o == SOFTCAP ? 9 : 0,
        .dropout = o == DROPOUT ? 0.5F : 0,
        .allow_tf32 = p == TF32,
        .bias_by_distance = o == BIAS_BY_DISTANCE};
    a.v = like(a.k);
    a.out = like(a.q);
    if (o == PACKED) a.q_offsets = a.k_offsets = TENSOR(AK_I32, B + 1);
    if (o == SINKS) a.sinks = TENSOR(AK_F32, H);
    if (o == MASK) a.mask = TENSOR(AK_BOOL, queries, keys);
    if (o == PREPARED_MASK) a.prepared_mask = imagine_prepared(queries, keys);
    if (o == BIAS) a.bias = TENSOR(dtype, H, queries, keys);
    if (o == BIAS_BY_DISTANCE) a.bias = TENSOR(dtype, H, queries + keys - 1);
    if (o == ALIBI) a.alibi_slopes = TENSOR(AK_F32, H);
    if (o == DROPOUT) a.dropout_seed = TENSOR(AK_I64, 1);
    return a;
}

/* fake_device.c refuses a launch that the card cannot take. */
static bool launched(ak_status status, const char *family_part) {
    static int before;
    const bool any = dry_run_launches() > before;
    before = dry_run_launches();
    if (status != AK_OK)
        fail("%s", ak_last_error());
    else if (!any || !ran(family_part))
        fail("wanted %s, but got %s", family_part, any ? ak_last_kernel() : "no launch");
    return !has_failed();
}

typedef struct {
    int card;
    const char *forced;
} setting;

static const char *family_for(const setting *s, precision p, int size, option o, bool forward) {
    const bool half = p == FP16 || p == BF16;
    if (strcmp(s->forced, "sm100") == 0 && forward && half && size <= 128 && o <= DETERMINISTIC)
        return "sm100_";
    if (s->card != H100 || *s->forced || p == FP32) return "sm80_";
    if (half && (o == MASK || o == PREPARED_MASK))
        return size <= (forward ? 256 : 128) ? "sm90_masked_" : "sm80_";
    return half ? "sm90_" : ""; /* either family may be the quicker */
}

static void plan_attention(const test *t) {
    const setting *s = t->data;
    /* The first is long enough that only the general-purpose kernels suit it. */
    const int lengths[][2] = {{3000, 3000}, {40, 40}, {1, 5000}};
    dry_run_on(&cards[s->card]);
    force(s->forced);
    for (int i = 0; i < LENGTH(lengths) && !has_failed(); i++)
        for (int size = 1; size <= AK_MAX_HEAD_SIZE && !has_failed(); size++)
            for (option o = 0; o < OPTIONS && !has_failed(); o++) {
                const ak_attention_args a =
                    problem(t->precision, lengths[i][0], lengths[i][1], size, o);
                if (!launched(ak_attention(&a, &context),
                              i ? "" : family_for(s, t->precision, size, o, true)) ||
                    !launched(backward(&a, o == DETERMINISTIC),
                              i ? "" : family_for(s, t->precision, size, o, false)))
                    fail("at length %d, head size %d and option %d", lengths[i][0], size, o);
            }
    dry_run_on(NULL);
}

static void plan_decoding(const test *t) {
    enum { B = 3, H = 8, HK = 2, PAGE = 256, PAGES = 16 };
    const setting *s = t->data;
    const ak_dtype dtype = dtype_of(t->precision);
    dry_run_on(&cards[s->card]);
    force(s->forced);
    for (int size = 1; size <= AK_MAX_HEAD_SIZE && !has_failed(); size++)
        for (int options = 0; options < 16; options++) {
            const int64_t queries = options & 1 ? 200 : 1;
            const bool paged = options & 2;
            ak_decode_args a = {.size = sizeof a,
                                .q = TENSOR(dtype, B, queries, H, size),
                                .k = TENSOR(dtype, B, queries, HK, size),
                                .k_cache = TENSOR(dtype, paged ? B * PAGES : B, PAGE, HK, size),
                                .lengths = TENSOR(AK_I32, B),
                                .deterministic = options & 8};
            a.v = like(a.k);
            a.v_cache = like(a.k_cache);
            a.out = like(a.q);
            if (paged) a.page_table = TENSOR(AK_I32, B, PAGES);
            if (options & 4) a.alibi_slopes = TENSOR(AK_F32, H);
            if (!launched(ak_decode(&a, &context), "")) fail("at head size %d", size);
            EXPECT(!paged || !ran("sm100"));
        }
    dry_run_on(NULL);
}

/* Ragged steps over pages of 1 and 16, with each kind of cache that the dtype allows. */
static void plan_serving(const test *t) {
    enum { B = 3, H = 8, HK = 2, PAGES = 512 };
    const setting *s = t->data;
    const ak_dtype dtype = dtype_of(t->precision), stored[] = {dtype, AK_E4M3, AK_I8};
    dry_run_on(&cards[s->card]);
    force(s->forced);
    for (int size = 16; size <= AK_MAX_HEAD_SIZE && !has_failed(); size += 16)
        for (int options = 0; options < 16 * (dtype == AK_F32 ? 1 : LENGTH(stored)); options++) {
            const int64_t tokens = options & 1 ? 400 : B, page = options & 2 ? 16 : 1;
            ak_decode_args a = {.size = sizeof a,
                                .q = TENSOR(dtype, tokens, H, size),
                                .k = TENSOR(dtype, tokens, HK, size),
                                .k_cache = TENSOR(stored[options / 16], B * PAGES, page, HK, size),
                                .q_offsets = TENSOR(AK_I32, B + 1),
                                .lengths = TENSOR(AK_I32, B),
                                .page_table = TENSOR(AK_I32, B, PAGES),
                                .deterministic = options & 8};
            a.v = like(a.k);
            a.v_cache = like(a.k_cache);
            a.out = like(a.q);
            if (options & 4) a.alibi_slopes = TENSOR(AK_F32, H);
            if (options >= 16) a.k_scale = a.v_scale = TENSOR(AK_F32, HK);
            if (!launched(ak_decode(&a, &context), ""))
                fail("at head size %d, with options %d", size, options);
        }
    dry_run_on(NULL);
}

static void plan_windows(const test *t) {
    const setting *s = t->data;
    dry_run_on(&cards[s->card]);
    force(s->forced);
    for (int size = 1; size <= AK_MAX_WINDOW_HEAD_SIZE && !has_failed(); size++)
        for (int width = 3; width < 64; width += 14) {
            const ak_attention_args like_it = problem(t->precision, 4096, 4096, size, CAUSAL);
            const ak_window_attention_args a = {.size = sizeof a,
                                                .q = like_it.q,
                                                .k = like_it.k,
                                                .v = like_it.v,
                                                .out = like_it.out,
                                                .lse = like_it.lse,
                                                .grid = {64, 64},
                                                .window = {width, width}};
            if (!launched(ak_window_attention(&a, &context), "window") ||
                !launched(window_backward(&a), "window"))
                fail("at head size %d and window %d", size, width);
        }
    dry_run_on(NULL);
}

static void plan_jagged(const test *t) {
    enum { B = 3, LONGEST = 5000 };
    const setting *s = t->data;
    const ak_dtype dtype = dtype_of(t->precision);
    const ak_tensor offsets = TENSOR(AK_I64, B + 1);
    dry_run_on(&cards[s->card]);
    force(s->forced);
    for (int64_t width = 1; width < 2000 && !has_failed(); width += width / 2 + 1) {
        const ak_jagged rows = {TENSOR(dtype, LONGEST, width), offsets},
                        out = {like(rows.values), offsets};
        const ak_jagged columns = {rows.values, offsets, .transposed = true},
                        dense = {TENSOR(dtype, B, width, width)};
        const ak_jagged_product_args products[] = {{sizeof *products, out, rows, dense},
                                                   {sizeof *products, dense, columns, rows}};
        const ak_jagged_softmax_args softmaxes[] = {
            {sizeof *softmaxes, columns, out.values},
            {sizeof *softmaxes, columns, out.values, like(rows.values)}};
        const ak_jagged_map_args map = {sizeof map, AK_ADD, out, rows, rows};
        for (int i = 0; i < 2; i++) {
            EXPECT(launched(ak_jagged_product(&products[i], &context), "product"));
            EXPECT(launched(ak_jagged_softmax(&softmaxes[i], &context), "softmax"));
        }
        EXPECT(launched(ak_jagged_map(&map, &context), "map"));
    }
    dry_run_on(NULL);
}

static ak_decode_args step(int64_t samples, int64_t heads, int64_t kv_heads, int64_t slots) {
    ak_decode_args a = {.size = sizeof a,
                        .q = TENSOR(AK_BF16, samples, 1, heads, 128),
                        .k_cache = TENSOR(AK_BF16, samples, slots, kv_heads, 128),
                        .lengths = TENSOR(AK_I32, samples)};
    a.v_cache = like(a.k_cache);
    a.out = like(a.q);
    return a;
}

/* A full GPU, no more CTAs than it holds at once, and a workspace that is small beside the cache.
 */
static void plan_deterministic_steps(const test *t) {
    (void)t;
    static const struct {
        int samples, heads, kv_heads, slots;
        int ctas, kilobytes;
    } steps[] = {
        {1024, 16, 1, 256, 264, 0},      {1 << 20, 16, 1, 32, 264, 0},
        {1, 16, 1, 1 << 20, 132, 1138},  {1, 32, 8, 1024, 24, 51},
        {1, 32, 8, 65536, 128, 276},     {1, 32, 32, 16384, 128, 69},
        {16, 32, 8, 4096, 264, 3000},    {200, 32, 8, 32768, 264, 17960},
        {1024, 16, 1, 1024, 264, 13497},
    };
    dry_run_on(&cards[H100]);
    force("");
    for (int i = 0; i < LENGTH(steps); i++) {
        ak_decode_args a =
            step(steps[i].samples, steps[i].heads, steps[i].kv_heads, steps[i].slots);
        size_t bytes;
        a.deterministic = true;
        EXPECT(ak_decode_workspace(&a, &context, &bytes) == AK_OK);
        if (!launched(ak_decode(&a, &context), "decode_deterministic") ||
            last_dry_run_launch().ctas != steps[i].ctas || (int)(bytes >> 10) != steps[i].kilobytes)
            fail("step %d has %d CTAs and %zu KB", i, (int)last_dry_run_launch().ctas, bytes >> 10);
    }
    dry_run_on(NULL);
}

static void plan_without_clusters(const test *t) {
    (void)t;
    static const struct {
        int slots, usual_ctas, ctas;
    } steps[] = {{1024, 64, 8}, {4096, 128, 128}}; /* only the second has a workspace to meet in */
    force("");
    for (int i = 0; i < LENGTH(steps); i++) {
        const ak_decode_args a = step(1, 32, 8, steps[i].slots);
        dry_run_on(&cards[H100]);
        EXPECT(launched(ak_decode(&a, &context), "decode"));
        EXPECT(last_dry_run_launch().cluster == 8 &&
               last_dry_run_launch().ctas == steps[i].usual_ctas);
        limit_clusters(2);
        EXPECT(launched(ak_decode(&a, &context), "decode"));
        EXPECT(last_dry_run_launch().cluster == 1 && last_dry_run_launch().ctas == steps[i].ctas);
    }
    dry_run_on(NULL);
}

static ak_tensor resized(ak_tensor t, int axis, int64_t size) {
    t.shape[axis] = size;
    return like(t);
}

/* The other samples of a packed batch have 20 rows. */
static void plan_batch(ak_attention_args a, int64_t samples) {
    const bool packed = a.q_offsets.data;
    const int64_t others = 20 * (samples - 1);
    a.q = resized(a.q, 0, packed ? a.q.shape[0] + others : samples);
    a.k = resized(a.k, 0, packed ? a.k.shape[0] + others : samples);
    a.lse = packed ? resized(a.lse, 1, a.q.shape[0]) : resized(a.lse, 0, samples);
    a.v = like(a.k);
    a.out = like(a.q);
    if (packed) a.q_offsets = a.k_offsets = TENSOR(AK_I32, samples + 1);
    a.deterministic = true;
    EXPECT(launched(ak_attention(&a, &context), ""));
    EXPECT(launched(backward(&a, false), "") && !ran("fused"));
}

static void plan_any_batch(const test *t) {
    static const int lengths[][2] = {{1, 5000},  {24, 5000}, {13, 13},
                                     {200, 200}, {700, 700}, {100, 9000}};
    dry_run_on(&cards[((const setting *)t->data)->card]);
    force("");
    for (int i = 0; i < LENGTH(lengths); i++)
        for (int size = 32; size <= AK_MAX_HEAD_SIZE; size *= 2)
            for (option o = 0; o < OPTIONS && !has_failed(); o++) {
                const ak_attention_args a =
                    problem(t->precision, lengths[i][0], lengths[i][1], size, o);
                uint64_t alone = 0;
                for (int samples = 1; samples < 1000; samples *= 6) {
                    take_arithmetic();
                    plan_batch(a, samples);
                    const uint64_t arithmetic = take_arithmetic();
                    if (samples == 1) alone = arithmetic;
                    if (arithmetic != alone)
                        fail("%d samples differ at length %d, head size %d and option %d", samples,
                             lengths[i][0], size, o);
                }
            }
    dry_run_on(NULL);
}

static void force_wrongly(const test *t) {
    const ak_attention_args a = problem(t->precision, 3000, 3000, 128, CAUSAL);
    for (int c = 0; c < CARDS; c++) {
        dry_run_on(&cards[c]);
        for (int arch = 90; arch <= 110; arch += 10) {
            char name[16];
            (void)snprintf(name, sizeof name, "sm%d", arch);
            force(name);
            const ak_status want = arch == 110                        ? AK_INVALID
                                   : arch == cards[c].properties.arch ? AK_OK
                                                                      : AK_UNSUPPORTED;
            EXPECT(ak_attention(&a, &context) == want && backward(&a, false) == want);
            EXPECT(want == AK_OK ||
                   (strstr(ak_last_error(), "AK_KERNEL") && strstr(ak_last_error(), name)));
        }
    }
    dry_run_on(NULL);
}

/* Features are added by hand, since no public call has a set that the table refuses. */
static void choose_by_features(const test *t) {
    const view rows = {.column_stride = 2, .dtype = dtype_of(t->precision)};
    const attention_problem one_query = {.q = rows,
                                         .k = rows,
                                         .v = rows,
                                         .samples = 1,
                                         .heads = 1,
                                         .kv_heads = 1,
                                         .group = 1,
                                         .head_size = 64,
                                         .v_head_size = 64,
                                         .queries = {.rows = 1},
                                         .keys = {.rows = 5000},
                                         .window_left = NO_WINDOW,
                                         .window_right = NO_WINDOW,
                                         .scale = 1,
                                         .out_scale = 1};
    attention_request r;
    kernel_choice choice;
    dry_run_on(&cards[H100]);
    force("");
    EXPECT(ak_make_request(&one_query, &context, &r) == AK_OK && r.features == 0);
    EXPECT(ak_choose_forward(&r, &choice) == AK_OK && choice.row->family == DECODE);
    r.features = FEATURE_DROPOUT;
    EXPECT(ak_choose_forward(&r, &choice) == AK_OK && choice.row->family != DECODE);
    r.features = FEATURE_DROPOUT | FEATURE_HEAD_SUBSET | FEATURE_CHUNKED_K;
    EXPECT(ak_choose_forward(&r, &choice) == AK_UNSUPPORTED && strstr(ak_last_error(), "dropout"));
    r.features = FEATURE_SINKS | FEATURE_RING;
    EXPECT(ak_choose_backward(&r, &choice) == AK_UNSUPPORTED && strstr(ak_last_error(), "ring"));
    dry_run_on(NULL);
}

/* With bit 85, a B200 may fault on an access that the map clips. */
static void clear_probing_bit(const test *t) {
    const view v = {.row_stride = 256, .dtype = dtype_of(t->precision)};
    CUtensorMap maps[2];
    dry_run_on(&cards[B200]);
    EXPECT(ak_map_rows(&maps[0], &v, 64, 64) == AK_OK &&
           ak_map_operand(&maps[1], &v, 64, 64) == AK_OK);
    dry_run_on(NULL);
    for (const CUtensorMap *map = maps; map < maps + LENGTH(maps); map++)
        for (int bit = 0; bit < 8 * (int)sizeof *map; bit++)
            EXPECT((map->opaque[bit / 64] >> bit % 64 & 1) == (bit != 85));
}

void add_plan_tests(void) {
    static const setting settings[] = {{A100, ""}, {RTX4090, ""},   {H100, ""},   {H100, "sm80"},
                                       {B200, ""}, {B200, "sm100"}, {RTX5090, ""}};
    static const struct {
        const char *name;
        void (*plan)(const test *);
    } operations[] = {{"attention", plan_attention},
                      {"decode", plan_decoding},
                      {"serving", plan_serving},
                      {"window", plan_windows},
                      {"jagged", plan_jagged}};
    for (int i = 0; i < LENGTH(operations); i++)
        for (const setting *s = settings; s < settings + LENGTH(settings); s++)
            add_test((test){operations[i].plan, s, .alone = true}, "gpus/plan_%s_%s%s%s",
                     operations[i].name, cards[s->card].name, *s->forced ? "_" : "", s->forced);
    for (const setting *s = settings; s < settings + LENGTH(settings); s++)
        if (!*s->forced)
            add_test((test){plan_any_batch, s, .alone = true}, "gpus/plan_any_batch_%s",
                     cards[s->card].name);
    add_test((test){plan_deterministic_steps, .precisions = IN_BF16, .alone = true},
             "gpus/plan_hard27_deterministic");
    add_test((test){plan_without_clusters, .precisions = IN_BF16, .alone = true},
             "gpus/plan_hard29_green");
    add_test((test){force_wrongly, .precisions = IN_BF16, .alone = true}, "gpus/plan_wrong_family");
    add_test((test){choose_by_features, .precisions = IN_BF16, .alone = true},
             "gpus/plan_unlisted_feature");
    add_test((test){clear_probing_bit, .alone = true}, "gpus/tensor_map_bit_85");
}
