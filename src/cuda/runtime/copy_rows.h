/* What the host and copy_rows.cu agree on. */
#pragma once

#include "core/cache.h"

#define COPY_THREADS 256

/* `repacked` has aligned rows, padded with zeros to whole vectors. */
typedef struct {
    view original, repacked;
    int samples, heads, rows, columns;
    int row_vectors;
    bool back; /* from repacked to original */
} copy_params;

#define MAX_COPIES 8

/* One launch makes all the copies in one direction. */
typedef struct {
    copy_params copies[MAX_COPIES];
    unsigned end_ctas[MAX_COPIES];
} copy_rows_params;

INLINE int64_t copied_vectors(const copy_params *c) {
    return (int64_t)c->samples * c->rows * c->heads * c->row_vectors;
}
