/* Queries, keys and values that are unlike normal noise in the ways that real activations are.
 * Attention, decoding and windows share them. */
#pragma once

#include "support/array.h"

typedef enum {
    NOISE,
    DOMINANT_KEYS, /* most rows give nearly all their weight to a key or two, far from the first */
    EARLY_SINK,    /* every row favours the first key, whose value is small */
    OUTLIER_CHANNELS, /* two channels of q and k are large and off centre, and one of v is large */
    RISING_SCORES,    /* along the keys, at another rate in each row */
    HUGE_SCORES,      /* 1e4 to 1e12, of either sign, tied or one-hot, among ordinary rows */
    VALUE_KINDS
} value_kind;

/* The first columns of q and k carry the pattern, so a head needs a few more than these. */
enum { PATTERN_COLUMNS = 2 };

const char *value_kind_name(value_kind kind);

/* Mostly NOISE, and only that for a narrow head. */
value_kind random_value_kind(int head_size);

/* These change normal noise in place, for the default scale. The keys' pattern repeats every
 * `period` rows, which should be about as many as a query sees. */
void shape_queries(value_kind kind, array q, precision p);
void shape_keys(value_kind kind, array k, array v, int period, precision p);
