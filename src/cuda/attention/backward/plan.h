/* Which kernels a backward runs, and how it divides the workspace. See kernels/backward.h. */
#pragma once

#include "cuda/attention/backward/fused.h"
#include "cuda/attention/backward/split_lse_plan.h"
#include "cuda/attention/plan.h"

typedef struct {
    backward_pass pass;
    launch main;
} planned_pass;

typedef struct {
    launch launch;
    sum_terms_params params;
} planned_sum;

typedef struct {
    launch launch;
    sum_heads_params params;
} planned_head_sum;

typedef struct {
    backward_params common; /* after staging */
    repacking repacked;
    family family;
    planned_lse_split lse_split;

    /* Prepare's two, then one for each pass. */
    tile_scheduler schedulers[2 + MAX_PASSES];
    planned_pass passes[MAX_PASSES];
    int pass_count;

    /* If fused, there is one pass. */
    bool fused, finish;
    query_sums sums;

    bool sums_bias; /* grad_bias is wanted, and needs a kernel of its own */
    float *sink_terms;
    launch bias;
    bias_gradient_params bias_params; /* but for their `common` */
    planned_sum bias_sum, sink_sum;
    planned_head_sum shares_sum, parts_sum;
} backward_plan;

enum { QUERY_SCHEDULER, KEY_SCHEDULER, FIRST_PASS_SCHEDULER };

ak_status ak_plan_backward(const attention_problem *p, const attention_gradients *grads,
                           const gpu *device, ak_call *call, backward_plan *plan);

/* The part of it for the gradients of the bias and the sinks. */
ak_status ak_plan_summed_gradients(const gpu *device, ak_call *call, backward_plan *plan);
