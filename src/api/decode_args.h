/* From ak_decode_args to a checked problem. No tensor's data is read. */
#pragma once

#include "core/decode.h"
#include "core/status.h"

/* `args` receives the caller's struct at today's size. */
ak_status ak_describe_decode(const ak_decode_args *given_args, ak_decode_args *args,
                             decode_problem *d);
