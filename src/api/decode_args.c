#include "api/decode_args.h"

#include <inttypes.h>

#include "api/args.h"
#include "api/attention_args.h"
#include "api/cache_scales.h"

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

/* For an argument that counts slots through the whole cache. */
static ak_status read_page_slots(const ak_decode_args *args, argument a, decode_problem *d) {
    const int64_t pages = args->v_cache.shape[0], page_slots = args->v_cache.shape[1];
    if (pages * page_slots > INT32_MAX)
        return FAIL(AK_UNSUPPORTED,
                    "the cache has %" PRId64 " pages of %" PRId64
                    " slots, but with `%s` it must have under 2^31 in all",
                    pages, page_slots, a.name);
    d->page_slots = divisor_of((int)page_slots);
    return AK_OK;
}

/* The first option of the call that goes by the distance or the place of a key, or NULL. */
static const char *positional_option(const ak_decode_args *args) {
    if (args->window_left.set || args->window_right.set) return "a window";
    if (args->attention_chunk) return "attention_chunk";
    if (args->ring) return "a ring";
    return given(ARGUMENT(args, alibi_slopes)) ? "alibi_slopes" : NULL;
}

static ak_status check_key_slots_options(const ak_decode_args *args) {
    if (!given(ARGUMENT(args, key_slots))) return AK_OK;
    const argument tensors[] = {ARGUMENT(args, page_table), ARGUMENT(args, k),
                                ARGUMENT(args, v),          ARGUMENT(args, q_offsets),
                                ARGUMENT(args, key_begin),  ARGUMENT(args, tree_mask),
                                ARGUMENT(args, heads)};
    const char *excluded = args->causal ? "causal" : positional_option(args);
    for (int i = 0; i < COUNT_OF(tensors) && !excluded; i++)
        if (given(tensors[i])) excluded = tensors[i].name;
    if (!excluded) return AK_OK;
    return FAIL(AK_INVALID, "key_slots excludes %s, since it alone says what a query sees",
                excluded);
}

/* `capacity` receives K, the entries of a list. */
static ak_status read_key_slots(const ak_decode_args *args, decode_problem *d, int *capacity) {
    const argument a = ARGUMENT(args, key_slots);
    extents size;
    TRY(ak_read_extents(a, INTEGER_DTYPES, "src", &size));
    size.samples = d->attention.samples;
    size.rows = d->attention.queries.rows;
    *capacity = (int)size.columns;
    TRY(read_page_slots(args, a, d));
    return ak_read_view(a, INTEGER_DTYPES, "src", size, &d->key_slots);
}

/* `capacity` receives L, a sample's slots. */
static ak_status read_pages(const ak_decode_args *args, extents cache, attention_problem *p,
                            int *capacity) {
    const argument a = ARGUMENT(args, page_table);
    *capacity = (int)cache.rows;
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
    *capacity = (int)(size.rows * cache.rows);
    p->cache.table = (integers){table.data, table.sample_stride, table.dtype == AK_I64};
    p->cache.entry_stride = table.row_stride;
    /* Pages affect a GPU's choice of kernel, which `deterministic` keeps from depending on M. */
    const bool paged = size.rows > 1 || (args->deterministic && args->page_table.rank == 2);
    p->cache.page_size = divisor_of(paged ? (int)cache.rows : 0);
    return AK_OK;
}

static ak_status read_queries(const ak_decode_args *args, extents q, attention_problem *p) {
    const argument offsets = ARGUMENT(args, q_offsets);
    int64_t most = 0;
    TRY(ak_read_bound("max_queries", args->max_queries, &most));
    if (!given(offsets) && (args->max_queries.set || given(ARGUMENT(args, k_offsets))))
        return FAIL(AK_INVALID, "%s is given without q_offsets",
                    args->max_queries.set ? "max_queries" : "k_offsets");
    p->queries = dense_side((int)q.rows);
    p->queries.max_length = (int)min_i64(q.rows, most);
    TRY(ak_read_samples(q, offsets, p));
    p->q.dtype = args->q.dtype;
    TRY(ak_read_query_rows(p, ARGUMENT(args, q), p->head_size, &p->q));
    TRY(ak_read_query_rows(p, ARGUMENT(args, out), p->v_head_size, &p->out));
    return given(ARGUMENT(args, lse)) ? ak_read_lse(p, ARGUMENT(args, lse), &p->lse) : AK_OK;
}

