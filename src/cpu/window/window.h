/* Window attention, forward and backward, as the passes of core/window.h.
 *
 * A task takes a tile one strip of 4 columns at a time. The other side's tokens that a strip meets
 * form a rectangle, which is staged in blocks, row after row, as if it were a sequence. Each patch
 * of 4 x 4 tokens then meets one run of that sequence, with a lane for each of its own tokens:
 *
 *     S = block[0] own[0]^T        dP = block[1] own[1]^T
 *     dQ or dK += dS^T block[0]    O or dV += P^T block[1]
 *
 * where the pairs are (q, grad_out) and (k, v). No bit depends on the thread count. */
#pragma once

#include "core/window.h"
#include "cpu/attention/kv_loop.h"
#include "cpu/lib/softmax.h"
#include "cpu/window/wide.h"

enum {
    PATCH_SIDE = 4,
    PATCH = PATCH_SIDE * PATCH_SIDE,
    STRIP_PATCHES = 16,
    TASK_WIDTH = 4 * PATCH_SIDE,
    WINDOW_BLOCK = 80, /* tokens at most */
};

/* One lane of lane_stats, which the pass over queries leaves for that over keys. */
typedef struct {
    float row_max, log_sum, delta;
} token_stats;

typedef struct {
    const window_problem *w;
    const attention_gradients *grads;
    window_pass pass;
    const view *own[2], *streamed[2], *results[2]; /* NULL where the pass has none */
    int widths[2];
    int heads;           /* of its own side */
    int64_t *first_task; /* of each sample: one to fill each head's padding, then the tiles */
    token_stats *stats;
} window_job;

typedef struct {
    /* For each lane. Those outside the grid repeat a token within. */
    int met_begin[GRID_AXES][PATCH], met_end[GRID_AXES][PATCH];
    int tokens[PATCH];
    lane_stats stats[PATCH / LANES];
    softmax state[PATCH / LANES];
    matrix own[2]; /* transposed */
    matrix sums[2];
} patch;

typedef struct {
    const window_job *job;
    grid_tile tile;
    range columns;        /* its own */
    range met[GRID_AXES]; /* the rectangle */
    int head;             /* of the streamed side */
    range block;          /* of the rectangle's sequence */

    patch *patches;
    matrix rows[2]; /* a patch's, on their way in */
    matrix staged[2], scores[2];
    token_stats *stats;
    wish_list *wishes;
} strip;

INLINE matrix take_patch_lanes(arena *from, int rows) {
    return (matrix){take(from, sizeof(float) * round_up(rows, 16) * PATCH), PATCH};
}

INLINE void take_strip(strip *s, arena *from, const window_job *job, bool only_measure) {
    s->patches = take(from, sizeof(patch) * STRIP_PATCHES);
    s->stats = take(from, sizeof(token_stats) * WINDOW_BLOCK);
    s->wishes = take(from, sizeof(wish_list));
    for (int i = 0; i < 2; i++) {
        s->rows[i] = take_rows(from, PATCH, job->widths[i]);
        s->staged[i] = take_rows(from, WINDOW_BLOCK, job->widths[i]);
        s->scores[i] = take_patch_lanes(from, WINDOW_BLOCK);
        for (int n = 0; n < STRIP_PATCHES; n++) {
            const matrix own = take_patch_lanes(from, job->widths[i]);
            const matrix sums = take_rows(from, PATCH, job->widths[i]);
            if (only_measure) continue;
            s->patches[n].own[i] = own;
            s->patches[n].sums[i] = sums;
        }
    }
}

/* ---- Where things are ---- */

INLINE range met_along(const strip *s, int axis, range own) {
    return met_by_any(s->job->w->rules[axis], s->tile.on.length[axis], keeps_keys(s->job->pass),
                      own);
}

INLINE range patch_rows(const strip *s, int index) {
    const int begin = s->tile.own[AXIS_Y].begin + index * PATCH_SIDE;
    return (range){begin, min_int(begin + PATCH_SIDE, s->tile.own[AXIS_Y].end)};
}

