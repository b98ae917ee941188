#include "api/attention_args.h"

#include <inttypes.h>

#include "api/args.h"
#include "api/mask.h"
#include "core/sequence.h"

static bool has_offsets(const side *s) { return s->offsets.data != NULL; }

ak_status ak_read_query_rows(const attention_problem *p, argument a, int columns, view *v) {
    const extents size = {p->samples, p->heads, p->queries.rows, columns};
    return ak_read_view(a, DTYPE(p->q.dtype), token_axes(has_offsets(&p->queries)), size, v);
}

ak_status ak_read_key_rows(const attention_problem *p, argument a, int columns, view *v) {
    const extents size = {p->samples, p->kv_heads, p->keys.rows, columns};
    return ak_read_view(a, DTYPE(p->q.dtype), token_axes(has_offsets(&p->keys)), size, v);
}

ak_status ak_read_lse(const attention_problem *p, argument a, view *v) {
    const extents size = {p->samples, p->heads, p->queries.rows, 1};
    return ak_read_view(a, DTYPE(AK_F32), lse_axes(has_offsets(&p->queries)), size, v);
}

ak_status ak_read_heads(extents q, int64_t kv_heads, int64_t v_columns, attention_problem *p) {
    TRY(ak_check_head_size("q", q.columns));
    TRY(ak_check_head_size("v", v_columns));
    if (kv_heads == 0 ? q.heads != 0 : q.heads < kv_heads || q.heads % kv_heads != 0)
        return FAIL(AK_INVALID, "q has %" PRId64 " heads, not a multiple of k's %" PRId64, q.heads,
                    kv_heads);
    p->heads = (int)q.heads;
    p->kv_heads = (int)kv_heads;
    p->group = kv_heads ? (int)(q.heads / kv_heads) : 1;
    p->head_size = (int)q.columns;
    p->v_head_size = (int)v_columns;
    return AK_OK;
}

ak_status ak_read_samples(extents q, argument q_offsets, attention_problem *p) {
    if (given(q_offsets)) {
        extents offsets;
        TRY(ak_read_extents(q_offsets, INTEGER_DTYPES, "s", &offsets));
        if (offsets.samples == 0)
            return FAIL(AK_INVALID, "q_offsets is empty, but must have B + 1 elements");
        q.samples = offsets.samples - 1;
    }
    p->samples = (int)q.samples;
    p->queries.rows = (int)q.rows;
    return ak_read_integers(q_offsets, q.samples + 1, false, &p->queries.offsets);
}

static ak_status read_sizes(const ak_attention_args *args, attention_problem *p) {
    const argument q_offsets = ARGUMENT(args, q_offsets), k_offsets = ARGUMENT(args, k_offsets);
    extents q, k, v;
    TRY(ak_read_extents(ARGUMENT(args, q), FLOAT_DTYPES, token_axes(given(q_offsets)), &q));
    TRY(ak_read_extents(ARGUMENT(args, k), FLOAT_DTYPES, token_axes(given(k_offsets)), &k));
    TRY(ak_read_extents(ARGUMENT(args, v), FLOAT_DTYPES, token_axes(given(k_offsets)), &v));
    TRY(ak_read_heads(q, k.heads, v.columns, p));
    TRY(ak_read_samples(q, q_offsets, p));
    p->keys.rows = (int)k.rows;
    return ak_read_integers(k_offsets, p->samples + 1, false, &p->keys.offsets);
}

static ak_status read_tokens(const ak_attention_args *args, attention_problem *p) {
    p->q.dtype = args->q.dtype;
    TRY(ak_read_query_rows(p, ARGUMENT(args, q), p->head_size, &p->q));
    TRY(ak_read_key_rows(p, ARGUMENT(args, k), p->head_size, &p->k));
    TRY(ak_read_key_rows(p, ARGUMENT(args, v), p->v_head_size, &p->v));
    TRY(ak_read_query_rows(p, ARGUMENT(args, out), p->v_head_size, &p->out));
    return given(ARGUMENT(args, lse)) ? ak_read_lse(p, ARGUMENT(args, lse), &p->lse) : AK_OK;
}

ak_status ak_read_bound(const char *name, ak_optional_int option, int64_t *rows) {
    if (option.value < 0)
        return FAIL(AK_INVALID, "%s is %" PRId64 ", but must not be negative", name, option.value);
    *rows = option.set ? min_i64(option.value, NO_WINDOW) : NO_WINDOW;
    return AK_OK;
}

static void limit_side(side *s, int64_t limit) {
    s->limit = s->max_length = has_offsets(s) ? (int)min_i64(limit, s->rows) : s->rows;
}

