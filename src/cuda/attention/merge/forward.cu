// Merges partial results in one pass. A part's out is loaded beside its lse, not after it.
#include "cuda/attention/merge/merge.cuh"

KERNEL(MERGE_THREADS, 5)(const __grid_constant__ merge_problem p) {
    place at;
    if (!find_place(&p, &at)) return;
    merge_state state = {LOWEST_MAX, 0};
    float total[SLICE] = {0}, out[SLICE];
    NO_UNROLL
    for (int a = 0; a < p.part_count; a++) {
        const float lse = *part_lse(&p.parts[a], at.l);
        load_slice(out, &p.parts[a].out, &at);
        if (is_empty_part(lse)) continue;
        const merge_step step = fold_part(&state, lse);
        UNROLL
        for (int i = 0; i < SLICE; i++) total[i] = total[i] * step.keep + out[i] * step.weight;
    }
    const row_result row = finish_merge(state);
    UNROLL
    for (int i = 0; i < SLICE; i++) total[i] *= row.norm;
    store_slice(&p.merged.out, &at, total);
    if (at.column == 0 && has(&p.merged.lse)) *part_lse(&p.merged, at.l) = row.lse;
}
