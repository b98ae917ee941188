/* The arithmetic and the score mods that a kernel variant is compiled for. Macros, so that #if can
 * test them. */
#pragma once

#include "core/element.h"

#define MATH_ANY 0 /* the kernel reads dtypes at run time */
#define MATH_F16 1
#define MATH_BF16 2
#define MATH_F32 3  /* three TF32 products for each, which keeps float32's accuracy */
#define MATH_TF32 4 /* float32 data in one TF32 product */
#define MATHS 5

CONSTEXPR ak_dtype math_dtype(int math) {
    return math == MATH_F16 ? AK_F16 : math == MATH_BF16 ? AK_BF16 : AK_F32;
}

CONSTEXPR int math_for(ak_dtype dtype, bool allow_tf32) {
    return dtype == AK_F16    ? MATH_F16
           : dtype == AK_BF16 ? MATH_BF16
           : allow_tf32       ? MATH_TF32
                              : MATH_F32;
}

/* The score mods that a variant takes. One that takes only one never asks which a call has. */
#define NO_MODS 0
#define ALL_MODS 1
#define ONLY_BIAS 2 /* in fragments, and a padding mask with it */
#define ONLY_ALIBI 3
#define ONLY_SOFTCAP 4
#define ONLY_DROPOUT 5
#define MOD_SETS 6

/* Whether its scores are in natural units. The others leave the products unscaled, and put the
 * scale into the exponent, but a bias at the dtype's minimum would overflow in their units. */
CONSTEXPR bool has_scaled_scores(int score_mods) {
    return score_mods == ALL_MODS || score_mods == ONLY_BIAS;
}

#define WARP_ROWS 16 /* of a warp's accumulator, under mma.sync and wgmma alike */
