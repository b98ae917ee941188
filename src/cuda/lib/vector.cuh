// A vector is 16 bytes of the variant's dtype: the most that a thread loads at once.
#pragma once

#include "cuda/ptx/common.cuh"

enum { VECTOR_WIDTH = 16 / dtype_bytes(math_dtype(MATH)) };

struct Vector {
    float x[VECTOR_WIDTH];
};

DEVICE Vector unpack_vector(uint4 bits) {
    const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
    Vector c;
    UNROLL
    for (int i = 0; i < VECTOR_WIDTH; i++) {
        const uint16_t half = words[i / 2] >> i % 2 * 16;
        c.x[i] =
            VECTOR_WIDTH == 4 ? float_of_bits(words[i % 4]) : load_float(&half, math_dtype(MATH));
    }
    return c;
}

DEVICE uint4 pack_vector(Vector c) {
    uint32_t words[4];
    UNROLL
    for (int i = 0; i < 4; i++)
        words[i] = VECTOR_WIDTH == 4
                       ? bits_of_float(c.x[i])
                       : pack_halves(c.x[2 * i % VECTOR_WIDTH], c.x[(2 * i + 1) % VECTOR_WIDTH]);
    return {words[0], words[1], words[2], words[3]};
}
