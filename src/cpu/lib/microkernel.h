/* The GEMM microkernel: the loop over the depth for one microtile, whose sums stay in registers.
 *
 * To override it, an ISA's header defines MICROKERNEL as the name of its own function with this
 * signature. The edges, the prefetches and the update of C stay in gemm.h. */
#pragma once

#include "cpu/lib/packing.h"

#ifndef MICROKERNEL
#define MICROKERNEL reference_microkernel
#endif

/* sums = A B, by broadcasting elements of A against vectors of B. `rows` (at most MR), `vectors`
 * (at most NR_VECTORS), B's `dtype` and `paired` are constants at every call. A's steps are in
 * floats, and `b_stride` is in bytes. If `paired`, A and B hold pairs.h's pairs in place of floats.
 */
INLINE void reference_microkernel(vec sums[MR][NR_VECTORS], int rows, int vectors, int depth,
                                  const float *a, int64_t row_step, int64_t depth_step,
                                  const char *b, int64_t b_stride, ak_dtype dtype, bool paired) {
    const int64_t bytes = dtype_bytes(dtype);
    UNROLL
    for (int i = 0; i < rows; i++) {
        UNROLL
        for (int j = 0; j < vectors; j++) sums[i][j] = vec_of(0);
    }
    for (int left = depth; left > 0; left--, a += depth_step, b += b_stride) {
        vec b_row[NR_VECTORS];
        UNROLL
        for (int64_t j = 0; j < vectors; j++)
            b_row[j] = load_elements(b + j * LANES * bytes, dtype);
        UNROLL
        for (int i = 0; i < rows; i++) {
            uint32_t bits; /* a pair is not a float, and may not be aligned as one */
            memcpy(&bits, (const char *)(a + i * row_step), sizeof bits);
            const vec element = paired ? (vec)(bits + (uvec){0}) : vec_of(a[i * row_step]);
            UNROLL
            for (int j = 0; j < vectors; j++)
                sums[i][j] = paired ? vec_dot_pairs((uvec)element, (uvec)b_row[j], sums[i][j])
                                    : vec_fma(element, b_row[j], sums[i][j]);
        }
    }
}
