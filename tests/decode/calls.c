/* A fixture's calls, and the verdict on their results. */
#include "decode/places.h"
#include "support/gpu.h"
#include "support/scratch.h"

static void narrow(ak_tensor *t, int axis, int step, int steps) {
    if (!t->data) return;
    t->shape[axis] /= steps;
    t->data = (char *)t->data + step * t->shape[axis] * t->strides[axis] * element_bytes(t->dtype);
}

static ak_decode_args args_of_step(const decode_calls *calls, int step) {
    ak_decode_args args = calls->args;
    if (calls->steps == 1) return args;
    ak_tensor *const by_token[] = {&args.q, &args.qv, &args.k, &args.v, &args.out, &args.lengths};
    for (int i = 0; i < LENGTH(by_token); i++) narrow(by_token[i], 1, step, calls->steps);
    narrow(&args.lse, 2, step, calls->steps);
    args.lengths.rank = 1;
    return args;
}

static ak_status call_earlier_layer(ak_decode_args args, earlier_layer kind,
                                    const ak_context *context) {
    if (kind == OTHER_SCALE) args.scale = (ak_optional_float)AK_SET(0.001F);
    if (kind == OTHER_WINDOW) args.window_left = (ak_optional_int)AK_SET(3);
    return ak_decode(&args, context);
}

static ak_status call_steps(const void *data, const ak_context *context) {
    const decode_calls *calls = data;
    ak_status status = AK_OK;
    for (int step = 0; step < calls->steps && status == AK_OK; step++) {
        ak_decode_args args = args_of_step(calls, step);
        uint64_t schedule_key = 0;
        if (calls->earlier) {
            args.schedule_key = &schedule_key;
            status = call_earlier_layer(args, calls->earlier, context);
        }
        if (status == AK_OK) status = ak_decode(&args, context);
    }
    return status;
}

static ak_status measure_steps(const void *calls, const ak_context *context, size_t *bytes) {
    const ak_decode_args args = args_of_step(calls, 0);
    return ak_decode_workspace(&args, context, bytes);
}

const operation decode_steps = {call_steps, measure_steps};

/* Copies between a cache's rows and FasterTransformer's order, as rows of one chunk each. */
static void repack(array rows, array chunks, bool to_chunks) {
    const int width = chunks.shape[COLUMNS];
    FOR_EACH(rows, s, h, r, c) {
        double *in_chunk = at(&chunks, s, h, c / width * rows.shape[ROWS] + r, c % width);
        double *in_row = at(&rows, s, h, r, c);
        *(to_chunks ? in_chunk : in_row) = *(to_chunks ? in_row : in_chunk);
    }
}

/* Two tensors that are like keys and values. The case says whether they share their rows. */
typedef struct {
    ak_tensor k, v;
} tensor_pair;

static tensor_pair stage_pair(stage *s, const decode_case *c, array k, array v, ak_dtype dtype,
                              const char *axes, layout order) {
    if (!c->joined || !v.data) {
        const ak_tensor first = stage_input(s, k, dtype, axes, order);
        return (tensor_pair){first, stage_input(s, v, dtype, axes, order)};
    }
    const ak_tensor rows = stage_input(s, side_by_side(v, k), dtype, axes, order);
    const int last = rows.rank - 1;
    tensor_pair parts = {rows, rows};
    parts.k.shape[last] = c->d;
    parts.v.shape[last] = c->dv;
    parts.k.data = (char *)rows.data + c->dv * rows.strides[last] * element_bytes(dtype);
    return parts;
}

static ak_tensor stage_scale(stage *s, const cache_format *f, stored_rows stored, layout order) {
    return f->kind == BY_SLOT
               ? stage_input(s, stored.scales, AK_F32, "srh", order)
               : stage_input(s, f->fixed, AK_F32, f->kind == SCALAR ? "" : "h", order);
}

