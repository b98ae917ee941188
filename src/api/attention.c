#include "api/attention_args.h"
#include "api/overlap.h"
#include "cpu/cpu.h"
#include "cuda/backend.h"

static ak_status attention(const ak_attention_args *given_args, ak_call *call) {
    ak_attention_args args;
    attention_problem p;
    TRY(ak_check_context(call->context));
    TRY(ak_describe_attention(given_args, &args, &p));
    if (!call->measure) TRY(ak_check_overlap(&ak_attention_fields, &args, false));
    TRY(ak_check_sequences(&p, call));
    return call->context->device == AK_CPU ? ak_cpu_attention(&p, call)
                                           : ak_cuda_attention(&p, call);
}

ak_status ak_attention(const ak_attention_args *args, const ak_context *context) {
    return attention(args, &(ak_call){.context = context});
}

ak_status ak_attention_workspace(const ak_attention_args *args, const ak_context *context,
                                 size_t *bytes) {
    if (!bytes) return FAIL(AK_INVALID, "bytes is NULL");
    *bytes = 0;
    return attention(args, &(ak_call){.context = context, .measure = bytes});
}
