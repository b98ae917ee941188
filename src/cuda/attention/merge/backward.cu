// The gradients of a merge. The first pass leaves each part's grad_out . out in the place of its
// lse's gradient, where the same thread finds it in the second.
#include "cuda/attention/merge/merge.cuh"

// Lines past the last have left the warp, which a shuffle within one line allows.
DEVICE float line_sum(float x, int lanes) {
    for (int step = 1; step < lanes; step *= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
    return x;
}

KERNEL(MERGE_THREADS, 5)(const __grid_constant__ merge_backward_problem b) {
    const merge_problem *p = &b.problem;
    place at;
    if (!find_place(p, &at)) return;
    merge_state state = {LOWEST_MAX, 0};
    float grad_out[SLICE], x[SLICE], total = 0;
    load_slice(grad_out, &p->merged.out, &at);
    NO_UNROLL
    for (int a = 0; a < p->part_count; a++) {
        const float lse = *part_lse(&p->parts[a], at.l);
        load_slice(x, &p->parts[a].out, &at);
        float dot = 0;
        UNROLL
        for (int i = 0; i < SLICE; i++) dot += grad_out[i] * x[i];
        dot = line_sum(dot, 1 << line_lanes_log2(p));
        if (is_empty_part(lse)) continue;
        const merge_step step = fold_part(&state, lse);
        total = total * step.keep + dot * step.weight;
        if (at.column == 0) *part_lse(&b.grad_parts[a], at.l) = dot;
    }
    const float delta = merge_delta(p, at.l, state, total);
    NO_UNROLL
    for (int a = 0; a < p->part_count; a++) {
        const float lse = *part_lse(&p->parts[a], at.l), share = share_of_part(state, lse);
        const bool empty = is_empty_part(lse);
        UNROLL
        for (int i = 0; i < SLICE; i++) x[i] = empty ? 0 : share * grad_out[i];
        store_slice(&b.grad_parts[a].out, &at, x);
        float *grad_lse = part_lse(&b.grad_parts[a], at.l);
        if (at.column == 0) *grad_lse = empty ? 0 : share * (*grad_lse - delta);
    }
}
