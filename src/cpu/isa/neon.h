/* AArch64's NEON: 32 registers of 4 floats. portable.h explains the operations. */
#pragma once

#include <arm_neon.h>

#ifndef ISA
#define ISA "neon"
#endif
#define LANES 4
#define REGISTERS 32
#define MR 5
#define NR_VECTORS 4

#include "cpu/isa/types.h"

INLINE vec vec_fma(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec vec_max(vec a, vec b) { return vmaxq_f32(a, b); }

INLINE void vec_zip(int round, vec a, vec b, vec pair[2]) {
    (void)round;
    pair[0] = vzip1q_f32(a, b);
    pair[1] = vzip2q_f32(a, b);
}

INLINE vec vec_quad_sums(vec a, vec b) { return vpaddq_f32(a, b); }

INLINE ivec vec_load_i8(const void *at) {
    uint32_t bytes;
    memcpy(&bytes, at, sizeof bytes);
    return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(bytes))));
}

INLINE vec vec_load_bf16(const void *at) { return (vec)vshll_n_u16(vld1_u16(at), 16); }
INLINE vec vec_load_f16(const void *at) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(at))); }
INLINE void vec_store_u16(void *at, uvec x) { vst1_u16(at, vmovn_u32(x)); }
INLINE void vec_store_f16(void *at, vec x) { vst1_u16(at, vreinterpret_u16_f16(vcvt_f16_f32(x))); }
