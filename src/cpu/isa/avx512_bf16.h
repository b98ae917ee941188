/* AVX-512 with its BF16 extension. lib/vec.h explains the operations. */
#pragma once

#define ISA "avx512_bf16"
#define BF16_DOTS 1

#include "cpu/isa/avx512.h"

INLINE uvec vec_pair(vec a, vec b) {
    const uvec interleave = (uvec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001;
    return (uvec)_mm512_permutexvar_epi16((__m512i)(interleave + (16 << 16)),
                                          (__m512i)_mm512_cvtne2ps_pbh(b, a));
}

INLINE vec vec_dot_pairs(uvec a, uvec b, vec c) {
    return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
}

INLINE vec vec_of_chunk(const void *at) { return _mm512_broadcast_f32x4(_mm_loadu_ps(at)); }

INLINE vec vec_neighbour_sums(vec a, vec b) {
    const ivec even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    return _mm512_permutex2var_ps(a, (__m512i)even, b) +
           _mm512_permutex2var_ps(a, (__m512i)(even + 1), b);
}
