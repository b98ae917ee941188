/* The backward of windows that cover most of a small grid. The passes of window.h take seven
 * products and the dense backward takes five, so such a call goes to the dense one, with the
 * windows as its mask. */
#pragma once

#include "core/window.h"
#include "cpu/attention/backward.h"
#include "cpu/window/strip.h"

#define MOST_MASKED_TOKENS 1024

typedef struct {
    attention_problem p;
    backward_job job;
} masked_backward;

/* Returns false if no sizes of the grids would suit. The workspace cannot depend on the sizes
 * that they really have. */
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

/* Whether the dense backward is the quicker. Samples share the mask, so they need one grid with
 * no padding. Both kernels skip the rows of the grid that a window misses, so the width decides.
 * All columns of a strip meet the same halo. */
static bool has_wide_windows(const window_problem *w) {
    int width = 0, met = 0;
    for (int sample = 0; sample < w->attention.samples; sample++) {
        const grid g = find_grid(w, sample);
        if (sample == 0) width = g.size[AXIS_X];
        if (g.size[AXIS_X] != width || g.size[AXIS_Y] * width != w->attention.queries.rows)
            return false;
    }
    for (int x = 0; x < width; x += PATCH_SIDE)
        met += PATCH_SIDE *
               length_of(halo_of(w->rules[AXIS_X], width, false, (range){x, x + PATCH_SIDE}));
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
    /* A sliding window spares a tall grid's tasks from adding partials for far keys. */
    const int64_t window_rows = max_int(w->rules[AXIS_Y].before + 1, w->rules[AXIS_Y].least);
    m->p.window_left = m->p.window_right = window_rows * width;
    run_backward(&m->job);
}
