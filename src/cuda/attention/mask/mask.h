/* Preparing a mask on a GPU: for its own sake, or within a call that was given a bool tensor. */
#pragma once

#include "core/prepare_mask.h"
#include "cuda/attention/kernel.h"

typedef ak_status kernel_chooser(const attention_request *r, kernel_choice *choice);

/* Where that pays, plans to prepare p's mask in the workspace. It then points the problem and the
 * request at the result, and chooses again. Otherwise it changes nothing. */
void ak_plan_mask(attention_request *r, attention_problem *p, kernel_chooser *choose,
                  kernel_choice *choice, ak_call *call, mask_problem *planned);

/* Only within ak_on_gpu. */
ak_status ak_launch_prepare_mask(const ak_context *context, const mask_problem *m);
