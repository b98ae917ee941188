/* Software prefetch of rows that will be needed soon. Prefetching many at once stalls as long as
 * reading them would. So kernels queue them in a list, and products issue a few with each
 * microtile, where the wait hides behind arithmetic. */
#pragma once

#include "core/view.h"

#define CACHE_LINE 64
#define MOST_PREFETCH_RUNS 64
#define LINES_AT_ONCE 12 /* about as many misses as a core can have in flight */

typedef struct {
    const char *row;
    int64_t stride;
    int rows, row_bytes;
} prefetch_run;

/* A stack: the run that was queued last is needed first. */
typedef struct {
    int count;
    prefetch_run runs[MOST_PREFETCH_RUNS];
} prefetch_list;

/* Queues `rows` rows of v, at least one, from `row` on. */
INLINE void queue_prefetch(prefetch_list *list, const view *v, const char *row, int rows,
                           int width) {
    const int bytes = dtype_bytes(v->dtype);
    if (list->count < MOST_PREFETCH_RUNS && v->column_stride == bytes)
        list->runs[list->count++] = (prefetch_run){row, v->row_stride, rows, width * bytes};
}

INLINE void prefetch_line(const char *at) { __builtin_prefetch(at, 0, 2); }

/* For a line that is needed before the L1 cache turns over. */
INLINE void prefetch_soon(const char *at) { __builtin_prefetch(at, 0, 3); }

INLINE void issue_prefetches(prefetch_list *list) {
    for (int lines = 0; lines < LINES_AT_ONCE && list->count > 0;) {
        prefetch_run *top = &list->runs[list->count - 1];
        for (int byte = 0; byte < top->row_bytes; byte += CACHE_LINE, lines++)
            prefetch_line(top->row + byte);
        if (--top->rows > 0)
            top->row += top->stride;
        else
            list->count--;
    }
}
