// A thread's slice of a line, in any dtype and layout. Whole aligned slices move 16 bytes at once.
#pragma once

#include "cuda/attention/merge/merge.h"
#include "cuda/ptx/common.cuh"

struct place {
    merge_line l;
    int column, width; // width is 0 or less for a lane past the line's end
};

// False for a thread past the last line.
DEVICE bool find_place(const merge_problem *p, place *at) {
    const uint64_t thread = (uint64_t)blockIdx.x * MERGE_THREADS + threadIdx.x;
    const int shift = line_lanes_log2(p);
    at->l = line_at(p, thread >> shift);
    at->column = (threadIdx.x & (1 << shift) - 1) * SLICE;
    at->width = min(SLICE, p->columns - at->column);
    return at->l.sample < p->samples;
}

DEVICE char *slice_of(const view *v, const place *at) {
    return view_at(v, at->l.sample, at->l.head, at->l.row, at->column);
}

DEVICE bool is_whole(const view *v, const place *at) {
    return at->width == SLICE && v->column_stride == (v->dtype == AK_F32 ? 4 : 2) &&
           (uintptr_t)slice_of(v, at) % sizeof(uint4) == 0;
}

union alignas(16) slice_bits {
    uint4 vectors[2];
    float floats[SLICE];
    uint16_t halves[SLICE];
};

// Pads with zeros.
DEVICE void load_slice(float *x, const view *v, const place *at) {
    const char *from = slice_of(v, at);
    if (!is_whole(v, at)) {
        UNROLL
        for (int i = 0; i < SLICE; i++)
            x[i] = i < at->width ? load_float(from + i * v->column_stride, v->dtype) : 0;
        return;
    }
    slice_bits bits;
    bits.vectors[0] = *(const uint4 *)from;
    if (v->dtype == AK_F32) {
        bits.vectors[1] = ((const uint4 *)from)[1];
        UNROLL
        for (int i = 0; i < SLICE; i++) x[i] = bits.floats[i];
    } else if (v->dtype == AK_F16) {
        UNROLL
        for (int i = 0; i < SLICE; i++) x[i] = float_of_f16(bits.halves[i]);
    } else {
        UNROLL
        for (int i = 0; i < SLICE; i++) x[i] = float_of_bf16(bits.halves[i]);
    }
}

DEVICE void store_slice(const view *v, const place *at, const float *x) {
    char *to = slice_of(v, at);
    if (!is_whole(v, at)) {
        UNROLL
        for (int i = 0; i < SLICE; i++) {
            if (i < at->width) store_float(to + i * v->column_stride, v->dtype, x[i]);
        }
        return;
    }
    slice_bits bits;
    if (v->dtype == AK_F32) {
        UNROLL
        for (int i = 0; i < SLICE; i++) bits.floats[i] = x[i];
        ((uint4 *)to)[1] = bits.vectors[1];
    } else if (v->dtype == AK_F16) {
        UNROLL
        for (int i = 0; i < SLICE; i++) bits.halves[i] = f16_of_float(x[i]);
    } else {
        UNROLL
        for (int i = 0; i < SLICE; i++) bits.halves[i] = bf16_of_float(x[i]);
    }
    *(uint4 *)to = bits.vectors[0];
}
