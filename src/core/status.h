/* What a call reports to its thread: an error message, and the kernel that ran. */
#pragma once

#include "attnkit.h"

#define TRY(call)                                                                                  \
    do {                                                                                           \
        const ak_status status_ = (call);                                                          \
        if (status_ != AK_OK) return status_;                                                      \
    } while (0)

/* Sets the message and evaluates to the status. */
#define FAIL(status, ...) (ak_set_error(__VA_ARGS__), (status))

__attribute__((format(printf, 1, 2))) void ak_set_error(const char *format, ...);

/* Sets what ak_last_kernel returns. The name is not copied, so it must be static. */
void ak_set_kernel(const char *name);
