/* Number formats and random numbers, written apart from the library's so as to check them. */
#pragma once

#include <math.h>
#include <string.h>

#include "attnkit.h"

/* TF32 is fp32 whose matrix products first round their factors to 11 bits. */
typedef enum { FP32, TF32, FP16, BF16, FP64 } precision;

const char *precision_name(precision p);
bool parse_precision(const char *name, precision *p);
ak_dtype dtype_of(precision p);
precision precision_of(ak_dtype dtype);
int element_bytes(ak_dtype dtype);

/* To nearest, ties to even. */
static inline double round_to_bits(double x, int significant) {
    const int dropped = 53 - significant;
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    bits = (bits + (1ULL << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped << dropped;
    if (!isnan(x)) memcpy(&x, &bits, sizeof x);
    return x;
}

/* The value as it would be stored. */
static inline double rounded(double x, precision p) {
    if (p == FP64) return x;
    if (p == FP32 || p == TF32) return (float)x;
    const double least_normal = p == FP16 ? 0x1p-14 : 0x1p-126;
    const double overflow = p == FP16 ? 0x1p16 : 0x1p128;
    if (fabs(x) < least_normal) {
        const double step = p == FP16 ? 0x1p-24 : 0x1p-133;
        return rint(x / step) * step;
    }
    x = round_to_bits(x, p == FP16 ? 11 : 8);
    return fabs(x) >= overflow ? x * INFINITY : x;
}

double largest_code(ak_dtype dtype); /* of an 8-bit dtype */

/* The nearest value that an append may store in an 8-bit cache, or NaN. */
double quantised(double x, ak_dtype dtype);

/* int8 has no NaN, and takes -128 in its place. */
void encode(char *to, ak_dtype dtype, double x);
double decode(const char *from, ak_dtype dtype);

/* Each thread has its own sequence. */
void seed_random(const char *text);
double random_uniform(void); /* in [0, 1) */
double random_normal(void);