/* `capacity` receives L. */
static ak_status read_tensors(const ak_decode_args *args, decode_problem *d, int *capacity) {
    attention_problem *p = &d->attention;
    extents q, cache;
    const char *axes = token_axes(given(ARGUMENT(args, q_offsets)));
    TRY(ak_read_extents(ARGUMENT(args, q), FLOAT_DTYPES, axes, &q));
    const unsigned cache_dtypes = DTYPE(args->q.dtype) | EIGHT_BIT_DTYPES;
    TRY(ak_read_extents(ARGUMENT(args, v_cache), cache_dtypes, "srhc", &cache));
    TRY(ak_read_heads(q, cache.heads, cache.columns, p));
    TRY(read_queries(args, q, p));
    TRY(ak_read_view(ARGUMENT(args, v_cache), cache_dtypes, "srhc", cache, &p->v));
    TRY(read_key_cache(args, cache, p));
    if (given(ARGUMENT(args, qv)))
        TRY(ak_read_query_rows(p, ARGUMENT(args, qv), p->v_head_size, &d->qv));
    p->cache.pages = (int)cache.samples;
    return given(ARGUMENT(args, key_slots)) ? read_key_slots(args, d, capacity)
                                            : read_pages(args, cache, p, capacity);
}

/* An integer for each row of a side. */
static ak_status read_token_integers(argument a, const decode_problem *d, const side *s, view *v) {
    const extents size = {.samples = d->attention.samples, .rows = s->rows};
    return ak_read_view(a, INTEGER_DTYPES, is_ragged(d) ? "r" : "sr", size, v);
}

static ak_status read_slots(const ak_decode_args *args, decode_problem *d) {
    if (!given(ARGUMENT(args, slots))) return AK_OK;
    TRY(read_page_slots(args, ARGUMENT(args, slots), d));
    return read_token_integers(ARGUMENT(args, slots), d, &d->new_keys, &d->slots);
}

static ak_status read_new_tokens(const ak_decode_args *args, decode_problem *d) {
    const attention_problem *p = &d->attention;
    const argument offsets = ARGUMENT(args, k_offsets);
    if (!given(ARGUMENT(args, k)) && !given(ARGUMENT(args, v))) {
        if (!given(offsets) && !given(ARGUMENT(args, slots))) return AK_OK;
        return FAIL(AK_INVALID, "%s is given without k and v",
                    given(offsets) ? "k_offsets" : "slots");
    }
    const unsigned dtype = DTYPE(p->q.dtype);
    const char *axes = token_axes(is_ragged(d));
    extents size;
    TRY(ak_read_extents(ARGUMENT(args, k), dtype, axes, &size));
    d->new_keys = is_ragged(d) && !given(offsets) ? p->queries : dense_side((int)size.rows);
    TRY(ak_read_integers(offsets, p->samples + 1, false, &d->new_keys.offsets));
    size = (extents){p->samples, p->kv_heads, d->new_keys.rows, p->head_size};
    TRY(ak_read_view(ARGUMENT(args, k), dtype, axes, size, &d->new_k));
    size.columns = p->v_head_size;
    TRY(ak_read_view(ARGUMENT(args, v), dtype, axes, size, &d->new_v));
    return read_slots(args, d);
}

