// The device's check of a decode call's subset of the heads.
#pragma once

#include "core/decode.h"
#include "cuda/ptx/common.cuh"

// Every thread of the CTA must call it.
DEVICE bool chosen_are_valid(const decode_problem *d) {
    if (d->chosen_count <= 0) return true;
    bool valid = true;
    NO_UNROLL
    for (int i = threadIdx.x; i < d->chosen_count; i += blockDim.x) valid &= is_chosen_valid(d, i);
    return __syncthreads_and(valid);
}
