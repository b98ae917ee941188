/* Rotates and appends Lq tokens, which bring each sample to its length. */
#include "support/scratch.h"
#include "timing.h"

/* The same for every copy. */
static int32_t *lengths_before(const settings *s) {
    int32_t *lengths = scratch(s->samples * sizeof *lengths);
    seed_random("lengths");
    for (int b = 0; b < s->samples; b++)
        lengths[b] = (int)((s->keys - s->queries) * pow(random_uniform(), s->ragged));
    return lengths;
}

static ak_dtype cache_dtype(const settings *s) {
    return s->cache != AK_ABSENT ? s->cache : dtype_of(s->precision);
}

/* An 8-bit cache's range ends at four standard deviations. */
static double cache_scale(const settings *s) {
    return s->cache != AK_ABSENT ? 4 / largest_code(s->cache) : 1;
}

static double work(const settings *s) {
    const int32_t *lengths = lengths_before(s);
    double keys = 0;
    for (int b = 0; b < s->samples; b++)
        keys += s->queries + (s->left < 0 ? lengths[b] : fmin(lengths[b], s->left));
    const int row_bytes = (s->head_size + s->v_head_size) * element_bytes(cache_dtype(s));
    return keys * s->kv_heads * (row_bytes + 2.0 * sizeof(float) * s->token_scales);
}

static ak_tensor new_rows(const settings *s, int samples, int rows, int heads, int columns) {
    return new_tensor(dtype_of(s->precision), 4, (int64_t[]){samples, rows, heads, columns});
}

static ak_tensor new_cache(const settings *s, int pages, int slots, int columns, int stream) {
    const int64_t shape[] = {pages, slots, s->kv_heads, columns};
    ak_tensor t = randomised(new_tensor(cache_dtype(s), 4, shape), stream, 1 / cache_scale(s));
    if (s->heads_first || s->packed_k) {
        t.strides[1] = columns;
        t.strides[2] = (int64_t)slots * columns;
    }
    return t;
}

static ak_tensor new_scales(const settings *s, const ak_tensor *cache) {
    ak_tensor t = new_tensor(AK_F32, s->token_scales ? 3 : 0, cache->shape);
    const int64_t count = s->token_scales ? t.shape[0] * t.strides[0] : 1;
    const size_t mark = scratch_mark();
    float *values = scratch(count * sizeof *values);
    for (int64_t i = 0; i < count; i++) values[i] = (float)cache_scale(s);
    filled_from(t, values);
    scratch_release(mark);
    if (s->token_scales && s->heads_first) {
        t.strides[1] = 1;
        t.strides[2] = t.shape[1];
    }
    return t;
}

static ak_tensor packed(ak_tensor k) {
    const int width = 16 / element_bytes(k.dtype);
    return (ak_tensor){k.data,
                       k.dtype,
                       5,
                       {k.shape[0], k.shape[1], k.shape[2], k.shape[3] / width, width},
                       {k.strides[0], width, k.strides[2], k.shape[1] * width, 1}};
}

/* Only the pages that the lengths may reach exist, in a random order. */
static ak_tensor new_page_table(const settings *s, int used) {
    const int entries = (int)fmax(used, ceil((double)s->capacity / s->page_size));
    int32_t *table = scratch((size_t)s->samples * entries * sizeof *table);
    for (int page = 0; page < s->samples * used; page++) {
        const int other = (int)(random_uniform() * (page + 1));
        int32_t *swapped = &table[other / used * entries + other % used];
        table[page / used * entries + page % used] = *swapped;
        *swapped = page;
    }
    return filled_from(new_tensor(AK_I32, 2, (int64_t[]){s->samples, entries}), table);
}

static void *prepare(const settings *s) {
    ak_decode_args *args = scratch(sizeof *args);
    const int slots = s->page_size ? s->page_size : (int)fmax(s->keys, s->capacity);
    const int used = (s->keys + slots - 1) / slots;
    const int64_t tables[] = {s->keys, s->head_size / 2};
    const int stream = s->cache != AK_ABSENT ? 5 : 1; /* each holds one dtype */
    *args = (ak_decode_args){
        .size = sizeof *args,
        .q = randomised(new_rows(s, s->samples, s->queries, s->heads, s->head_size), 0, s->spread),
        .k = randomised(new_rows(s, s->samples, s->queries, s->kv_heads, s->head_size), 1, 1),
        .v = randomised(new_rows(s, s->samples, s->queries, s->kv_heads, s->v_head_size), 2, 1),
        .out = new_rows(s, s->samples, s->queries, s->heads, s->v_head_size),
        .k_cache = new_cache(s, s->samples * used, slots, s->head_size, stream),
        .v_cache = new_cache(s, s->samples * used, slots, s->v_head_size, stream + 1),
        .lengths = filled_from(new_tensor(AK_I32, 1, &(int64_t){s->samples}), lengths_before(s)),
        .rotary_cos = randomised(new_tensor(dtype_of(s->precision), 2, tables), 3, 0.7),
        .rotary_sin = randomised(new_tensor(dtype_of(s->precision), 2, tables), 4, 0.7),
        .causal = true,
        .softcap = s->softcap,
        .deterministic = s->deterministic};
    if (s->cache != AK_ABSENT || s->token_scales) {
        args->k_scale = new_scales(s, &args->k_cache);
        args->v_scale = new_scales(s, &args->v_cache);
    }
    if (s->packed_k) args->k_cache = packed(args->k_cache);
    if (s->page_size) args->page_table = new_page_table(s, used);
    if (s->left >= 0) args->window_left = (ak_optional_int)AK_SET(s->left);
    return args;
}

static ak_status measure(const void *args, pass one, const ak_context *context, size_t *bytes) {
    (void)one;
    return ak_decode_workspace(args, context, bytes);
}

static ak_status run(const void *args, pass one, const ak_context *context) {
    (void)one;
    return ak_decode(args, context);
}

const workload decode_workload = {"decode", "B", work, prepare, measure, run};
