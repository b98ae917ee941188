// The gradients of ak_merge. With the weight w_a = e^(lse_a - lse) of part a,
//     grad_out_a = w_a * grad_out    and    grad_lse_a = w_a * (grad_out . out_a - delta).
//
// Threads own columns as in the forward. A first pass over the parts finds lse and delta, and parks
// each grad_out . out_a in grad_lse_a, where the same thread finds it in the second.
#include "cuda/attention/merge/merge.cuh"

// Sums over a line's lanes. Lanes past the last line have exited, but no shuffle reads them.
DEVICE float line_sum(float x, int lanes) {
    for (int step = 1; step < lanes; step *= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
    return x;
}

KERNEL(MERGE_THREADS, 5)(const __grid_constant__ merge_backward_problem b) {
    const merge_problem *p = &b.problem;
    MergeCoord at;
    if (!find_coord(p, &at)) return;
    merge_state state = {LOWEST_MAX, 0};
    float grad_out[THREAD_COLUMNS], x[THREAD_COLUMNS], total = 0;
    load_columns(grad_out, &p->merged.out, &at);
    NO_UNROLL
    for (int a = 0; a < p->part_count; a++) {
        const float lse = *part_lse(&p->parts[a], at.l);
        load_columns(x, &p->parts[a].out, &at);
        float dot = 0;
        UNROLL
        for (int i = 0; i < THREAD_COLUMNS; i++) dot += grad_out[i] * x[i];
        dot = line_sum(dot, 1 << line_lanes_log2(p));
        if (is_empty_part(lse)) continue;
        const merge_step step = merge_part(&state, lse);
        total = total * step.rescale + dot * step.weight;
        if (at.column == 0) *part_lse(&b.grad_parts[a], at.l) = dot;
    }
    const float delta = merge_delta(p, at.l, state, total);
    NO_UNROLL
    for (int a = 0; a < p->part_count; a++) {
        const float lse = *part_lse(&p->parts[a], at.l), weight = part_weight(state, lse);
        const bool empty = is_empty_part(lse);
        UNROLL
        for (int i = 0; i < THREAD_COLUMNS; i++) x[i] = empty ? 0 : weight * grad_out[i];
        store_columns(&b.grad_parts[a].out, &at, x);
        float *grad_lse = part_lse(&b.grad_parts[a], at.l);
        if (at.column == 0) *grad_lse = empty ? 0 : weight * (*grad_lse - delta);
    }
}
