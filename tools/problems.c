/* problems FIRST COUNT: draws a problem from each seed, describes it, and calls attnkit's public
 * interface with it. Tensors have addresses but no memory, so the driver must be mock_driver.c.
 * A field that some revision lacks is used under its HAS_ macro: see compare_launches.py. */
#include <attnkit.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define COUNT_OF(list) ((int)(sizeof(list) / sizeof *(list)))

/* ---- Chance ---- */

static uint64_t state;

static int64_t between(int64_t low, int64_t high) {
    uint64_t x = state += 0x9e3779b97f4a7c15; /* SplitMix64 */
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return low + (int64_t)((x ^ x >> 31) % (uint64_t)(high - low + 1));
}

static bool one_in(int cases) { return between(1, cases) == 1; }

#define ONE_OF(...) ((int[]){__VA_ARGS__}[between(0, COUNT_OF(((int[]){__VA_ARGS__})) - 1)])

/* Each octave is as likely, and half are powers of two. */
static int64_t up_to_bits(int bits) {
    const int64_t power = (int64_t)1 << between(0, bits);
    return one_in(2) ? power : between(power / 2 + 1, power);
}

static ak_dtype float_dtype(void) { return ONE_OF(AK_BF16, AK_BF16, AK_F16, AK_F32); }

/* Whether to use an option, which then joins the description. */
static bool with(const char *option, int cases) {
    const bool used = one_in(cases);
    if (used) printf(" %s", option);
    return used;
}

static int64_t noted(const char *name, int64_t value) {
    printf(" %s=%" PRId64, name, value);
    return value;
}

/* ---- Tensors ---- */

static uintptr_t next_address;
static bool misaligned;

static ak_tensor tensor_of(ak_dtype dtype, int rank, const int64_t *shape) {
    next_address += (uintptr_t)1 << 44;
    const uintptr_t address = next_address + (misaligned && one_in(2) ? 8 : 0);
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    return ak_contiguous((void *)address, dtype, rank, shape);
}

#define TENSOR(dtype, ...)                                                                         \
    tensor_of(dtype, COUNT_OF(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__})

static ak_tensor like(ak_tensor t) { return tensor_of(t.dtype, t.rank, t.shape); }
static ak_tensor integers(int64_t count) { return TENSOR(ONE_OF(AK_I32, AK_I64), count); }

/* The same shape, stored with two neighbouring axes exchanged. */
static void exchange_axes(ak_tensor *t, int first) {
    t->strides[first] = t->strides[first + 1];
    t->strides[first + 1] = t->strides[first] * t->shape[first];
}

static void start(const char *operation, ak_dtype dtype) {
    static const char *const names[] = {
        [AK_F32] = "f32", [AK_F16] = "f16", [AK_BF16] = "bf16", [AK_I32] = "i32", [AK_I64] = "i64"};
    printf("%s %s", operation, names[dtype]);
    next_address = 0;
    misaligned = with("misaligned", 16);
}

typedef struct {
    ak_dtype dtype;
    int64_t samples, heads, kv_heads, head_size, v_head_size;
} sizes;

static sizes start_attention(const char *operation) {
    sizes s = {.dtype = float_dtype()};
    start(operation, s.dtype);
    s.samples = noted("B", one_in(100) ? 0 : up_to_bits(one_in(4) ? 11 : 5));
    s.kv_heads = noted("Hk", ONE_OF(1, 1, 2, 3, 4, 8, 8, 12, 16, 32));
    s.heads = noted("H", s.kv_heads * ONE_OF(1, 1, 1, 1, 2, 4, 7, 8, 32));
    s.head_size = one_in(8) ? between(1, 256) : ONE_OF(16, 32, 64, 64, 80, 96, 128, 128, 192, 256);
    noted("D", s.head_size);
    s.v_head_size = one_in(10) ? noted("Dv", ONE_OF(20, 64, 128, 256)) : s.head_size;
    return s;
}

/* ---- Calls ---- */

static void report(ak_status status) {
    if (status == AK_OK)
        printf("main %s\n", ak_last_kernel());
    else
        printf("status %d %s\n", (int)status, ak_last_error());
}

static ak_context on_gpu(size_t workspace_bytes) {
    void *workspace = TENSOR(AK_BOOL, 1).data;
    printf("workspace %zu\n", workspace_bytes);
    return (ak_context){AK_CUDA, 0, NULL, workspace, workspace_bytes};
}

