/* The ISA for any CPU, and the specification of what every ISA defines. An ISA may also override
 * the microkernel: see lib/microkernel.h. */
#pragma once

#ifndef ISA
#define ISA "portable"
#define LANES 4
#define REGISTERS 16 /* vector registers */
#define MR 4         /* a microtile, which stays in registers, is MR rows of NR_VECTORS vectors */
#define NR_VECTORS 2
#endif

#include "cpu/isa/types.h"

/* a * b + c, fused or not. */
INLINE vec vec_fma(vec a, vec b, vec c) { return a * b + c; }

/* If a or b is NaN, the result may be either of them. */
INLINE vec vec_max(vec a, vec b) { return vec_select(a > b, a, b); }

/* Interleaves a and b: pair[0] is a[0], b[0], a[1], b[1], ... and pair[1] goes on. An ISA may
 * shuffle differently in each round of vec_transpose, as long as together they transpose. */
INLINE void vec_zip(int round, vec a, vec b, vec pair[2]) {
    (void)round;
    vec low = a, high = a;
    UNROLL
    for (int i = 0; i < LANES; i++) {
        low[i] = (i % 2 ? b : a)[i / 2];
        high[i] = (i % 2 ? b : a)[(LANES + i) / 2];
    }
    pair[0] = low;
    pair[1] = high;
}

/* Within each four lanes: a[0] + a[1], a[2] + a[3], b[0] + b[1], b[2] + b[3]. */
INLINE vec vec_quad_sums(vec a, vec b) {
    vec even = a, odd = a;
    UNROLL
    for (int i = 0; i < LANES; i++) {
        even[i] = (i % 4 < 2 ? a : b)[i / 4 * 4 + i % 2 * 2];
        odd[i] = (i % 4 < 2 ? a : b)[i / 4 * 4 + i % 2 * 2 + 1];
    }
    return even + odd;
}

/* The loads widen LANES consecutive elements, which need only the alignment of one. */
INLINE ivec vec_load_i8(const void *at) {
    ivec x = {0};
    for (int i = 0; i < LANES; i++) x[i] = (int)((const int8_t *)at)[i];
    return x;
}

INLINE vec vec_load_bf16(const void *at) {
    uvec x = {0};
    for (int i = 0; i < LANES; i++) x[i] = ((const uint16_t *)at)[i];
    return (vec)(x << 16);
}

INLINE vec vec_load_f16(const void *at) {
    vec x = {0};
    for (int i = 0; i < LANES; i++) x[i] = float_of_f16(((const uint16_t *)at)[i]);
    return x;
}

/* Every lane must be below 2^16. */
INLINE void vec_store_u16(void *at, uvec x) {
    for (int i = 0; i < LANES; i++) ((uint16_t *)at)[i] = (uint16_t)x[i];
}

INLINE void vec_store_f16(void *at, vec x) {
    for (int i = 0; i < LANES; i++) ((uint16_t *)at)[i] = f16_of_float(x[i]);
}
