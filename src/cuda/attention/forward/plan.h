/* A planned forward, and the steps that the kernels' rows build theirs from. */
#pragma once

#include "cuda/attention/decode/params.h"
#include "cuda/attention/forward/combine.h"
#include "cuda/attention/inputs.h"
#include "cuda/attention/kernel.h"
#include "cuda/attention/serve/serve.h"
#include "cuda/attention/tiling.h"

struct forward_plan {
    const attention_kernel *row;
    attention_problem problem;
    launch main;
    input_plan inputs;
    tile_scheduler scheduler; /* has the call's fault record, even if it has no tiles */
    forward_plan *for_long;   /* takes the long sequences, on this plan's inputs; optional */
    combine_params combine;   /* if its count is over 1 */
    union {
        decode_params decode; /* of the decode kernel */
        serve_plan serve;
    };
};

/* Readies a plan for its row's `plan`, which sets whichever member of the union it needs. */
static inline void start_forward_plan(kernel_choice choice, const attention_problem *p,
                                      forward_plan *plan) {
    plan->row = choice.row;
    plan->problem = *p;
    plan->main = (launch){.kernel = choice.variant};
    plan->scheduler = (tile_scheduler){0};
    plan->for_long = NULL;
    plan->combine.count = 0;
    clear_input_plan(&plan->inputs);
}

/* Plans a kernel that keeps a tile of queries and streams the keys past it, with split-KV if the
 * tiles are too few. The GPU holds `resident` of them at once. */
ak_status ak_plan_tiled_forward(const attention_request *r, tiling t, int resident, ak_call *call,
                                forward_plan *plan);

/* Runs all of a planned forward. `data` is the plan. Only within ak_on_gpu. */
ak_status ak_run_forward(const ak_context *context, void *data);