static void stage_caches(stage *s, const decode_fixture *t, decode_calls *calls) {
    const ak_dtype dtype = t->c.cache ? t->c.cache : dtype_of(t->precision);
    const layout order = t->c.cache_layout;
    if (!t->c.packed_k) {
        const stored_rows k = store_rows(&t->k_format, t->k_cache);
        const stored_rows v = store_rows(&t->v_format, t->v_cache);
        const tensor_pair caches = stage_pair(s, &t->c, k.codes, v.codes, dtype, "srhc", order);
        calls->args.k_cache = calls->k_rows = caches.k;
        calls->args.v_cache = caches.v;
        calls->args.k_scale = stage_scale(s, &t->k_format, k, order);
        calls->args.v_scale = stage_scale(s, &t->v_format, v, order);
        return;
    }
    calls->args.v_cache = stage_input(s, t->v_cache, dtype, "srhc", order);
    const int *shape = t->k_cache.shape, width = 16 / element_bytes(dtype), count = t->c.d / width;
    const array chunks = zeros(shape[SAMPLES], shape[HEADS], shape[ROWS] * count, width);
    repack(t->k_cache, chunks, true);
    const ak_tensor k = calls->k_rows = stage_input(s, chunks, dtype, "srhc", order);
    calls->args.k_cache = (ak_tensor){
        k.data,
        dtype,
        5,
        {shape[SAMPLES], shape[ROWS], shape[HEADS], count, width},
        {k.strides[0], k.strides[1], k.strides[2], shape[ROWS] * k.strides[1], k.strides[3]}};
}

static const char *token_axes(const decode_fixture *t) {
    return t->q_offsets.data ? "rhc" : "srhc";
}
static const char *lse_axes(const decode_fixture *t) { return t->q_offsets.data ? "hr" : "shr"; }
static const char *integer_axes(const decode_fixture *t) { return t->q_offsets.data ? "r" : "sr"; }

/* A double cannot hold 64 bits, so they are written in halves. */
static ak_tensor stage_tree(stage *s, const decode_fixture *t) {
    const ak_tensor tree = stage_input(s, slice(t->tree, COLUMNS, 0, 1),
                                       t->c.wide ? AK_I64 : AK_I32, integer_axes(t), t->c.layout);
    if (tree.dtype != AK_I64) return tree;
    ak_tensor high = tree;
    high.data = (int32_t *)tree.data + 1;
    high.dtype = AK_I32;
    for (int axis = 0; axis < high.rank; axis++) high.strides[axis] *= 2;
    stage_write(s, high, integer_axes(t), slice(t->tree, COLUMNS, 1, 2));
    return tree;
}

/* For each step. That of a sample without rows is passed as it is. */
static array passed_lengths(const decode_fixture *t) {
    const decode_case *c = &t->c;
    const array lengths = zeros(c->b, 1, c->steps, 1);
    FOR_EACH(lengths, b, h, step, i) {
        const int before = entry(t->lengths, b, 0), counted_steps = step + c->include_new;
        /* Only if they count, since a fault may have spoilt the offsets. */
        const int added = counted_steps ? new_keys_of(t, b) / c->steps * counted_steps : 0;
        *at(&lengths, b, h, step, i) = c->include_new && before == PADDING ? 0 : before + added;
    }
    return lengths;
}

static void stage_tokens(stage *s, const decode_fixture *t, ak_decode_args *args) {
    const decode_case *c = &t->c;
    const ak_dtype dtype = dtype_of(t->precision);
    const tensor_pair queries = stage_pair(s, c, t->q, t->qv, dtype, token_axes(t), c->layout);
    args->q = queries.k;
    args->qv = queries.v;
    if (c->ln) {
        const tensor_pair fresh = stage_pair(s, c, t->k, t->v, dtype, token_axes(t), c->layout);
        args->k = fresh.k;
        args->v = fresh.v;
    }
    args->out = stage_output(s, t->out.exact, dtype, token_axes(t), c->layout);
    args->lse = stage_output(s, t->lse.exact, AK_F32, lse_axes(t), c->layout);
    if (!c->fault) return;
    stage_clear(s, args->out);
    stage_clear(s, args->lse);
}

static void stage_table(stage *s, const decode_fixture *t, ak_dtype integer, ak_decode_args *args) {
    const decode_case *c = &t->c;
    const array lengths = passed_lengths(t);
    if (c->host_length)
        args->length = (ak_optional_int)AK_SET(length_of(t, 0));
    else
        args->lengths = stage_input(s, lengths, integer, c->steps > 1 ? "sr" : "s", c->layout);
    args->page_table = stage_input(s, t->page_table, integer, c->indexed ? "s" : "sr", c->layout);
}

static void stage_lists(stage *s, const decode_fixture *t, ak_dtype integer, ak_decode_args *args) {
    if (t->c.host_length)
        args->length = (ak_optional_int)AK_SET(counted_entries(t, 0));
    else
        args->lengths = stage_input(s, listed(t->c.counted), integer, "s", t->c.layout);
    args->key_slots = stage_input(s, t->key_slots, integer, "src", t->c.layout);
}

