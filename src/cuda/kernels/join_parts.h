#pragma once

#include "core/merge.h"

#define JOIN_THREADS 128
#define MOST_KEY_PARTS 16

/* Part i of a row lies i * rows after part 0, in float32. All rows are whole, aligned chunks. */
typedef struct {
    partial_result parts, joined;
    view row_max; /* of the parts, whose lse is a log_sum: see lse_terms */
    float unit;
    int count;
    int samples, heads, rows, columns;
} join_params;
