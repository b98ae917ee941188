/* The backward of windows that cover most of a small grid. The passes of window.h take seven
 * products, and dense attention takes five, so this goes there with the windows as its mask. */
#pragma once

#include "core/window.h"
#include "cpu/attention/backward.h"

#define MOST_MASKED_TOKENS 1024

typedef struct {
    attention_problem p;
    backward_job job;
} masked_backward;

/* False if no sizes of the grids would suit. The workspace cannot depend on those. */
static bool plan_masked(const window_problem *w, const attention_gradients *grads, ak_call *call,
                        masked_backward *m) {
    const int tokens = w->attention.queries.rows;
    if (tokens == 0 || tokens > MOST_MASKED_TOKENS || w->rules[AXIS_Y].dilation > 1 ||
        w->rules[AXIS_X].dilation > 1)
        return false;
    m->p = w->attention;
    m->p.mask = (view){.data = ak_reserve(call, (size_t)tokens * tokens),
                       .row_stride = tokens,
                       .column_stride = 1,
                       .dtype = AK_BOOL};
    m->job = plan_backward(&m->p, grads, call);
    return true;
}

/* Samples share the mask, so they need one grid with no padding. Either way skips the grid's rows
 * that a window misses, so the width decides. In window.h, `strip` columns meet the same keys. */
static bool has_wide_windows(const window_problem *w, int strip) {
    int width = 0, met = 0;
    for (int sample = 0; sample < w->attention.samples; sample++) {
        const grid g = find_grid(w, sample);
        if (sample == 0) width = g.size[AXIS_X];
        if (g.size[AXIS_X] != width || g.size[AXIS_Y] * width != w->attention.queries.rows)
            return false;
    }
    for (int x = 0; x < width; x += strip)
        met += strip * length_of(met_by_any(w->rules[AXIS_X], width, false, (range){x, x + strip}));
    return 7 * met > 6 * width * width; /* the mask costs about a sixth product */
}

static void run_masked(const window_problem *w, masked_backward *m) {
    const grid g = find_grid(w, 0);
    const int tokens = m->p.queries.rows, width = g.size[AXIS_X];
    memset(m->p.mask.data, false, (size_t)tokens * tokens);
    for (int query = 0; query < tokens; query++) {
        const range rows = window_of(w->rules[AXIS_Y], g.size[AXIS_Y], query / width);
        const range columns = window_of(w->rules[AXIS_X], width, query % width);
        for (int y = rows.begin; y < rows.end; y++)
            memset(view_at(&m->p.mask, 0, 0, query, y * width + columns.begin), true,
                   length_of(columns));
    }
    /* Spares the tasks of a tall grid from passing on sums for keys that are far away. */
    const int64_t reach = max_int(w->rules[AXIS_Y].before + 1, w->rules[AXIS_Y].least);
    m->p.window_left = m->p.window_right = reach * width;
    run_backward(&m->job);
}
