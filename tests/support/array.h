/* Float64 arrays in scratch memory: the inputs and results of tests and references. */
#pragma once

#include "support/number.h"

enum { SAMPLES, HEADS, ROWS, COLUMNS, AXES };

/* An axis of size 1 broadcasts. A matrix is an array of one sample and one head. */
typedef struct {
    double *data; /* NULL if absent */
    int shape[AXES];
    ptrdiff_t steps[AXES];
} array;

static inline double *at(const array *a, int sample, int head, int row, int column) {
    return a->data + sample * a->steps[SAMPLES] + head * a->steps[HEADS] + row * a->steps[ROWS] +
           column * a->steps[COLUMNS];
}

static inline double *cell(const array *matrix, int row, int column) {
    return at(matrix, 0, 0, row, column);
}

#define FOR_EACH_CELL(matrix, row, column)                                                         \
    for (int row = 0; row < (matrix).shape[ROWS]; row++)                                           \
        for (int column = 0; column < (matrix).shape[COLUMNS]; column++)

#define FOR_EACH(a, sample, head, row, column)                                                     \
    for (int sample = 0; sample < (a).shape[SAMPLES]; sample++)                                    \
        for (int head = 0; head < (a).shape[HEADS]; head++) FOR_EACH_CELL(a, row, column)

array zeros(int samples, int heads, int rows, int columns);
array zeros_like(array a); /* absent if a is */
array copy_of(array a);
array normal(array a, double deviation); /* fills and returns a */
void fill(array a, double value);
void scale_array(array a, double factor);
void round_array(array a, precision p);

/* Views. */
array slice(array a, int axis, int begin, int end);
array matrix_of(array a, int sample, int head);
array transposed(array matrix);

/* A matrix product as plain code of this precision gives it. */
array product(array a, array b, precision p);

array squared(array a);

/* The columns of a, and then those of b. */
array side_by_side(array a, array b);

/* Adds `term` to `sum`, over the axes that `sum` broadcasts too. */
void accumulate(array sum, array term);
