/* A decode step appends, and then attends by whichever kernel suits its number of queries. So does
 * attention, without the append. */
#pragma once

#include "cpu/decode/append.h"
#include "cpu/decode/few_queries.h"

static void clear_unchosen_heads(const decode_problem *d) {
    static const float zeros[AK_MAX_HEAD_SIZE];
    const attention_problem *p = &d->attention;
    for (int head = 0; head < p->heads && d->chosen_count >= 0; head++) {
        if (runs_any(d, head, 1)) continue;
        for (int sample = 0; sample < p->samples; sample++) {
            for (int query = 0; query < p->queries.rows; query++) {
                store_row(&p->out, view_at(&p->out, sample, head, query, 0), zeros, p->v_head_size,
                          1);
                if (has(&p->lse)) *(float *)view_at(&p->lse, sample, head, query, 0) = -INFINITY;
            }
        }
    }
}

static void prefill(const append_job *append, const view *q, ak_call *call) {
    const decode_problem *d = append->d;
    attention_problem p = d->attention;
    int *key_end = ak_reserve(call, sizeof(int) * p.samples);
    int *diagonal = ak_reserve(call, sizeof(int) * p.samples);
    p.q = *q;
    p.key_end = (integers){(const char *)key_end, sizeof(int), false};
    p.diagonal = (integers){(const char *)diagonal, sizeof(int), false};
    forward_job job = plan_forward(&p, call);
    if (!ak_may_run(call)) return;
    for (int sample = 0; sample < p.samples; sample++) {
        key_end[sample] = (int)length_before(d, sample) + d->new_keys;
        diagonal[sample] = key_end[sample] - p.queries.rows;
    }
    run_append(append, &job.workers);
    run_forward(&job);
    clear_unchosen_heads(d);
}

static ak_status decode(const decode_problem *d, ak_call *call) {
    const append_job append = plan_append(d, call);
    const view *q = has(&append.rotated_q) ? &append.rotated_q : &d->attention.q;
    if (!has_few_queries(&d->attention)) {
        prefill(&append, q, call);
        return call->status;
    }
    const few_job job = plan_few(d, q, call);
    if (!ak_may_run(call)) return call->status;
    run_append(&append, &job.workers);
    run_few(&job);
    clear_unchosen_heads(d);
    return AK_OK;
}

static ak_status attention(const attention_problem *p, ak_call *call) {
    if (is_like_decode(p) && has_few_queries(p)) {
        const decode_problem d = as_decode(p);
        return decode(&d, call);
    }
    forward_job job = plan_forward(p, call);
    if (ak_may_run(call)) run_forward(&job);
    return call->status;
}
