// Scalar arithmetic that C compiles to longer code, and control over where a value is computed.
#pragma once

#include "cuda/ptx/common.cuh"

// at + steps * stride, in one instruction.
DEVICE char *offset_by(const char *at, unsigned steps, unsigned stride) {
    asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(at) : "r"(steps), "r"(stride));
    return (char *)at;
}

// a * b + c, for pairs of the variant's 16-bit type.
DEVICE uint32_t fma_halves(uint32_t a, uint32_t b, uint32_t c) {
    asm("fma.rn." HALF_PTX "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// Makes the compiler work x out here, ahead of a wait, and not where it is used.
DEVICE int computed_now(int x) {
    asm volatile("" : "+r"(x));
    return x;
}

// Hides how an address was made, so that the compiler keeps it instead of making it again.
DEVICE char *opaque_address(char *at) {
    asm("" : "+l"(at));
    return at;
}
