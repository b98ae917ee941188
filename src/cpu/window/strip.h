/* A window task's state, and where its tokens are. window.h explains strips, halos and patches. */
#pragma once

#include "core/sequence.h"
#include "core/window.h"
#include "cpu/lib/prefetch.h"
#include "cpu/lib/softmax.h"

enum {
    PATCH_SIDE = 4,
    PATCH = PATCH_SIDE * PATCH_SIDE,
    STRIP_PATCHES = 16,
    TASK_WIDTH = 4 * PATCH_SIDE,
    WINDOW_BLOCK = 80,    /* streamed tokens in a block, at most */
    WIDE_HALO_BLOCK = 64, /* the block, if PATCH_SIDE rows of the halo exceed WINDOW_BLOCK */
};

/* One lane of lane_stats, which the pass over queries leaves for that over keys. */
typedef struct {
    float row_max, log_sum, delta;
} token_stats;

typedef struct {
    const window_problem *w;
    const attention_gradients *grads;
    window_pass pass;
    const view *resident[2], *streamed[2], *results[2]; /* NULL where the pass has none */
    int widths[2];
    int heads;           /* of the resident side */
    int64_t *first_task; /* of each sample: one to fill each head's padding, then the tiles */
    token_stats *stats;
} window_job;

typedef struct {
    /* For each lane, the positions that its token meets. Lanes outside the grid repeat a token
     * within. */
    int mask_begin[GRID_AXES][PATCH], mask_end[GRID_AXES][PATCH];
    int tokens[PATCH];
    lane_stats stats[PATCH / LANES];
    softmax_state state[PATCH / LANES];
    matrix resident[2]; /* transposed */
    matrix sums[2];
} patch_state;

typedef struct {
    const window_job *job;
    grid_tile tile;
    range columns;         /* of the resident side */
    range halo[GRID_AXES]; /* the streamed tokens that the strip meets */
    int head;              /* of the streamed side */
    range block;           /* of the halo's sequence */

    patch_state *patches;
    matrix rows[2]; /* a patch's rows, before they are transposed */
    matrix packed[2], scores[2];
    token_stats *stats;
    prefetch_list *prefetches;
} strip;

INLINE void take_strip(strip *s, arena *from, const window_job *job, bool only_measure) {
    s->patches = take(from, sizeof(patch_state) * STRIP_PATCHES);
    s->stats = take(from, sizeof(token_stats) * WINDOW_BLOCK);
    s->prefetches = take(from, sizeof(prefetch_list));
    for (int i = 0; i < 2; i++) {
        s->rows[i] = take_rows(from, PATCH, job->widths[i]);
        s->packed[i] = take_rows(from, WINDOW_BLOCK, job->widths[i]);
        s->scores[i] = take_lanes(from, WINDOW_BLOCK, PATCH);
        for (int n = 0; n < STRIP_PATCHES; n++) {
            const matrix resident = take_lanes(from, job->widths[i], PATCH);
            const matrix sums = take_rows(from, PATCH, job->widths[i]);
            if (only_measure) continue;
            s->patches[n].resident[i] = resident;
            s->patches[n].sums[i] = sums;
        }
    }
}

/* ---- Where things are ---- */

INLINE range halo_along(const strip *s, int axis, range positions) {
    return halo_of(s->job->w->rules[axis], s->tile.on.length[axis], has_resident_keys(s->job->pass),
                   positions);
}

INLINE range patch_rows(const strip *s, int index) {
    const int begin = s->tile.resident[AXIS_Y].begin + index * PATCH_SIDE;
    return (range){begin, min_int(begin + PATCH_SIDE, s->tile.resident[AXIS_Y].end)};
}

/* The run of the halo's sequence that some rows of the strip meet. */
INLINE range halo_run(const strip *s, range rows) {
    const range halo = halo_along(s, AXIS_Y, rows);
    const int top = s->halo[AXIS_Y].begin, width = length_of(s->halo[AXIS_X]);
    return (range){(halo.begin - top) * width, (halo.end - top) * width};
}

/* Neighbouring tokens in one row of the halo, from (y, x) on. */
typedef struct {
    int y, x, count;
} row_segment;

INLINE row_segment first_row_of(const strip *s, range run) {
    const int width = length_of(s->halo[AXIS_X]), column = run.begin % width;
    return (row_segment){s->halo[AXIS_Y].begin + run.begin / width, s->halo[AXIS_X].begin + column,
                         min_int(width - column, length_of(run))};
}

/* A view whose rows are the tokens to the right of (y, x). */
INLINE view row_view(const strip *s, const view *v, int head, int y, int x) {
    view row = *v;
    row.data = view_at(v, s->tile.sample, head, token_at(&s->tile.on, y, x), 0);
    row.row_stride *= s->tile.on.step[AXIS_X];
    return row;
}

INLINE char *resident_row(const strip *s, const view *v, int token) {
    return view_at(v, s->tile.sample, s->tile.head, token, 0);
}