decode_calls stage_decode(stage *s, const decode_fixture *t) {
    const decode_case *c = &t->c;
    const ak_dtype of_options = c->wide ? AK_F32 : dtype_of(t->precision);
    const ak_dtype integer = c->wide ? AK_I64 : AK_I32;
    decode_calls calls = {{.size = sizeof calls.args,
                           .ring = c->ring,
                           .rotary_interleaved = c->interleaved,
                           .rotary_same_queries = c->same_queries,
                           .causal = c->causal,
                           .window_left = c->left,
                           .window_right = c->right,
                           .scale = c->scale,
                           .softcap = c->softcap,
                           .deterministic = c->deterministic,
                           .max_queries = {c->max_queries, c->max_queries != 0},
                           .lengths_include_new = c->include_new,
                           .attention_chunk = c->chunk,
                           .free_sms = c->free_sms},
                          c->steps,
                          c->earlier};
    ak_decode_args *args = &calls.args;
    stage_caches(s, t, &calls);
    stage_tokens(s, t, args);
    args->q_offsets = stage_input(s, t->q_offsets, integer, "s", c->layout);
    args->k_offsets = stage_input(s, t->k_offsets, integer, "s", c->layout);
    args->slots = stage_input(s, t->token_slots, integer, integer_axes(t), c->layout);
    args->tree_mask = stage_tree(s, t);
    (c->top_k ? stage_lists : stage_table)(s, t, integer, args);
    args->key_begin = stage_input(s, t->key_begin, integer, "s", c->layout);
    args->heads = stage_input(s, t->heads, integer, "s", c->layout);
    args->alibi_slopes = stage_input(s, t->slopes, of_options, "sh", c->layout);
    args->sinks = stage_input(s, t->sinks, of_options, "h", c->layout);

    const char *table_axes = c->source == BY_TOKEN ? "src" : "rc";
    if (c->rotary && c->source == FROM_BASE) args->rotary_size = (ak_optional_int)AK_SET(c->rotary);
    args->rotary_cos = stage_input(s, t->cos, of_options, table_axes, c->layout);
    args->rotary_sin = stage_input(s, t->sin, of_options, table_axes, c->layout);
    args->rotary_start = stage_input(s, t->rotary_start, integer, "s", c->layout);
    return calls;
}

decode_results read_decode(stage *s, const decode_fixture *t, const decode_calls *calls) {
    decode_results r = {.out = stage_read(s, calls->args.out, token_axes(t)),
                        .lse = stage_read(s, calls->args.lse, lse_axes(t)),
                        .k_cache = stage_read(s, calls->k_rows, "srhc"),
                        .v_cache = stage_read(s, calls->args.v_cache, "srhc")};
    if (t->c.k_scales == BY_SLOT) r.k_scales = stage_read(s, calls->args.k_scale, "srh");
    if (t->c.v_scales == BY_SLOT) r.v_scales = stage_read(s, calls->args.v_scale, "srh");
    expect_intact(s);
    if (t->c.packed_k) {
        const array chunks = r.k_cache;
        r.k_cache = zeros_like(t->k_cache);
        repack(r.k_cache, chunks, false);
    }
    return r;
}

static bool has_vector_rows(ak_tensor cache) {
    int64_t bits = (int64_t)(uintptr_t)cache.data | cache.shape[3];
    for (int axis = 0; axis < 3; axis++) bits |= cache.shape[axis] > 1 ? cache.strides[axis] : 0;
    return bits % 16 == 0 && cache.strides[3] == 1;
}

static bool suits_gpu(const ak_decode_args *a) {
    const bool is_8_bit = element_bytes(a->k_cache.dtype) == 1;
    return !is_8_bit ||
           (a->q.dtype != AK_F32 && has_vector_rows(a->k_cache) && has_vector_rows(a->v_cache));
}

bool is_refused(stage *s, const decode_calls *calls) {
    if (s->on->device == AK_CPU || suits_gpu(&calls->args)) return false;
    expect_refusal(s, decode_steps, calls, AK_UNSUPPORTED, "");
    return true;
}

decode_results run_decode(const decode_fixture *t, const backend *on) {
    stage s = new_stage(on);
    const decode_calls calls = stage_decode(&s, t);
    if (is_refused(&s, &calls) || !stage_run(&s, decode_steps, &calls)) return (decode_results){0};
    return read_decode(&s, t, &calls);
}

