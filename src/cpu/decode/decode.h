/* A decode step: appends the new tokens, and then attends by the few-query kernel or, for a
 * prefill, by the forward. */
#pragma once

#include "cpu/attention/forward.h"
#include "cpu/decode/append.h"
#include "cpu/decode/split_kv.h"

static void clear_unchosen_heads(const decode_problem *d) {
    const attention_problem *p = &d->attention;
    for (int head = 0; head < p->heads && d->chosen_count >= 0; head++) {
        if (runs_any(d, head, 1)) continue;
        for (int sample = 0; sample < p->samples; sample++) {
            for (int query = 0; query < p->queries.rows; query++) {
                store_zeros(&p->out, view_at(&p->out, sample, head, query, 0), p->v_head_size);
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
    job.scales = append->scales;
    if (!ak_may_run(call)) return;
    for (int sample = 0; sample < p.samples; sample++) {
        key_end[sample] = (int)tokens_of(d, sample).length + d->new_keys.rows;
        diagonal[sample] = key_end[sample] - p.queries.rows;
    }
    run_append(append, &job.workers);
    run_forward(&job);
    clear_unchosen_heads(d);
}

static ak_status decode(const decode_problem *d, const cache_scales *scales, ak_call *call) {
    const append_job append = plan_append(d, scales, call);
    const view *q = has(&append.rotated_q) ? &append.rotated_q : &d->attention.q;
    if (!has_few_queries(&d->attention)) {
        prefill(&append, q, call);
        return call->status;
    }
    few_job job = plan_few_queries(d, scales, q, call);
    if (!ak_may_run(call)) return call->status;
    run_append(&append, &job.workers);
    run_few_queries(&job);
    clear_unchosen_heads(d);
    return AK_OK;
}
