// Splits the lse of window attention, before its backward. See split_lse.h.
#include "cuda/kernels/split_lse.cuh"

// Neighbouring tokens see different keys, so a tile has one query. `sign` is the scale's, and
// makes the largest product that of the largest score.
DEVICE TileSoftmax recompute(const window_problem *w, float sign, Query query) {
    const attention_problem *p = &w->attention;
    const grid g = find_grid(w, query.sample);
    TileSoftmax tile = {start_softmax(), 1, -INFINITY};
    if (is_padding(g, query.row)) return tile;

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
    load_rows<THREADS>(*(Row(*)[WARP_ROWS])smem.q,
                       rows_at(&p->q, query.sample, query.head, query.row, 1, p->head_size));
    const int total = count[AXIS_Y] * count[AXIS_X];
    NO_UNROLL
    for (int done = 0, stage = 0; done < total; done += BLOCK_KEYS, stage ^= 1) {
        NO_UNROLL
        for (int row = threadIdx.x / ROW_LANES; row < BLOCK_KEYS; row += THREADS / ROW_LANES) {
            const int n = min_int(done + row, total - 1);
            const int token =
                first_key + n / count[AXIS_X] * step[AXIS_Y] + n % count[AXIS_X] * step[AXIS_X];
            load_row(smem.k[stage], row,
                     view_at(&p->k, query.sample, query.head / p->group, token, 0), p->head_size);
        }
        await_loads();
        if (threadIdx.x >= 32) continue;
        float s[1][SCORES];
        multiply_rows(s, smem.q, smem.k[stage], p->head_size);
        UNROLL
        for (int i = 0; i < SCORES; i++)
            s[0][i] = done + lane_id() % 4 * 2 + column_of(i) < total ? sign * s[0][i] : -INFINITY;
        weigh<SCORES, 0>(&tile.softmax, fabsf(p->scale) * LOG2_E, s[0], nullptr);
    }
    return tile;
}

KERNEL(THREADS, 4)(const __grid_constant__ window_split_lse_params params) {
    const attention_problem *p = &params.problem.attention;
    const float sign = copysignf(1, p->scale);
    split_all_rows(p, &params.source, fabsf(p->scale), sign,
                   [&](Query query) { return recompute(&params.problem, sign, query); });
}
