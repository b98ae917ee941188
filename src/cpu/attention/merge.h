/* Merging partial attention results by their lse, and its backward. Each element is read once
 * and written once. */
#pragma once

#include "core/merge.h"
#include "cpu/lib/packing.h"
#include "cpu/lib/threads.h"

#define MERGE_TASK_LINES 256

typedef struct {
    _Alignas(64) float values[AK_MAX_HEAD_SIZE];
} line_buffer;

/* The line as floats, padded with zeros to whole vectors: in place, or in `buffer`. */
INLINE const float *read_line(line_buffer *buffer, const view *v, merge_line l, int width) {
    if (v->dtype == AK_F32 && is_source(v, width)) return (const float *)line_start(v, l);
    load_row(buffer->values, v, line_start(v, l), width, 1);
    return buffer->values;
}

static void merge_forward_line(const merge_problem *p, merge_line l) {
    line_buffer total, buffer;
    merge_state state = {LOWEST_MAX, 0};
    memset(total.values, 0, vectors_for(p->columns) * sizeof(vec));
    for (const partial_result *part = p->parts; part < p->parts + p->part_count; part++) {
        const float lse = *part_lse(part, l);
        if (is_empty_part(lse)) continue;
        const float *out = read_line(&buffer, &part->out, l, p->columns);
        const merge_step step = merge_part(&state, lse);
        for (int i = 0; i < p->columns; i += LANES)
            vec_store(total.values + i, vec_fma(vec_load(out + i), vec_of(step.weight),
                                                vec_load(total.values + i) * step.rescale));
    }
    const row_result row = finish_merge(state);
    store_row(&p->merged.out, line_start(&p->merged.out, l), total.values, p->columns, row.norm);
    if (has(&p->merged.lse)) *part_lse(&p->merged, l) = row.lse;
}

static void merge_backward_line(const merge_backward_problem *b, merge_line l) {
    static const line_buffer nothing;
    const merge_problem *p = &b->problem;
    line_buffer buffers[2];
    const float *grad_out = read_line(&buffers[0], &p->merged.out, l, p->columns);
    merge_state state = {LOWEST_MAX, 0};
    float dots[AK_MAX_PARTS] = {0}, total = 0;
    for (int a = 0; a < p->part_count; a++) {
        const float lse = *part_lse(&p->parts[a], l);
        if (is_empty_part(lse)) continue;
        const float *out = read_line(&buffers[1], &p->parts[a].out, l, p->columns);
        vec sums = vec_of(0);
        for (int i = 0; i < p->columns; i += LANES)
            sums = vec_fma(vec_load(out + i), vec_load(grad_out + i), sums);
        dots[a] = vec_sum(sums);
        const merge_step step = merge_part(&state, lse);
        total = total * step.rescale + dots[a] * step.weight;
    }
    const float delta = merge_delta(p, l, state, total);
    for (int a = 0; a < p->part_count; a++) {
        const partial_result *grad = &b->grad_parts[a];
        const float lse = *part_lse(&p->parts[a], l);
        const bool empty = is_empty_part(lse);
        const float weight = empty ? 0 : part_weight(state, lse);
        store_row(&grad->out, line_start(&grad->out, l), empty ? nothing.values : grad_out,
                  p->columns, weight);
        *part_lse(grad, l) = empty ? 0 : weight * (dots[a] - delta);
    }
}

typedef struct {
    const merge_problem *problem;
    const merge_backward_problem *backward; /* NULL in the forward */
} merge_job;

static void merge_task(const void *data, int64_t task, arena unused) {
    (void)unused;
    const merge_job *job = data;
    const int64_t end = min_i64((task + 1) * MERGE_TASK_LINES, line_count(job->problem));
    for (int64_t index = task * MERGE_TASK_LINES; index < end; index++) {
        if (job->backward)
            merge_backward_line(job->backward, line_at(job->problem, index));
        else
            merge_forward_line(job->problem, line_at(job->problem, index));
    }
}

static void merge(const merge_problem *p, const merge_backward_problem *backward) {
    const double element_work = 16; /* an element from memory takes as long as this many FMAs */
    ak_set_kernel(backward ? "cpu_merge_backward_" ISA : "cpu_merge_" ISA);
    ak_run_tasks(&(team){.threads = ak_thread_count()}, merge_task, &(merge_job){p, backward},
                 divide_up(line_count(p), MERGE_TASK_LINES),
                 element_work * (double)line_count(p) * p->columns * (p->part_count + 1));
}
