/* A planned step's schedule, and the kernels that follow it. */
#pragma once

#include "cuda/attention/kernel.h"
#include "cuda/attention/serve/params.h"

typedef struct {
    launch schedule, combine;
    schedule_params schedule_params;
    serve_params params;
} serve_plan;

extern const attention_kernel ak_serve_kernel;

/* The most queries with which a ragged step's sample is sure to stay on serve.cu. */
static inline int few_queries_of(const decode_problem *d) {
    return max_int(d->attention.deterministic ? 32 : 16, tree_capacity(d));
}

/* One member of each of an array of prefill_sample, as integers. */
#define PREFILL_MEMBER(samples, member)                                                            \
    ((integers){(const char *)(samples) + offsetof(prefill_sample, member),                        \
                sizeof(prefill_sample), false})

/* Gives a planned tiled forward the samples that the schedule routes to it. */
void ak_share_batch(forward_plan *served, forward_plan *tiled);

/* Comes before the row's own launch, and before any append or tiled forward. Only within ak_on_gpu.
 */
ak_status ak_launch_schedule(const ak_context *context, forward_plan *served);

/* Two calls with the same key have the same schedule in the same place, if the tensors that it
 * reads hold the same. */
uint64_t ak_schedule_key(const ak_context *context, const forward_plan *served);
