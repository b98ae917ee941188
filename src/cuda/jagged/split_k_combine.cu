// Split-K's combine: adds each long sample's partials in a fixed order. The CTAs of the segment
// where it starts do so.
#include "cuda/jagged/split_k.cuh"

KERNEL(JAGGED_THREADS, 1)(const __grid_constant__ split_k_params params) {
    enum { PER_THREAD = COMBINE_ELEMENTS / JAGGED_THREADS };
    const int first = blockIdx.x / params.ctas_per_split, top = first * SEGMENT_ROWS;
    LongSample s;
    if (!find_long_sample(&params.problem, top + SEGMENT_ROWS - 1, &s) || s.start < top) return;

    const sample_matrix *out = &s.m[OPERAND_OUT];
    const int size = out->used_rows * out->columns;
    const int element = blockIdx.x % params.ctas_per_split * COMBINE_ELEMENTS + threadIdx.x;
    float sums[PER_THREAD] = {};
    _Pragma("unroll 4") for (int segment = first; segment * SEGMENT_ROWS < s.start + s.depth;
                             segment++) {
        const float *partial = partial_at(&params, segment, s.start > segment * SEGMENT_ROWS);
        UNROLL
        for (int i = 0; i < PER_THREAD; i++)
            sums[i] += partial[min(element + i * JAGGED_THREADS, size - 1)];
    }
    UNROLL
    for (int i = 0; i < PER_THREAD; i++) {
        const int at = element + i * JAGGED_THREADS;
        if (at < size)
            store_float(element_of(out, at / out->columns, at % out->columns),
                        params.problem.operands[OPERAND_OUT].values.dtype, sums[i]);
    }
}
