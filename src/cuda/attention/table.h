/* Chooses the kernel for every forward, backward and decode step. */
#pragma once

#include "cuda/attention/kernel.h"

/* Describes a problem on the context's GPU. The problem must outlive the request. */
ak_status ak_make_request(const attention_problem *p, const ak_context *context,
                          attention_request *r);

/* Each fails with AK_UNSUPPORTED, and names the feature, if no kernel lists all of the request's.
 */
ak_status ak_choose_forward(const attention_request *r, kernel_choice *choice);
ak_status ak_choose_backward(const attention_request *r, kernel_choice *choice);
