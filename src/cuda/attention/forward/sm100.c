/* The table's row for sm100.cu, the Blackwell forward. */
#include "cuda/attention/forward/sm100.h"

#include "cuda/attention/forward/tma.h"

static sm90_forward_shape shape_of(const kernel *k) {
    return sm100_forward_shape_for(k->head_size);
}

static const kernel *find_variant(const attention_request *r) {
    return variant_for(JOB_SM100_FORWARD, r->problem, false);
}

/* Wherever its family is allowed, the only other choice is sm80. */
static double cost(const attention_request *r) {
    (void)r;
    return PREFERRED;
}

static ak_status plan_kernel(const attention_request *r, ak_call *call, forward_plan *plan) {
    return ak_plan_tma_forward(r, shape_of(plan->main.kernel), call, plan);
}

static ak_status launch_kernel(const ak_context *context, forward_plan *plan) {
    return ak_launch_tma_forward(context, shape_of(plan->main.kernel), plan);
}

const attention_kernel ak_sm100_forward = {
    .family = SM100,
    .features =
        SEQUENCE_FEATURES | EPILOGUE_FEATURES | FEATURE_DETERMINISTIC | FEATURE_ANY_CAPACITY,
    .variant = find_variant,
    .cost = cost,
    .forward = {plan_kernel, launch_kernel},
};
