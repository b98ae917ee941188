/* What the host and combine.cu agree on. */
#pragma once

#include "core/merge.h"

#define COMBINE_THREADS 128
#define MAX_SPLITS 16

/* A row's partial i is float32, and lies i * rows after partial 0. */
typedef struct {
    partial_result partials, combined;
    view row_max; /* of the partials, whose lse is a log_sum: see lse_terms */
    float unit;
    int count;
    integers key_end; /* with fixed splits, of which `count` is the most */
    int samples, heads, rows, columns;
} combine_params;
