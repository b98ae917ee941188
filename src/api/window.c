#include <inttypes.h>

#include "api/args.h"
#include "api/attention_args.h"
#include "api/overlap.h"
#include "cpu/cpu.h"
#include "cuda/backend.h"

/* The tensors and the scale go through the checks of dense attention. */
static ak_status read_tensors(const ak_window_attention_args *args, attention_problem *p) {
    const ak_attention_args dense = {.size = sizeof dense,
                                     .q = args->q,
                                     .k = args->k,
                                     .v = args->v,
                                     .out = args->out,
                                     .lse = args->lse,
                                     .scale = args->scale};
    ak_attention_args unused;
    TRY(ak_describe_attention(&dense, &unused, p));
    if (max_int(p->head_size, p->v_head_size) > AK_MAX_WINDOW_HEAD_SIZE)
        return FAIL(AK_UNSUPPORTED,
                    "q and v have head sizes %d and %d, but window attention takes 1 to %d",
                    p->head_size, p->v_head_size, AK_MAX_WINDOW_HEAD_SIZE);
    if (p->keys.rows != p->queries.rows)
        return FAIL(AK_INVALID, "k has %d tokens, but must have q's %d", p->keys.rows,
                    p->queries.rows);
    if ((int64_t)p->queries.rows * p->heads > INT32_MAX)
        return FAIL(AK_UNSUPPORTED, "q has %d tokens of %d heads, but a sample is limited to 2^31",
                    p->queries.rows, p->heads);
    return AK_OK;
}

static ak_status read_rule(const ak_window_attention_args *args, int axis, axis_rule *rule) {
    const int64_t window = args->window[axis], dilation = args->dilation[axis];
    if (window < 1)
        return FAIL(AK_INVALID, "window[%d] is %" PRId64 ", but must be at least 1", axis, window);
    if (dilation < 0)
        return FAIL(AK_INVALID, "dilation[%d] is %" PRId64 ", but must not be negative", axis,
                    dilation);
    /* No grid is large enough to tell a window or a dilation from its clamped value. */
    const int size = clamp_int(window, 1, 2 * AK_MAX_LENGTH);
    *rule = (axis_rule){.before = size / 2,
                        .after = (size - 1) / 2,
                        .least = args->border == AK_SHIFT ? size : 0,
                        .dilation = clamp_int(dilation, 1, AK_MAX_LENGTH)};
    return AK_OK;
}

static ak_status read_one_grid(const int64_t size[GRID_AXES], window_problem *w) {
    const int tokens = w->attention.queries.rows;
    for (int axis = 0; axis < GRID_AXES; axis++)
        w->size[axis] = clamp_int(size[axis], 0, AK_MAX_LENGTH);
    if (tokens > 0 && size[AXIS_Y] == 0 && size[AXIS_X] == 0)
        return FAIL(AK_INVALID, "grid or grids is required");
    if (w->size[AXIS_Y] != size[AXIS_Y] || w->size[AXIS_X] != size[AXIS_X] ||
        size[AXIS_Y] * size[AXIS_X] > tokens)
        return FAIL(AK_INVALID, "grid is %" PRId64 " x %" PRId64 ", but must fit q's %d tokens",
                    size[AXIS_Y], size[AXIS_X], tokens);
    return AK_OK;
}

static ak_status read_grids(const ak_window_attention_args *args, window_problem *w) {
    const argument grids = ARGUMENT(args, grids);
    if (!given(grids)) return read_one_grid(args->grid, w);
    if (args->grid[AXIS_Y] || args->grid[AXIS_X])
        return FAIL(AK_INVALID, "grid and grids are both given");
    extents size;
    view v;
    TRY(ak_read_extents(grids, INTEGER_DTYPES, "sc", &size));
    if (size.columns != 2 && size.columns != 4)
        return FAIL(AK_INVALID, "grids has %" PRId64 " columns, but must have 2 or 4",
                    size.columns);
    size.samples = w->attention.samples;
    TRY(ak_read_view(grids, INTEGER_DTYPES, "sc", size, &v));
    for (int axis = 0; axis < GRID_AXES && size.samples > 0; axis++) {
        integers list = {view_at(&v, 0, 0, 0, axis), v.sample_stride, v.dtype == AK_I64};
        w->padded_sizes[axis] = list;
        list.data += (size.columns - GRID_AXES) * v.column_stride;
        w->sizes[axis] = list;
    }
    return AK_OK;
}

