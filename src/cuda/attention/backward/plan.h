/* A planned backward, and the steps that the kernels' rows build theirs from. params.h says what
 * each kernel does. */
#pragma once

#include "cuda/attention/backward/fused.h"
#include "cuda/attention/backward/split_lse_plan.h"
#include "cuda/attention/backward/stored.h"
#include "cuda/attention/inputs.h"
#include "cuda/attention/kernel.h"
#include "cuda/attention/tiling.h"

typedef struct {
    backward_pass pass;
    launch main;
    const attention_kernel *row;
} planned_pass;

typedef struct {
    launch launch;
    sum_terms_params params;
} planned_sum;

typedef struct {
    launch launch;
    sum_heads_params params;
} planned_head_sum;

/* prepare.cu has the first two schedulers, and each pass has one. */
enum { QUERY_SCHEDULER, KEY_SCHEDULER, FIRST_PASS_SCHEDULER };

/* Before a row's `plan` runs, the inputs and split_lse.cu are planned, and the first pass has the
 * chosen variant. */
struct backward_plan {
    backward_params common;
    input_plan inputs;
    planned_lse_split lse_split;

    tile_scheduler schedulers[FIRST_PASS_SCHEDULER + MAX_PASSES];
    planned_pass passes[MAX_PASSES];
    int pass_count;

    /* Of the fused kernel. */
    bool only_long; /* a second pass, of the short kernel, has the other sequences */
    dq_accum accum;
    bool finishes_grad_q;

    cleared_sums cleared; /* of the fused sm80 kernel */

    struct {
        section section; /* the largest */
        view scores;
        float *grad_q_sums;
    } stored;

    /* What is summed after the passes. */
    planned_head_sum sum_head_splits, sum_kv_splits;
    bool sums_bias; /* grad_bias is wanted, and needs a kernel of its own */
    launch bias;
    bias_gradient_params bias_params; /* but for their `common` */
    launch convert_grad_bias;
    convert_grad_bias_params convert_grad_bias_params;
    planned_sum bias_sum, sink_sum;
    float *sink_terms;
};

/* Of the whole batch. */
static inline int64_t all_rows(const attention_problem *p, const side *s) {
    return (int64_t)s->rows * (s->offsets.data ? 1 : p->samples);
}

static inline backward_params params_with_scheduler(const backward_plan *plan, int scheduler) {
    backward_params params = plan->common;
    params.scheduler = plan->schedulers[scheduler];
    return params;
}

/* Divides each GQA group, and plans the sum of the splits' grad_k and grad_v. */
void ak_plan_head_splits(int head_splits, ak_call *call, backward_plan *plan);

/* Plans prepare.cu, after the head splits. With `clears_keys` it also zeroes the gradients of the
 * keys that no query sees. */
ak_status ak_plan_prepare(const gpu *device, bool clears_keys, ak_call *call, backward_plan *plan);

/* Plans the tiles and the grid of one pass, after prepare.cu. A pass over the queries gets split-KV
 * if its tiles are too few. The GPU holds `resident` of them at once. */
ak_status ak_plan_pass(int index, tiling t, int resident, ak_call *call, backward_plan *plan);

/* A family of separate passes has one job for each backward_pass, or JOBS for none. Its variant is
 * the first pass's: PASS_KV, or PASS_K for heads that are too wide. `general` asks for one with
 * score mods. */
const kernel *ak_first_pass_variant(const kernel_job *jobs, const attention_problem *p,
                                    bool general);

/* Adds the other passes of such a family, and plans the head splits and prepare.cu. */
ak_status ak_add_passes(const kernel_job *jobs, const gpu *device, ak_call *call,
                        backward_plan *plan);

/* The sm80 kernels have no model. Where they take sm90's place on Hopper, they take its cost. */
double ak_sm80_backward_cost(const attention_request *r);

/* Has the main kernel sum the bias's gradient, if its variant can. */
void ak_plan_bias_sums(const attention_request *r, ak_call *call, backward_plan *plan);

/* Plans the gradients of the bias and the sinks, after the row's own plan. */
ak_status ak_plan_summed_gradients(const gpu *device, ak_call *call, backward_plan *plan);
