/* From ak_attention_args to a checked problem, for the forward and the backward. */
#pragma once

#include "api/check.h"
#include "core/call.h"
#include "core/problem.h"

#define ATTENTION_INPUTS(args)                                                                     \
    ARGUMENT(args, q), ARGUMENT(args, k), ARGUMENT(args, v), ARGUMENT(args, q_offsets),            \
        ARGUMENT(args, k_offsets), ARGUMENT(args, key_begin), ARGUMENT(args, key_end),             \
        ARGUMENT(args, diagonal), ARGUMENT(args, mask), ARGUMENT(args, bias),                      \
        ARGUMENT(args, alibi_slopes), ARGUMENT(args, sinks), ARGUMENT(args, dropout_seed)

/* `args` receives the caller's struct at today's size. */
ak_status ak_describe_attention(const ak_attention_args *given_args, ak_attention_args *args,
                                attention_problem *p);

/* Steps of that, which decoding shares: the heads and their sizes, and then which keys a query
 * sees and how they are scored. */
ak_status ak_read_heads(extents q, int64_t kv_heads, int64_t v_columns, attention_problem *p);
ak_status ak_read_options(const ak_attention_args *args, attention_problem *p);
ak_status ak_refuse_unset(const char *name);

/* Views of tensors shaped like q or out, like k or v, and like lse. */
ak_status ak_read_query_rows(const attention_problem *p, argument a, int columns, view *v);
ak_status ak_read_key_rows(const attention_problem *p, argument a, int columns, view *v);
ak_status ak_read_lse(const attention_problem *p, argument a, view *v);

/* Checks the values of offsets, key ranges and diagonals, if the host can see them. */
ak_status ak_check_sequences(const attention_problem *p, const ak_call *call);
