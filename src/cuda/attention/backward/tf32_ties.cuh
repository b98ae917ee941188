// TMA rounds TF32 ties to even, but mma.sync's operands round them away from zero. A score that
// differs so from the forward's has a visibly wrong weight.
#pragma once

#include "cuda/lib/sm80_rows.cuh"

// If the forward loaded by TMA, rounds down the ties in Q and K that it rounded down. For the whole
// CTA, once both have arrived in shared memory.
template <int THREADS, int A_ROWS, int B_ROWS>
DEVICE void round_as_forward(const attention_problem *p, Row (&a)[A_ROWS], Row (&b)[B_ROWS]) {
    if (MATH == MATH_TF32 && p->tf32_ties_to_even) {
        NO_UNROLL
        for (int i = threadIdx.x; i < (sizeof a + sizeof b) / 4; i += THREADS) {
            uint32_t *word =
                i < sizeof a / 4 ? (uint32_t *)a + i : (uint32_t *)b + (i - sizeof a / 4);
            if (*word % 0x4000 == 0x1000) *word -= 0x1000;
        }
        __syncthreads();
    }
}
