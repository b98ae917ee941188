// Splits the lse of window attention, before its backward. See split_lse.h.
#include "cuda/kernels/split_lse.cuh"

// Neighbouring tokens see different keys, so a strip has one query, in all its rows. `sign` is the
// scale's, and makes the largest product that of the largest score.
DEVICE Strip recompute(const window_problem *w, float sign, Query query) {
    const attention_problem *p = &w->attention;
    const grid g = find_grid(w, query.sample);
    Strip strip = {start_softmax(), 1, -INFINITY};
    if (is_padding(g, query.row)) return strip;

    const int place[] = {query.row / g.pitch, query.row % g.pitch};
    int first_key = 0, count[GRID_AXES], step[GRID_AXES];
    UNROLL
    for (int axis = 0; axis < GRID_AXES; axis++) {
        const int dilation = w->rules[axis].dilation, phase = place[axis] % dilation;
        const range seen = window_of(w->rules[axis], parts_of(g.size[axis] - phase, dilation),
                                     place[axis] / dilation);
        const int pitch = axis == AXIS_Y ? g.pitch : 1;
        first_key += (phase + seen.begin * dilation) * pitch;
        count[axis] = seen.end - seen.begin;
        step[axis] = min_int(dilation, g.size[axis]) * pitch;
    }
    const char *q = view_at(&p->q, query.sample, query.head, query.row, 0);
    const int total = count[AXIS_Y] * count[AXIS_X];
    NO_UNROLL
    for (int done = 0; done < total; done += BLOCK_KEYS) {
        RowPair keys[BLOCK_KEYS / 16];
        UNROLL
        for (int i = 0; i < BLOCK_KEYS / 8; i++) {
            const int n = min_int(done + 8 * i + lane_id() / 4, total - 1);
            const int token =
                first_key + n / count[AXIS_X] * step[AXIS_Y] + n % count[AXIS_X] * step[AXIS_X];
            keys[i / 2][i % 2] = view_at(&p->k, query.sample, query.head / p->group, token, 0);
        }
        float s[SCORES];
        multiply_global_rows(s, {q, q}, keys, p->head_size);
        UNROLL
        for (int i = 0; i < SCORES; i++)
            s[i] = done + lane_id() % 4 * 2 + column_of(i) < total ? sign * s[i] : -INFINITY;
        weigh<SCORES, 0>(&strip.softmax, fabsf(p->scale) * LOG2_E, s, nullptr);
    }
    return strip;
}

KERNEL(SPLIT_LSE_THREADS, 1)(const __grid_constant__ window_split_lse_params params) {
    const attention_problem *p = &params.problem.attention;
    const float sign = copysignf(1, p->scale);
    split_all_rows(p, &params.source, fabsf(p->scale), sign,
                   [&](Query query) { return recompute(&params.problem, sign, query); });
}
