/* Arguments without memory, for calls that are only dry runs. */
#pragma once

#include <stdlib.h>

#include "support/runner.h"

static const ak_context context = {
    .device = AK_CUDA, .workspace = (void *)&context, .workspace_bytes = SIZE_MAX / 2};

/* A tensor that is never read, at an address of its own. */
static inline ak_tensor imagine(ak_dtype dtype, int rank, const int64_t *shape) {
    static uintptr_t count;
    return ak_contiguous((void *)((count++ % 1024 + 1) << 34), dtype, rank, shape); /* NOLINT */
}

#define TENSOR(dtype, ...)                                                                         \
    imagine(dtype, LENGTH(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__})

static inline ak_tensor like(ak_tensor t) {
    return t.dtype ? imagine(t.dtype, t.rank, t.shape) : t;
}

/* Shared by all samples and heads. */
static inline ak_prepared_mask imagine_prepared(int64_t queries, int64_t keys) {
    ak_prepare_mask_args args = {.size = sizeof args,
                                 .prepared.shape = {1, 1, queries, keys},
                                 .mask = TENSOR(AK_BOOL, queries, keys)};
    int64_t elements = 0;
    EXPECT(ak_prepare_mask_storage(&args, &elements) == AK_OK);
    args.prepared.storage = TENSOR(AK_I32, elements);
    return args.prepared;
}

static inline void force(const char *name) { setenv("AK_KERNEL", name, 1); }

static inline ak_status backward(const ak_attention_args *a, bool deterministic) {
    const ak_attention_backward_args args = {.size = sizeof args,
                                             .forward = a,
                                             .grad_out = like(a->out),
                                             .grad_q = like(a->q),
                                             .grad_k = like(a->k),
                                             .grad_v = like(a->v),
                                             .grad_bias = like(a->bias),
                                             .grad_sinks = like(a->sinks),
                                             .deterministic = deterministic};
    return ak_attention_backward(&args, &context);
}

static inline ak_status window_backward(const ak_window_attention_args *a) {
    const ak_window_attention_backward_args args = {.size = sizeof args,
                                                    .forward = a,
                                                    .grad_out = like(a->out),
                                                    .grad_q = like(a->q),
                                                    .grad_k = like(a->k),
                                                    .grad_v = like(a->v)};
    return ak_window_attention_backward(&args, &context);
}
