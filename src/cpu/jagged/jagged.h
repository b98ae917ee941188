/* The jagged operations, as tasks of equal cost. */
#pragma once

#include "cpu/jagged/map.h"
#include "cpu/jagged/product.h"
#include "cpu/jagged/softmax.h"

enum { TASK_UNITS = 128 };

typedef struct {
    const jagged_problem *problem;
    cost_rule rule;
} jagged_job;

static int sample_with_unit(const jagged_job *job, int64_t unit) {
    int sample = -1;
    for (int past = job->problem->samples + 1; past - sample > 1;) {
        const int middle = sample + (past - sample) / 2;
        *(cost_before(job->problem, job->rule, middle) <= unit ? &sample : &past) = middle;
    }
    return sample;
}

static void fill_unused(const jagged_problem *p, const work_share *own) {
    const sample_matrix *out = &own->m[OPERAND_OUT];
    if (out->used_rows == out->rows && out->used_columns == out->columns) return;
    const offset_pair rows = share_of(own, out->rows);
    for (int64_t row = rows.begin; row < rows.end; row++)
        fill_row(p, out, row, row < out->used_rows ? out->used_columns : 0, out->columns);
}

static void jagged_task(const void *data, int64_t task, arena scratch) {
    const jagged_job *job = data;
    const jagged_problem *p = job->problem;
    const int64_t low = task * TASK_UNITS, high = low + TASK_UNITS;
    for (int sample = sample_with_unit(job, low); sample <= p->samples; sample++) {
        const int64_t first = cost_before(p, job->rule, sample);
        const int64_t end = cost_before(p, job->rule, sample + 1);
        if (first >= high) break;
        work_share own = {.from = fraction_at(low, first, end),
                          .to = fraction_at(high, first, end)};
        (void)find_matrices(p, sample, own.m);
        fill_unused(p, &own);
        switch (p->kind) {
        case JAGGED_PRODUCT: product_share(p, &own, scratch); break;
        case JAGGED_SOFTMAX: softmax_share(p, &own, scratch); break;
        case JAGGED_MAP: map_share(p, &own); break;
        }
    }
}

static ak_status run_jagged(const jagged_problem *p, ak_call *call) {
    static const char *const names[] = {[JAGGED_PRODUCT] = "cpu_jagged_product_" ISA,
                                        [JAGGED_SOFTMAX] = "cpu_jagged_softmax_" ISA,
                                        [JAGGED_MAP] = "cpu_jagged_map_" ISA};
    enum { ELEMENT_WORK = 32 };
    arena needed = {0};
    if (p->kind == JAGGED_PRODUCT) take_product_scratch(&needed);
    if (p->kind == JAGGED_SOFTMAX) take_strip_scratch(&needed);
    const team workers = ak_reserve_team(call, needed.next);
    if (!ak_may_run(call)) return call->status;

    const jagged *out = &p->operands[OPERAND_OUT];
    for (int sample = 0; p->new_offsets.data && sample <= p->samples; sample++)
        store_integer(&p->new_offsets, sample, sample_start(out, sample));
    const jagged_job job = {p, cost_rule_for(p)};
    double elements = 0;
    for (int i = 0; i < OPERANDS; i++) elements += element_count(p, i);
    ak_set_kernel(names[p->kind]);
    ak_run_tasks(&workers, jagged_task, &job, divide_up(total_cost(p, job.rule), TASK_UNITS),
                 ELEMENT_WORK * elements);
    return AK_OK;
}
