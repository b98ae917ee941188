/* What the host and few_queries.cu agree on. */
#pragma once

#include "cuda/attention/sm80_shape.h"

#define FEW_QUERIES_QUERIES 64 /* at most */
#define FEW_QUERIES_BLOCK_KEYS 32

CONSTEXPR int few_queries_stage_bytes(int math, int head_size) {
    return 2 * FEW_QUERIES_BLOCK_KEYS * sm80_pitch(math, head_size);
}

typedef struct {
    attention_problem problem;
    tile_scheduler scheduler;
    divisor heads, group;
    int q_columns; /* q is read where it is, so it is not padded */
} few_queries_params;