static ak_status describe(const ak_window_attention_args *given_args,
                          ak_window_attention_args *args, window_problem *w) {
    TRY(ak_read_args(&ak_window_attention_fields, args, given_args));
    memset(w, 0, sizeof *w);
    TRY(read_tensors(args, &w->attention));
    if (args->border != AK_CLIP && args->border != AK_SHIFT)
        return FAIL(AK_INVALID, "border is %d, not AK_CLIP or AK_SHIFT", (int)args->border);
    for (int axis = 0; axis < GRID_AXES; axis++) TRY(read_rule(args, axis, &w->rules[axis]));
    return read_grids(args, w);
}

/* Runs the forward, or with `grads` the backward. */
static ak_status run(const window_problem *w, const attention_gradients *grads, ak_call *call) {
    if (call->context->device != AK_CPU) return ak_cuda_window(w, grads, call);
    for (int b = 0; b < w->attention.samples && !call->measure; b++)
        if (find_grid(w, b).invalid)
            return FAIL(AK_INVALID,
                        "sample %d has a grid of %" PRId64 " x %" PRId64 " padded to %" PRId64
                        " x %" PRId64 " in %d tokens, but %s",
                        b, integer_at(&w->sizes[AXIS_Y], b), integer_at(&w->sizes[AXIS_X], b),
                        integer_at(&w->padded_sizes[AXIS_Y], b),
                        integer_at(&w->padded_sizes[AXIS_X], b), w->attention.queries.rows,
                        ak_fault_rule(BAD_GRID));
    return ak_cpu_window(w, grads, call);
}

static ak_status forward(const ak_window_attention_args *given_args, ak_call *call) {
    ak_window_attention_args args;
    window_problem w;
    TRY(ak_check_context(call->context));
    TRY(describe(given_args, &args, &w));
    if (!call->measure) TRY(ak_check_overlap(&ak_window_attention_fields, &args, false));
    return run(&w, NULL, call);
}

static ak_status read_gradients(const ak_window_attention_backward_args *args,
                                const attention_problem *p, attention_gradients *grads) {
    const ak_attention_backward_args dense = {.grad_out = args->grad_out,
                                              .grad_lse = args->grad_lse,
                                              .grad_q = args->grad_q,
                                              .grad_k = args->grad_k,
                                              .grad_v = args->grad_v};
    return ak_read_gradients(&dense, p, grads);
}

static ak_status backward(const ak_window_attention_backward_args *given_args, ak_call *call) {
    ak_window_attention_backward_args args;
    ak_window_attention_args inputs;
    window_problem w;
    attention_gradients grads;
    TRY(ak_check_context(call->context));
    TRY(ak_read_args(&ak_window_attention_backward_fields, &args, given_args));
    if (!args.forward) return FAIL(AK_INVALID, "forward is NULL");
    TRY(describe(args.forward, &inputs, &w));
    TRY(read_gradients(&args, &w.attention, &grads));
    if (!call->measure)
        TRY(ak_check_backward_overlap(&ak_window_attention_backward_fields, &args,
                                      &ak_window_attention_fields, &inputs));
    return run(&w, &grads, call);
}

ak_status ak_window_attention(const ak_window_attention_args *args, const ak_context *context) {
    return forward(args, &(ak_call){.context = context});
}

ak_status ak_window_attention_workspace(const ak_window_attention_args *args,
                                        const ak_context *context, size_t *bytes) {
    if (!bytes) return FAIL(AK_INVALID, "bytes is NULL");
    *bytes = 0;
    return forward(args, &(ak_call){.context = context, .measure = bytes});
}

ak_status ak_window_attention_backward(const ak_window_attention_backward_args *args,
                                       const ak_context *context) {
    return backward(args, &(ak_call){.context = context});
}

ak_status ak_window_attention_backward_workspace(const ak_window_attention_backward_args *args,
                                                 const ak_context *context, size_t *bytes) {
    if (!bytes) return FAIL(AK_INVALID, "bytes is NULL");
    *bytes = 0;
    return backward(args, &(ak_call){.context = context, .measure = bytes});
}
