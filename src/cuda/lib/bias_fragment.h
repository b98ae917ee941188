/* A warp's scores lie in eight rows at once, so reading their bias where it is costs four times the
 * cache accesses that its bytes need, or eight if the rows are not aligned. A 16-bit bias that
 * several samples or heads share is therefore copied into fragments, in the order of the registers.
 */
#pragma once

#include <stdint.h>

/* 16 queries and 16 keys, with zeros past the end of either unless queries share them. */
typedef struct __attribute__((aligned(16))) {
    uint16_t lanes[32][8];
} bias_fragment;

/* After the last row, so that a forward may load up to two blocks past its keys unasked. */
#define SPARE_FRAGMENTS 16

/* The same fragment's gradient, which the backward's main kernel adds to in any order. It is in the
 * order of transposed scores: a lane has two keys of two queries in each half of the queries. */
typedef struct __attribute__((aligned(16))) {
    float halves[2][32][4];
} bias_sums;
