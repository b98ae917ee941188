/* 8-bit KV caches: their number formats, and the scales that give value = stored * scale. */
#pragma once

#include "core/view.h"

/* The view is float32, and is addressed like its cache: view_at(page, head, row, 0). An absent one
 * is 1. */
typedef struct {
    view view;
    bool per_token; /* one for each slot and head, which the append writes; otherwise fixed */
} cache_scale;

typedef struct {
    cache_scale k, v;
} cache_scales;

INLINE float scale_at(const cache_scale *scale, int page, int head, int row) {
    return has(&scale->view) ? *(const float *)view_at(&scale->view, page, head, row, 0) : 1;
}

/* Under the bound, every stored value is a finite float. */
INLINE bool is_scale_valid(const cache_scale *scale, int head) {
    if (scale->per_token) return true;
    const float x = scale_at(scale, 0, head, 0);
    return x > 0 && x <= 0x1p119F;
}

#define E4M3_LARGEST 448.0F
#define I8_LARGEST 127.0F

INLINE bool is_8_bit(ak_dtype dtype) { return dtype == AK_E4M3 || dtype == AK_I8; }

/* Kernels are compiled with a quick division, but every device must store the same codes. */
INLINE float exact_quotient(float a, float b) {
#ifdef __CUDA_ARCH__
    return __fdiv_rn(a, b);
#else
    return a / b;
#endif
}

/* A token's own scale. Magnitudes are in the order of their bits, with infinity and NaN last, so
 * callers find the largest as an integer. */
INLINE float scale_for_largest(uint32_t bits, ak_dtype dtype) {
    const float largest = float_of_bits(bits);
    return isfinite(largest) ? exact_quotient(largest, dtype == AK_I8 ? I8_LARGEST : E4M3_LARGEST)
                             : NAN;
}

/* The bits of |x|, or of `largest` if that is less or x is NaN. */
INLINE int saturated_bits(float x, float largest) {
    return min_int((int)bits_of_float(fabsf(x)), (int)bits_of_float(largest));
}

/* Rounds to nearest even, and saturates. */
INLINE uint8_t e4m3_of_float(float x) {
    const int sign = (int)(bits_of_float(x) >> 24 & 0x80), rest = saturated_bits(x, E4M3_LARGEST);
    const int least_normal = (int)bits_of_float(0x1p-6F), high = max_int(rest, least_normal);
    /* Floats next to 2^14 are as far apart as subnormals, so the addition rounds. Each part is
     * constant outside its range, and summing them leaves loops no branch. */
    const float low = float_of_bits(min_int(rest, least_normal)) + 0x1p14F;
    const int subnormal = (int)(bits_of_float(low) - bits_of_float(0x1p14F));
    const int normal = (high - least_normal + 0x7ffff + (high >> 20 & 1)) >> 20;
    return (uint8_t)(sign | (subnormal + normal) | (isnan(x) ? 0x7f : 0));
}

/* Rounds to nearest even, and saturates at +-127. NaN becomes 0. */
INLINE int8_t i8_of_float(float x) {
    const float size = float_of_bits(saturated_bits(x, I8_LARGEST));
    const int rounded = (int)(bits_of_float(size + 0x1p23F) - bits_of_float(0x1p23F));
    return (int8_t)((signbit(x) ? -rounded : rounded) & (isnan(x) ? 0 : -1));
}

/* A scale of 0 is that of a row of zeros, or of one too near that to have a scale. */
INLINE uint8_t code_of(float x, float scale, ak_dtype dtype) {
    if (scale == 0) return 0;
    const float scaled = exact_quotient(x, scale);
    return dtype == AK_I8 ? (uint8_t)i8_of_float(scaled) : e4m3_of_float(scaled);
}
