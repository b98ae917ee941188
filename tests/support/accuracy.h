/* The accuracy rule of every operation. An element may differ from float64 by a multiple of the
 * largest error of the plain formula in the inputs' precision, plus a few roundings of its terms.
 * And the errors together must show no bias. */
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

/* By what fraction a result is too large as a whole: the slope of its error against float64. */
typedef struct {
    double slope;
    double bound; /* what rounding and chance can explain; over any slope if the result is small */
} result_bias;

/* The part of expect_accurate that looks at all elements together. */
result_bias find_bias(array got, expectation want, result_kind kind, precision computed,
                      ak_dtype stored);

static inline bool is_biased(result_bias b) { return fabs(b.slope) > b.bound; }

/* Of the elements that are finite in both. */
double largest_error(array got, array exact);

void expect_same_bits(const char *name, array got, array want);
