/* One call's context and workspace. The same code measures a workspace and divides it:
 *
 *     float *sums = ak_reserve(call, bytes);
 *     if (!ak_may_run(call)) return call->status;
 */
#pragma once

#include "core/status.h"

#define WORKSPACE_ALIGNMENT 256

typedef struct {
    const ak_context *context;
    size_t *measure; /* if set, receives the workspace's size, and nothing runs */
    size_t reserved;
    ak_status status;
} ak_call;

/* Takes the next `bytes` of the workspace. The result is aligned to WORKSPACE_ALIGNMENT, and usable
 * once ak_may_run agrees. */
void *ak_reserve(ak_call *call, size_t bytes);

/* Whether to launch: false when only measuring, or when the workspace is too small. */
bool ak_may_run(ak_call *call);

/* a * b, or on overflow SIZE_MAX, which no workspace satisfies. */
static inline size_t size_product(size_t a, size_t b) {
    size_t product;
    return __builtin_mul_overflow(a, b, &product) ? SIZE_MAX : product;
}
