// Powers of two that bring numbers into fp16's range, for products with an 8-bit cache.
#pragma once

#include "core/view.h"
#include "cuda/ptx/common.cuh"

// The exponent field of a magnitude, within the range where its inverse is normal too.
DEVICE int exponent_of(uint32_t bits) { return clamp_int(bits >> 23, 1, 253); }

DEVICE float power_with(int exponent) { return float_of_bits(exponent << 23); }
DEVICE float inverse_power_with(int exponent) { return power_with(254 - exponent); }

// What the largest query element or weight is raised to, give or take a factor of 4.
constexpr float HEADROOM = 0x1p13F;