/* The part of the rectangle's sequence that some rows of the strip meet. */
INLINE range run_met_by(const strip *s, range rows) {
    const range met = met_along(s, AXIS_Y, rows);
    const int top = s->met[AXIS_Y].begin, width = length_of(s->met[AXIS_X]);
    return (range){(met.begin - top) * width, (met.end - top) * width};
}

/* The tokens of one row of the rectangle that a run of its sequence starts with. */
typedef struct {
    int y, x, count;
} row_part;

INLINE row_part first_row_of(const strip *s, range run) {
    const int width = length_of(s->met[AXIS_X]), column = run.begin % width;
    return (row_part){s->met[AXIS_Y].begin + run.begin / width, s->met[AXIS_X].begin + column,
                      min_int(width - column, length_of(run))};
}

/* A view whose rows are the tokens to the right of (y, x). */
INLINE view row_view(const strip *s, const view *v, int head, int y, int x) {
    view row = *v;
    row.data = view_at(v, s->tile.sample, head, token_at(&s->tile.on, y, x), 0);
    row.row_stride *= s->tile.on.step[AXIS_X];
    return row;
}

INLINE char *own_row(const strip *s, const view *v, int token) {
    return view_at(v, s->tile.sample, s->tile.head, token, 0);
}

/* ---- Patches ---- */

static void wish_for_patch(const strip *s, const view *const pair[2], range rows) {
    for (int i = 0; i < 2; i++)
        for (int y = rows.begin; y < rows.end && pair[i]; y++) {
            const view row = row_view(s, pair[i], s->tile.head, y, s->columns.begin);
            wish_for(s->wishes, &row, row.data, length_of(s->columns), s->job->widths[i]);
        }
}

static void find_patch_stats(const strip *s, patch *own) {
    const attention_problem *p = &s->job->w->attention;
    const view *grad_lse = &s->job->grads->lse;
    token_stats *stats = s->job->stats + first_stats(p, s->tile.sample, s->tile.head);
    for (int lane = 0; lane < PATCH; lane++) {
        const int token = own->tokens[lane], i = lane % LANES;
        lane_stats *of = &own->stats[lane / LANES];
        set_lse(of, i, *(float *)own_row(s, &p->lse, token), p->q.dtype, &own->state[lane / LANES],
                -INFINITY);
        of->delta[i] = dot_with_row(row_of(s->rows[1], lane), &p->out, own_row(s, &p->out, token),
                                    p->v_head_size) -
                       (has(grad_lse) ? *(float *)own_row(s, grad_lse, token) : 0);
        stats[token] = (token_stats){of->row_max[i], of->log_sum[i], of->delta[i]};
    }
}

static void start_patch(const strip *s, patch *own, range rows) {
    const window_job *job = s->job;
    for (int lane = 0; lane < PATCH; lane++) {
        const int at[] = {min_int(rows.begin + lane / PATCH_SIDE, rows.end - 1),
                          min_int(s->columns.begin + lane % PATCH_SIDE, s->columns.end - 1)};
        own->tokens[lane] = token_at(&s->tile.on, at[AXIS_Y], at[AXIS_X]);
        for (int axis = 0; axis < GRID_AXES; axis++) {
            const range met = met_along(s, axis, (range){at[axis], at[axis] + 1});
            own->met_begin[axis][lane] = met.begin;
            own->met_end[axis][lane] = met.end;
        }
    }
    for (int i = 0; i < 2; i++) {
        if (job->results[i]) clear_rows(own->sums[i], PATCH);
        if (!job->own[i]) continue;
        for (int lane = 0; lane < PATCH; lane++)
            load_row(row_of(s->rows[i], lane), job->own[i],
                     own_row(s, job->own[i], own->tokens[lane]), job->widths[i], 1);
        transpose(own->own[i], s->rows[i], PATCH, job->widths[i]);
    }
    for (int i = 0; i < PATCH / LANES && job->pass == WINDOW_FORWARD; i++)
        own->state[i] = softmax_start();
    if (job->pass == WINDOW_Q) find_patch_stats(s, own);
}

