/* One element of a run-time dtype. Inner loops have vector forms of these. */
#pragma once

#include <string.h>

#include "attnkit.h"
#include "core/portable.h"

/* The switch has no default, so the compiler stops here at a new dtype. The sizes are outside it,
 * since kernels would otherwise branch on a run-time dtype. */
CONSTEXPR int dtype_bytes(ak_dtype dtype) {
    switch (dtype) {
#ifndef __CUDA_ARCH__ /* no GPU kernel takes these, and none should pay to test for them */
    case AK_E4M3:
    case AK_I8: return 1;
#endif
    case AK_ABSENT:
    case AK_F32:
    case AK_F16:
    case AK_BF16:
    case AK_BOOL:
    case AK_I32:
    case AK_I64: break;
    }
    return dtype == AK_BOOL ? 1 : dtype == AK_F16 || dtype == AK_BF16 ? 2 : dtype == AK_I64 ? 8 : 4;
}

INLINE float float_of_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

INLINE uint32_t bits_of_float(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE float float_of_bf16(uint16_t bits) { return float_of_bits((uint32_t)bits << 16); }

INLINE uint16_t bf16_of_float(float x) {
    const uint32_t bits = bits_of_float(x);
    const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
    return (uint16_t)(is_nan ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

#ifdef __CUDA_ARCH__
INLINE float float_of_f16(uint16_t bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

INLINE uint16_t f16_of_float(float x) {
    uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}
#else
INLINE float float_of_f16(uint16_t bits) {
    const uint32_t sign = (uint32_t)(bits & 0x8000) << 16, rest = bits & 0x7fff;
    const uint32_t magnitude = rest >= 0x7c00   ? rest << 13 | 0x7f800000
                               : rest >= 0x0400 ? (rest << 13) + ((127 - 15) << 23)
                                                : bits_of_float((float)rest * 0x1p-24F);
    return float_of_bits(sign | magnitude);
}

INLINE uint16_t f16_of_float(float x) {
    const uint32_t sign = bits_of_float(x) >> 16 & 0x8000, rest = bits_of_float(x) & 0x7fffffff;
    const uint32_t normal = (rest - ((127U - 15) << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
    /* Floats next to 0.5 are as far apart as subnormal halves, so the addition rounds. */
    const uint32_t subnormal = bits_of_float(fabsf(x) + 0.5F) - bits_of_float(0.5F);
    return (uint16_t)(sign | (rest > 0x7f800000      ? 0x7e00
                              : fabsf(x) >= 65520.0F ? 0x7c00
                              : fabsf(x) >= 0x1p-14F ? normal
                                                     : subnormal));
}
#endif

INLINE float load_float(const void *at, ak_dtype dtype) {
    if (dtype == AK_F32) return *(const float *)at;
    const uint16_t bits = *(const uint16_t *)at;
    return dtype == AK_F16 ? float_of_f16(bits) : float_of_bf16(bits);
}

INLINE void store_float(void *at, ak_dtype dtype, float x) {
    if (dtype == AK_F32)
        *(float *)at = x;
    else
        *(uint16_t *)at = dtype == AK_F16 ? f16_of_float(x) : bf16_of_float(x);
}
