/* What an 8-bit cache must hold for given values, worked out apart from the library. */
#pragma once

#include "support/array.h"

typedef enum { NO_SCALE, SCALAR, ONE_ELEMENT, BY_HEAD, BY_SLOT, SCALE_KINDS } scale_kind;

const char *format_name(ak_dtype dtype);
const char *scale_kind_name(scale_kind kind);

typedef struct {
    ak_dtype dtype; /* AK_ABSENT unless the cache is 8-bit */
    scale_kind kind;
    array fixed; /* the scales, unless there are none or one for each slot */
} cache_format;

/* Fixed scales are near the one that suits unit normal values, of which a few then saturate. */
cache_format draw_format(ak_dtype dtype, scale_kind kind, int heads);

typedef struct {
    array codes;
    array scales; /* of each row */
    array values; /* their products */
} stored_rows;

/* Other caches hold the values as they are. */
stored_rows store_rows(const cache_format *f, array values);

/* Whether an error of `margin` in x could change its code. */
bool is_near_tie(double x, double margin, double scale, ak_dtype dtype);
