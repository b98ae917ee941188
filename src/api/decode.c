#include <inttypes.h>

#include "api/args.h"
#include "api/attention_args.h"
#include "api/cache_scales.h"
#include "api/overlap.h"
#include "cpu/cpu.h"
#include "cuda/backend.h"

#define DEFAULT_ROTARY_BASE 10000

static side dense_side(int rows) { return (side){.rows = rows, .limit = rows, .max_length = rows}; }

/* A chunked K cache, FasterTransformer's layout, is read as its first chunk of columns and a stride
 * to the next. */
static ak_status read_key_cache(const ak_decode_args *args, extents size, attention_problem *p) {
    const argument whole = ARGUMENT(args, k_cache);
    const unsigned dtype = DTYPE(p->v.dtype);
    size.columns = p->head_size;
    if (args->k_cache.rank != 5) return ak_read_view(whole, dtype, "srhc", size, &p->k);

    TRY(ak_check_tensor(whole, dtype));
    if (is_8_bit(p->v.dtype))
        return FAIL(AK_UNSUPPORTED, "k_cache has five axes, but an 8-bit cache must have four");
    ak_tensor chunk = args->k_cache;
    const int bytes = dtype_bytes(chunk.dtype), width = VECTOR_BYTES / bytes;
    const int64_t chunks = chunk.shape[3], stride = chunks > 1 ? chunk.strides[3] : 1;
    if (chunk.shape[4] != width || p->head_size % width || chunks != p->head_size / width ||
        !stride)
        return FAIL(AK_INVALID,
                    "k_cache has five axes, so its last two must hold the head size %d in "
                    "distinct chunks of %d, but they have sizes %" PRId64 " and %" PRId64,
                    p->head_size, width, chunks, chunk.shape[4]);
    p->cache.k_chunk_stride = chunks > 1 ? stride * bytes : 0;
    chunk.rank = 4;
    chunk.shape[3] = size.columns = width;
    chunk.strides[3] = chunk.strides[4];
    return ak_read_view((argument){whole.name, &chunk}, dtype, "srhc", size, &p->k);
}

/* `slots` receives L, a sample's capacity. */
static ak_status read_pages(const ak_decode_args *args, extents cache, attention_problem *p,
                            int *slots) {
    const argument a = ARGUMENT(args, page_table);
    *slots = (int)cache.rows;
    p->cache.pages = (int)cache.samples;
    if (!given(a)) {
        if (cache.samples >= p->samples) return AK_OK;
        return FAIL(AK_INVALID, "v_cache has %" PRId64 " samples, fewer than q's %d", cache.samples,
                    p->samples);
    }
    const char *axes = args->page_table.rank == 1 ? "s" : "sr";
    extents size;
    view table;
    TRY(ak_read_extents(a, INTEGER_DTYPES, axes, &size));
    size.samples = p->samples;
    TRY(ak_read_view(a, INTEGER_DTYPES, axes, size, &table));
    if (size.rows * cache.rows > AK_MAX_LENGTH)
        return FAIL(AK_UNSUPPORTED, "%" PRId64 " pages of %" PRId64 " slots exceed the limit of %d",
                    size.rows, cache.rows, AK_MAX_LENGTH);
    *slots = (int)(size.rows * cache.rows);
    p->cache.table = (integers){table.data, table.sample_stride, table.dtype == AK_I64};
    p->cache.entry_stride = table.row_stride;
    /* Pages affect a GPU's choice of kernel, which `deterministic` keeps from depending on M. */
    const bool paged = size.rows > 1 || (args->deterministic && args->page_table.rank == 2);
    p->cache.page_size = divisor_of(paged ? (int)cache.rows : 0);
    return AK_OK;
}

static ak_status read_tensors(const ak_decode_args *args, decode_problem *d, int *slots) {
    attention_problem *p = &d->attention;
    extents q, cache, fresh;
    TRY(ak_read_extents(ARGUMENT(args, q), FLOAT_DTYPES, "srhc", &q));
    const unsigned dtype = DTYPE(args->q.dtype), cache_dtypes = dtype | EIGHT_BIT_DTYPES;
    TRY(ak_read_extents(ARGUMENT(args, v_cache), cache_dtypes, "srhc", &cache));
    TRY(ak_read_heads(q, cache.heads, cache.columns, p));
    p->samples = (int)q.samples;
    p->queries = dense_side((int)q.rows);
    TRY(ak_read_view(ARGUMENT(args, q), dtype, "srhc", q, &p->q));
    TRY(ak_read_query_rows(p, ARGUMENT(args, out), p->v_head_size, &p->out));
    if (given(ARGUMENT(args, lse))) TRY(ak_read_lse(p, ARGUMENT(args, lse), &p->lse));
    TRY(ak_read_view(ARGUMENT(args, v_cache), cache_dtypes, "srhc", cache, &p->v));
    TRY(read_key_cache(args, cache, p));
    TRY(read_pages(args, cache, p, slots));
    if (!given(ARGUMENT(args, k)) && !given(ARGUMENT(args, v))) return AK_OK;

    TRY(ak_read_extents(ARGUMENT(args, k), dtype, "srhc", &fresh));
    d->new_keys = dense_side((int)fresh.rows);
    fresh = (extents){q.samples, cache.heads, fresh.rows, q.columns};
    TRY(ak_read_view(ARGUMENT(args, k), dtype, "srhc", fresh, &d->new_k));
    fresh.columns = cache.columns;
    return ak_read_view(ARGUMENT(args, v), dtype, "srhc", fresh, &d->new_v);
}

