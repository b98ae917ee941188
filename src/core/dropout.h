/* The dropout mask: a keyed hash of (sample, head, query, key).
 *
 * Each query and each key of a head draws an odd number, and a weight is kept if the product of its
 * two is large enough. So a weight costs one multiplication, and the mask does not depend on how a
 * kernel lays out its tile. Philox costs ten times as much, and only if a thread holds eight
 * particular weights, which the forward, the transposed backward and the CPU do not share. */
#pragma once

#include "core/problem.h"

/* Counters for a head's query 0 and key 0. */
typedef struct {
    uint32_t query, key;
} dropout_stream;

/* An output of SplitMix64. */
INLINE dropout_stream dropout_stream_of(int64_t seed, int sample, int head) {
    const uint64_t pair = (uint64_t)sample << 32 | (uint32_t)head;
    uint64_t x = (uint64_t)seed + (pair + 1) * 0x9e3779b97f4a7c15U;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9U;
    x = (x ^ x >> 27) * 0x94d049bb133111ebU;
    x ^= x >> 31;
    const dropout_stream stream = {(uint32_t)x, (uint32_t)(x >> 32)};
    return stream;
}

/* The steps are 2^32 over the plastic number and its square. */
INLINE dropout_stream dropout_stream_at(dropout_stream stream, int query, int key) {
    stream.query += (uint32_t)query * 0xc13fa9a9U;
    stream.key += (uint32_t)key * 0x91e10da5U;
    return stream;
}

INLINE uint32_t dropout_draw(uint32_t counter) {
    const uint64_t square = (uint64_t)counter * counter;
    return ((uint32_t)square ^ (uint32_t)(square >> 32)) | 1;
}

INLINE bool dropout_keeps(dropout_stream at, uint32_t drop_below) {
    return dropout_draw(at.query) * dropout_draw(at.key) >= drop_below;
}
