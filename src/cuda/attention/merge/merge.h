/* What the host and the merge kernels agree on. */
#pragma once

#include "core/merge.h"

#define MERGE_THREADS 256
#define THREAD_COLUMNS 8 /* one 16-bit vector, or two of float32 */
#define WARP_COLUMNS (32 * THREAD_COLUMNS)

/* The lanes that share a line are a power of two, so that no line crosses a warp. They go
 * twice along a line of more than WARP_COLUMNS. */
INLINE int line_lanes_log2(const merge_problem *p) {
    const int last = (p->columns - 1) / THREAD_COLUMNS;
    return (last >= 1) + (last >= 2) + (last >= 4) + (last >= 8) + (last >= 16);
}
