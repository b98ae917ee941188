// The traits of the variant being compiled, from the macros that variants.cmake gives it:
// KERNEL_NAME, MATH, SCORE_MODS and the two head sizes. core/mask.h has PREPARED_MASKS.
#pragma once

#include "cuda/variant.h"

#define KERNEL(threads, ctas_per_sm)                                                               \
    extern "C" __global__ void __launch_bounds__(threads, ctas_per_sm) KERNEL_NAME

// The columns of Q and K, and those of V and O. Smaller heads are padded with zeros.
constexpr int QK_HEAD_SIZE = VARIANT_QK_SIZE, V_HEAD_SIZE = VARIANT_V_SIZE;

// For kernels that keep all four in buffers of one width. With two sizes they do not compile.
#if VARIANT_QK_SIZE == VARIANT_V_SIZE
constexpr int HEAD_SIZE = QK_HEAD_SIZE;
#endif

// How the tensors are stored. MATH says how they are multiplied.
constexpr ak_dtype Q_DTYPE = math_dtype(MATH), KV_DTYPE = Q_DTYPE, O_DTYPE = Q_DTYPE;

constexpr bool SCALED_SCORES = has_scaled_scores(SCORE_MODS);

// Whether its head size is that of one slice of a wide head: see slices.h and serve/serve.cu.
#ifndef SLICED
#define SLICED 0
#endif

// Whether it reads a table by distance in a grid. The Hopper kernels have no registers for that.
#ifndef BIAS_GRIDS
#define BIAS_GRIDS 0
#endif
