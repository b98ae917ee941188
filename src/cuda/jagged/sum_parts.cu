// Adds the parts of each long sample, in order. The segment where it starts does so.
#include "cuda/jagged/parts.cuh"

KERNEL(JAGGED_THREADS, 1)(const __grid_constant__ parts_params params) {
    enum { OWN = SUM_ELEMENTS / JAGGED_THREADS };
    const int first = blockIdx.x / params.ctas_each, top = first * SEGMENT_ROWS;
    LongSample s;
    if (!find_long_sample(&params.problem, top + SEGMENT_ROWS - 1, &s) || s.start < top) return;

    const sample_matrix *out = &s.m[OPERAND_OUT];
    const int size = out->used_rows * out->columns;
    const int own = blockIdx.x % params.ctas_each * SUM_ELEMENTS + threadIdx.x;
    float sums[OWN] = {};
    _Pragma("unroll 4") for (int segment = first; segment * SEGMENT_ROWS < s.start + s.depth;
                             segment++) {
        const float *part = part_at(&params, segment, s.start > segment * SEGMENT_ROWS);
        UNROLL
        for (int i = 0; i < OWN; i++) sums[i] += part[min(own + i * JAGGED_THREADS, size - 1)];
    }
    UNROLL
    for (int i = 0; i < OWN; i++) {
        const int at = own + i * JAGGED_THREADS;
        if (at < size)
            store_float(element_of(out, at / out->columns, at % out->columns),
                        params.problem.operands[OPERAND_OUT].values.dtype, sums[i]);
    }
}
