#pragma once

#include "core/merge.h"

#define MERGE_THREADS 256
#define SLICE 8 /* columns of one thread */

/* A line is shared by a power of two of a warp's lanes. */
INLINE int line_lanes_log2(const merge_problem *p) {
    const int last = (p->columns - 1) / SLICE;
    return (last >= 1) + (last >= 2) + (last >= 4) + (last >= 8) + (last >= 16);
}