static void finish_patch(const strip *s, const patch *own, range rows) {
    const window_job *job = s->job;
    const attention_problem *p = &job->w->attention;
    for (int lane = 0; lane < length_of(rows) * PATCH_SIDE; lane++) {
        if (lane % PATCH_SIDE >= length_of(s->columns)) continue;
        float factors[] = {p->scale, 1};
        if (!job->grads) {
            const softmax *state = &own->state[lane / LANES];
            const row_result row =
                finish_row(state->base[lane % LANES], state->sum[lane % LANES], -INFINITY);
            if (has(&p->lse)) *(float *)own_row(s, &p->lse, own->tokens[lane]) = row.lse;
            factors[1] = row.norm;
        }
        for (int i = 0; i < 2; i++)
            if (job->results[i])
                store_row(job->results[i], own_row(s, job->results[i], own->tokens[lane]),
                          row_of(own->sums[i], lane), job->widths[i], factors[i]);
    }
}

/* ---- A patch meets a run of the block ---- */

INLINE ivec lanes_meeting(const patch *own, int axis, int lane, int position) {
    return ((ivec)vec_load(own->met_begin[axis] + lane) <= position) &
           ((ivec)vec_load(own->met_end[axis] + lane) > position);
}

static void hide_unmet(const strip *s, const patch *own, range run) {
    for (float *score = s->scores[0].data; !is_empty(run);) {
        const row_part part = first_row_of(s, run);
        for (int lane = 0; lane < PATCH; lane += LANES) {
            const ivec in_row = lanes_meeting(own, AXIS_Y, lane, part.y);
            for (int64_t i = 0; i < part.count; i++) {
                float *at = score + i * PATCH + lane;
                vec_store(at, vec_select(in_row & lanes_meeting(own, AXIS_X, lane, part.x + (int)i),
                                         vec_load(at), vec_of(-INFINITY)));
            }
        }
        score += (int64_t)part.count * PATCH;
        run.begin += part.count;
    }
}

static void meet_run(const strip *s, patch *own, range run) {
    const window_job *job = s->job;
    const int count = length_of(run), skipped = run.begin - s->block.begin;
    for (int i = 0; i < 2 && job->own[i]; i++)
        multiply(&(matmul){s->scores[i], rows_from(s->staged[i], skipped), source_of(own->own[i]),
                           count, PATCH, job->widths[i],
                           .scale = i ? NULL : &job->w->attention.scale, .wishes = s->wishes});
    hide_unmet(s, own, run);
    float keep[PATCH];
    for (int lane = 0; lane < PATCH; lane += LANES) {
        const matrix scores = lanes_from(s->scores[0], lane),
                     grads = lanes_from(s->scores[1], lane);
        if (job->pass == WINDOW_FORWARD)
            vec_store(keep + lane, softmax_step(&own->state[lane / LANES], scores, count));
        if (job->pass == WINDOW_Q) softmax_backward(scores, grads, count, own->stats[lane / LANES]);
        for (int i = 0; i < count && job->pass == WINDOW_KV; i++) {
            const token_stats of = s->stats[skipped + i];
            softmax_backward(
                rows_from(scores, i), rows_from(grads, i), 1,
                (lane_stats){vec_of(of.row_max), vec_of(of.log_sum), vec_of(of.delta)});
        }
    }
    for (int i = 0; i < 2; i++)
        if (job->results[i])
            multiply(&(matmul){
                own->sums[i], s->scores[1 - i], source_of(rows_from(s->staged[i], skipped)), PATCH,
                job->widths[i], count, .a_transposed = true, .accumulate = true,
                .keep = job->pass == WINDOW_FORWARD ? keep : NULL, .wishes = s->wishes});
}

/* ---- Strips ---- */

/* If they fit, a block is as many rows as a patch, and ends where a patch's windows do. */
static range block_from(const strip *s, int begin) {
    const int width = length_of(s->met[AXIS_X]), end = length_of(s->met[AXIS_Y]) * width;
    if (width > WINDOW_BLOCK / PATCH_SIDE) return (range){begin, min_int(end, begin + KEY_BLOCK)};
    const int size = PATCH_SIDE * width, edge = run_met_by(s, patch_rows(s, 0)).end % size;
    return (range){begin, min_int(end, begin + size - (begin + size - edge) % size)};
}

