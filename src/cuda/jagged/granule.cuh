// The elements of the jagged kernels, and the aligned granules in which they move.
#pragma once

#include "cuda/ptx/common.cuh"

// The aligned bytes that one access moves. A load may take in what precedes a row in its first
// granule, but nothing past its tensor's end, where the allocation may end too.
enum { GRANULE = 16 };

DEVICE int phase_of(const void *at) { return (uintptr_t)at % GRANULE; }

// A pointer that comes from shared memory has lost its address space.
template <typename T> DEVICE void store_global(void *at, T value) {
    __builtin_assume(__isGlobal(at));
    *(T *)at = value;
}

// In C this is several instructions.
DEVICE char *moved(const char *at, unsigned steps, unsigned stride) {
    asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(at) : "r"(steps), "r"(stride));
    return (char *)at;
}

// Starts to load a granule. Zeros follow the first `bytes`.
DEVICE void cp_async_bytes(void *to, const void *from, int bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(smem_address(to)), "l"(from),
                 "r"(bytes)
                 : "memory");
}

// The same, and asks the L2 for the granule's whole line.
DEVICE void cp_async_bytes_of_line(void *to, const void *from, int bytes) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(smem_address(to)),
                 "l"(from), "r"(bytes)
                 : "memory");
}

// The 16 bytes from `phase` on, of two granules. `Bits` is as wide as an element.
template <typename Bits> DEVICE uint4 shifted(uint4 low, uint4 high, int phase) {
    uint32_t w[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    UNROLL
    for (int i = 0; i < 6; i++) w[i] = phase & 8 ? w[i + 2] : w[i];
    UNROLL
    for (int i = 0; i < 5 && sizeof(Bits) < 8; i++) w[i] = phase & 4 ? w[i + 1] : w[i];
    UNROLL
    for (int i = 0; i < 4 && sizeof(Bits) < 4; i++)
        w[i] = __funnelshift_r(w[i], w[i + 1], 8 * phase);
    return {w[0], w[1], w[2], w[3]};
}

#if MATH == MATH_F16 || MATH == MATH_BF16
typedef uint16_t Element;
#else
typedef uint32_t Element;
#endif

enum { ELEMENT = sizeof(Element) };

DEVICE float float_of(Element bits) { return load_float(&bits, math_dtype(MATH)); }

DEVICE Element element_from(float x) {
    return sizeof(Element) == 4 ? bits_of_float(x) : pack_halves(x, 0);
}
