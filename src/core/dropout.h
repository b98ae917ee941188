/* The dropout mask: a keyed hash of (sample, head, query, key).
 *
 * Each weight has a hash of its own, so the mask does not depend on how a kernel lays out its tile,
 * and the probability has 32 bits. Philox costs as much for 16 bits, and only if a thread holds
 * eight particular weights, which the forward, the transposed backward and the CPU do not share. */
#pragma once

#include "core/problem.h"

typedef struct {
    uint32_t start, salt;
} dropout_key;

/* The finaliser of SplitMix64. */
INLINE uint64_t mix64(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9U;
    x = (x ^ x >> 27) * 0x94d049bb133111ebU;
    return x ^ x >> 31;
}

INLINE dropout_key dropout_key_of(int64_t seed, int sample, int head) {
    const uint64_t pair = (uint64_t)sample << 32 | (uint32_t)head;
    const uint64_t bits = mix64(mix64((uint64_t)seed) + (pair + 1) * 0x9e3779b97f4a7c15U);
    const dropout_key key = {(uint32_t)bits, (uint32_t)(bits >> 32)};
    return key;
}

/* The counter is linear in both indices, so a tile adds constants to one value. The steps are 2^32
 * over the plastic number and its square, which keeps equal counters far apart. */
INLINE uint32_t dropout_counter(dropout_key key, int query, int key_index) {
    return key.start + (uint32_t)query * 0xc13fa9a9U + (uint32_t)key_index * 0x91e10da5U;
}

INLINE bool dropout_keeps(dropout_key key, uint32_t counter, uint32_t drop_below) {
    const uint32_t x = (counter ^ counter >> 16 ^ key.salt) * 0x21f0aaadU;
    return (x ^ x >> 15) * 0x735a2d97U >= drop_below;
}