static void stage_window_block(const strip *s) {
    const window_job *job = s->job;
    for (range run = s->block; !is_empty(run);) {
        const row_part part = first_row_of(s, run);
        const int done = run.begin - s->block.begin;
        for (int i = 0; i < 2; i++) {
            const view row = row_view(s, job->streamed[i], s->head, part.y, part.x);
            load_rows(rows_from(s->staged[i], done), &row, row.data, part.count, job->widths[i], 1);
        }
        for (int i = 0; i < part.count && job->pass == WINDOW_KV; i++)
            s->stats[done + i] =
                job->stats[first_stats(&job->w->attention, s->tile.sample, s->head) +
                           token_at(&s->tile.on, part.y, part.x + i)];
        run.begin += part.count;
    }
}

static void wish_for_block(const strip *s, range run) {
    while (!is_empty(run)) {
        const row_part part = first_row_of(s, run);
        for (int i = 0; i < 2; i++) {
            const view row = row_view(s, s->job->streamed[i], s->head, part.y, part.x);
            wish_for(s->wishes, &row, row.data, part.count, s->job->widths[i]);
        }
        run.begin += part.count;
    }
}

/* A patch starts with the first head's first block that it meets, and ends with the last's last. */
static void meet_head(strip *s, bool first_head, bool last_head) {
    int first = 0, started = 0;
    for (s->block = block_from(s, 0); !is_empty(s->block);) {
        const range next = block_from(s, s->block.end);
        stage_window_block(s);
        s->wishes->count = 0;
        wish_for_block(s, next);
        for (int n = first; !is_empty(patch_rows(s, n)); n++) {
            const range rows = patch_rows(s, n), run = run_met_by(s, rows);
            if (run.begin >= s->block.end) break;
            if (first_head && n == started) {
                start_patch(s, &s->patches[started++], rows);
                wish_for_patch(s, s->job->own, patch_rows(s, n + 1));
                wish_for_patch(s, s->job->results, rows);
            }
            meet_run(s, &s->patches[n], overlap_of(run, s->block));
            if (run.end > s->block.end) continue;
            if (last_head) finish_patch(s, &s->patches[n], rows);
            first = n + 1;
        }
        s->block = next;
    }
}

static void run_strip(strip *s) {
    const int group = s->job->w->attention.group;
    const bool over_keys = keeps_keys(s->job->pass);
    s->met[AXIS_Y] = met_along(s, AXIS_Y, s->tile.own[AXIS_Y]);
    s->met[AXIS_X] = met_along(s, AXIS_X, s->columns);
    for (int member = 0, members = over_keys ? group : 1; member < members; member++) {
        s->head = over_keys ? s->tile.head * group + member : s->tile.head / group;
        meet_head(s, member == 0, member + 1 == members);
    }
}

static bool strip_has_coarse_lse(const strip *s) {
    const attention_problem *p = &s->job->w->attention;
    bool found = false;
    for (int y = s->tile.own[AXIS_Y].begin; y < s->tile.own[AXIS_Y].end; y++)
        for (int x = s->columns.begin; x < s->columns.end; x++)
            found |= is_coarse_lse(*(float *)own_row(s, &p->lse, token_at(&s->tile.on, y, x)),
                                   p->q.dtype);
    return found;
}

/* A forward without results, which leaves each patch its softmax for the pass over queries. */
static void redo_strip_softmax(strip s) {
    window_job forward = *s.job;
    forward.pass = WINDOW_FORWARD;
    forward.own[1] = forward.results[0] = NULL;
    s.job = &forward;
    run_strip(&s);
}

/* ---- Tasks ---- */

static void fill_padding(const window_job *job, grid g, int sample, int head) {
    static const float zeros[AK_MAX_HEAD_SIZE];
    const attention_problem *p = &job->w->attention;
    if (g.size[AXIS_Y] * g.size[AXIS_X] == p->queries.rows) return;
    for (int token = 0; token < p->queries.rows; token++) {
        if (!is_padding(g, token)) continue;
        if (job->pass == WINDOW_FORWARD && has(&p->lse))
            *(float *)view_at(&p->lse, sample, head, token, 0) = -INFINITY;
        for (int i = 0; i < 2; i++)
            if (job->results[i])
                store_row(job->results[i], view_at(job->results[i], sample, head, token, 0), zeros,
                          job->widths[i], 1);
    }
}

