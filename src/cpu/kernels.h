/* Every operation, and the table that dispatch.c calls. Each kernels_NAME.c compiles it over one
 * ISA's header. */
#pragma once

#include "cpu/attention/backward.h"
#include "cpu/attention/forward.h"
#include "cpu/attention/merge.h"
#include "cpu/decode/decode.h"
#include "cpu/dispatch.h"
#include "cpu/jagged/jagged.h"
#include "cpu/window/window.h"

/* Attention with a few queries is a decode step that appends nothing. */
static ak_status attention(const attention_problem *p, ak_call *call) {
    if (!is_like_decode(p) || !are_few_queries(p, p->queries.rows))
        return attention_forward(p, call);
    const decode_problem d = as_decode(p);
    return decode(&d, call);
}

#define KERNELS                                                                                    \
    {                                                                                              \
        .isa = ISA, .attention = attention, .attention_backward = attention_backward,              \
        .decode = decode, .jagged = run_jagged, .merge = merge, .window = window_attention         \
    }
