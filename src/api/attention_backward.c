#include "api/args.h"
#include "api/attention_args.h"
#include "api/overlap.h"
#include "cpu/cpu.h"
#include "cuda/backend.h"

static ak_status read_bias_gradient(argument grad, const ak_attention_args *forward,
                                    const attention_problem *p, attention_gradients *grads) {
    const argument bias = ARGUMENT(forward, bias);
    if (!given(bias)) return FAIL(AK_INVALID, "grad_bias is given without a bias");
    const char *axes = forward->bias_by_distance ? "shc" : "shrc";
    extents size = {-1, -1, -1, -1};
    view unused;
    TRY(ak_read_broadcast(bias, FLOAT_DTYPES, axes, &size, &unused));
    axes += strlen(axes) - bias.tensor->rank;
    TRY(ak_read_view(grad, DTYPE(bias.tensor->dtype), axes, size, &grads->bias));
    /* Without queries or keys no pair uses a table, which then counts as one plain row. */
    if (forward->bias_by_distance && p->queries.max_length && p->keys.max_length) {
        TRY(ak_read_table_extents(p, forward->bias_grid_width, &size));
        if (!p->bias_by_distance) ak_view_table_by_pair(size, p->bias_grid, &grads->bias);
    }
    grads->bias_samples = (int)size.samples;
    grads->bias_heads = (int)size.heads;
    grads->bias_rows = (int)size.rows;
    grads->bias_columns = (int)size.columns;
    return AK_OK;
}

static ak_status read_gradients(const ak_attention_backward_args *args,
                                const ak_attention_args *forward, const attention_problem *p,
                                attention_gradients *grads) {
    TRY(ak_read_gradients(args, p, grads));
    if (given(ARGUMENT(args, grad_bias)))
        TRY(read_bias_gradient(ARGUMENT(args, grad_bias), forward, p, grads));
    if (!given(ARGUMENT(args, grad_sinks))) return AK_OK;
    if (!has(&p->sinks)) return FAIL(AK_INVALID, "grad_sinks is given without sinks");
    return ak_read_view(ARGUMENT(args, grad_sinks), DTYPE(p->sinks.dtype), "h",
                        (extents){.heads = p->heads}, &grads->sinks);
}

static ak_status backward(const ak_attention_backward_args *given_args, ak_call *call) {
    ak_attention_backward_args args;
    ak_attention_args forward;
    attention_problem p;
    attention_gradients grads;
    TRY(ak_check_context(call->context));
    TRY(ak_read_args(&ak_attention_backward_fields, &args, given_args));
    if (!args.forward) return FAIL(AK_INVALID, "forward is NULL");
    TRY(ak_describe_attention(args.forward, &forward, &p));
    TRY(read_gradients(&args, &forward, &p, &grads));
    if (!call->measure)
        TRY(ak_check_backward_overlap(&ak_attention_backward_fields, &args, &ak_attention_fields,
                                      &forward));
    TRY(ak_check_sequences(&p, call));
    return call->context->device == AK_CPU ? ak_cpu_attention_backward(&p, &grads, call)
                                           : ak_cuda_attention_backward(&p, &grads, call);
}

ak_status ak_attention_backward(const ak_attention_backward_args *args, const ak_context *context) {
    return backward(args, &(ak_call){.context = context});
}

ak_status ak_attention_backward_workspace(const ak_attention_backward_args *args,
                                          const ak_context *context, size_t *bytes) {
    if (!bytes) return FAIL(AK_INVALID, "bytes is NULL");
    *bytes = 0;
    return backward(args, &(ak_call){.context = context, .measure = bytes});
}
