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
static inline int few_queries_of(const decode_problem *d) { return max_int(16, tree_capacity(d)); }
