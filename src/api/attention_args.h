/* From ak_attention_args to a checked problem, for the forward and the backward. */
#pragma once

#include "api/check.h"
#include "core/call.h"
#include "core/fault.h"
#include "core/problem.h"

/* `args` receives the caller's struct at today's size. */
ak_status ak_describe_attention(const ak_attention_args *given_args, ak_attention_args *args,
                                attention_problem *p);

/* The steps of ak_describe_attention that decode shares: the heads and their sizes; the samples
 * and q's rows; and the options that say which keys a query sees and how they are scored. */
ak_status ak_read_heads(extents q, int64_t kv_heads, int64_t v_columns, attention_problem *p);
ak_status ak_read_samples(extents q, argument q_offsets, attention_problem *p);
ak_status ak_read_options(const ak_attention_args *args, attention_problem *p);

/* An optional number of rows, which is NO_WINDOW if it is absent. */
ak_status ak_read_bound(const char *name, ak_optional_int option, int64_t *rows);

/* Views of tensors shaped like q or out, like k or v, and like lse. */
ak_status ak_read_query_rows(const attention_problem *p, argument a, int columns, view *v);
ak_status ak_read_key_rows(const attention_problem *p, argument a, int columns, view *v);
ak_status ak_read_lse(const attention_problem *p, argument a, view *v);

/* Turn the extents and the view of a table by distance into those of its matrix. */
ak_status ak_read_table_extents(const attention_problem *p, int64_t grid_width, extents *size);
void ak_view_table_by_pair(extents size, divisor grid, view *v);

/* The gradients that every backward has: of out, lse, q, k and v. */
ak_status ak_read_gradients(const ak_attention_backward_args *args, const attention_problem *p,
                            attention_gradients *grads);

ak_status ak_refuse_offsets(const side *s, fault kind, int sample);

/* Checks the values of offsets, key ranges, diagonals and a prepared mask, if the host sees them.
 */
ak_status ak_check_sequences(const attention_problem *p, const ak_call *call);
