#include "cuda/attention/short_plan.h"

#include "core/cache.h"
#include "cuda/attention/cost.h"
#include "cuda/attention/plan.h"
#include "cuda/attention/short.h"
#include "cuda/runtime/tensor_map.h"

static bool is_quicker(const attention_problem *given, bool backward, int sms) {
    enum { SKIPPING_KEYS = 512 }; /* from here on, sm80 gains by the blocks that a mask hides */
    const int full_batch = (int)divide_up(4L * sms, max_int(given->heads, 1));
    const attention_problem estimated = ak_problem_to_estimate(given, full_batch), *p = &estimated;
    /* No other TF32 kernels have wgmma. But each query head of a group has its own grad_k and
     * grad_v. */
    if (p->q.dtype == AK_F32)
        return !backward || p->keys.rows <= (int64_t)p->queries.rows * 2 || p->group == 1;
    if (ak_has_mask_rows(given) && p->keys.max_length > SKIPPING_KEYS) return false;
    if (backward)
        return ak_short_backward_time(p, sms) <
               ak_backward_time(p, ak_count_head_splits(given, p->group, sms), sms);
    const int size = max_int(max_int(p->head_size, p->v_head_size), 64);
    const int tile_rows = sm90_forward_shape_for(size, has_score_mods(p)).tile_rows;
    const int parts = ak_count_kv_splits(given, tile_rows, sms);
    if (p->deterministic && parts > 1) return false; /* it may be alone, and then needs them */
    return ak_short_forward_time(p, sms) < ak_forward_time(p, tile_rows, parts, sms);
}

static const kernel *short_kernel(kernel_job job, const attention_problem *p, const gpu *device) {
    if (device->arch != 90 || (device->forced && strcmp(device->forced, "short") != 0)) return NULL;
    attention_problem rest = *p;
    rest.upper_triangle = false; /* plain variants take it too */
    const kernel *k = ak_kernel_for(job, &rest);
    return k && (device->forced || is_quicker(p, job == JOB_SM90_SHORT_BACKWARD, device->sms))
               ? k
               : NULL;
}

const kernel *ak_short_forward_kernel(const attention_problem *p, const gpu *device) {
    return is_mapped(&p->cache) ? NULL : short_kernel(JOB_SM90_SHORT_FORWARD, p, device);
}

/* A tile loads whole blocks of keys from the first. That suits a trimmed mask, whose keys are
 * finite. */
const kernel *ak_short_backward_kernel(const attention_problem *p, const gpu *device) {
    return p->key_begin.data ? NULL : short_kernel(JOB_SM90_SHORT_BACKWARD, p, device);
}

static bool sees_all(const attention_problem *p) {
    return !p->key_begin.data && !p->key_end.data && !p->diagonal.data &&
           p->window_left == NO_WINDOW && p->window_right == NO_WINDOW;
}

bool ak_short_makes_grad_bias(const attention_problem *p, const attention_gradients *grads) {
    const bool unsummed = grads->bias_samples == p->samples && grads->bias_heads == p->heads &&
                          grads->bias_rows == p->queries.rows && grads->bias_columns > 1;
    return has(&grads->bias) && unsummed && !p->queries.offsets.data && sees_all(p) &&
           p->softcap == 0;
}

bool ak_short_gathers_queries(const kernel *k, const attention_problem *p) {
    return k->score_mods && p->keys.rows && p->q.row_stride == dtype_bytes(p->q.dtype);
}

static int64_t most_tiles_of_side(const attention_problem *p, const side *s, int tile_rows) {
    const int64_t by_length = divide_up(s->max_length, tile_rows) * p->samples;
    return s->offsets.data ? min_i64(by_length, s->rows / tile_rows + p->samples) : by_length;
}

/* Of one head, without the spare and faulty sequences. */
static int64_t most_valid_tiles(const attention_problem *p, const tile_scheduler *scheduler) {
    const int64_t queries = most_tiles_of_side(p, &p->queries, scheduler->tile_rows);
    if (!scheduler->both_sides || scheduler->sides_alike) return queries;
    return queries + most_tiles_of_side(p, &p->keys, scheduler->tile_rows);
}

/* Returns the tiles of one head that get a CTA. Samples of one tile need no list, unless most of
 * them must be empty. */
static int64_t plan_packed(const attention_problem *p, tile_scheduler *scheduler) {
    const int longest =
        max_int(p->queries.max_length, scheduler->both_sides ? p->keys.max_length : 0);
    const int64_t listed =
        min_i64(scheduler->tile_count / scheduler->heads, most_valid_tiles(p, scheduler));
    scheduler->unlisted = longest <= scheduler->tile_rows && listed >= p->samples;
    return scheduler->unlisted ? p->samples : listed;
}

ak_status ak_plan_short(const attention_problem *p, const gpu *device, ak_call *call, launch *l,
                        tile_scheduler *scheduler) {
    const bool backward = l->kernel->job == JOB_SM90_SHORT_BACKWARD;
    const int longest = max_int(p->keys.max_length, backward ? p->queries.max_length : 0);
    const short_shape shape = short_shape_for(backward, l->kernel->math, l->kernel->head_size,
                                              l->kernel->score_mods, longest <= SHORT_ROWS);
    l->threads = 128 * shape.groups;
    l->smem_bytes = SHORT_HEADER + shape.blocks * shape.block_bytes;
    tiling t = ak_tiling_for(p, device, shape.groups * SHORT_ROWS);
    t.both_sides = backward;
    TRY(ak_plan_tiles(p, &t, call, scheduler));
    l->ctas = scheduler->list ? plan_packed(p, scheduler) * scheduler->heads + SHORT_BLANKERS
                              : scheduler->tile_count;
    l->pdl = true;
    return AK_OK;
}

ak_status ak_launch_short(const ak_context *context, const launch *l, const attention_problem *p,
                          const attention_gradients *grads, const tile_scheduler *scheduler,
                          int gathered_columns) {
    short_params params = {.views = {p->k, p->v, gathered_columns ? p->out : p->q, p->out},
                           .gathered_columns = gathered_columns,
                           .problem = *p,
                           .scheduler = *scheduler,
                           .heads = divisor_of(p->heads),
                           .group = divisor_of(p->group),
                           .ranks = divisor_of(scheduler->ranks),
                           .sees_all = sees_all(p),
                           .scale_log2 = p->scale * LOG2_E,
                           .inverse_out_scale = 1 / p->out_scale};
    if (grads) {
        const view gradients[] = {grads->out, grads->q, grads->k, grads->v};
        memcpy(params.views + MAP_GRAD_OUT, gradients, sizeof gradients);
        params.grad_lse = grads->lse;
        if (ak_short_makes_grad_bias(p, grads)) params.grad_bias = grads->bias;
        params.bias_columns = grads->bias_columns;
    }
    for (int i = 0; i < (grads ? MAPS : MAP_GRAD_OUT); i++) {
        const bool of_products = i == MAP_K || i == MAP_Q || i == MAP_GRAD_Q || i == MAP_GRAD_K;
        const bool written = i >= (grads ? MAP_GRAD_Q : MAP_OUT);
        TRY((written || i == MAP_OUT ? ak_map_rows : ak_map_operand)(
            &params.maps[i], &params.views[i], of_products ? p->head_size : p->v_head_size,
            written ? WARP_ROWS : SHORT_ROWS));
    }
    return ak_launch(context, l, &params);
}
