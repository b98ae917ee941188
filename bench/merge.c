#include "support/scratch.h"
#include "timing.h"

typedef struct {
    ak_merge_args forward;
    ak_merge_backward_args backward;
} merge_call;

/* The forward reads the parts and writes one result. The backward also writes the parts again. */
static double work(const settings *s) {
    const double line_bytes = s->v_head_size * element_bytes(dtype_of(s->precision)) + 4;
    const int forward = s->pass == BACKWARD ? 0 : s->parts + 1;
    const int backward = s->pass == FORWARD ? 0 : 2 * s->parts + 1;
    return line_bytes * s->samples * s->queries * s->heads * (forward + backward);
}

static ak_partial new_partial(const settings *s, bool is_input) {
    const int64_t out[] = {s->samples, s->queries, s->heads, s->v_head_size};
    const int64_t lse[] = {s->samples, s->heads, s->queries};
    const ak_partial p = {new_tensor(dtype_of(s->precision), 4, out), new_tensor(AK_F32, 3, lse)};
    return is_input ? (ak_partial){randomised(p.out, 0, 1), randomised(p.lse, 1, s->spread)} : p;
}

static const ak_partial *new_parts(const settings *s, bool are_inputs) {
    ak_partial *parts = scratch(AK_MAX_PARTS * sizeof *parts);
    for (int i = 0; i < s->parts && i < AK_MAX_PARTS; i++) parts[i] = new_partial(s, are_inputs);
    return parts;
}

static void *prepare(const settings *s) {
    merge_call *call = scratch(sizeof *call);
    call->forward =
        (ak_merge_args){sizeof call->forward, new_parts(s, true), s->parts, new_partial(s, false)};
    if (s->pass != FORWARD)
        call->backward = (ak_merge_backward_args){sizeof call->backward, &call->forward,
                                                  new_partial(s, true), new_parts(s, false)};
    return call;
}

static ak_status run(const void *copy, pass one, const ak_context *context) {
    const merge_call *call = copy;
    return one == FORWARD ? ak_merge(&call->forward, context)
                          : ak_merge_backward(&call->backward, context);
}

const workload merge_workload = {"merge", "B", work, prepare, NULL, run};
