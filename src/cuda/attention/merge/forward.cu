// ak_merge: lse = log(sum of e^lse_a) and out = sum of e^(lse_a - lse) * out_a, over the parts a.
//
// A thread owns a few columns of one line, and waits for no other. It reads each part once, by the
// online rule of core/merge.h. A part's out is loaded even if its lse then shows it to be empty, so
// that both loads are in flight together.
#include "cuda/attention/merge/merge.cuh"

DEVICE void merge_columns(const merge_problem &p, MergeCoord at) {
    merge_state state = {LOWEST_MAX, 0};
    float total[THREAD_COLUMNS] = {0}, out[THREAD_COLUMNS];
    NO_UNROLL
    for (int a = 0; a < p.part_count; a++) {
        const float lse = *part_lse(&p.parts[a], at.l);
        load_columns(out, &p.parts[a].out, &at);
        if (is_empty_part(lse)) continue;
        const merge_step step = merge_part(&state, lse);
        UNROLL
        for (int i = 0; i < THREAD_COLUMNS; i++)
            total[i] = total[i] * step.rescale + out[i] * step.weight;
    }
    const row_result row = finish_merge(state);
    UNROLL
    for (int i = 0; i < THREAD_COLUMNS; i++) total[i] *= row.norm;
    store_columns(&p.merged.out, &at, total);
    if (at.column == 0 && has(&p.merged.lse)) *part_lse(&p.merged, at.l) = row.lse;
}

KERNEL(MERGE_THREADS, 5)(const __grid_constant__ merge_problem p) {
    MergeCoord at;
    if (!find_coord(&p, &at)) return;
    NO_UNROLL
    for (; at.width > 0; at = far_coord(&p, at)) merge_columns(p, at);
}
