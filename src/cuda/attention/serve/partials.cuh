// Where a scheduled step's partials and results go.
#pragma once

#include "cuda/attention/decode/partial.cuh"
#include "cuda/attention/serve/params.h"

typedef serve_params Params;

DEVICE float *partial_at(const Params *params, int kv_head, int index) {
    return params->partials + ((size_t)kv_head * params->head_partials + index) * PARTIAL_FLOATS;
}

DEVICE RowResult result_of(const attention_problem *p, query_place at, int head) {
    const sequence valid = {};
    return result_of(p, at.sample, head, at.row, sink_score(p, &valid, head));
}