static ak_status read_lengths(const ak_decode_args *args, int slots, decode_problem *d) {
    attention_problem *p = &d->attention;
    const bool listed = given(ARGUMENT(args, lengths));
    p->cache.ring = divisor_of(args->ring ? slots : 0);
    p->keys = dense_side(p->cache.ring.value ? AK_MAX_LENGTH : slots);
    if (p->cache.ring.value) p->window_left = min_i64(p->window_left, slots - 1);

    if (listed && args->length.set) return FAIL(AK_INVALID, "give lengths or length, not both");
    if (has(&d->new_k) && !listed && !args->length.set)
        return FAIL(AK_INVALID, "k and v need lengths or length, to say where they go");
    const int64_t length = listed ? 0 : args->length.set ? args->length.value : slots;
    if (d->new_keys.rows > slots || length < 0 || length > p->keys.rows - d->new_keys.rows)
        return FAIL(AK_INVALID, "the length is %" PRId64 " before %d new keys in %d slots, but %s",
                    length, d->new_keys.rows, slots, ak_fault_rule(BAD_LENGTH));
    d->length = (int)length;
    return ak_read_integers(ARGUMENT(args, lengths), p->samples, true, &d->lengths);
}

/* RoPE's cos and sin, given as tables. */
static ak_status read_rotary_tables(const ak_decode_args *args, decode_problem *d) {
    const argument cos = ARGUMENT(args, rotary_cos), sin = ARGUMENT(args, rotary_sin);
    rotary *r = &d->rotation;
    r->by_token = args->rotary_cos.rank == 3;
    const char *axes = r->by_token ? "src" : "rc";
    extents size;
    TRY(ak_read_extents(cos, FLOAT_DTYPES, axes, &size));
    TRY(ak_read_view(cos, FLOAT_DTYPES, axes, size, &r->cos));
    TRY(ak_read_view(sin, DTYPE(r->cos.dtype), axes, size, &r->sin));
    r->pairs = (int)size.columns;
    if (args->rotary_base.set)
        return FAIL(AK_INVALID, "give rotary_base or rotary_cos and rotary_sin, not both");
    if (!r->by_token) {
        const int tokens =
            max_int(d->new_keys.rows, r->same_queries ? 1 : d->attention.queries.rows);
        r->last_start = (int)size.rows - tokens;
        if (r->last_start >= 0) return AK_OK;
        return FAIL(AK_INVALID, "rotary_cos has %" PRId64 " rows, fewer than the call's %d tokens",
                    size.rows, tokens);
    }
    if (given(ARGUMENT(args, rotary_start)))
        return FAIL(AK_INVALID, "rotary_start has no meaning for tables with a row for each token");
    size.samples = d->attention.samples;
    size.rows = max_int(d->attention.queries.rows, d->new_keys.rows);
    return ak_read_broadcast(cos, FLOAT_DTYPES, axes, &size, &r->cos);
}

static ak_status read_rotary(const ak_decode_args *args, decode_problem *d) {
    rotary *r = &d->rotation;
    const bool tables = given(ARGUMENT(args, rotary_cos)) || given(ARGUMENT(args, rotary_sin));
    if (!tables && !args->rotary_size.set) {
        if (!args->rotary_base.set && !given(ARGUMENT(args, rotary_start))) return AK_OK;
        return FAIL(AK_INVALID, "rotary_base and rotary_start need rotary_size");
    }
    r->last_start = AK_MAX_LENGTH;
    r->same_queries = args->rotary_same_queries;
    if (tables) TRY(read_rotary_tables(args, d));
    const int64_t size = args->rotary_size.set ? args->rotary_size.value : 2 * (int64_t)r->pairs;
    if (size < 0 || size % 2 || size > d->attention.head_size || (tables && size / 2 != r->pairs))
        return FAIL(AK_INVALID,
                    "the rotary size is %" PRId64 ", but must be even, at most the head size %d, "
                    "and twice the width of any tables",
                    size, d->attention.head_size);
    const float base = args->rotary_base.set ? args->rotary_base.value : DEFAULT_ROTARY_BASE;
    if (!(base > 0 && isfinite(base)))
        return FAIL(AK_INVALID, "rotary_base is %g, but must be positive and finite", base);
    if (size && !has(&d->new_k))
        return FAIL(AK_INVALID, "rotary embedding needs k and v, whose positions the queries take");
    r->pairs = (int)size / 2;
    r->ratio = r->pairs && !tables ? pow(base, -1.0 / r->pairs) : 1;
    r->interleaved = args->rotary_interleaved;
    return ak_read_integers(ARGUMENT(args, rotary_start), d->attention.samples, true, &r->start);
}