#define CALL_WITHOUT_WORKSPACE(function, args)                                                     \
    do {                                                                                           \
        printf("\ncall " #function "\n");                                                          \
        report(function(args, &(ak_context){.device = AK_CUDA}));                                  \
    } while (0)

#define CALL(function, args)                                                                       \
    do {                                                                                           \
        size_t bytes = 0;                                                                          \
        printf("\ncall " #function "\n");                                                          \
        const ak_status status =                                                                   \
            function##_workspace(args, &(ak_context){.device = AK_CUDA}, &bytes);                  \
        const ak_context context = on_gpu(bytes);                                                  \
        report(status == AK_OK ? function(args, &context) : status);                               \
    } while (0)

/* ---- Attention ---- */

static ak_optional_int draw_window(const char *name, int cases) {
    return one_in(cases) ? (ak_optional_int)AK_SET(noted(name, up_to_bits(12)))
                         : (ak_optional_int){0};
}

static ak_tensor draw_pairs(ak_dtype dtype, const sizes *s, int64_t queries, int64_t keys) {
    const int64_t samples = one_in(2) ? s->samples : 1;
    const int64_t heads = one_in(2) ? s->heads : 1;
    const int64_t rows = one_in(3) ? 1 : queries;
    printf("(%" PRId64 ",%" PRId64 ",%" PRId64 ",Lk)", samples, heads, rows);
    return TENSOR(dtype, samples, heads, rows, keys);
}

static void draw_score_options(ak_attention_args *a, const sizes *s, int64_t queries,
                               int64_t keys) {
    if (with("key_begin", 8)) a->key_begin = integers(s->samples);
    if (with("key_end", 8)) a->key_end = integers(s->samples);
    if (with("top_left", 6))
        a->alignment = AK_TOP_LEFT;
    else if (with("diagonal", 10))
        a->diagonal = integers(s->samples);
    a->window_left = draw_window("window_left", 6);
    a->window_right = draw_window("window_right", 10);
    if (with("mask", 5)) a->mask = draw_pairs(AK_BOOL, s, queries, keys);
    if (with("bias", 4)) a->bias = draw_pairs(one_in(3) ? AK_F32 : s->dtype, s, queries, keys);
    if (with("negative_scale", 16)) a->scale = (ak_optional_float)AK_SET(-0.5F);
    if (with("softcap", 8)) a->softcap = 30;
    if (with("alibi", 10)) a->alibi_slopes = TENSOR(AK_F32, s->heads);
    if (with("sinks", 8)) a->sinks = TENSOR(AK_F32, s->heads);
    if (with("dropout", 8)) a->dropout = 0.1F, a->dropout_seed = TENSOR(AK_I64, 1);
    a->upper_triangle = with("upper_triangle", 16);
    if (with("out_scale", 16)) a->out_scale = (ak_optional_float)AK_SET(0.5F);
}

/* A side's tensor: packed if it has a total of rows. */
static ak_tensor side(const sizes *s, int64_t length, int64_t total, int64_t heads, int64_t size) {
    return total ? TENSOR(s->dtype, total, heads, size)
                 : TENSOR(s->dtype, s->samples, length, heads, size);
}

static void attention_backward(const ak_attention_args *a) {
    ak_attention_backward_args b = {.size = sizeof b, .forward = a};
    b.grad_out = like(a->out);
    b.grad_q = like(a->q), b.grad_k = like(a->k), b.grad_v = like(a->v);
    if (with("grad_lse", 8)) b.grad_lse = like(a->lse);
    if (a->bias.rank && with("grad_bias", 2)) b.grad_bias = like(a->bias);
    if (a->sinks.rank && with("grad_sinks", 2)) b.grad_sinks = like(a->sinks);
    b.deterministic = with("deterministic_backward", 4);
    CALL(ak_attention, a);
    CALL(ak_attention_backward, &b);
}

#ifdef HAS_PREPARED_MASK
static void draw_mask_source(ak_prepare_mask_args *m) {
    const int64_t *shape = m->prepared.shape;
    if (with("from_pairs", 3)) {
        m->mask = TENSOR(AK_BOOL, shape[0], shape[1], with("padding", 3) ? 1 : shape[2], shape[3]);
    } else if (with("from_intervals", 2)) {
        m->key_begin = TENSOR(AK_I32, shape[0], shape[1], shape[2], 2);
        m->key_end = like(m->key_begin);
    } else {
        const int64_t size = noted("from_blocks", ONE_OF(64, 100, 128));
        const bool partial = with("partial_blocks", 2) && size <= shape[2];
        m->block_size[0] = m->block_size[1] = size;
        m->blocks = TENSOR(partial ? AK_I32 : AK_BOOL, shape[0], shape[1],
                           (shape[2] + size - 1) / size, (shape[3] + size - 1) / size);
        if (partial) m->partial_blocks = TENSOR(AK_BOOL, 9, size, size);
    }
}

/* Replaces the call's mask by one of its shape that `m` prepares. */
static void draw_prepared_mask(ak_attention_args *a, ak_prepare_mask_args *m, int64_t queries) {
    const int64_t *shape = a->mask.shape;
    int64_t elements = 0;
    *m = (ak_prepare_mask_args){sizeof *m, {.shape = {shape[0], shape[1], queries, shape[3]}}};
    draw_mask_source(m);
    if (with("capacity", 2)) m->capacity = (ak_optional_int)AK_SET(100);
    (void)ak_prepare_mask_storage(m, &elements); /* if it refuses, so will the calls */
    m->prepared.storage = TENSOR(AK_I32, elements);
    a->prepared_mask = m->prepared;
    a->mask = (ak_tensor){0};
}
#endif

#ifdef HAS_BIAS_BY_DISTANCE
static void draw_table(ak_attention_args *a, const sizes *s, int64_t queries, int64_t keys) {
    if (a->q_offsets.rank && a->k_offsets.rank) queries = keys = queries > keys ? queries : keys;
    const ak_dtype dtype = with("f32_table", 4) ? AK_F32 : s->dtype;
    const int64_t samples = noted("table_samples", one_in(4) ? s->samples : 1);
    const int64_t heads = noted("table_heads", one_in(4) ? 1 : s->heads);
    a->bias = TENSOR(dtype, samples, heads, queries + keys - 1);
    a->bias_by_distance = true;
}
#endif

/* MASKED has a prepared mask, or a plain one that may be large enough to be prepared. */
typedef enum { USUAL, MASKED, BY_DISTANCE } attention_kind;

static void draw_attention(attention_kind kind) {
    static const char *const names[] = {"attention", "masked_attention", "attention_by_distance"};
    const bool masked = kind == MASKED;
    const sizes s = start_attention(names[kind]);
    const int64_t keys = noted("Lk", masked ? 256 * up_to_bits(6) : up_to_bits(15));
    /* Bit 0 packs the queries, and bit 1 the keys. Dense queries of packed keys are usually few. */
    const int packing = ONE_OF(0, 0, 0, 0, 0, 1, 2, 2, 3, 3), fill = ONE_OF(1, 2, 2, 8);
    const bool few = one_in(packing == 2 ? 2 : 4);
    const int64_t queries = noted("Lq", few ? up_to_bits(6) : one_in(3) ? up_to_bits(13) : keys);
    const int64_t q_rows = packing & 1 ? noted("q_rows", queries * s.samples / fill + 1) : 0;
    const int64_t k_rows = packing & 2 ? noted("k_rows", keys * s.samples / fill + 1) : 0;
    ak_attention_args a = {.size = sizeof a};
    a.q = side(&s, queries, q_rows, s.heads, s.head_size);
    a.k = side(&s, keys, k_rows, s.kv_heads, s.head_size);
    a.v = side(&s, keys, k_rows, s.kv_heads, s.v_head_size);
    a.out = side(&s, queries, q_rows, s.heads, s.v_head_size);
    if (q_rows) a.q_offsets = integers(s.samples + 1);
    if (k_rows)
        a.k_offsets = q_rows && with("same_offsets", 2) ? a.q_offsets : integers(s.samples + 1);
    if (packing && with("length_limit", 2))
        a.length_limit = (ak_optional_int)AK_SET(keys > queries ? keys : queries);
    if (with("heads_first", 4)) {
        ak_tensor *tensors[] = {&a.q, &a.k, &a.v, &a.out};
        for (int i = 0; i < COUNT_OF(tensors); i++) exchange_axes(tensors[i], tensors[i]->rank - 3);
    } else if (s.heads == 1 && !q_rows && with("transposed_q", 2)) {
        a.q.strides[1] = 1, a.q.strides[3] = queries;
    }
    a.causal = with("causal", 2);
    a.allow_tf32 = s.dtype == AK_F32 && with("tf32", 2);
    if (one_in(masked ? 4 : 2))
        draw_score_options(&a, &s, queries, keys);
    else if (with("bias", packing == 2 ? 2 : 16))
        a.bias = draw_pairs(s.dtype, &s, queries, keys);
#ifdef HAS_BIAS_BY_DISTANCE
    if (kind == BY_DISTANCE) draw_table(&a, &s, queries, keys);
#endif
#ifdef HAS_DETERMINISTIC
    a.deterministic = with("deterministic", 8);
#endif
    if (masked && !a.mask.rank && with("mask", 1)) a.mask = draw_pairs(AK_BOOL, &s, queries, keys);
#ifdef HAS_PREPARED_MASK
    ak_prepare_mask_args preparation = {0};
    if (masked && with("prepared", 2)) draw_prepared_mask(&a, &preparation, queries);
#endif
    if (with("no_lse", 6)) {
        CALL(ak_attention, &a);
    } else {
        a.lse =
            q_rows ? TENSOR(AK_F32, s.heads, q_rows) : TENSOR(AK_F32, s.samples, s.heads, queries);
        attention_backward(&a);
    }
#ifdef HAS_PREPARED_MASK
    /* Last, since a problem's description ends at its first call. */
    if (preparation.size) CALL_WITHOUT_WORKSPACE(ak_prepare_mask, &preparation);
#endif
}

static void attention(void) { draw_attention(USUAL); }

/* ---- Decoding ---- */

static void draw_cache(ak_decode_args *a, const sizes *s, int64_t capacity) {
    int64_t pages = s->samples, slots = capacity;
    if (one_in(2)) {
        slots = noted("page", ONE_OF(1, 16, 16, 24, 64, 256));
        const int64_t each = (capacity + slots - 1) / slots;
        a->page_table = TENSOR(AK_I32, s->samples, each);
        pages = s->samples * each + 1;
    } else if (with("cache_index", 6)) {
        a->page_table = integers(s->samples);
    }
    const int x = s->dtype == AK_F32 ? 4 : 8;
    a->k_cache = TENSOR(s->dtype, pages, slots, s->kv_heads, s->head_size);
    a->v_cache = TENSOR(s->dtype, pages, slots, s->kv_heads, s->v_head_size);
    if (s->head_size % x == 0 && with("ft_layout", 8)) {
        a->k_cache = TENSOR(s->dtype, pages, slots, s->kv_heads, s->head_size / x, x);
        a->k_cache.strides[1] = x;
        a->k_cache.strides[2] = slots * s->head_size;
        a->k_cache.strides[3] = slots * x;
        exchange_axes(&a->v_cache, 1);
    }
    a->ring = with("ring", 8);
}

static void draw_rotary(ak_decode_args *a, const sizes *s, int64_t capacity) {
    const int64_t pairs = noted("rotary_pairs", s->head_size / ONE_OF(2, 2, 4));
    if (with("tables", 2)) {
        a->rotary_cos = TENSOR(s->dtype, capacity + 256, pairs);
        a->rotary_sin = like(a->rotary_cos);
    } else {
        a->rotary_size = (ak_optional_int)AK_SET(2 * pairs);
    }
    a->rotary_interleaved = with("interleaved", 2);
}

/* Without `positions`, none that a tree excludes. */
static void draw_step_options(ak_decode_args *a, const sizes *s, bool positions) {
    if (with("key_begin", 8)) a->key_begin = integers(s->samples);
    a->causal = with("causal", 2);
    if (positions) a->window_left = draw_window("window_left", 6);
    if (with("softcap", 10)) a->softcap = 30;
    if (positions && with("alibi", 12)) a->alibi_slopes = TENSOR(AK_F32, s->heads);
    if (with("sinks", 10)) a->sinks = TENSOR(AK_F32, s->heads);
    if (with("heads", 12)) a->heads = integers(between(1, s->heads));
    a->deterministic = with("deterministic", 5);
}

static void decode(void) {
    const sizes s = start_attention("decode");
    const int64_t queries = noted("Lq", one_in(2) ? 1 : up_to_bits(one_in(2) ? 4 : 11));
    const int64_t capacity = noted("L", queries + up_to_bits(17) - 1);
    ak_decode_args a = {.size = sizeof a};
    a.q = side(&s, queries, 0, s.heads, s.head_size);
    a.out = side(&s, queries, 0, s.heads, s.v_head_size);
    if (with("lse", 3)) a.lse = TENSOR(AK_F32, s.samples, s.heads, queries);
    draw_cache(&a, &s, capacity);
    if (with("append", 2)) {
        a.k = side(&s, queries, 0, s.kv_heads, s.head_size);
        a.v = side(&s, queries, 0, s.kv_heads, s.v_head_size);
        if (s.head_size >= 4 && one_in(2)) draw_rotary(&a, &s, capacity);
    }
    if (one_in(4))
        a.length = (ak_optional_int)AK_SET(noted("length", between(0, capacity - queries)));
    else
        a.lengths = integers(s.samples);
    draw_step_options(&a, &s, true);
    CALL(ak_decode, &a);
}

#ifdef HAS_SERVING
static void draw_8_bits(ak_decode_args *a, const sizes *s) {
    a->k_cache.dtype = a->v_cache.dtype = with("int8", 2) ? AK_I8 : AK_E4M3;
    const int64_t *shape = a->v_cache.shape;
    a->k_scale = with("token_scales", 2) ? TENSOR(AK_F32, shape[0], shape[1], shape[2])
                                         : TENSOR(AK_F32, one_in(2) ? 1 : s->kv_heads);
    a->v_scale = like(a->k_scale);
}

/* An integer for each row of a side. */
static ak_tensor token_integers(const sizes *s, int64_t length, int64_t total) {
    return total ? integers(total) : TENSOR(ONE_OF(AK_I32, AK_I64), s->samples, length);
}

static void served_step(void) {
    const sizes s = start_attention("served_step");
    const int64_t queries = noted("Lq", one_in(4) ? 1 : up_to_bits(one_in(2) ? 4 : 12));
    const int64_t capacity = noted("L", queries + up_to_bits(17) - 1);
    const int64_t rows = one_in(5) ? 0 : noted("q_rows", queries * ONE_OF(1, 1, 4) + s.samples);
    ak_decode_args a = {.size = sizeof a, .lengths = integers(s.samples)};
    a.q = side(&s, queries, rows, s.heads, s.head_size);
    a.out = side(&s, queries, rows, s.heads, s.v_head_size);
    if (with("lse", 3))
        a.lse = rows ? TENSOR(AK_F32, s.heads, rows) : TENSOR(AK_F32, s.samples, s.heads, queries);
    if (rows) a.q_offsets = integers(s.samples + 1);
    if (rows && with("max_queries", 2)) a.max_queries = (ak_optional_int)AK_SET(queries);
    draw_cache(&a, &s, capacity);
    const bool tree = !a.ring && with("tree", 6);
    if (a.k_cache.rank == 4 && with("8_bit", 3)) draw_8_bits(&a, &s);
    if (with("append", 2)) {
        a.k = side(&s, queries, rows, s.kv_heads, s.head_size);
        a.v = side(&s, queries, rows, s.kv_heads, s.v_head_size);
        if (rows && with("k_offsets", 6)) a.k_offsets = integers(s.samples + 1);
        if (with("slots", 2)) a.slots = token_integers(&s, queries, rows);
        if (s.head_size >= 4 && !tree && one_in(2)) draw_rotary(&a, &s, capacity);
    }
    a.lengths_include_new = with("lengths_include_new", 2);
    draw_step_options(&a, &s, !tree);
    if (tree) a.tree_mask = token_integers(&s, queries, rows);
    if (!tree && one_in(6)) a.attention_chunk = noted("attention_chunk", up_to_bits(13));
    if (one_in(8)) a.free_sms = (int32_t)noted("free_sms", up_to_bits(8));
    CALL(ak_decode, &a);
}
#endif

/* ---- Merging ---- */

static ak_partial partial(const sizes *s, int64_t queries) {
    ak_partial p = {.out = side(s, queries, 0, s->heads, s->v_head_size)};
    p.lse = TENSOR(AK_F32, s->samples, s->heads, queries);
    return p;
}

static void merge(void) {
    const sizes s = start_attention("merge");
    const int64_t queries = noted("Lq", up_to_bits(12));
    const int count = (int)noted("parts", up_to_bits(5));
    ak_partial parts[AK_MAX_PARTS], gradients[AK_MAX_PARTS];
    for (int i = 0; i < count; i++)
        parts[i] = partial(&s, queries), gradients[i] = partial(&s, queries);
    const ak_merge_args a = {sizeof a, parts, count, partial(&s, queries)};
    const ak_merge_backward_args b = {sizeof b, &a, partial(&s, queries), gradients};
    CALL_WITHOUT_WORKSPACE(ak_merge, &a);
    CALL_WITHOUT_WORKSPACE(ak_merge_backward, &b);
}

/* ---- Windows ---- */

static void window(void) {
    const sizes s = start_attention("window");
    const int64_t height = noted("height", up_to_bits(7));
    const int64_t width = noted("width", up_to_bits(8)), tokens = height * width;
    ak_window_attention_args a = {.size = sizeof a};
    a.q = side(&s, tokens, 0, s.heads, s.head_size);
    a.k = side(&s, tokens, 0, s.kv_heads, s.head_size);
    a.v = side(&s, tokens, 0, s.kv_heads, s.v_head_size);
    a.out = side(&s, tokens, 0, s.heads, s.v_head_size);
    a.lse = TENSOR(AK_F32, s.samples, s.heads, tokens);
    if (with("grids", 3))
        a.grids = TENSOR(AK_I32, s.samples, one_in(2) ? 2 : 4);
    else
        a.grid[0] = height, a.grid[1] = width;
    a.window[0] = noted("window", ONE_OF(1, 3, 7, 7, 8, 13, 17, 33, 65));
    a.window[1] = one_in(3) ? noted("by", up_to_bits(7)) : a.window[0];
    if (one_in(4)) a.dilation[0] = a.dilation[1] = noted("dilation", between(2, 8));
    if (with("shift", 2)) a.border = AK_SHIFT;
    ak_window_attention_backward_args b = {.size = sizeof b, .forward = &a};
    b.grad_out = like(a.out);
    b.grad_q = like(a.q), b.grad_k = like(a.k), b.grad_v = like(a.v);
    if (with("grad_lse", 8)) b.grad_lse = like(a.lse);
    CALL(ak_window_attention, &a);
    CALL(ak_window_attention_backward, &b);
}

/* ---- Jagged tensors ---- */

enum { RAGGED = 0 }; /* an extent that comes from offsets */

typedef struct {
    ak_dtype dtype;
    int64_t samples, mean_length;
    ak_tensor offsets, block_offsets;
    ak_optional_int max_length;
} batch;

static batch start_jagged(const char *operation, ak_dtype dtype) {
    batch b = {.dtype = dtype};
    start(operation, dtype);
    b.samples = noted("B", up_to_bits(12));
    b.mean_length = noted("mean_length", up_to_bits(11));
    b.offsets = integers(b.samples + 1);
    b.block_offsets = integers(b.samples + 1);
    if (!one_in(4))
        b.max_length = (ak_optional_int)AK_SET(noted("max_length", b.mean_length * between(1, 4)));
    return b;
}

static int64_t draw_extent(const char *name) {
    return noted(name, one_in(3) ? RAGGED : up_to_bits(9));
}

/* Matrices with fixed rows and ragged columns are stored transposed. */
static ak_jagged matrices(const batch *b, int64_t rows, int64_t columns, bool transposed) {
    ak_jagged t = {.transposed = !rows == !columns ? transposed : rows != RAGGED};
    const int64_t total = b->samples * b->mean_length;
    if (rows && columns) {
        t.values = transposed ? TENSOR(b->dtype, b->samples, columns, rows)
                              : TENSOR(b->dtype, b->samples, rows, columns);
        return t;
    }
    t.offsets = b->offsets;
    t.values = rows || columns ? TENSOR(b->dtype, total, rows + columns)
                               : TENSOR(b->dtype, total * b->mean_length);
    if (!rows && !columns) t.block_offsets = b->block_offsets;
    return t;
}

static void jagged_product(void) {
    const batch b = start_jagged("jagged_product", float_dtype());
    const int64_t rows = draw_extent("M"),
                  columns = rows ? noted("N", up_to_bits(9)) : draw_extent("N");
    const int64_t depth = draw_extent("K");
    ak_jagged_product_args a = {.size = sizeof a, .max_length = b.max_length};
    a.a = matrices(&b, rows, depth, with("transposed_a", 4));
    a.b = matrices(&b, depth, columns, with("transposed_b", 4));
    a.out = matrices(&b, rows, columns, false);
    if (with("strided", 12)) a.a.values.strides[a.a.values.rank - 1] = 2;
    a.allow_tf32 = b.dtype == AK_F32 && with("tf32", 2);
    CALL(ak_jagged_product, &a);
}

static void jagged_softmax(void) {
    const batch b = start_jagged("jagged_softmax", float_dtype());
    ak_jagged_softmax_args a = {.size = sizeof a, .max_length = b.max_length};
    a.x = matrices(&b, RAGGED, draw_extent("N"), false);
    a.x.transposed = with("transposed", 2);
    a.out = like(a.x.values);
    if (with("backward", 2)) a.grad_out = like(a.out);
    CALL(ak_jagged_softmax, &a);
}

static void jagged_map(void) {
    const batch b = start_jagged("jagged_map", one_in(5) ? AK_I64 : float_dtype());
    ak_jagged_map_args a = {.size = sizeof a};
    a.map = noted("map", ONE_OF(AK_ADD, AK_ADD, AK_SUBTRACT, AK_MULTIPLY, AK_PREPEND));
    if (a.map == AK_PREPEND) {
        const int64_t columns = noted("N", up_to_bits(9));
        a.a = matrices(&b, 1, columns, false);
        a.b = matrices(&b, RAGGED, columns, false);
        a.out.values = TENSOR(b.dtype, a.b.values.shape[0] + b.samples, columns);
        a.out.offsets = like(b.offsets);
    } else {
        const int64_t columns = draw_extent("N"), padded = 2 * b.mean_length;
        const ak_jagged dense = matrices(&b, padded, columns ? columns : padded, false);
        const int64_t place = noted("dense_operand", between(0, 3));
        a.a = place == 1 ? dense : matrices(&b, RAGGED, columns, false);
        if (a.map != AK_ADD || with("b", 2))
            a.b = place == 2 ? dense : matrices(&b, RAGGED, columns, false);
        a.out = place == 3 ? dense : matrices(&b, RAGGED, columns, false);
        a.max_length = b.max_length;
    }
    CALL_WITHOUT_WORKSPACE(ak_jagged_map, &a);
}

static void jagged_offsets(void) {
    const batch b = start_jagged("jagged_offsets", AK_I64);
    ak_jagged_offsets_args a = {.size = sizeof a, .offsets = b.offsets};
    a.lengths = integers(b.samples);
    if (with("widths", 2)) a.widths = integers(b.samples);
    CALL_WITHOUT_WORKSPACE(ak_jagged_offsets, &a);
}

int main(int argc, char **argv) {
    static const struct {
        void (*run)(void);
        int percent;
    } operations[] = {{attention, 48}, {decode, 20},        {window, 10}, {jagged_product, 10},
                      {jagged_map, 6}, {jagged_softmax, 3}, {merge, 2},   {jagged_offsets, 1}};
    if (argc != 3) return 2;
    const int64_t first = strtoll(argv[1], NULL, 10), count = strtoll(argv[2], NULL, 10);
    for (int64_t seed = first; seed < first + count; seed++) {
        state = (uint64_t)seed;
        printf("problem %" PRId64 ": ", seed);
        int i = 0;
        for (int64_t lot = between(0, 99); lot >= operations[i].percent; i++)
            lot -= operations[i].percent;
        operations[i].run();
        /* More may follow, which leave the earlier ones as they were. */
        for (attention_kind kind = MASKED; kind <= BY_DISTANCE; kind++) {
            if (!one_in(8)) continue;
            printf("problem %" PRId64 ": ", seed);
            draw_attention(kind);
        }
#ifdef HAS_SERVING
        if (one_in(5)) {
            printf("problem %" PRId64 ": ", seed);
            served_step();
        }
#endif
    }
    return 0;
}
