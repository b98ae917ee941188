/* What the host must know of sm80_rows.cuh. */
#pragma once

#include "cuda/variant.h"

#define SM80_SMEM_LIMIT (99 * 1024) /* of the smallest cards */

/* Rows are swizzled if they are whole multiples of 128 bytes, and padded otherwise. */
CONSTEXPR int sm80_pitch(int math, int head_size) {
    const int bytes = head_size * dtype_bytes(math_dtype(math));
    return bytes % 128 ? bytes + 16 : bytes;
}
