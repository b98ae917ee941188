/* ak_merge, which combines a caller's partial results, its `parts`: the problem after its checks,
 * and the rule for one row. The rule is an online softmax over the parts, with each part's lse as
 * its score and its out as its value. */
#pragma once

#include "core/score.h"

typedef struct {
    view out, lse;
} partial_result;

typedef struct {
    int samples, heads, rows, columns;
    int part_count;
    partial_result merged; /* its lse is optional; in the backward, this is the incoming gradient */
    partial_result parts[AK_MAX_PARTS];
} merge_problem;

typedef struct {
    merge_problem problem;
    partial_result grad_parts[AK_MAX_PARTS];
} merge_backward_problem;

/* A line is one row of one head. Lines are numbered as (B, L, H) lies in memory: heads fastest. */
typedef struct {
    int sample, head, row;
} merge_line;

INLINE int64_t line_count(const merge_problem *p) {
    return (int64_t)p->samples * p->rows * p->heads;
}

INLINE merge_line line_at(const merge_problem *p, uint64_t index) {
    const uint64_t token = index / (uint32_t)p->heads;
    const merge_line l = {(int)(token / (uint32_t)p->rows), (int)(index % (uint32_t)p->heads),
                          (int)(token % (uint32_t)p->rows)};
    return l;
}

INLINE char *line_start(const view *v, merge_line l) {
    return view_at(v, l.sample, l.head, l.row, 0);
}
INLINE float *part_lse(const partial_result *part, merge_line l) {
    return (float *)line_start(&part->lse, l);
}

/* A row without keys has lse -inf, or +inf in some libraries. Its out may hold anything. */
INLINE bool is_empty_part(float lse) { return fabsf(lse) == INFINITY; }

/* The online softmax's state, which starts as {LOWEST_MAX, 0}. */
typedef struct {
    float row_max, sum;
} merge_state;

/* A running total becomes rescale * total + weight * the part's value. */
typedef struct {
    float rescale, weight;
} merge_step;

/* Adds a part that is not empty. One of the two factors is 1, so one exponential serves. */
INLINE merge_step merge_part(merge_state *state, float lse) {
    const bool is_top = lse > state->row_max;
    const float lesser = is_top && state->sum == 0 ? 0 : expf(-fabsf(lse - state->row_max));
    const merge_step step = {is_top ? lesser : 1, is_top ? 1 : lesser};
    state->row_max = is_top ? lse : state->row_max;
    state->sum = state->sum * step.rescale + step.weight;
    return step;
}

INLINE row_result finish_merge(merge_state state) {
    return finish_row(state.row_max, state.sum, -INFINITY);
}

/* A part's weight in the result. The part's out has the gradient weight * grad_out. */
INLINE float part_weight(merge_state state, float lse) {
    return expf(lse - state.row_max) / state.sum;
}

/* A part's lse has the gradient weight * (grad_out . its out - delta), with delta as in score.h.
 * `dots` is the running total of grad_out . out. */
INLINE float merge_delta(const merge_problem *p, merge_line l, merge_state state, float dots) {
    return dots / state.sum - (has(&p->merged.lse) ? *part_lse(&p->merged, l) : 0);
}
