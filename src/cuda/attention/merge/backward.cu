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

DEVICE float dot_with(const float *x, const view *v, MergeCoord at) {
    float y[THREAD_COLUMNS], dot = 0;
    load_columns(y, v, &at);
    UNROLL
    for (int i = 0; i < THREAD_COLUMNS; i++) dot += x[i] * y[i];
    return dot;
}

KERNEL(MERGE_THREADS, 3)(const __grid_constant__ merge_backward_problem b) {
    const merge_problem *p = &b.problem;
    MergeCoord at;
    if (!find_coord(p, &at)) return;
    const MergeCoord far = far_coord(p, at);
    merge_state state = {LOWEST_MAX, 0};
    float grad_out[THREAD_COLUMNS], x[THREAD_COLUMNS], total = 0;
    load_columns(grad_out, &p->merged.out, &at);
    NO_UNROLL
    for (int a = 0; a < p->part_count; a++) {
        const float lse = *part_lse(&p->parts[a], at.l);
        float dot = dot_with(grad_out, &p->parts[a].out, at);
        if (p->columns > WARP_COLUMNS) {
            load_columns(x, &p->merged.out, &far);
            dot += dot_with(x, &p->parts[a].out, far);
        }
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
        const auto store = [&](const float *grad, const MergeCoord *to) {
            UNROLL
            for (int i = 0; i < THREAD_COLUMNS; i++) x[i] = empty ? 0 : weight * grad[i];
            store_columns(&b.grad_parts[a].out, to, x);
        };
        store(grad_out, &at);
        if (p->columns > WARP_COLUMNS) {
            load_columns(x, &p->merged.out, &far);
            store(x, &far);
        }
        float *grad_lse = part_lse(&b.grad_parts[a], at.l);
        if (at.column == 0) *grad_lse = empty ? 0 : weight * (*grad_lse - delta);
    }
}
