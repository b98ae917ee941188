// What the two split-K kernels have in common. See split_k_params for the scheme.
#pragma once

#include "cuda/jagged/work_item.cuh"

struct LongSample {
    sample_matrix m[OPERANDS];
    int start, depth; // among the batch's rows
};

// Whether the sample that has this row of b is a long one. Called by whole warps, which wait here
// for the previous kernel (PDL).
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

// `later` picks the sample that starts after the segment's first row.
DEVICE float *partial_at(const split_k_params *params, int segment, bool later) {
    const jagged *out = &params->problem.operands[OPERAND_OUT];
    return params->partials + (2 * (int64_t)segment + later) * out->rows * out->columns;
}
