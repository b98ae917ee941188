/* The CUDA back end. Arguments are checked, but not the values that live on the device. */
#pragma once

#include "core/call.h"
#include "core/decode.h"
#include "core/jagged.h"
#include "core/merge.h"
#include "core/prepare_mask.h"
#include "core/problem.h"
#include "core/window.h"

ak_status ak_cuda_prepare_mask(const mask_problem *m, const ak_context *context);

ak_status ak_cuda_attention(const attention_problem *p, ak_call *call);
ak_status ak_cuda_attention_backward(const attention_problem *p, const attention_gradients *grads,
                                     ak_call *call);

ak_status ak_cuda_decode(const decode_problem *d, uint64_t *schedule_key, ak_call *call);

ak_status ak_cuda_merge(const merge_problem *p, const ak_context *context);
ak_status ak_cuda_merge_backward(const merge_backward_problem *b, const ak_context *context);

/* The backward if `grads` is given, and else the forward. */
ak_status ak_cuda_window(const window_problem *w, const attention_gradients *grads, ak_call *call);

ak_status ak_cuda_jagged(const jagged_problem *p, ak_call *call);
ak_status ak_cuda_jagged_offsets(const offsets_problem *p, const ak_context *context);