static void *capture(stage *s, const decode_fixture *t) {
    const decode_calls calls = stage_decode(s, t);
    begin_calls(s->on);
    stage_workspace(s, decode_steps, &calls);
    gpu_begin_graph(s->context.stream);
    EXPECT(decode_steps.run(&calls, &s->context) == AK_OK);
    void *graph = gpu_end_graph(s->context.stream);
    end_calls(true);
    return graph;
}

void replay_decode(const decode_fixture *fixtures, int count, const backend *on, bool green,
                   decode_verdict *check) {
    if (on->device == AK_CPU) {
        for (int i = 0; i < count; i++) check(&fixtures[i], run_decode(&fixtures[i], on));
        return;
    }
    stage s = new_stage(on);
    if (green) s.context.stream = gpu_enter_green_context();
    void *graph = capture(&s, fixtures);
    const ak_context captured = s.context;
    for (int run = 0; run < 2 * count; run++) {
        const decode_fixture *now = &fixtures[run / 2];
        s = new_stage(on);
        if (green) gpu_enter_green_context();
        const decode_calls calls = stage_decode(&s, now);
        s.context = captured;
        stage_send(&s);
        begin_calls(on);
        gpu_replay(graph, captured.stream);
        EXPECT(ak_check_faults() == AK_OK);
        end_calls(false);
        stage_receive(&s);
        check(now, read_decode(&s, now, &calls));
    }
    gpu_free_graph(graph);
    if (green) gpu_free_green_context();
}

/* Unused slots keep their poison. A new NaN may have any code, unless e4m3 has to carry it. */
static void expect_codes(const char *name, const decode_fixture *t, array got, stored_rows want) {
    FOR_EACH(want.codes, s, h, r, c) {
        double *code = at(&want.codes, s, h, r, c);
        if (!isnan(*code)) continue;
        const bool is_free = t->c.cache == AK_I8 || isnan(*at(&want.scales, s, h, r, 0));
        if (t->c.cache == AK_I8) *code = INT8_MIN;
        if (is_free && *at(&t->written, s, h, r, 0)) *code = *at(&got, s, h, r, c);
    }
    expect_same_bits(name, got, want.codes);
}

static void expect_8_bits(const decode_fixture *t, decode_results got) {
    const stored_rows k = store_rows(&t->k_format, t->k_after.exact);
    const stored_rows v = store_rows(&t->v_format, t->v_after);
    expect_codes("k_cache", t, got.k_cache, k);
    expect_codes("v_cache", t, got.v_cache, v);
    if (got.v_scales.data) expect_same_bits("v_scale", got.v_scales, v.scales);
    if (got.k_scales.data && t->c.rotary)
        expect_accurate("k_scale", got.k_scales,
                        (expectation){k.scales, k.scales, squared(k.scales)}, RESULT, FP32, AK_F32);
    else if (got.k_scales.data)
        expect_same_bits("k_scale", got.k_scales, k.scales);
}

void expect_attended(const decode_fixture *t, decode_results got) {
    if (!got.out.data) return;
    const ak_dtype dtype = dtype_of(t->precision);
    expect_accurate("out", got.out, t->out, RESULT, t->precision, dtype);
    expect_one_hot_exact(got.out, t->out.exact, t->lse.terms, t->precision);
    expect_accurate("lse", got.lse, t->lse, RESULT, t->precision, AK_F32);
}

void expect_decoded(const decode_fixture *t, decode_results got) {
    if (!got.out.data) return;
    expect_attended(t, got);
    if (t->c.cache) {
        expect_8_bits(t, got);
        return;
    }
    expect_same_bits("v_cache", got.v_cache, t->v_after);
    if (t->c.rotary)
        expect_accurate("k_cache", got.k_cache, t->k_after, RESULT, FP32, dtype_of(t->precision));
    else
        expect_same_bits("k_cache", got.k_cache, t->k_after.exact);
}

void run_decode_case(const test *t) {
    const decode_fixture made = new_decode_fixture(t->data, t);
    FOR_EACH_BACKEND(on) expect_decoded(&made, run_decode(&made, on));
}

test decode_test(void (*run)(const test *), decode_case c, unsigned precisions) {
    decode_case *kept = scratch(sizeof c);
    *kept = c;
    return (test){run, kept, .precisions = c.precisions ? c.precisions : precisions};
}
