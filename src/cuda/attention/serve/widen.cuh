// Products with an 8-bit cache. Its codes are exact in fp16, so they are widened in registers and
// the only loss is the cache's own rounding. Queries and weights are brought into fp16's range by
// powers of two.
//
// A tile's row holds its key's bytes. ldmatrix hands out pairs of them as if each were one element,
// so the columns come in another order: q is stored to match, and the output is put right as it
// leaves the registers.
#pragma once

#include "cuda/lib/fp16_range.cuh"
#include "cuda/lib/sm80_mma.cuh"
#include "cuda/ptx/widen.cuh"

// Where a column of q belongs in its row of shared memory.
DEVICE int widened_column(int column) {
    return (column & ~14) | (column & 2) << 2 | (column & 12) >> 1;
}

// s = q keys^T.
template <int M_TILES, int COUNT>
DEVICE void multiply_codes(float (&s)[M_TILES][COUNT], Row *q, Row *keys) {
    UNROLL
    for (int i = 0; i < M_TILES * COUNT; i++) s[i / COUNT][i % COUNT] = 0;
    UNROLL
    for (int step = 0; step < STEPS; step += 2) {
        Fragment a[M_TILES][2];
        UNROLL
        for (int i = 0; i < 2 * M_TILES; i++)
            a[i / 2][i % 2] = left_from_rows(q + WARP_ROWS * (i / 2), step + i % 2);
        UNROLL
        for (int n = 0; n < COUNT / 8; n++) {
            const Fragment codes = right_along_columns(keys + 16 * n, step / 2);
            UNROLL
            for (int k = 0; k < 2; k++) {
                const Fragment b = {{widened<CACHE_FORMAT>(codes.r[k], 0),
                                     widened<CACHE_FORMAT>(codes.r[k], 1),
                                     widened<CACHE_FORMAT>(codes.r[k + 2], 0),
                                     widened<CACHE_FORMAT>(codes.r[k + 2], 1)}};
                UNROLL
                for (int m = 0; m < M_TILES; m++) multiply_add(s[m] + 8 * n, a[m][k], b);
            }
        }
    }
}

// o += weights values. Of each 16 columns of o, the even ones come first.
template <int M_TILES, int COUNT>
DEVICE void add_weighted_codes(float (&o)[M_TILES][HEAD_SIZE / 2],
                               const float (&weights)[M_TILES][COUNT], Row *values) {
    UNROLL
    for (int n = 0; n < COUNT / 8; n++) {
        Fragment a[M_TILES];
        UNROLL
        for (int m = 0; m < M_TILES; m++) a[m] = left_from_scores(weights[m] + 8 * n);
        UNROLL
        for (int step = 0; step < STEPS; step += 2) {
            const Fragment codes = right_down_rows(values + 16 * n, step / 2);
            UNROLL
            for (int k = 0; k < 2; k++) {
                const uint32_t upper = __byte_perm(codes.r[2 * k], 0, 0x3120),
                               lower = __byte_perm(codes.r[2 * k + 1], 0, 0x3120);
                const Fragment b = {
                    {widened<CACHE_FORMAT>(upper, 0), widened<CACHE_FORMAT>(lower, 0),
                     widened<CACHE_FORMAT>(upper, 1), widened<CACHE_FORMAT>(lower, 1)}};
                UNROLL
                for (int m = 0; m < M_TILES; m++) multiply_add(o[m] + 8 * (step + k), a[m], b);
            }
        }
    }
}

// ---- Scales ----

DEVICE int largest_exponent(float x) {
    return exponent_of(__reduce_max_sync(ALL_LANES, bits_of_float(fabsf(x))));
}

// Multiplies each score or weight by the factor of its key, which the lane of that number has.
template <int M_TILES, int COUNT> DEVICE void scale_keys(float (&s)[M_TILES][COUNT], float own) {
    UNROLL
    for (int i = 0; i < COUNT; i++) {
        if (row_of(i)) continue;
        const float factor = __shfl_sync(ALL_LANES, own, lane_id() % 4 * 2 + column_of(i));
        UNROLL
        for (int m = 0; m < M_TILES; m++) s[m][i] *= factor, s[m][i + 2] *= factor;
    }
}

// Folds the values' scales into the weights. o counts in units of the largest scale so far, whose
// exponent is *top.
template <int M_TILES, int COUNT>
DEVICE void fold_value_scales(float (&weights)[M_TILES][COUNT], float (&o)[M_TILES][HEAD_SIZE / 2],
                              float own, int *top) {
    const int exponent = largest_exponent(own);
    if (__builtin_expect(exponent > *top, 0)) {
        const float rescale = power_with(*top) * inverse_power_with(exponent);
        UNROLL
        for (int i = 0; i < M_TILES * HEAD_SIZE / 2; i++)
            o[i / (HEAD_SIZE / 2)][i % (HEAD_SIZE / 2)] *= rescale;
        *top = exponent;
    }
    scale_keys(weights, own * inverse_power_with(*top) * HEADROOM);
}

// With a scale folded in, the largest weight is no longer a power of two. An fp16 result would show
// its rounding, so this adds what that drops. It goes a fragment at a time, for lack of registers.
template <int M_TILES, int COUNT>
DEVICE void add_rounding_errors(float (&o)[M_TILES][HEAD_SIZE / 2],
                                const float (&weights)[M_TILES][COUNT], Row *values) {
    UNROLL
    for (int i = 0; i < M_TILES * COUNT; i += 8) {
        float errors[1][8];
        UNROLL
        for (int j = 0; j < 8; j++) {
            const float weight = weights[i / COUNT][i % COUNT + j];
            errors[0][j] = weight - float_of_f16(f16_of_float(weight));
        }
        add_weighted_codes(*(float(*)[1][HEAD_SIZE / 2]) o[i / COUNT], errors,
                           values + 2 * (i % COUNT));
    }
}

// Turns a warp's row of q from the bits of its dtype into those of fp16. Returns what they then
// count in.
template <int COUNT> DEVICE float narrow_query(uint32_t (&bits)[COUNT], ak_dtype dtype) {
    float x[COUNT], largest = 0;
    UNROLL
    for (int i = 0; i < COUNT; i++) {
        x[i] = dtype == AK_F16 ? float_of_f16(bits[i]) : float_of_bf16(bits[i]);
        largest = fmaxf(largest, fabsf(x[i]));
    }
    const int exponent = largest_exponent(largest);
    UNROLL
    for (int i = 0; i < COUNT; i++)
        bits[i] = f16_of_float(x[i] * inverse_power_with(exponent) * HEADROOM);
    return power_with(exponent) / HEADROOM;
}
