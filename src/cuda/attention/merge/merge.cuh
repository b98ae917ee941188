// A merge thread's columns of one line. Each part has its own dtype and strides, so both are read
// at run time. Columns move as 16-byte vectors where the layout allows.
#pragma once

#include "cuda/attention/merge/merge.h"
#include "cuda/ptx/common.cuh"

struct MergeCoord {
    merge_line l;
    int column, width; // width is 0 or less for a lane past the line's end
};

// Returns false for a thread past the last line.
DEVICE bool find_coord(const merge_problem *p, MergeCoord *at) {
    const uint64_t thread = (uint64_t)blockIdx.x * MERGE_THREADS + threadIdx.x;
    const int shift = line_lanes_log2(p);
    at->l = line_at(p, thread >> shift);
    at->column = (threadIdx.x & (1 << shift) - 1) * THREAD_COLUMNS;
    at->width = min(THREAD_COLUMNS, p->columns - at->column);
    return at->l.sample < p->samples;
}

// The thread's other columns of a long line.
DEVICE MergeCoord far_coord(const merge_problem *p, MergeCoord at) {
    const int column = at.column + WARP_COLUMNS;
    return {at.l, column, min(THREAD_COLUMNS, p->columns - column)};
}

DEVICE char *address_of(const view *v, const MergeCoord *at) {
    return view_at(v, at->l.sample, at->l.head, at->l.row, at->column);
}

DEVICE bool is_in_vectors(const view *v, const MergeCoord *at) {
    return at->width == THREAD_COLUMNS && v->column_stride == (v->dtype == AK_F32 ? 4 : 2) &&
           (uintptr_t)address_of(v, at) % sizeof(uint4) == 0;
}

union alignas(16) ColumnBits {
    uint4 vectors[2];
    float floats[THREAD_COLUMNS];
    uint16_t halves[THREAD_COLUMNS];
};

// Columns past the line's end are 0.
DEVICE void load_columns(float *x, const view *v, const MergeCoord *at) {
    const char *from = address_of(v, at);
    if (!is_in_vectors(v, at)) {
        UNROLL
        for (int i = 0; i < THREAD_COLUMNS; i++)
            x[i] = i < at->width ? load_float(from + i * v->column_stride, v->dtype) : 0;
        return;
    }
    ColumnBits bits;
    bits.vectors[0] = *(const uint4 *)from;
    if (v->dtype == AK_F32) {
        bits.vectors[1] = ((const uint4 *)from)[1];
        UNROLL
        for (int i = 0; i < THREAD_COLUMNS; i++) x[i] = bits.floats[i];
    } else if (v->dtype == AK_F16) {
        UNROLL
        for (int i = 0; i < THREAD_COLUMNS; i++) x[i] = float_of_f16(bits.halves[i]);
    } else {
        UNROLL
        for (int i = 0; i < THREAD_COLUMNS; i++) x[i] = float_of_bf16(bits.halves[i]);
    }
}

DEVICE void store_columns(const view *v, const MergeCoord *at, const float *x) {
    char *to = address_of(v, at);
    if (!is_in_vectors(v, at)) {
        UNROLL
        for (int i = 0; i < THREAD_COLUMNS; i++) {
            if (i < at->width) store_float(to + i * v->column_stride, v->dtype, x[i]);
        }
        return;
    }
    ColumnBits bits;
    if (v->dtype == AK_F32) {
        UNROLL
        for (int i = 0; i < THREAD_COLUMNS; i++) bits.floats[i] = x[i];
        ((uint4 *)to)[1] = bits.vectors[1];
    } else if (v->dtype == AK_F16) {
        UNROLL
        for (int i = 0; i < THREAD_COLUMNS; i++) bits.halves[i] = f16_of_float(x[i]);
    } else {
        UNROLL
        for (int i = 0; i < THREAD_COLUMNS; i++) bits.halves[i] = bf16_of_float(x[i]);
    }
    *(uint4 *)to = bits.vectors[0];
}