static ak_status read_lengths(const ak_decode_args *args, int capacity, decode_problem *d) {
    attention_problem *p = &d->attention;
    const bool listed = given(ARGUMENT(args, lengths));
    p->cache.ring = divisor_of(args->ring ? capacity : 0);
    p->keys = dense_side(p->cache.ring.value ? AK_MAX_LENGTH : capacity);
    if (p->cache.ring.value) p->window_left = min_i64(p->window_left, capacity - 1);

    if (listed && args->length.set) return FAIL(AK_INVALID, "give lengths or length, not both");
    if (has(&d->new_k) && !listed && !args->length.set)
        return FAIL(AK_INVALID, "k and v need lengths or length, to say where they go");
    if (args->lengths_include_new && !listed)
        return FAIL(AK_INVALID, "lengths_include_new is set without lengths");
    const int64_t length = listed ? 0 : args->length.set ? args->length.value : capacity;
    const int fresh = is_ragged(d) ? 0 : d->new_keys.rows; /* that each sample is known to have */
    if (fresh > capacity || length < 0 || length > p->keys.rows - fresh)
        return FAIL(AK_INVALID, "the length is %" PRId64 " before %d new keys in %d slots, but %s",
                    length, fresh, capacity, ak_fault_rule(BAD_LENGTH));
    d->lengths_include_new = args->lengths_include_new;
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
        const int queries = r->same_queries ? 1 : d->attention.queries.rows;
        const int tokens = is_ragged(d) ? 0 : max_int(d->new_keys.rows, queries);
        r->last_start = (int)size.rows - tokens;
        if (r->last_start >= 0) return AK_OK;
        return FAIL(AK_INVALID, "rotary_cos has %" PRId64 " rows, fewer than the call's %d tokens",
                    size.rows, tokens);
    }
    if (given(ARGUMENT(args, rotary_start)))
        return FAIL(AK_INVALID, "rotary_start has no meaning for tables with a row for each token");
    if (given(ARGUMENT(args, k_offsets)))
        return FAIL(AK_INVALID, "k_offsets excludes rotary tables with a row for each token");
    size.samples = is_ragged(d) ? 1 : d->attention.samples;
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

static ak_status read_tree(const ak_decode_args *args, decode_problem *d) {
    if (!given(ARGUMENT(args, tree_mask))) return AK_OK;
    const char *excluded = positional_option(args);
    if (!excluded && d->rotation.pairs && !d->rotation.by_token)
        excluded = "rotary embedding by position";
    if (excluded)
        return FAIL(AK_INVALID, "tree_mask excludes %s, since a draft's position is not its depth",
                    excluded);
    return read_token_integers(ARGUMENT(args, tree_mask), d, &d->attention.queries, &d->tree);
}

static ak_status read_chunk_and_sms(const ak_decode_args *args, decode_problem *d) {
    int64_t chunk = 0, sms = 0;
    TRY(ak_read_bound("attention_chunk", (ak_optional_int)AK_SET(args->attention_chunk), &chunk));
    TRY(ak_read_bound("free_sms", (ak_optional_int)AK_SET(args->free_sms), &sms));
    if (chunk) d->chunk = divisor_of((int)min_i64(chunk, AK_MAX_LENGTH));
    d->free_sms = (int)sms;
    return AK_OK;
}

/* The options that decode has in common with attention go through attention's checks. */
static ak_status read_options(const ak_decode_args *args, attention_problem *p) {
    const ak_optional_float latent_scale = AK_SET((float)(1 / sqrt(p->head_size + p->v_head_size)));
    const bool latent = given(ARGUMENT(args, qv)) && !args->scale.set;
    const ak_attention_args options = {.key_begin = args->key_begin,
                                       .causal = args->causal,
                                       .window_left = args->window_left,
                                       .window_right = args->window_right,
                                       .scale = latent ? latent_scale : args->scale,
                                       .softcap = args->softcap,
                                       .alibi_slopes = args->alibi_slopes,
                                       .sinks = args->sinks,
                                       .deterministic = args->deterministic};
    p->keep_scale = p->out_scale = p->value_scale = 1;
    return ak_read_options(&options, p);
}

ak_status ak_describe_decode(const ak_decode_args *given_args, ak_decode_args *args,
                             decode_problem *d) {
    int capacity;
    TRY(ak_read_args(&ak_decode_fields, args, given_args));
    *d = (decode_problem){0};
    TRY(check_key_slots_options(args));
    TRY(read_tensors(args, d, &capacity));
    TRY(read_new_tokens(args, d));
    TRY(read_options(args, &d->attention));
    TRY(read_lengths(args, capacity, d));
    TRY(read_rotary(args, d));
    TRY(read_chosen_heads(args, d));
    TRY(read_chunk_and_sms(args, d));
    TRY(read_tree(args, d));
    return ak_read_cache_scales(args, &d->attention.cache.scales);
}
