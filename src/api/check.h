/* Checks that every operation makes of its arguments, and the views that come out of them. */
#pragma once

#include "core/status.h"
#include "core/view.h"

#define DTYPE(dtype) (1U << (dtype))
#define FLOAT_DTYPES (DTYPE(AK_F32) | DTYPE(AK_F16) | DTYPE(AK_BF16))
#define INTEGER_DTYPES (DTYPE(AK_I32) | DTYPE(AK_I64))
#define EIGHT_BIT_DTYPES (DTYPE(AK_E4M3) | DTYPE(AK_I8))

/* A tensor, with its name for messages. */
typedef struct {
    const char *name;
    const ak_tensor *tensor;
} argument;

#define ARGUMENT(args, field) ((argument){#field, &(args)->field})

INLINE bool given(argument a) { return a.tensor->dtype != AK_ABSENT || a.tensor->data; }

/* The sizes of a view's four axes. */
typedef struct {
    int64_t samples, heads, rows, columns;
} extents;

/* A tensor's axes in order, as letters: s(ample), h(ead), r(ow) and c(olumn). */
INLINE const char *token_axes(bool varlen) { return varlen ? "rhc" : "srhc"; }
INLINE const char *lse_axes(bool varlen) { return varlen ? "hr" : "shr"; }

ak_status ak_check_context(const ak_context *context);
ak_status ak_check_head_size(const char *name, int64_t size);

/* Checks that the tensor is present and well formed, and has one of the dtypes. */
ak_status ak_check_tensor(argument a, unsigned dtypes);

/* Gives the extents of a tensor that sets them for the call. Missing axes have size 1. */
ak_status ak_read_extents(argument a, unsigned dtypes, const char *axes, extents *size);

/* The view of a tensor that must have these extents. */
ak_status ak_read_view(argument a, unsigned dtypes, const char *axes, extents size, view *v);

/* Like ak_read_view, but any axis may have size 1, and leading axes may be missing. A negative
 * extent allows any size. `size` receives the tensor's own extents. */
ak_status ak_read_broadcast(argument a, unsigned dtypes, const char *axes, extents *size, view *v);

/* A list of `count` integers, or of one for all if `broadcast`. An absent one is left absent. */
ak_status ak_read_integers(argument a, int64_t count, bool broadcast, integers *list);
