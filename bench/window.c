#include "core/window.h"
#include "support/scratch.h"
#include "timing.h"

typedef struct {
    ak_window_attention_args forward;
    ak_window_attention_backward_args backward;
} window_call;

/* The same for every copy. A shape's Lq and Lk are the largest height and width. */
static int32_t *grid_sizes(const settings *s) {
    int32_t *sizes = scratch(sizeof *sizes * GRID_AXES * s->samples);
    seed_random("grids");
    for (int i = 0; i < GRID_AXES * s->samples; i++) {
        const int most = i % GRID_AXES == AXIS_Y ? s->queries : s->keys;
        sizes[i] = s->ragged ? 1 + (int)(most * pow(random_uniform(), s->ragged)) : most;
    }
    return sizes;
}

static double pairs_along(const settings *s, int size) {
    const axis_rule rule = {s->radius, s->radius, s->shift ? 2 * s->radius + 1 : 0, s->dilation};
    double pairs = 0;
    for (int i = 0; i < size; i++) {
        const range keys =
            window_of(rule, (int)divide_up(size - i % s->dilation, s->dilation), i / s->dilation);
        pairs += keys.end - keys.begin;
    }
    return pairs;
}

static double work(const settings *s) {
    if (s->dilation < 1) return 0;
    const int32_t *sizes = grid_sizes(s);
    double pairs = 0;
    for (int b = 0; b < s->samples; b++, sizes += GRID_AXES)
        pairs += pairs_along(s, sizes[AXIS_Y]) * pairs_along(s, sizes[AXIS_X]);
    return pairs * flops_per_pair(s);
}

static void *prepare(const settings *given) {
    settings dense = *given;
    dense.ragged = 0;
    const settings *s = &dense;
    const int64_t tokens = (int64_t)s->queries * s->keys, window = 2 * s->radius + 1;
    window_call *call = scratch(sizeof *call);
    ak_window_attention_args *args = &call->forward;
    *args = (ak_window_attention_args){.size = sizeof *args,
                                       .window = {window, window},
                                       .dilation = {s->dilation, s->dilation},
                                       .border = s->shift ? AK_SHIFT : AK_CLIP};
    args->grids =
        filled_from(new_tensor(AK_I32, 2, (int64_t[]){s->samples, GRID_AXES}), grid_sizes(given));
    args->q = randomised(new_tokens(s, tokens, s->heads, s->head_size), 0, s->spread);
    args->k = randomised(new_tokens(s, tokens, s->kv_heads, s->head_size), 1, 1);
    args->v = randomised(new_tokens(s, tokens, s->kv_heads, s->v_head_size), 2, 1);
    args->out = new_tokens(s, tokens, s->heads, s->v_head_size);
    if (s->pass == FORWARD) return call;

    args->lse = new_tensor(AK_F32, 3, (int64_t[]){s->samples, s->heads, tokens});
    ak_window_attention_backward_args *grads = &call->backward;
    *grads = (ak_window_attention_backward_args){sizeof *grads, args};
    grads->grad_out = randomised(new_tokens(s, tokens, s->heads, s->v_head_size), 3, 1);
    grads->grad_q = new_tokens(s, tokens, s->heads, s->head_size);
    grads->grad_k = new_tokens(s, tokens, s->kv_heads, s->head_size);
    grads->grad_v = new_tokens(s, tokens, s->kv_heads, s->v_head_size);
    return call;
}

static ak_status measure(const void *copy, pass one, const ak_context *context, size_t *bytes) {
    const window_call *call = copy;
    return one == FORWARD ? ak_window_attention_workspace(&call->forward, context, bytes)
                          : ak_window_attention_backward_workspace(&call->backward, context, bytes);
}

static ak_status run(const void *copy, pass one, const ak_context *context) {
    const window_call *call = copy;
    return one == FORWARD ? ak_window_attention(&call->forward, context)
                          : ak_window_attention_backward(&call->backward, context);
}

const workload window_workload = {"window", "FLOP", work, prepare, measure, run};
