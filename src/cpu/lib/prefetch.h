/* Rows that will be needed soon. Asking for many at once stalls as long as reading them would, so
 * products ask for a few with each register tile, and the wait hides behind their arithmetic. */
#pragma once

#include "core/view.h"

#define CACHE_LINE 64
#define MOST_WISHES 64
#define LINES_AT_ONCE 12 /* about as many misses as a core can have in flight */

typedef struct {
    const char *row;
    int64_t stride;
    int rows, row_bytes;
} wish;

/* A stack: what is wished for last is needed first. */
typedef struct {
    int count;
    wish wishes[MOST_WISHES];
} wish_list;

/* `rows` rows of v, at least one, from `row` on. */
INLINE void wish_for(wish_list *list, const view *v, const char *row, int rows, int width) {
    const int bytes = dtype_bytes(v->dtype);
    if (list->count < MOST_WISHES && v->column_stride == bytes)
        list->wishes[list->count++] = (wish){row, v->row_stride, rows, width * bytes};
}

INLINE void prefetch_some(wish_list *list) {
    for (int lines = 0; lines < LINES_AT_ONCE && list->count > 0;) {
        wish *top = &list->wishes[list->count - 1];
        for (int byte = 0; byte < top->row_bytes; byte += CACHE_LINE, lines++)
            __builtin_prefetch(top->row + byte, 0, 2);
        if (--top->rows > 0)
            top->row += top->stride;
        else
            list->count--;
    }
}
