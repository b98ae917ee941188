// The jagged kernels' elements, and the aligned 16-byte vectors in which they move. Both stay raw
// bits, unlike lib/vector.cuh's floats, since maps also copy and take integers.
//
// A load may take in what precedes a row in its first vector, but nothing past its tensor's end,
// where the allocation may end too.
#pragma once

#include "core/cache.h"
#include "cuda/ptx/partial_copy.cuh"
#include "cuda/ptx/scalar.cuh"

DEVICE int misalignment_of(const void *at) { return (uintptr_t)at % VECTOR_BYTES; }

// A pointer that comes from shared memory has lost its address space.
template <typename T> DEVICE void store_global(void *at, T value) {
    __builtin_assume(__isGlobal(at));
    *(T *)at = value;
}

// The 16 bytes from `misalignment` on, of two neighbouring vectors. `Bits` is as wide as an
// element.
template <typename Bits> DEVICE uint4 shifted(uint4 low, uint4 high, int misalignment) {
    uint32_t w[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    UNROLL
    for (int i = 0; i < 6; i++) w[i] = misalignment & 8 ? w[i + 2] : w[i];
    UNROLL
    for (int i = 0; i < 5 && sizeof(Bits) < 8; i++) w[i] = misalignment & 4 ? w[i + 1] : w[i];
    UNROLL
    for (int i = 0; i < 4 && sizeof(Bits) < 4; i++)
        w[i] = __funnelshift_r(w[i], w[i + 1], 8 * misalignment);
    return {w[0], w[1], w[2], w[3]};
}

#if MATH == MATH_F16 || MATH == MATH_BF16
typedef uint16_t Element;
#else
typedef uint32_t Element;
#endif

enum { ELEMENT = sizeof(Element) }; // in bytes

DEVICE float float_of(Element bits) { return load_float(&bits, math_dtype(MATH)); }

DEVICE Element element_from(float x) {
    return sizeof(Element) == 4 ? bits_of_float(x) : pack_halves(x, 0);
}

// Starts to copy a vector's first `bytes`, followed by zeros. cp.async fetches all 16 whatever it
// keeps, so the vector in which a tensor ends goes element by element.
template <bool WHOLE_LINE = false>
DEVICE void copy_vector_start(void *to, const char *from, int bytes, const char *last_vector) {
    if (__builtin_expect(from <= last_vector, 1))
        return WHOLE_LINE ? cp_async_zfill_l2(to, from, bytes) : cp_async_zfill(to, from, bytes);
    NO_UNROLL
    for (int at = 0; at < VECTOR_BYTES; at += ELEMENT)
        *(Element *)((char *)to + at) = load_if<ELEMENT>(from + at, at < bytes);
}
