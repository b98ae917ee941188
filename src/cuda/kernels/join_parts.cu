// Merges the results for the parts of a forward's keys. A thread takes one chunk of a row.
#include "cuda/kernels/join_parts.h"

#include "cuda/kernels/chunk.cuh"

KERNEL(JOIN_THREADS, 4)(const __grid_constant__ join_params params) {
    enum { AT_ONCE = 4 };
    unsigned sample = blockIdx.x * JOIN_THREADS + threadIdx.x;
    const int column = take_digit(&sample, params.row_chunks) * CHUNK_WIDTH;
    const int head = take_digit(&sample, params.heads), row = take_digit(&sample, params.rows);
    follow_previous_kernel();
    if (sample >= params.samples) return;

    // Parts are weighed relative to the largest maximum, which may be too large to add a log to.
    const auto row_max_of = [&](int part) {
        const int part_row = min_int(part, params.count - 1) * params.rows + row;
        return __ldca((const float *)view_at(&params.row_max, sample, head, part_row, 0));
    };
    float top = LOWEST_BASE;
    UNROLL
    for (int i = 0; i < MOST_KEY_PARTS; i++) top = fmaxf(top, row_max_of(i));

    merge_state state = {LOWEST_BASE, 0};
    Chunk total = {};
    NO_UNROLL
    for (int first = 0; first < params.count; first += AT_ONCE) {
        float4 out[AT_ONCE][CHUNK_WIDTH / 4];
        float lse[AT_ONCE];
        UNROLL
        for (int i = 0; i < AT_ONCE; i++) {
            const int part_row = min_int(first + i, params.count - 1) * params.rows + row;
            UNROLL
            for (int j = 0; j < CHUNK_WIDTH / 4; j++)
                out[i][j] = __ldcg(
                    (const float4 *)view_at(&params.parts.out, sample, head, part_row, column) + j);
            lse[i] = __ldcg((const float *)view_at(&params.parts.lse, sample, head, part_row, 0));
            lse[i] = fmaf(row_max_of(first + i) - top, params.unit, lse[i]);
        }
        UNROLL
        for (int i = 0; i < AT_ONCE; i++) {
            const bool counts = first + i < params.count && !is_empty_part(lse[i]);
            const merge_step step = counts ? fold_part(&state, lse[i]) : merge_step{1, 0};
            const float *part = &out[i][0].x;
            UNROLL
            for (int j = 0; j < CHUNK_WIDTH; j++)
                total.x[j] = total.x[j] * step.keep + part[j] * step.weight;
        }
    }
    const row_result joined = finish_merge(state);
    UNROLL
    for (int j = 0; j < CHUNK_WIDTH; j++) total.x[j] *= joined.norm;
    *(uint4 *)view_at(&params.joined.out, sample, head, row, column) = pack_chunk(total);
    if (column == 0 && has(&params.joined.lse))
        *(float *)view_at(&params.joined.lse, sample, head, row, 0) =
            fmaf(top, params.unit, joined.lse);
}
