#pragma once

#include "core/problem.h"

#define TRIM_THREADS 256

typedef struct {
    int32_t begin, end;
    int32_t holes; /* whether any key before `end` is hidden from any head */
} kept_keys;

/* A CTA does a sample. */
typedef struct {
    view mask;
    int heads, keys;
    kept_keys *kept;
} trim_params;
