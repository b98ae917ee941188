/* What the host and pool.cu agree on. */
#pragma once

#include "cuda/kernels/sm80/shape.h"

#define POOL_QUERIES 64 /* at most */
#define POOL_BLOCK_KEYS 32

CONSTEXPR int pool_stage_bytes(int math, int head_size) {
    return 2 * POOL_BLOCK_KEYS * sm80_pitch(math, head_size);
}

typedef struct {
    attention_problem problem;
    schedule order;
    divisor heads, group;
    int q_columns; /* q is read where it is, so it is not padded */
} pool_params;
