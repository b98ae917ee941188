// The long samples of a dense product: see params.h.
#pragma once

#include "cuda/jagged/piece.cuh"

struct LongSample {
    sample_matrix m[OPERANDS];
    int start, depth; // among the batch's rows
};

// Whether the sample that has this row of b is a long one. By whole warps.
DEVICE bool find_long_sample(const jagged_problem *p, int row, LongSample *s) {
    pdl_launch_and_wait();
    const jagged *b = &p->operands[OPERAND_B];
    if (row >= b->limit) return false;
    const int sample = find_sample(b, p->samples, row);
    if (find_matrix(p, OPERAND_B, sample, &s->m[OPERAND_B]) ||
        s->m[OPERAND_B].used_rows <= LONG_ROWS)
        return false;
    s->start = sample_start(b, sample);
    s->depth = s->m[OPERAND_B].used_rows;
    return !find_matrices(p, sample, s->m) && row < s->start + s->depth;
}

DEVICE float *part_at(const parts_params *params, int segment, bool later) {
    const jagged *out = &params->problem.operands[OPERAND_OUT];
    return params->parts + (2 * (int64_t)segment + later) * out->rows * out->columns;
}
