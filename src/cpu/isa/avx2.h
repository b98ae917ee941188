/* AVX2 with FMA and F16C: 16 registers of 8 floats. portable.h explains the operations. */
#pragma once

#include <immintrin.h>

#define ISA "avx2"
#define LANES 8
#define MR 6
#define NR_VECTORS 2

#include "cpu/isa/types.h"

INLINE vec vec_fma(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec vec_max(vec a, vec b) { return _mm256_max_ps(a, b); }

INLINE void vec_zip(vec a, vec b, vec pair[2]) {
    const vec low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
    pair[0] = _mm256_permute2f128_ps(low, high, 0x20);
    pair[1] = _mm256_permute2f128_ps(low, high, 0x31);
}

INLINE uvec vec_load_u8(const void *at) { return (uvec)_mm256_cvtepu8_epi32(_mm_loadu_si64(at)); }
INLINE uvec vec_load_u16(const void *at) {
    return (uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128(at));
}
INLINE vec vec_load_f16(const void *at) { return _mm256_cvtph_ps(_mm_loadu_si128(at)); }

INLINE void vec_store_u16(void *at, uvec x) {
    const __m128i low = _mm256_castsi256_si128((__m256i)x);
    _mm_storeu_si128(at, _mm_packus_epi32(low, _mm256_extracti128_si256((__m256i)x, 1)));
}

INLINE void vec_store_f16(void *at, vec x) {
    _mm_storeu_si128(at, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
