// How a warp finds its sample of a simple_problem by itself, with no shared memory and no barrier.
#pragma once

#include "cuda/jagged/work_item.cuh"

struct SimpleSample {
    ItemCoord at;
    int begin, rows, used_rows;
};

// All ones are NaN in every dtype.
DEVICE void fill_dense_sample_with_nan(const jagged_params *params, int sample) {
    const jagged *given = &params->problem.operands[OPERAND_OUT];
    const simple_operand &out = params->simple.operands[OPERAND_OUT];
    const int64_t bytes = (int64_t)given->columns * dtype_bytes(given->values.dtype);
    char *row = offset_by(out.data, sample, out.sample_stride);
    NO_UNROLL
    for (int i = 0; i < out.rows; i++, row += out.pitch) {
        NO_UNROLL
        for (int64_t byte = lane_id(); byte < bytes; byte += 32) row[byte] = -1;
    }
}

// False if the work item has nothing to do. Bad offsets are recorded here.
DEVICE bool find_simple_sample(const jagged_params *params, unsigned item_id, SimpleSample *s) {
    const jagged_problem *p = &params->problem;
    const integers *list = &params->simple.offsets;
    if (!locate_work_item(params, item_id, &s->at)) return false;
    const int sample = s->at.sample;
    const bool has_begin = sample >= 0, has_end = sample < p->samples;
    const char *second = offset_by(list->data, sample + 1, list->stride);
    const char *first = second - list->stride;
    const unsigned begin = load_if<4>(first, has_begin);
    const unsigned end = load_if<4>(second, has_end) + (has_end ? 0 : params->simple.limit);
    const unsigned high = load_if<4>(first + 4, has_begin & list->wide) |
                          load_if<4>(second + 4, has_end & list->wide);
    s->begin = begin, s->rows = end - begin;
    s->used_rows = has_begin & has_end ? min(s->rows, p->max_length) : 0;
    if ((high == 0) & (begin <= end) & (end <= params->simple.limit)) return true;
    if (has_begin & has_end) record_fault(&params->faults, BAD_OFFSETS, sample);
    if (!params->simple.operands[OPERAND_OUT].jagged && s->at.index == 0)
        fill_dense_sample_with_nan(params, sample);
    return false;
}

DEVICE char *first_row(const simple_operand &t, const SimpleSample &s) {
    return offset_by(offset_by(t.data, s.at.sample, t.sample_stride), s.begin, t.offset_stride);
}

DEVICE int rows_of(const simple_operand &t, const SimpleSample &s) {
    return t.rows | s.rows & t.jagged;
}

DEVICE int used_rows_of(const simple_operand &t, const SimpleSample &s) {
    return t.rows | s.used_rows & t.jagged;
}
