// Where a scheduled step's partials and results go. A wide head's slices each have their own
// partials, as if they were heads.
#pragma once

#include "cuda/attention/decode/partial.cuh"
#include "cuda/attention/serve/params.h"

typedef serve_params Params;

DEVICE float *partial_at(const Params *params, int kv_head, int slice, int index) {
    const size_t plane = kv_head * params->slices + slice;
    return params->partials + (plane * params->head_partials + index) * PARTIAL_FLOATS;
}

// A head outside the call's subset sees nothing, not even its sink.
DEVICE RowResult result_of(const decode_problem *d, query_place at, int head) {
    const sequence valid = {};
    const float sink = runs_any(d, head, 1) ? sink_score(&d->attention, &valid, head) : -INFINITY;
    return result_of(&d->attention, at.sample, head, at.row, sink);
}
