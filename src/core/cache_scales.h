/* 8-bit KV caches: their number formats, and the scales that give value = stored * scale. Only the
 * host includes this, so the scales travel beside a problem and not in it. */
#pragma once

#include "core/view.h"

/* The view is float32, and is addressed like its cache: view_at(page, head, row, 0). It is present
 * exactly if the cache is 8-bit. */
typedef struct {
    view view;
    bool per_token; /* one for each slot and head, which the append writes; otherwise fixed */
} cache_scale;

typedef struct {
    cache_scale k, v;
} cache_scales;

#define E4M3_LARGEST 448.0F
#define I8_LARGEST 127.0F

INLINE bool is_8_bit(ak_dtype dtype) { return dtype == AK_E4M3 || dtype == AK_I8; }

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
