/* The mainloop of a strip: packs its halo a block at a time, for the patches that meet the
 * block. */
#pragma once

#include "cpu/window/patch.h"

/* The block from `begin` on. If that fits, it is PATCH_SIDE rows of the halo, and ends where a
 * patch's windows do. */
static range block_from(const strip *s, int begin) {
    const int width = length_of(s->halo[AXIS_X]), end = length_of(s->halo[AXIS_Y]) * width;
    if (width > WINDOW_BLOCK / PATCH_SIDE)
        return (range){begin, min_int(end, begin + WIDE_HALO_BLOCK)};
    const int size = PATCH_SIDE * width, edge = halo_run(s, patch_rows(s, 0)).end % size;
    return (range){begin, min_int(end, begin + size - (begin + size - edge) % size)};
}

static void pack_streamed_block(const strip *s) {
    const window_job *job = s->job;
    for (range run = s->block; !is_empty(run);) {
        const row_segment segment = first_row_of(s, run);
        const int done = run.begin - s->block.begin;
        for (int i = 0; i < 2; i++) {
            const view row = row_view(s, job->streamed[i], s->head, segment.y, segment.x);
            pack_rows(rows_from(s->packed[i], done), &row, row.data, segment.count, job->widths[i],
                      1);
        }
        for (int i = 0; i < segment.count && job->pass == WINDOW_KV; i++)
            s->stats[done + i] =
                job->stats[first_stats(&job->w->attention, s->tile.sample, s->head) +
                           token_at(&s->tile.on, segment.y, segment.x + i)];
        run.begin += segment.count;
    }
}

static void prefetch_block(const strip *s, range run) {
    while (!is_empty(run)) {
        const row_segment segment = first_row_of(s, run);
        for (int i = 0; i < 2; i++) {
            const view row = row_view(s, s->job->streamed[i], s->head, segment.y, segment.x);
            queue_prefetch(s->prefetches, &row, row.data, segment.count, s->job->widths[i]);
        }
        run.begin += segment.count;
    }
}

/* Streams one head's halo. A patch starts at the first block that it meets of the first head,
 * and ends at the last of the last head. */
static void window_mainloop(strip *s, bool first_head, bool last_head) {
    int first = 0, started = 0;
    for (s->block = block_from(s, 0); !is_empty(s->block);) {
        const range next = block_from(s, s->block.end);
        pack_streamed_block(s);
        s->prefetches->count = 0;
        prefetch_block(s, next);
        for (int n = first; !is_empty(patch_rows(s, n)); n++) {
            const range rows = patch_rows(s, n), run = halo_run(s, rows);
            if (run.begin >= s->block.end) break;
            if (first_head && n == started) {
                start_patch(s, &s->patches[started++], rows);
                prefetch_patch(s, s->job->resident, patch_rows(s, n + 1));
                prefetch_patch(s, s->job->results, rows);
            }
            attend_to_run(s, &s->patches[n], intersection(run, s->block));
            if (run.end > s->block.end) continue;
            if (last_head) patch_epilogue(s, &s->patches[n], rows);
            first = n + 1;
        }
        s->block = next;
    }
}

static void run_strip(strip *s) {
    const int group = s->job->w->attention.group;
    const bool over_keys = has_resident_keys(s->job->pass);
    s->halo[AXIS_Y] = halo_along(s, AXIS_Y, s->tile.resident[AXIS_Y]);
    s->halo[AXIS_X] = halo_along(s, AXIS_X, s->columns);
    for (int member = 0, members = over_keys ? group : 1; member < members; member++) {
        s->head = over_keys ? s->tile.head * group + member : s->tile.head / group;
        window_mainloop(s, member == 0, member + 1 == members);
    }
}

static bool strip_has_coarse_lse(const strip *s) {
    const attention_problem *p = &s->job->w->attention;
    bool found = false;
    for (int y = s->tile.resident[AXIS_Y].begin; y < s->tile.resident[AXIS_Y].end; y++)
        for (int x = s->columns.begin; x < s->columns.end; x++)
            found |= is_coarse_lse(*(float *)resident_row(s, &p->lse, token_at(&s->tile.on, y, x)),
                                   p->q.dtype);
    return found;
}

/* A forward without results, which leaves each patch its softmax for the pass over queries. */
static void recompute_strip_softmax(strip s) {
    window_job forward = *s.job;
    forward.pass = WINDOW_FORWARD;
    forward.resident[1] = forward.results[0] = NULL;
    s.job = &forward;
    run_strip(&s);
}
