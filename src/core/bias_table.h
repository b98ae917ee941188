/* A bias by distance: a table with an entry for each distance from a query to a key.
 *
 * The problem's bias is a view of it whose strides along rows and columns are opposite, and which
 * is indexed by the tokens' places. In a line, a token's place is its index. In a grid, each row is
 * followed by a gap of width - 1 places, so that two places differ by dy (2 width - 1) + dx. */
#pragma once

#include "core/divisor.h"

/* The width is a zeroed divisor for a line. */
INLINE int place_of(int token, divisor width) {
    return token + quotient(token, width) * (width.value - 1);
}

INLINE int table_entries(int queries, int keys, divisor width) {
    return place_of(queries - 1, width) + place_of(keys - 1, width) + 1;
}

/* An entry's gradient is a sum along one diagonal of the pairs, key - query + queries - 1. In a
 * grid a diagonal has two parts, each with its own entry: the pairs with dx <= 0, and the rest. */
INLINE int diagonal_parts(divisor width) { return width.value ? 2 : 1; }

INLINE int part_of_pair(int query, int key, divisor width) {
    return width.value && modulo(key, width) > modulo(query, width);
}

/* It is outside the table if the part has no pairs. */
INLINE int entry_of(int diagonal, int part, divisor width) {
    const bool is_empty_part =
        part && (diagonal < width.value || modulo(diagonal, width) == width.value - 1);
    return diagonal < 0 || is_empty_part ? -1
                                         : place_of(diagonal, width) - part * (width.value - 1);
}
