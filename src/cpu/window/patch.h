/* One patch of resident tokens: its start, its products with a run of the halo, and its
 * epilogue. */
#pragma once

#include "cpu/lib/gemm.h"
#include "cpu/window/strip.h"

static void prefetch_patch(const strip *s, const view *const pair[2], range rows) {
    for (int i = 0; i < 2; i++)
        for (int y = rows.begin; y < rows.end && pair[i]; y++) {
            const view row = row_view(s, pair[i], s->tile.head, y, s->columns.begin);
            queue_prefetch(s->prefetches, &row, row.data, length_of(s->columns), s->job->widths[i]);
        }
}

static void find_patch_stats(const strip *s, patch_state *patch) {
    const attention_problem *p = &s->job->w->attention;
    const view *grad_lse = &s->job->grads->lse;
    token_stats *stats = s->job->stats + first_stats(p, s->tile.sample, s->tile.head);
    for (int lane = 0; lane < PATCH; lane++) {
        const int token = patch->tokens[lane], i = lane % LANES;
        lane_stats *of = &patch->stats[lane / LANES];
        set_lse(of, i, *(float *)resident_row(s, &p->lse, token), p->q.dtype,
                &patch->state[lane / LANES], -INFINITY);
        of->delta[i] = dot_with_row(row_of(s->rows[1], lane), &p->out,
                                    resident_row(s, &p->out, token), p->v_head_size) -
                       (has(grad_lse) ? *(float *)resident_row(s, grad_lse, token) : 0);
        stats[token] = (token_stats){of->row_max[i], of->log_sum[i], of->delta[i]};
    }
}

static void start_patch(const strip *s, patch_state *patch, range rows) {
    const window_job *job = s->job;
    for (int lane = 0; lane < PATCH; lane++) {
        const int at[] = {min_int(rows.begin + lane / PATCH_SIDE, rows.end - 1),
                          min_int(s->columns.begin + lane % PATCH_SIDE, s->columns.end - 1)};
        patch->tokens[lane] = token_at(&s->tile.on, at[AXIS_Y], at[AXIS_X]);
        for (int axis = 0; axis < GRID_AXES; axis++) {
            const range halo = halo_along(s, axis, (range){at[axis], at[axis] + 1});
            patch->mask_begin[axis][lane] = halo.begin;
            patch->mask_end[axis][lane] = halo.end;
        }
    }
    for (int i = 0; i < 2; i++) {
        if (job->results[i]) clear_rows(patch->sums[i], PATCH);
        if (!job->resident[i]) continue;
        for (int lane = 0; lane < PATCH; lane++)
            load_row(row_of(s->rows[i], lane), job->resident[i],
                     resident_row(s, job->resident[i], patch->tokens[lane]), job->widths[i], 1);
        transpose(patch->resident[i], s->rows[i], PATCH, job->widths[i]);
    }
    for (int i = 0; i < PATCH / LANES && job->pass == WINDOW_FORWARD; i++)
        patch->state[i] = softmax_start();
    if (job->pass == WINDOW_Q) find_patch_stats(s, patch);
}

static void patch_epilogue(const strip *s, const patch_state *patch, range rows) {
    const window_job *job = s->job;
    const attention_problem *p = &job->w->attention;
    for (int lane = 0; lane < length_of(rows) * PATCH_SIDE; lane++) {
        if (lane % PATCH_SIDE >= length_of(s->columns)) continue;
        float factors[] = {p->scale, 1};
        if (!job->grads) {
            const softmax_state *state = &patch->state[lane / LANES];
            const row_result row =
                finish_row(state->row_max[lane % LANES], state->sum[lane % LANES], -INFINITY);
            if (has(&p->lse)) *(float *)resident_row(s, &p->lse, patch->tokens[lane]) = row.lse;
            factors[1] = row.norm;
        }
        for (int i = 0; i < 2; i++)
            if (job->results[i])
                store_row(job->results[i], resident_row(s, job->results[i], patch->tokens[lane]),
                          row_of(patch->sums[i], lane), job->widths[i], factors[i]);
    }
}

INLINE ivec lanes_in_window(const patch_state *patch, int axis, int lane, int position) {
    return ((ivec)vec_load(patch->mask_begin[axis] + lane) <= position) &
           ((ivec)vec_load(patch->mask_end[axis] + lane) > position);
}

static void apply_window_mask(const strip *s, const patch_state *patch, range run) {
    for (float *score = s->scores[0].data; !is_empty(run);) {
        const row_segment segment = first_row_of(s, run);
        for (int lane = 0; lane < PATCH; lane += LANES) {
            const ivec in_row = lanes_in_window(patch, AXIS_Y, lane, segment.y);
            for (int64_t i = 0; i < segment.count; i++) {
                float *at = score + i * PATCH + lane;
                vec_store(at, vec_select(
                                  in_row & lanes_in_window(patch, AXIS_X, lane, segment.x + (int)i),
                                  vec_load(at), vec_of(-INFINITY)));
            }
        }
        score += (int64_t)segment.count * PATCH;
        run.begin += segment.count;
    }
}

static void attend_to_run(const strip *s, patch_state *patch, range run) {
    const window_job *job = s->job;
    const int count = length_of(run), skipped = run.begin - s->block.begin;
    for (int i = 0; i < 2 && job->resident[i]; i++)
        gemm(&(gemm_args){s->scores[i], rows_from(s->packed[i], skipped),
                          source_of(patch->resident[i]), count, PATCH, job->widths[i],
                          .scale = i ? NULL : &job->w->attention.scale,
                          .prefetches = s->prefetches});
    apply_window_mask(s, patch, run);
    float rescale[PATCH];
    for (int lane = 0; lane < PATCH; lane += LANES) {
        const matrix scores = lanes_from(s->scores[0], lane),
                     grads = lanes_from(s->scores[1], lane);
        if (job->pass == WINDOW_FORWARD)
            vec_store(rescale + lane, online_softmax(&patch->state[lane / LANES], scores, count));
        if (job->pass == WINDOW_Q)
            softmax_backward(scores, grads, count, patch->stats[lane / LANES]);
        for (int i = 0; i < count && job->pass == WINDOW_KV; i++) {
            const token_stats of = s->stats[skipped + i];
            softmax_backward(
                rows_from(scores, i), rows_from(grads, i), 1,
                (lane_stats){vec_of(of.row_max), vec_of(of.log_sum), vec_of(of.delta)});
        }
    }
    for (int i = 0; i < 2; i++)
        if (job->results[i])
            gemm(&(gemm_args){patch->sums[i], s->scores[1 - i],
                              source_of(rows_from(s->packed[i], skipped)), PATCH, job->widths[i],
                              count, .a_transposed = true, .accumulate = true,
                              .rescale = job->pass == WINDOW_FORWARD ? rescale : NULL,
                              .prefetches = s->prefetches});
}
