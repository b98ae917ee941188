// Combines the partials of split-KV. A thread takes four columns of a row, from every split at
// once.
#include "cuda/attention/forward/combine.h"

#include "cuda/attention/tile_scheduler.h"
#include "cuda/ptx/common.cuh"

DEVICE void combine(const combine_params &params, int count, int sample, int head, int row,
                    int column) {
    const float4 *outs = (const float4 *)view_at(&params.partials.out, sample, head, row, column);
    const float *log_sums = (const float *)view_at(&params.partials.log_sum, sample, head, row, 0);
    const float *maxima = (const float *)view_at(&params.partials.row_max, sample, head, row, 0);
    const int64_t out_step = params.rows * params.partials.out.row_stride / sizeof *outs;
    float4 out[MAX_SPLITS];
    float log_sum[MAX_SPLITS], row_max[MAX_SPLITS], top = LOWEST_MAX;
    UNROLL
    for (int i = 0; i < MAX_SPLITS; i++) {
        const bool exists = i < count;
        out[i] = exists ? __ldcg(outs + i * out_step) : float4{};
        log_sum[i] = exists ? __ldcg(log_sums + i * params.rows) : -INFINITY;
        row_max[i] = exists ? __ldcg(maxima + i * params.rows) : LOWEST_MAX;
    }
    UNROLL
    for (int i = 0; i < MAX_SPLITS; i++) top = fmaxf(top, row_max[i]);

    // Relative to the largest maximum, a split's sum is in range. An empty split's out is 0.
    float4 total = {};
    float sum = 0;
    UNROLL
    for (int i = 0; i < MAX_SPLITS; i++) {
        const float weight = ex2(fmaf(row_max[i] - top, params.unit, log_sum[i]) * LOG2_E);
        sum += weight;
        total = {fmaf(out[i].x, weight, total.x), fmaf(out[i].y, weight, total.y),
                 fmaf(out[i].z, weight, total.z), fmaf(out[i].w, weight, total.w)};
    }
    const row_result whole = finish_row(top * params.unit, sum, -INFINITY);
    total = {total.x * whole.norm, total.y * whole.norm, total.z * whole.norm,
             total.w * whole.norm};
    char *to = view_at(&params.combined.out, sample, head, row, column);
    if (math_dtype(MATH) == AK_F32)
        *(float4 *)to = total;
    else
        *(uint2 *)to = {pack_halves(total.x, total.y), pack_halves(total.z, total.w)};
    if (column == 0 && has(&params.combined.lse))
        *(float *)view_at(&params.combined.lse, sample, head, row, 0) = whole.lse;
}

KERNEL(COMBINE_THREADS, 4)(const __grid_constant__ combine_params params) {
    unsigned first = blockIdx.x * COMBINE_THREADS + threadIdx.x;
    const int column = take_digit(&first, params.columns / 4) * 4;
    const int head = take_digit(&first, params.heads), row = take_digit(&first, params.rows);
    pdl_launch_and_wait();
    if (first >= params.samples_at_once) return;
    NO_UNROLL
    for (int sample = first; sample < params.samples; sample += params.samples_at_once) {
        const int count = params.key_end.data
                              ? fixed_splits_of(integer_at(&params.key_end, sample), params.count)
                              : params.count;
        if (count > 1) combine(params, count, sample, head, row, column);
    }
}
