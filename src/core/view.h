/* Checked tensors as kernels see them: fixed axes, strides in bytes, and no shape. */
#pragma once

#include "core/element.h"

/* A missing or broadcast axis has stride 0, and an absent tensor has dtype AK_ABSENT. */
typedef struct {
    char *data;
    int64_t sample_stride, head_stride, row_stride, column_stride;
    ak_dtype dtype;
} view;

INLINE bool has(const view *v) { return v->dtype != AK_ABSENT; }

INLINE char *view_at(const view *v, int sample, int head, int row, int column) {
    return v->data + sample * v->sample_stride + head * v->head_stride + row * v->row_stride +
           column * v->column_stride;
}

INLINE float view_float(const view *v, int sample, int head, int row, int column) {
    return load_float(view_at(v, sample, head, row, column), v->dtype);
}

INLINE int64_t integer_in(const view *v, int sample, int head, int row, int column) {
    const char *at = view_at(v, sample, head, row, column);
    return v->dtype == AK_I64 ? *(const int64_t *)at : *(const int32_t *)at;
}

/* Whether no two of a matrix's elements share memory, so that a copy takes no more of it. */
INLINE bool has_distinct_elements(const view *v, int rows, int columns) {
    const int64_t down = max_i64(v->row_stride, -v->row_stride);
    const int64_t across = max_i64(v->column_stride, -v->column_stride);
    return down && across && (down / across >= columns || across / down >= rows);
}

/* One integer for each sample. */
typedef struct {
    const char *data; /* NULL if absent */
    int64_t stride;
    bool wide; /* int64, not int32 */
} integers;

INLINE int64_t integer_at(const integers *list, int index) {
    const char *at = list->data + index * list->stride;
    return list->wide ? *(const int64_t *)at : *(const int32_t *)at;
}
