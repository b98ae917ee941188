/* The vector operations that every ISA builds in the same way from its own few. */
#pragma once

/* For tools that read a header on its own. */
#ifndef ISA
#include "cpu/isa/portable.h"
#endif

INLINE vec vec_of(float x) { return x - (vec){0}; }

/* Not memcpy, which GCC treats as a move of integers, and may route through the stack. */
typedef vec unaligned_vec __attribute__((aligned(1), may_alias));
INLINE vec vec_load(const void *at) { return *(const unaligned_vec *)at; }
INLINE void vec_store(void *at, vec x) { *(unaligned_vec *)at = x; }

/* Rounds to bf16, in the low half of each lane. */
INLINE uvec vec_bf16_bits(vec x) {
    const uvec bits = (uvec)x, is_nan = (uvec)((ivec)(bits & 0x7fffffff) > 0x7f800000);
    const uvec nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return (nearest & ~is_nan) | is_nan >> 17;
}

/* An ISA with bf16 dot products defines BF16_DOTS as 1, and its own of these four. */
#ifndef BF16_DOTS
#define BF16_DOTS 0
#define EMULATED_PAIRS
#endif

#ifdef EMULATED_PAIRS
/* Each lane has a's and b's, rounded to bf16, in its low and high halves. */
INLINE uvec vec_pair(vec a, vec b) { return vec_bf16_bits(a) | vec_bf16_bits(b) << 16; }

/* c plus the dot product of each lane's two pairs. */
INLINE vec vec_dot_pairs(uvec a, uvec b, vec c) {
    return vec_fma((vec)(a << 16), (vec)(b << 16),
                   vec_fma((vec)(a >> 16 << 16), (vec)(b >> 16 << 16), c));
}

/* The 16 bytes at `at`, repeated. */
INLINE vec vec_of_chunk(const void *at) {
    vec x;
    for (int i = 0; i < LANES; i += 4) memcpy((float *)&x + i, at, 16);
    return x;
}

/* The sums of lanes 0 and 1, 2 and 3 and so on: a's, and then b's. */
INLINE vec vec_neighbour_sums(vec a, vec b) {
    vec sums;
    for (int i = 0; i < LANES; i += 2) {
        sums[i / 2] = a[i] + a[i + 1];
        sums[(LANES + i) / 2] = b[i] + b[i + 1];
    }
    return sums;
}
#endif

/* GCC would load x again for each use, and x86 loads no more vectors a cycle than it multiplies. */
INLINE vec in_register(vec x) {
#ifdef VECTOR_CONSTRAINT
    __asm__("" : "+" VECTOR_CONSTRAINT(x));
#endif
    return x;
}

INLINE int vectors_for(int floats) { return (floats + LANES - 1) / LANES; }

INLINE float vec_sum(vec x) {
    UNROLL
    for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vec pair[2];
        vec_zip(round, x, x, pair);
        x = pair[0] + pair[1];
    }
    return x[0];
}

/* Lane i of the result is the sum of x[i]'s lanes. Overwrites x. */
INLINE vec vec_sums(vec x[LANES]) {
    UNROLL
    for (int round = 1; round <= __builtin_ctz(LANES); round++) {
        UNROLL
        for (int i = 0; i < LANES >> round; i++) {
            vec pair[2];
            vec_zip(round - 1, x[i], x[i + (LANES >> round)], pair);
            x[i] = pair[0] + pair[1];
        }
    }
    return x[0];
}

typedef float quad __attribute__((vector_size(16)));

/* Element i of the result is the sum of x[i]'s lanes. The last two rounds leave x[i]'s terms in
 * lanes i, i + 4 and so on. */
INLINE quad vec_four_sums(const vec x[4]) {
    const int last = __builtin_ctz(LANES) - 1;
    vec even[2], odd[2], all[2];
    vec_zip(last - 1, x[0], x[2], even);
    vec_zip(last - 1, x[1], x[3], odd);
    vec_zip(last, even[0] + even[1], odd[0] + odd[1], all);
    const union {
        vec whole;
        quad parts[LANES / 4];
    } terms = {all[0] + all[1]};
    quad sums = terms.parts[0];
    UNROLL
    for (int i = 1; i < LANES / 4; i++) sums += terms.parts[i];
    return sums;
}

INLINE void vec_transpose(vec x[LANES]) {
    UNROLL
    for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vec zipped[LANES / 2][2];
        UNROLL
        for (int i = 0; i < LANES / 2; i++) vec_zip(round, x[i], x[i + LANES / 2], zipped[i]);
        UNROLL
        for (int i = 0; i < LANES; i++) x[i] = zipped[i / 2][i % 2];
    }
}

/* e^x for x < 88, to 2e-7 near 0, or 0 for x below `least`, which is at least -87. */
INLINE vec vec_exp_from(float least, vec x) {
    /* Adding 1.5 * 2^23 rounds to an integer n, and leaves n + 127 in the low bits. */
    const vec shift = vec_of(0x1.8p23F + 127), log2_e = vec_of(LOG2_E);
    const vec shifted = vec_fma(x, log2_e, shift);
    const vec r = vec_fma(x, log2_e, shift - shifted);
    /* The minimax polynomial for 2^r on [-1/2, 1/2] that is 1 at 0. */
    vec y = vec_of(0.00132647273F);
    y = vec_fma(y, r, vec_of(0.00967151299F));
    y = vec_fma(y, r, vec_of(0.0555073358F));
    y = vec_fma(y, r, vec_of(0.240222424F));
    y = vec_fma(y, r, vec_of(0.693147004F));
    y = vec_fma(y, r, vec_of(1));
    return vec_select(x < least, vec_of(0), y * (vec)((uvec)shifted << 23));
}

/* A weight below e^-50 is lost beside its row's largest, and its products could be denormal, which
 * many CPUs take 100 cycles over. */
INLINE vec vec_exp(vec x) { return vec_exp_from(-50, x); }

/* 1 - 2e / (1 + e) with e = e^-2|x|; near 0, where that cancels, the [5/4] Padé approximant. */
INLINE vec vec_tanh(vec x) {
    const uvec sign = (uvec)x & 0x80000000U;
    const vec size = (vec)((uvec)x ^ sign), square = x * x, e = vec_exp(size * -2);
    const ivec small = size < 0.8F;
    const vec above = vec_select(small, size * square * (square * 14 + 315), e + e);
    const vec below = vec_select(small, (square * 15 + 420) * square + 945, e + 1);
    return (vec)((uvec)(vec_select(small, size, vec_of(1)) - above / below) | sign);
}