static ak_status read_length_limit(const ak_attention_args *args, attention_problem *p) {
    int64_t limit = 0;
    TRY(ak_read_bound("length_limit", args->length_limit, &limit));
    if (args->length_limit.set && !is_varlen(p))
        return FAIL(AK_INVALID, "length_limit is given without q_offsets or k_offsets");
    limit_side(&p->queries, limit);
    limit_side(&p->keys, limit);
    return AK_OK;
}

static ak_status read_visibility(const ak_attention_args *args, attention_problem *p) {
    if (args->alignment != AK_BOTTOM_RIGHT && args->alignment != AK_TOP_LEFT)
        return FAIL(AK_INVALID, "alignment is %d, not AK_BOTTOM_RIGHT or AK_TOP_LEFT",
                    (int)args->alignment);
    p->top_left = args->alignment == AK_TOP_LEFT;
    if (p->top_left && given(ARGUMENT(args, diagonal)))
        return FAIL(AK_INVALID, "diagonal replaces the alignment, which must not be top-left too");
    TRY(ak_read_integers(ARGUMENT(args, key_begin), p->samples, true, &p->key_begin));
    TRY(ak_read_integers(ARGUMENT(args, key_end), p->samples, true, &p->key_end));
    TRY(ak_read_integers(ARGUMENT(args, diagonal), p->samples, true, &p->diagonal));
    TRY(ak_read_bound("window_left", args->window_left, &p->window_left));
    TRY(ak_read_bound("window_right", args->window_right, &p->window_right));
    if (args->causal) p->window_right = 0;
    return AK_OK;
}

/* Reads a mask or a bias. On a varlen side, its extent limits the samples' lengths. */
static ak_status read_score_tensor(argument a, unsigned dtypes, attention_problem *p, view *v) {
    if (!given(a)) return AK_OK;
    extents size = {p->samples, p->heads, has_offsets(&p->queries) ? -1 : p->queries.rows,
                    has_offsets(&p->keys) ? -1 : p->keys.rows};
    TRY(ak_read_broadcast(a, dtypes, "shrc", &size, v));
    if (size.rows != 1) p->queries.max_length = min_int(p->queries.max_length, (int)size.rows);
    if (size.columns != 1) p->keys.max_length = min_int(p->keys.max_length, (int)size.columns);
    return AK_OK;
}

/* The queries and the keys that a table of size->columns entries is for. */
static ak_status read_line(const attention_problem *p, extents *size) {
    const int64_t entries = size->columns;
    const bool packed_q = has_offsets(&p->queries), packed_k = has_offsets(&p->keys);
    size->rows = !packed_q  ? p->queries.rows
                 : packed_k ? (entries + 1) / 2
                            : entries + 1 - p->keys.rows;
    size->columns = !packed_k ? p->keys.rows : packed_q ? size->rows : entries + 1 - size->rows;
    if (size->rows >= 0 && size->columns >= 0 &&
        entries == max_i64(size->rows + size->columns - 1, 0))
        return AK_OK;
    return FAIL(AK_INVALID,
                "bias has %" PRId64 " entries, but by distance it must have Lq + Lk - 1%s", entries,
                packed_q && packed_k ? ", which is odd if both sides are packed" : "");
}

static ak_status read_grid(const attention_problem *p, int64_t width, extents *size) {
    const int64_t queries = p->queries.rows, keys = p->keys.rows, entries = size->columns;
    if (has_offsets(&p->queries) || has_offsets(&p->keys))
        return FAIL(AK_INVALID, "bias_grid_width cannot be given with offsets");
    if (width < 0 || width > AK_MAX_LENGTH || queries % width || keys % width)
        return FAIL(AK_INVALID,
                    "bias_grid_width is %" PRId64 ", but must be positive and divide %" PRId64
                    " queries and %" PRId64 " keys",
                    width, queries, keys);
    const int64_t rows = max_i64((queries + keys) / width - 1, 0), columns = 2 * width - 1;
    size->rows = queries;
    size->columns = keys;
    if (entries == rows * columns) return AK_OK;
    return FAIL(AK_INVALID,
                "bias has %" PRId64 " entries, but in this grid it must have %" PRId64
                " x %" PRId64,
                entries, rows, columns);
}

ak_status ak_read_table_extents(const attention_problem *p, int64_t grid_width, extents *size) {
    return grid_width ? read_grid(p, grid_width, size) : read_line(p, size);
}

