/* The words in which the tables of cases are written. */
#pragma once

#include "support/array.h"
#include "support/runner.h"

/* Integers, or as many random ones as the case has samples. */
typedef struct {
    int count;
    int values[12];
    int random_up_to; /* for offsets: the longest sample */
    int outlier;      /* but for the middle one, if it has this length */
} list;

#define LIST(...)                                                                                  \
    {                                                                                              \
        .count = LENGTH(((int[]){__VA_ARGS__})), .values = { __VA_ARGS__ }                         \
    }
#define RANDOM_LENGTHS(longest)                                                                    \
    { .random_up_to = (longest) }
#define ONE_LONG(others, length)                                                                   \
    { .random_up_to = (others), .outlier = (length) }

/* One for each sample. Absent if none are listed. */
static inline array listed(list l) {
    const array a = l.count ? zeros(l.count, 1, 1, 1) : (array){0};
    for (int i = 0; i < l.count; i++) a.data[i] = l.values[i];
    return a;
}

enum { NONE = -1 }; /* a size of 0, since 0 means the default */

static inline int size_or(int size, int otherwise) {
    return size == NONE ? 0 : size ? size : otherwise;
}

/* Copies each row of a table to `c`, `count` times. */
#define FOR_EACH_VARIANT(table, c, count, i)                                                       \
    for (int row = 0; row < LENGTH(table); row++)                                                  \
        for (int i = 0; (i) < (count) && ((c) = (table)[row]).name; (i)++)
