// Runs before window attention's backward, and splits the lse of rows with huge scores into a row
// maximum and a log-sum: see attention/backward/split_lse.h.
#include "cuda/attention/backward/split_lse.cuh"

// The places on one axis of a grid that a query sees: every dilation-th of this range.
DEVICE range places_seen(axis_rule rule, int size, int place) {
    const int phase = place % rule.dilation;
    const range seen =
        window_of(rule, ceil_div(size - phase, rule.dilation), place / rule.dilation);
    return {phase + seen.begin * rule.dilation, phase + (seen.end - 1) * rule.dilation + 1};
}

// Recomputes a tile's softmax statistics. A tile lies within one row of the grid, so its queries
// see the same rows of keys. `sign` is the scale's, and makes the largest product that of the
// largest score.
DEVICE TileSoftmax recompute(const window_split_lse_params *params, float sign, Query first) {
    const window_problem *w = &params->problem;
    const attention_problem *p = &w->attention;
    const grid g = find_grid(w, first.sample);
    if (is_padding(g, first.row)) return {start_softmax(), 1, -INFINITY};
    const axis_rule down = w->rules[AXIS_Y], across = w->rules[AXIS_X];
    const int width = g.size[AXIS_X], left = first.row % g.pitch,
              warp_row = threadIdx.x / 32 * WARP_ROWS;
    TileSoftmax tile = {start_softmax(), min_int(width - left, TILE_ROWS), -INFINITY};

    const range rows = places_seen(down, g.size[AXIS_Y], first.row / g.pitch);
    range seen[2], columns = {width, 0};
    UNROLL
    for (int r = 0; r < 2; r++)
        seen[r] = places_seen(across, width,
                              left + min_int(warp_row + 8 * r + lane_id() / 4, tile.rows - 1));
    for (int x = left + lane_id(); x < left + tile.rows; x += 32) {
        const range one = places_seen(across, width, x);
        columns = {min_int(columns.begin, one.begin), max_int(columns.end, one.end)};
    }
    columns = {__reduce_min_sync(ALL_LANES, columns.begin),
               __reduce_max_sync(ALL_LANES, columns.end)};

    load_rows<THREADS>(
        smem.q, rows_at(&p->q, first.sample, first.head, first.row, tile.rows, p->head_size));
    int stage = 0;
    NO_UNROLL
    for (int y = rows.begin; y < rows.end; y += down.dilation) {
        NO_UNROLL
        for (int x = columns.begin; x < columns.end; x += BLOCK_KEYS, stage ^= 1) {
            load_rows<THREADS>(smem.k[stage],
                               rows_at(&p->k, first.sample, first.head / p->group, y * g.pitch + x,
                                       columns.end - x, p->head_size));
            await_loads();
            float s[1][SCORES];
            multiply_rows(s, smem.q + warp_row, smem.k[stage], p->head_size);
            UNROLL
            for (int i = 0; i < SCORES; i++) {
                const range keys = seen[row_of(i)];
                const int key = x + lane_id() % 4 * 2 + column_of(i);
                const bool visible = key >= keys.begin && key < keys.end &&
                                     modulo(key - keys.begin, params->dilation) == 0;
                s[0][i] = visible ? sign * s[0][i] : -INFINITY;
            }
            online_softmax<SCORES, 0>(&tile.softmax, fabsf(p->scale) * LOG2_E, s[0], nullptr);
        }
    }
    return tile;
}

KERNEL(THREADS, 4)(const __grid_constant__ window_split_lse_params params) {
    const attention_problem *p = &params.problem.attention;
    const float sign = copysignf(1, p->scale);
    split_all_rows(p, &params.source, fabsf(p->scale), sign,
                   [&](Query query) { return recompute(&params, sign, query); });
}