void ak_view_table_by_pair(extents size, divisor grid, view *v) {
    v->row_stride = size.rows > 1 ? -v->column_stride : 0;
    if (size.rows > 1) v->data += place_of((int)size.rows - 1, grid) * v->column_stride;
    if (size.columns <= 1) v->column_stride = 0;
}

static ak_status read_bias(const ak_attention_args *args, attention_problem *p) {
    const argument bias = ARGUMENT(args, bias);
    const unsigned dtypes = DTYPE(AK_F32) | DTYPE(p->q.dtype);
    if (args->bias_grid_width && !args->bias_by_distance)
        return FAIL(AK_INVALID, "bias_grid_width is set without bias_by_distance");
    if (!args->bias_by_distance) return read_score_tensor(bias, dtypes, p, &p->bias);
    if (!given(bias)) return FAIL(AK_INVALID, "bias_by_distance is set without a bias");
    extents size = {p->samples, p->heads, 1, -1};
    TRY(ak_read_broadcast(bias, dtypes, "shc", &size, &p->bias));
    TRY(ak_read_table_extents(p, args->bias_grid_width, &size));
    p->queries.max_length = min_int(p->queries.max_length, (int)size.rows);
    p->keys.max_length = min_int(p->keys.max_length, (int)size.columns);
    /* Or else it is a plain row or column. */
    p->bias_by_distance =
        size.rows > 1 && size.columns > 1 && p->queries.max_length && p->keys.max_length;
    if (p->bias_by_distance && args->bias_grid_width > 1)
        p->bias_grid = divisor_of((int)args->bias_grid_width);
    ak_view_table_by_pair(size, p->bias_grid, &p->bias);
    return AK_OK;
}

/* Like a mask, it limits the samples' lengths on a varlen side. */
static ak_status read_prepared_mask(const ak_attention_args *args, attention_problem *p) {
    if (!ak_is_mask_given(&args->prepared_mask)) return AK_OK;
    if (has(&p->mask)) return FAIL(AK_INVALID, "mask and prepared_mask cannot both be given");
    TRY(ak_read_prepared_mask("prepared_mask", &args->prepared_mask, &p->prepared));
    const mask_shape shape = p->prepared.shape;
    side *const sides[] = {[BY_QUERY] = &p->queries, [BY_KEY] = &p->keys};
    bool fits = (shape.samples == 1 || shape.samples == p->samples) &&
                (shape.heads == 1 || shape.heads == p->heads);
    for (int i = 0; i < COUNT_OF(sides); i++) {
        fits &= has_offsets(sides[i]) || shape.length[i] == sides[i]->rows;
        sides[i]->max_length = min_int(sides[i]->max_length, shape.length[i]);
    }
    if (fits) return AK_OK;
    return FAIL(AK_INVALID,
                "the mask was prepared for shape (%d, %d, %d, %d), but the call has %d samples, %d "
                "heads, %d queries and %d keys",
                shape.samples, shape.heads, shape.length[BY_QUERY], shape.length[BY_KEY],
                p->samples, p->heads, p->queries.rows, p->keys.rows);
}

static ak_status read_scoring(const ak_attention_args *args, attention_problem *p) {
    p->scale = args->scale.set ? args->scale.value : (float)(1 / sqrt(p->head_size));
    if (!isfinite(p->scale)) return FAIL(AK_INVALID, "scale is %g, but must be finite", p->scale);
    p->softcap = args->softcap;
    if (p->softcap != 0 && !(p->softcap > 0 && isnormal(p->softcap)))
        return FAIL(AK_INVALID, "softcap is %g, but must be positive and finite, or 0 for none",
                    p->softcap);
    p->allow_tf32 = args->allow_tf32;

    TRY(read_score_tensor(ARGUMENT(args, mask), DTYPE(AK_BOOL), p, &p->mask));
    TRY(read_prepared_mask(args, p));
    TRY(read_bias(args, p));
    extents heads = {.samples = p->samples, .heads = p->heads};
    if (given(ARGUMENT(args, sinks)))
        TRY(ak_read_view(ARGUMENT(args, sinks), FLOAT_DTYPES, "h", heads, &p->sinks));
    if (given(ARGUMENT(args, alibi_slopes)))
        TRY(ak_read_broadcast(ARGUMENT(args, alibi_slopes), FLOAT_DTYPES, "sh", &heads, &p->alibi));
    return AK_OK;
}

ak_status ak_read_options(const ak_attention_args *args, attention_problem *p) {
    p->deterministic = args->deterministic;
    TRY(read_visibility(args, p));
    return read_scoring(args, p);
}

