/* NEON with Armv8.6's bf16 instructions. lib/vec.h explains the operations. */
#pragma once

#define ISA "neon_bf16"
#define BF16_DOTS 1

#include "cpu/isa/neon.h"

INLINE uvec vec_pair(vec a, vec b) {
    return (uvec)vzip1q_u16((uint16x8_t)vcvtq_low_bf16_f32(a), (uint16x8_t)vcvtq_low_bf16_f32(b));
}

INLINE vec vec_dot_pairs(uvec a, uvec b, vec c) {
    return vbfdotq_f32(c, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b));
}

INLINE vec vec_of_chunk(const void *at) { return vreinterpretq_f32_u8(vld1q_u8(at)); }

INLINE vec vec_neighbour_sums(vec a, vec b) { return vpaddq_f32(a, b); }
