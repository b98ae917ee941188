#pragma once

#include "core/problem.h"

#define TRIM_THREADS 256

/* A CTA does a sample. */
typedef struct {
    view mask;
    int heads, keys;
    int32_t (*ranges)[2];
} trim_params;
