// How each warp finds its sample of a plain problem: see params.h.
#pragma once

#include "cuda/jagged/piece.cuh"

struct PlainSample {
    Place at;
    int begin, rows, used_rows;
};

// All ones are NaN in every dtype.
DEVICE void spoil_dense_sample(const jagged_params *params, int sample) {
    const jagged *given = &params->problem.operands[OPERAND_OUT];
    const plain_operand &out = params->plain.operands[OPERAND_OUT];
    const int64_t bytes = (int64_t)given->columns * dtype_bytes(given->values.dtype);
    char *row = moved(out.data, sample, out.sample_stride);
    NO_UNROLL
    for (int i = 0; i < out.rows; i++, row += out.pitch) {
        NO_UNROLL
        for (int64_t byte = lane_id(); byte < bytes; byte += 32) row[byte] = -1;
    }
}

// False if the piece has nothing to do.
DEVICE bool find_plain_sample(const jagged_params *params, unsigned piece, PlainSample *s) {
    const jagged_problem *p = &params->problem;
    const integers *list = &params->plain.offsets;
    if (!find_place(params, piece, &s->at)) return false;
    const int sample = s->at.sample;
    const bool has_begin = sample >= 0, has_end = sample < p->samples;
    const char *second = moved(list->data, sample + 1, list->stride);
    const char *first = second - list->stride;
    const unsigned begin = load_if<4>(first, has_begin);
    const unsigned end = load_if<4>(second, has_end) + (has_end ? 0 : params->plain.limit);
    const unsigned high = load_if<4>(first + 4, has_begin & list->wide) |
                          load_if<4>(second + 4, has_end & list->wide);
    s->begin = begin, s->rows = end - begin;
    s->used_rows = has_begin & has_end ? min(s->rows, p->max_length) : 0;
    if ((high == 0) & (begin <= end) & (end <= params->plain.limit)) return true;
    if (has_begin & has_end) record_fault(&params->faults, BAD_OFFSETS, sample);
    if (!params->plain.operands[OPERAND_OUT].jagged && s->at.part == 0)
        spoil_dense_sample(params, sample);
    return false;
}

DEVICE char *first_row(const plain_operand &t, const PlainSample &s) {
    return moved(moved(t.data, s.at.sample, t.sample_stride), s.begin, t.offset_stride);
}

DEVICE int rows_of(const plain_operand &t, const PlainSample &s) {
    return t.rows | s.rows & t.jagged;
}

DEVICE int used_rows_of(const plain_operand &t, const PlainSample &s) {
    return t.rows | s.used_rows & t.jagged;
}
