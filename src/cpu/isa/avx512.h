/* AVX-512 F, BW, DQ and VL: 32 registers of 16 floats. portable.h explains the operations. */
#pragma once

#include <immintrin.h>

#ifndef ISA
#define ISA "avx512"
#endif
#define LANES 16
#define REGISTERS 32
#define MR 8
#define NR_VECTORS 2
#define VECTOR_CONSTRAINT "v" /* for in_register */

#include "cpu/isa/types.h"

INLINE vec vec_fma(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec vec_max(vec a, vec b) { return _mm512_max_ps(a, b); }

INLINE void vec_zip(int round, vec a, vec b, vec pair[2]) {
    (void)round;
    const ivec low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    pair[0] = _mm512_permutex2var_ps(a, (__m512i)low, b);
    pair[1] = _mm512_permutex2var_ps(a, (__m512i)(low + 8), b);
}

INLINE vec vec_quad_sums(vec a, vec b) {
    return _mm512_shuffle_ps(a, b, 0x88) + _mm512_shuffle_ps(a, b, 0xdd);
}

INLINE ivec vec_load_i8(const void *at) { return (ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128(at)); }

INLINE vec vec_load_bf16(const void *at) {
    return (vec)((uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(at)) << 16);
}

INLINE vec vec_load_f16(const void *at) { return _mm512_cvtph_ps(_mm256_loadu_si256(at)); }

INLINE void vec_store_u16(void *at, uvec x) {
    _mm256_storeu_si256(at, _mm512_cvtepi32_epi16((__m512i)x));
}

INLINE void vec_store_f16(void *at, vec x) {
    _mm256_storeu_si256(at, _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}
