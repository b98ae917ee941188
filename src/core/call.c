#include "core/call.h"

#define TOO_LARGE (SIZE_MAX / 4)

static uintptr_t aligned(uintptr_t x) {
    return (x + WORKSPACE_ALIGNMENT - 1) / WORKSPACE_ALIGNMENT * WORKSPACE_ALIGNMENT;
}

void *ak_reserve(ak_call *call, size_t bytes) {
    /* Integer arithmetic: the workspace may be NULL or too short until ak_may_run has seen it. */
    const uintptr_t start = aligned((uintptr_t)call->context->workspace) + call->reserved;
    const bool fits = bytes < TOO_LARGE && call->reserved < TOO_LARGE;
    call->reserved = fits ? call->reserved + aligned(bytes) : TOO_LARGE;
    return (void *)start; /* NOLINT(performance-no-int-to-ptr) */
}

bool ak_may_run(ak_call *call) {
    const size_t needed = call->reserved ? call->reserved + WORKSPACE_ALIGNMENT - 1 : 0;
    const size_t given = call->context->workspace ? call->context->workspace_bytes : 0;
    if (call->reserved >= TOO_LARGE)
        call->status = FAIL(AK_UNSUPPORTED, "the workspace would exceed the address space");
    else if (call->measure)
        *call->measure = needed;
    else if (given < needed)
        call->status =
            FAIL(AK_INVALID, "the workspace has %zu bytes, but this call needs %zu", given, needed);
    return call->status == AK_OK && !call->measure;
}
