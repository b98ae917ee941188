// From 8-bit codes to fp16, exactly. Each takes the low pair of a word's four, or the high one.
#pragma once

#include "cuda/ptx/common.cuh"

DEVICE uint32_t f16x2_of_e4m3x2(uint32_t codes, int half) {
    uint32_t pair;
#if __CUDA_ARCH__ >= 890
    uint16_t halves[2]; // taken apart in C, the high one would cost a shift
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(codes));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[half]));
#else
    // One bit lower, a code is an fp16 of 2^-8 its value. Only NaN's seven ones carry into the top
    // bit of the exponent.
    const uint32_t high = __byte_perm(codes, 0, half ? 0x3424 : 0x1404),
                   rest = high >> 1 & 0x3f803f80;
    pair = (high & 0x80008000) | rest | (rest + 0x00800080 & 0x40004000);
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00));
#endif
    return pair;
}

// With 128 added, a code is the low byte of the fp16 that is 1152 more than it.
DEVICE uint32_t f16x2_of_i8x2(uint32_t codes, int half) {
    uint32_t pair = __byte_perm(codes ^ 0x80808080, 0x64, half ? 0x4342 : 0x4140);
    asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x64806480));
    return pair;
}

template <ak_dtype FORMAT> DEVICE uint32_t widened(uint32_t codes, int half) {
    return FORMAT == AK_I8 ? f16x2_of_i8x2(codes, half) : f16x2_of_e4m3x2(codes, half);
}

// For the results of an fp16 kernel whose queries were bf16.
DEVICE uint32_t bf16x2_of_floats(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
