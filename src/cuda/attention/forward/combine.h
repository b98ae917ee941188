/* What the host and combine.cu agree on. */
#pragma once

#include "core/merge.h"
#include "cuda/lib/epilogue.h"

#define COMBINE_THREADS 128
#define MAX_SPLITS 16

typedef struct {
    split_partials partials;
    partial_result combined;
    float unit;
    int count;
    integers key_end; /* with fixed splits, of which `count` is the most */
    int samples, heads, rows, columns;
    int samples_at_once; /* that the grid has threads for */
} combine_params;
