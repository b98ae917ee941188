/* The accuracy rule of every operation. An element may differ from float64 by a multiple of the
 * largest error of the plain formula in the inputs' precision, plus a few roundings of its terms.
 */
#pragma once

#include "support/array.h"

/* The multiple of the plain formula's error. */
typedef enum { RESULT = 2, GRADIENT = 3 } result_kind;

typedef struct {
    array exact, plain;
    array terms; /* the sum of the squares of the terms that each element sums */
} expectation;

/* `computed` is the inputs' precision, and `stored` this result's dtype. An element that sums
 * nothing must be exact, and NaN is right only where float64 gives it too. */
void expect_accurate(const char *name, array got, expectation want, result_kind kind,
                     precision computed, ak_dtype stored);

/* Of the elements that are finite in both. */
double largest_error(array got, array exact);

void expect_same_bits(const char *name, array got, array want);
