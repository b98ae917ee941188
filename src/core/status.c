#include "core/status.h"

#include <stdarg.h>
#include <stdio.h>

static _Thread_local char last_error[512];
static _Thread_local const char *last_kernel = "";

void ak_set_error(const char *format, ...) {
    va_list values;
    va_start(values, format);
    (void)vsnprintf(last_error, sizeof last_error, format, values);
    va_end(values);
}

void ak_set_kernel(const char *name) { last_kernel = name; }

const char *ak_last_error(void) { return last_error; }
const char *ak_last_kernel(void) { return last_kernel; }
const char *ak_version(void) { return AK_VERSION; }
