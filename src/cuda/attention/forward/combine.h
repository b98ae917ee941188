#pragma once

#include "core/merge.h"

#define COMBINE_THREADS 128
#define MAX_SPLITS 16

/* Part i of a row lies i * rows after part 0, in float32. All rows are whole, aligned chunks. */
typedef struct {
    partial_result parts, combined;
    view row_max; /* of the parts, whose lse is a log_sum: see lse_terms */
    float unit;
    int count;
    int samples, heads, rows, columns;
} combine_params;
