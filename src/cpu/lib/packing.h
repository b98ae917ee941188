/* Packing: copies a tensor's rows, of any dtype and strides, into fp32 rows of whole vectors.
 * Also the way back, for results. */
#pragma once

#include "cpu/lib/matrix.h"

/* A boolean becomes 0 if true and -inf if false, as a mask acts on a score. */
INLINE vec load_elements(const void *at, ak_dtype dtype) {
    if (dtype == AK_BOOL) return vec_select(vec_load_i8(at) == 0, vec_of(-INFINITY), vec_of(0));
    if (dtype == AK_I8) return __builtin_convertvector(vec_load_i8(at), vec);
    if (dtype == AK_BF16) return vec_load_bf16(at);
    return dtype == AK_F16 ? vec_load_f16(at) : vec_load(at);
}

INLINE void store_elements(void *at, ak_dtype dtype, vec x) {
    if (dtype == AK_BF16)
        vec_store_u16(at, vec_bf16_bits(x));
    else if (dtype == AK_F16)
        vec_store_f16(at, x);
    else
        vec_store(at, x);
}

INLINE void load_row_as(ak_dtype dtype, float *to, const char *from, int64_t stride, int width,
                        float factor) {
    const int64_t bytes = dtype_bytes(dtype);
    if (stride == bytes && width >= LANES) {
        const int last = width - LANES; /* this vector may overlap the one before */
        if (width % LANES) vec_store(to + width - width % LANES, vec_of(0));
        for (int i = 0; i < last; i += LANES)
            vec_store(to + i, load_elements(from + i * bytes, dtype) * factor);
        vec_store(to + last, load_elements(from + last * bytes, dtype) * factor);
        return;
    }
    for (int i = 0; i < width; i += LANES) {
        char gathered[sizeof(vec)] = {0};
        for (int lane = 0; lane < min_int(LANES, width - i); lane++)
            memcpy(gathered + lane * bytes, from + (i + lane) * stride, bytes);
        vec_store(to + i, load_elements(gathered, dtype) * factor);
    }
}

INLINE void pack_rows_as(ak_dtype dtype, matrix to, view v, const char *from, int rows, int width,
                         float factor) {
    if (v.column_stride == dtype_bytes(dtype) && width % (2 * LANES) == 0) {
        for (int i = 0; i < rows; i++, from += v.row_stride)
            for (int64_t j = 0; j < width; j += 2L * LANES) {
                vec_store(row_of(to, i) + j,
                          load_elements(from + j * dtype_bytes(dtype), dtype) * factor);
                vec_store(row_of(to, i) + j + LANES,
                          load_elements(from + (j + LANES) * dtype_bytes(dtype), dtype) * factor);
            }
        return;
    }
    for (int i = 0; i < rows; i++)
        load_row_as(dtype, row_of(to, i), from + i * v.row_stride, v.column_stride, width, factor);
}

/* Packs `width` elements of each row, times `factor`, and pads them with zeros to whole vectors. */
static void pack_rows(matrix to, const view *v, const char *from, int rows, int width,
                      float factor) {
    switch (v->dtype) {
    case AK_BOOL: pack_rows_as(AK_BOOL, to, *v, from, rows, width, factor); break;
    case AK_I8: pack_rows_as(AK_I8, to, *v, from, rows, width, factor); break;
    case AK_F16: pack_rows_as(AK_F16, to, *v, from, rows, width, factor); break;
    case AK_BF16: pack_rows_as(AK_BF16, to, *v, from, rows, width, factor); break;
    default: pack_rows_as(AK_F32, to, *v, from, rows, width, factor);
    }
}

INLINE void load_row(float *to, const view *v, const char *from, int width, float factor) {
    pack_rows((matrix){to, 0}, v, from, 1, width, factor);
}

/* The dot product of a tensor's row with `x`, which is padded with zeros to whole vectors. */
static float dot_with_row(const float *x, const view *v, const char *from, int width) {
    _Alignas(vec) float row[AK_MAX_HEAD_SIZE];
    load_row(row, v, from, width, 1);
    vec sum = vec_of(0);
    for (int i = 0; i < width; i += LANES) sum = vec_fma(vec_load(row + i), vec_load(x + i), sum);
    return vec_sum(sum);
}

INLINE void store_row_as(ak_dtype dtype, char *to, int64_t stride, const float *from, int width,
                         float factor) {
    const int64_t bytes = dtype_bytes(dtype);
    if (stride == bytes && width >= LANES) {
        const int last = width - LANES;
        for (int i = 0; i < last; i += LANES)
            store_elements(to + i * bytes, dtype, vec_load(from + i) * factor);
        store_elements(to + last * bytes, dtype, vec_load(from + last) * factor);
        return;
    }
    for (int i = 0; i < width; i += LANES) {
        _Alignas(vec) char converted[sizeof(vec)];
        store_elements(converted, dtype, vec_load(from + i) * factor);
        for (int lane = 0; lane < min_int(LANES, width - i); lane++)
            memcpy(to + (i + lane) * stride, converted + lane * bytes, bytes);
    }
}

INLINE void store_rows_as(ak_dtype dtype, view v, char *to, matrix from, int rows, int width,
                          const float *factors, int64_t factor_step) {
    for (int i = 0; i < rows; i++)
        store_row_as(dtype, to + i * v.row_stride, v.column_stride, row_of(from, i), width,
                     factors[i * factor_step]);
}

/* The inverse of pack_rows. Row i is multiplied by factors[i * factor_step]. */
static void store_rows(const view *v, char *to, matrix from, int rows, int width,
                       const float *factors, int factor_step) {
    switch (v->dtype) {
    case AK_F16: store_rows_as(AK_F16, *v, to, from, rows, width, factors, factor_step); break;
    case AK_BF16: store_rows_as(AK_BF16, *v, to, from, rows, width, factors, factor_step); break;
    default: store_rows_as(AK_F32, *v, to, from, rows, width, factors, factor_step);
    }
}

INLINE void store_row(const view *v, char *to, const float *from, int width, float factor) {
    store_rows(v, to, (matrix){(float *)from, 0}, 1, width, &factor, 0);
}

INLINE void store_zeros(const view *v, char *to, int width) {
    static const float zeros[AK_MAX_HEAD_SIZE];
    store_row(v, to, zeros, width, 1);
}
