/* Attention with few queries, which the decode kernel serves best. */
#pragma once

#include "core/call.h"
#include "core/problem.h"
#include "cuda/runtime/driver.h"

/* Never if AK_KERNEL names a family. */
bool ak_suits_decode(const attention_problem *p, const gpu *device);

ak_status ak_attend_by_decode(const attention_problem *p, const gpu *device, ak_call *call);