static ak_status read_dropout(const ak_attention_args *args, attention_problem *p) {
    if (!(args->dropout >= 0 && args->dropout <= 1))
        return FAIL(AK_INVALID, "dropout is %g, but must be 0 to 1", args->dropout);
    p->keep_scale = args->dropout == 1 ? 0 : 1 / (1 - args->dropout);
    if (args->dropout == 0 && !given(ARGUMENT(args, dropout_seed))) return AK_OK;
    extents one = {.samples = 1};
    view seed;
    TRY(ak_read_broadcast(ARGUMENT(args, dropout_seed), DTYPE(AK_I64), "s", &one, &seed));
    if (args->dropout > 0) p->dropout_seed = args->dropout_seed.data;
    p->drop_below = (uint32_t)fmin(ldexp(args->dropout, 32), UINT32_MAX);
    return AK_OK;
}

static ak_status read_weighting(const ak_attention_args *args, attention_problem *p) {
    TRY(read_dropout(args, p));
    p->out_scale = args->out_scale.set ? args->out_scale.value : 1;
    if (!isnormal(p->out_scale))
        return FAIL(AK_INVALID, "out_scale is %g, but must be finite and not 0", p->out_scale);
    p->value_scale = p->out_scale * p->keep_scale;
    p->product_scale = p->out_scale * p->scale;
    p->upper_triangle = args->upper_triangle;
    return AK_OK;
}

ak_status ak_describe_attention(const ak_attention_args *given_args, ak_attention_args *args,
                                attention_problem *p) {
    TRY(ak_read_args(&ak_attention_fields, args, given_args));
    memset(p, 0, sizeof *p);
    TRY(read_sizes(args, p));
    TRY(read_tokens(args, p));
    TRY(read_length_limit(args, p));
    TRY(ak_read_options(args, p));
    return read_weighting(args, p);
}

ak_status ak_read_gradients(const ak_attention_backward_args *args, const attention_problem *p,
                            attention_gradients *grads) {
    if (!has(&p->lse)) return FAIL(AK_INVALID, "the backward needs the forward's lse");
    *grads = (attention_gradients){.deterministic = args->deterministic || p->deterministic};
    TRY(ak_read_query_rows(p, ARGUMENT(args, grad_out), p->v_head_size, &grads->out));
    TRY(ak_read_query_rows(p, ARGUMENT(args, grad_q), p->head_size, &grads->q));
    TRY(ak_read_key_rows(p, ARGUMENT(args, grad_k), p->head_size, &grads->k));
    TRY(ak_read_key_rows(p, ARGUMENT(args, grad_v), p->v_head_size, &grads->v));
    const argument grad_lse = ARGUMENT(args, grad_lse);
    return given(grad_lse) ? ak_read_lse(p, grad_lse, &grads->lse) : AK_OK;
}

ak_status ak_refuse_offsets(const side *s, fault kind, int sample) {
    return FAIL(AK_INVALID, "sample %d has offsets %" PRId64 " and %" PRId64 " in %d rows, but %s",
                sample, integer_at(&s->offsets, sample), integer_at(&s->offsets, sample + 1),
                s->rows, ak_fault_rule(kind));
}

static ak_status refuse_keys(const attention_problem *p, const sequence *s, fault kind) {
    if (kind == BAD_MASK) return FAIL(AK_INVALID, "%s", ak_fault_rule(kind));
    if (kind == BAD_DIAGONAL)
        return FAIL(AK_INVALID, "sample %d has diagonal %" PRId64 ", but %s", s->sample,
                    integer_at(&p->diagonal, s->sample), ak_fault_rule(kind));
    return FAIL(AK_INVALID, "sample %d uses keys %" PRId64 " to %" PRId64 " of %d, but %s",
                s->sample, p->key_begin.data ? integer_at(&p->key_begin, s->sample) : 0,
                p->key_end.data ? integer_at(&p->key_end, s->sample) : s->k_length, s->k_length,
                ak_fault_rule(kind));
}

ak_status ak_check_sequences(const attention_problem *p, const ak_call *call) {
    if (call->context->device != AK_CPU || call->measure) return AK_OK;
    for (int sample = 0; sample < p->samples; sample++) {
        sequence s;
        fault kind = offsets_fault(p, sample);
        if (kind)
            return ak_refuse_offsets(kind == BAD_Q_OFFSETS ? &p->queries : &p->keys, kind, sample);
        kind = find_sequence(p, p->samples, sample, &s);
        if (kind) return refuse_keys(p, &s, kind);
    }
    return AK_OK;
}
