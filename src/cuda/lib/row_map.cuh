// The row map: which query, and which head, a row of a tile holds.
#pragma once

#include "core/divisor.h"
#include "cuda/ptx/common.cuh"

struct QueryHead {
    int query, head;
};

// Consecutive queries of one head. A FragmentCoord assumes this map.
struct HeadRows {
    int head, first_query;
};

// GQA packing: the heads of a KV head's group are neighbouring rows, so they share each load of K
// and V.
struct PackedGqaRows {
    const divisor &group;
    int kv_head, first_row;
};

DEVICE QueryHead query_of_row(HeadRows map, int row) { return {map.first_query + row, map.head}; }

DEVICE QueryHead query_of_row(PackedGqaRows map, int row) {
    const int packed = map.first_row + row;
    return {quotient(packed, map.group), map.kv_head * map.group.value + modulo(packed, map.group)};
}
