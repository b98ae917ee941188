#include "support/scratch.h"
#include "timing.h"

typedef struct {
    ak_attention_args forward;
    ak_attention_backward_args backward;
} attention_call;

static double visible_pairs(const settings *s, int queries, int keys) {
    const int right = s->causal ? 0 : s->right;
    double pairs = 0;
    for (int position = keys - queries; position < keys; position++) {
        const double first = s->left < 0 ? 0 : fmax(0, (double)position - s->left);
        const double last = right < 0 ? keys - 1 : fmin(keys - 1, (double)position + right);
        pairs += fmax(0, last - first + 1);
    }
    return pairs;
}

static double work(const settings *s) {
    const int32_t *offsets = s->ragged ? ragged_offsets(s) : NULL;
    double pairs = offsets ? 0 : s->samples * visible_pairs(s, s->queries, s->keys);
    for (int b = 0; offsets && b < s->samples; b++)
        pairs += visible_pairs(s, offsets[b + 1] - offsets[b], offsets[b + 1] - offsets[b]);
    return pairs * flops_per_pair(s);
}

static void add_options(const settings *s, ak_attention_args *args) {
    const int64_t pairs[] = {s->heads, s->queries, s->keys}, seed = 1;
    float *slopes = scratch(s->heads * sizeof *slopes);
    for (int h = 0; h < s->heads; h++) slopes[h] = (float)exp2(-8.0 * (h + 1) / s->heads);
    args->causal = s->causal;
    args->upper_triangle = s->triangle;
    if (s->left >= 0) args->window_left = (ak_optional_int)AK_SET(s->left);
    if (s->right >= 0) args->window_right = (ak_optional_int)AK_SET(s->right);
    if (s->mask) args->mask = randomised(new_tensor(AK_BOOL, 2, pairs + 1), 4, 1);
    if (s->bias) args->bias = randomised(new_tensor(args->q.dtype, 3, pairs), 5, 1);
    if (s->sinks) args->sinks = randomised(new_tensor(AK_F32, 1, pairs), 6, 1);
    if (s->alibi) args->alibi_slopes = filled_from(new_tensor(AK_F32, 1, pairs), slopes);
    if (s->dropout) args->dropout_seed = filled_from(new_tensor(AK_I64, 0, NULL), &seed);
    args->softcap = s->softcap;
    args->dropout = s->dropout;
    args->allow_tf32 = s->precision == TF32;
}

static void *prepare(const settings *s) {
    attention_call *call = scratch(sizeof *call);
    ak_attention_args *args = &call->forward;
    int queries = s->queries, keys = s->keys;
    args->size = sizeof *args;
    if (s->ragged) {
        const int32_t *offsets = ragged_offsets(s);
        args->q_offsets = filled_from(new_tensor(AK_I32, 1, &(int64_t){s->samples + 1}), offsets);
        args->k_offsets = args->q_offsets;
        if (s->limit) args->length_limit = (ak_optional_int)AK_SET(s->queries);
        queries = keys = offsets[s->samples];
    }
    args->q = randomised(new_tokens(s, queries, s->heads, s->head_size), 0, s->spread);
    args->k = randomised(new_tokens(s, keys, s->kv_heads, s->head_size), 1, 1);
    args->v = randomised(new_tokens(s, keys, s->kv_heads, s->v_head_size), 2, 1);
    args->out = new_tokens(s, queries, s->heads, s->v_head_size);
    const int64_t lse[] = {s->samples, s->heads, queries};
    args->lse = s->ragged ? new_tensor(AK_F32, 2, lse + 1) : new_tensor(AK_F32, 3, lse);
    add_options(s, args);
    if (s->pass == FORWARD) return call;

    ak_attention_backward_args *grads = &call->backward;
    grads->size = sizeof *grads;
    grads->forward = args;
    grads->grad_out = randomised(new_tokens(s, queries, s->heads, s->v_head_size), 3, 1);
    grads->grad_q = new_tokens(s, queries, s->heads, s->head_size);
    grads->grad_k = new_tokens(s, keys, s->kv_heads, s->head_size);
    grads->grad_v = new_tokens(s, keys, s->kv_heads, s->v_head_size);
    if (s->bias) grads->grad_bias = new_tensor(args->bias.dtype, 3, args->bias.shape);
    if (s->sinks) grads->grad_sinks = new_tensor(AK_F32, 1, args->sinks.shape);
    grads->deterministic = s->deterministic;
    return call;
}

static ak_status measure(const void *copy, pass one, const ak_context *context, size_t *bytes) {
    const attention_call *call = copy;
    return one == FORWARD ? ak_attention_workspace(&call->forward, context, bytes)
                          : ak_attention_backward_workspace(&call->backward, context, bytes);
}

static ak_status run(const void *copy, pass one, const ak_context *context) {
    const attention_call *call = copy;
    return one == FORWARD ? ak_attention(&call->forward, context)
                          : ak_attention_backward(&call->backward, context);
}

const workload attention_workload = {"attention", "FLOP", work, prepare, measure, run};
