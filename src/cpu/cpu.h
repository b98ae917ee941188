/* The CPU back end. Arguments are checked, and so are the values of offsets and key ranges unless
 * the call only measures its workspace, in which case no tensor's data may be read. */
#pragma once

#include "core/call.h"
#include "core/decode.h"
#include "core/jagged.h"
#include "core/merge.h"
#include "core/prepare_mask.h"
#include "core/problem.h"
#include "core/window.h"

ak_status ak_cpu_prepare_mask(const mask_problem *m);

ak_status ak_cpu_attention(const attention_problem *p, ak_call *call);
ak_status ak_cpu_attention_backward(const attention_problem *p, const attention_gradients *grads,
                                    ak_call *call);

ak_status ak_cpu_decode(const decode_problem *d, ak_call *call);

ak_status ak_cpu_merge(const merge_problem *p);
ak_status ak_cpu_merge_backward(const merge_backward_problem *b);

/* Runs the backward if `grads` is given, and otherwise the forward. */
ak_status ak_cpu_window(const window_problem *w, const attention_gradients *grads, ak_call *call);

ak_status ak_cpu_jagged(const jagged_problem *p, ak_call *call);