INLINE grid_tiling task_tiling(const window_job *job, grid g) {
    return tiling_of(job->w, g, job->heads, STRIP_PATCHES * PATCH_SIDE, TASK_WIDTH);
}

static void window_task(const void *untyped_job, int64_t task, arena scratch) {
    const window_job *job = untyped_job;
    const int sample = last_at_most(job->first_task, job->w->attention.samples, task);
    const int64_t index = task - job->first_task[sample];
    const grid g = find_grid(job->w, sample);
    const grid_tiling tiling = task_tiling(job, g);
    strip s = {.job = job, .tile.sample = sample};
    if (index < job->heads) {
        fill_padding(job, g, sample, (int)index);
    } else if (find_grid_tile(g, &tiling, (unsigned)(index - job->heads), &s.tile)) {
        take_strip(&s, &scratch, job, false);
        const range columns = s.tile.own[AXIS_X];
        for (int x = columns.begin; x < columns.end; x += PATCH_SIDE) {
            s.columns = (range){x, min_int(x + PATCH_SIDE, columns.end)};
            if (job->pass == WINDOW_Q && strip_has_coarse_lse(&s)) redo_strip_softmax(s);
            run_strip(&s);
        }
    }
}

static void run_window_pass(window_job job, window_pass pass, const team *workers) {
    const attention_problem *p = &job.w->attention;
    const attention_gradients *grads = job.grads;
    const view *queries[] = {&p->q, grads ? &grads->out : NULL}, *keys[] = {&p->k, &p->v};
    job.pass = pass;
    job.heads = keeps_keys(pass) ? p->kv_heads : p->heads;
    memcpy(job.own, keeps_keys(pass) ? keys : queries, sizeof job.own);
    memcpy(job.streamed, keeps_keys(pass) ? queries : keys, sizeof job.streamed);
    job.results[0] = !grads ? NULL : pass == WINDOW_Q ? &grads->q : &grads->k;
    job.results[1] = !grads ? &p->out : pass == WINDOW_Q ? NULL : &grads->v;
    int64_t tasks = 0;
    for (int sample = 0; sample < p->samples; sample++) {
        const grid_tiling tiling = task_tiling(&job, find_grid(job.w, sample));
        job.first_task[sample] = tasks;
        tasks += job.heads + (int64_t)tile_count(&tiling);
    }
    /* As if each token met one block, which is about what the smallest windows cost. */
    const double work = (double)first_stats(p, p->samples, 0) * WINDOW_BLOCK;
    ak_run_tasks(workers, window_task, &job, tasks, work * (p->head_size + p->v_head_size));
}

static ak_status window_attention(const window_problem *w, const attention_gradients *grads,
                                  ak_call *call) {
    const attention_problem *p = &w->attention;
    window_job job = {.w = w, .grads = grads, .widths = {p->head_size, p->v_head_size}};
    job.first_task = ak_reserve(call, sizeof(int64_t) * p->samples);
    if (grads)
        job.stats =
            ak_reserve(call, size_product(first_stats(p, p->samples, 0), sizeof *job.stats));
    arena per_task = {0};
    take_strip(&(strip){0}, &per_task, &job, true);
    const team workers = ak_reserve_team(call, per_task.next);
    masked_backward masked;
    const bool may_mask = grads && plan_masked(w, grads, call, &masked);
    if (!ak_may_run(call)) return call->status;

    if (may_mask && has_wide_windows(w, PATCH_SIDE)) {
        run_masked(w, &masked);
        return AK_OK;
    }
    ak_set_kernel(grads ? "cpu_window_backward_" ISA : "cpu_window_forward_" ISA);
    run_window_pass(job, grads ? WINDOW_Q : WINDOW_FORWARD, &workers);
    if (grads) run_window_pass(job, WINDOW_KV, &workers);
    return AK_OK;
}
