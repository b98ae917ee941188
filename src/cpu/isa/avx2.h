/* AVX2 with FMA and F16C: 16 registers of 8 floats. portable.h explains the operations. */
#pragma once

#include <immintrin.h>

#define ISA "avx2"
#define LANES 8
#define REGISTERS 16
#define MR 6
#define NR_VECTORS 2
#define VECTOR_CONSTRAINT "v" /* for in_register */

#include "cpu/isa/types.h"

INLINE vec vec_fma(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec vec_max(vec a, vec b) { return _mm256_max_ps(a, b); }

/* Round 0 exchanges halves, and the others interleave within each half. */
INLINE void vec_zip(int round, vec a, vec b, vec pair[2]) {
    pair[0] = round ? _mm256_unpacklo_ps(a, b) : _mm256_permute2f128_ps(a, b, 0x20);
    pair[1] = round ? _mm256_unpackhi_ps(a, b) : _mm256_permute2f128_ps(a, b, 0x31);
}

INLINE vec vec_quad_sums(vec a, vec b) {
    return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd);
}

INLINE ivec vec_load_i8(const void *at) { return (ivec)_mm256_cvtepi8_epi32(_mm_loadu_si64(at)); }

/* One shuffle, where widening and then shifting would take two of the FMAs' ports. */
INLINE vec vec_load_bf16(const void *at) {
    const uvec to_high_halves = (uvec){0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
    return (vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(at)),
                                    (__m256i)to_high_halves);
}

INLINE vec vec_load_f16(const void *at) { return _mm256_cvtph_ps(_mm_loadu_si128(at)); }

INLINE void vec_store_u16(void *at, uvec x) {
    const __m128i low = _mm256_castsi256_si128((__m256i)x);
    _mm_storeu_si128(at, _mm_packus_epi32(low, _mm256_extracti128_si256((__m256i)x, 1)));
}

INLINE void vec_store_f16(void *at, vec x) {
    _mm_storeu_si128(at, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