static ak_status read_chosen_heads(const ak_decode_args *args, decode_problem *d) {
    extents size;
    d->chosen_count = -1;
    if (!given(ARGUMENT(args, heads))) return AK_OK;
    TRY(ak_read_extents(ARGUMENT(args, heads), INTEGER_DTYPES, "s", &size));
    d->chosen_count = (int)size.samples;
    return ak_read_integers(ARGUMENT(args, heads), size.samples, false, &d->chosen);
}

/* The options that decode has in common with attention go through attention's checks. */
static ak_status describe(const ak_decode_args *args, decode_problem *d) {
    const ak_attention_args options = {.key_begin = args->key_begin,
                                       .causal = args->causal,
                                       .window_left = args->window_left,
                                       .window_right = args->window_right,
                                       .scale = args->scale,
                                       .softcap = args->softcap,
                                       .alibi_slopes = args->alibi_slopes,
                                       .sinks = args->sinks,
                                       .deterministic = args->deterministic};
    int slots;
    *d = (decode_problem){0};
    TRY(read_tensors(args, d, &slots));
    TRY(ak_read_options(&options, &d->attention));
    d->attention.keep_scale = d->attention.out_scale = d->attention.value_scale = 1;
    TRY(read_lengths(args, slots, d));
    TRY(read_rotary(args, d));
    return read_chosen_heads(args, d);
}

/* Checks the values of heads, lengths and pages, which the host can see only in a CPU call. */
static ak_status check_steps(const decode_problem *d) {
    for (int i = 0; i < d->chosen_count; i++)
        if (!is_chosen_valid(d, i))
            return FAIL(AK_INVALID, "heads has %" PRId64 " for %d heads, but %s",
                        integer_at(&d->chosen, i), d->attention.heads, ak_fault_rule(BAD_HEAD));
    for (int sample = 0; sample < d->attention.samples; sample++) {
        decode_step step;
        fault kind = find_step(d, sample, &step);
        if (!kind && !pages_are_valid(&d->attention.cache, sample, step.at.used, 0, 1))
            kind = BAD_PAGE;
        if (kind)
            return FAIL(AK_INVALID, "sample %d has length %" PRId64 " and %d new keys, but %s",
                        sample, step.tokens.length, d->new_keys.rows, ak_fault_rule(kind));
    }
    return AK_OK;
}

/* Fixed scales are only read, so they may broadcast, or be one tensor. */
static ak_status check_overlap(const ak_decode_args *args, const decode_problem *d,
                               const cache_scales *scales) {
    tensor_use uses[MAX_FIELDS];
    const int count = ak_list_uses(&ak_decode_fields, args, d->new_keys.rows > 0, uses);
    for (tensor_use *use = uses; use < uses + count; use++) {
        if (use->argument.tensor == &args->k_scale) use->written &= scales->k.per_token;
        if (use->argument.tensor == &args->v_scale) use->written &= scales->v.per_token;
    }
    return ak_check_uses(uses, count);
}

static ak_status decode_on_gpu(const decode_problem *d, ak_call *call) {
    if (!is_8_bit(d->attention.k.dtype)) return ak_cuda_decode(d, call);
    return FAIL(AK_UNSUPPORTED,
                "k_cache and v_cache are 8-bit, which only the CPU takes; on a GPU they must have "
                "q's dtype");
}

static ak_status decode(const ak_decode_args *given_args, ak_call *call) {
    ak_decode_args args;
    decode_problem d;
    cache_scales scales;
    TRY(ak_check_context(call->context));
    TRY(ak_read_args(&ak_decode_fields, &args, given_args));
    TRY(describe(&args, &d));
    TRY(ak_read_cache_scales(&args, &scales));
    if (!call->measure) TRY(check_overlap(&args, &d, &scales));
    if (call->context->device != AK_CPU) return decode_on_gpu(&d, call);
    if (!call->measure) TRY(check_steps(&d));
    if (!call->measure) TRY(ak_check_scaled_values(&d, &scales));
    return ak_cpu_decode(&d, &scales, call);
}

ak_status ak_decode(const ak_decode_args *args, const ak_context *context) {
    return decode(args, &(ak_call){.context = context});
}

ak_status ak_decode_workspace(const ak_decode_args *args, const ak_context *context,
                              size_t *bytes) {
    if (!bytes) return FAIL(AK_INVALID, "bytes is NULL");
    *bytes = 0;
    return decode(args, &(ak_call){.context = context, .measure = bytes});
}
