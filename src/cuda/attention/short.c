#include "cuda/attention/short_plan.h"

#include "cuda/attention/score_mods.h"
#include "cuda/runtime/tensor_map.h"

const kernel *ak_short_variant(kernel_job job, const attention_request *r) {
    if (!(r->features & FEATURE_UPPER_TRIANGLE))
        return variant_for(job, r->problem,
                           ak_score_mods_for(r->problem, job == JOB_SM90_SHORT_FORWARD));
    attention_problem rest = *r->problem;
    rest.upper_triangle = false; /* the variants without score mods take it too */
    return variant_for(job, &rest, has_score_mods(&rest));
}

static int64_t most_tiles_of_side(const attention_problem *p, const side *s, int tile_rows) {
    const int64_t by_length = divide_up(s->max_length, tile_rows) * p->samples;
    return s->offsets.data ? min_i64(by_length, s->rows / tile_rows + p->samples) : by_length;
}

/* Of one head, without the padding rows and the invalid sequences. */
static int64_t most_valid_tiles(const attention_problem *p, const tile_scheduler *scheduler) {
    const int64_t queries = most_tiles_of_side(p, &p->queries, scheduler->tile_rows);
    if (!scheduler->both_sides || scheduler->sides_alike) return queries;
    return queries + most_tiles_of_side(p, &p->keys, scheduler->tile_rows);
}

/* Returns the tiles of one head that get a CTA. Samples of one tile need no list, unless most of
 * them must be empty. */
static int64_t plan_varlen(const attention_problem *p, tile_scheduler *scheduler) {
    const int longest =
        max_int(p->queries.max_length, scheduler->both_sides ? p->keys.max_length : 0);
    const int64_t listed =
        min_i64(scheduler->tile_count / scheduler->heads, most_valid_tiles(p, scheduler));
    scheduler->unlisted = longest <= scheduler->tile_rows && listed >= p->samples;
    return scheduler->unlisted ? p->samples : listed;
}

ak_status ak_plan_short(const attention_problem *p, const gpu *device, bool alone, ak_call *call,
                        launch *l, tile_scheduler *scheduler) {
    const bool backward = l->kernel->job == JOB_SM90_SHORT_BACKWARD;
    const int longest = max_int(p->keys.max_length, backward ? p->queries.max_length : 0);
    const short_shape shape =
        short_shape_for(backward, l->kernel->math, l->kernel->head_size,
                        l->kernel->score_mods != NO_MODS, longest <= SHORT_ROWS);
    l->threads = 128 * shape.groups;
    l->smem_bytes = SHORT_HEADER + shape.blocks * shape.block_bytes;
    tiling t = ak_tiling_for(p, device, shape.groups * SHORT_ROWS);
    t.both_sides = backward;
    t.may_skip_list = alone;
    TRY(ak_plan_tiles(p, &t, call, scheduler));
    l->ctas = scheduler->list ? plan_varlen(p, scheduler) * scheduler->heads + SHORT_BLANKERS
                              : scheduler->tile_count;
    l->pdl = true;
    return AK_OK;
}

ak_status ak_launch_short(const ak_context *context, const launch *l, short_params *params) {
    const attention_problem *p = &params->problem;
    const bool backward = l->kernel->job == JOB_SM90_SHORT_BACKWARD;
    params->heads = divisor_of(p->heads);
    params->group = divisor_of(p->group);
    params->ranks = divisor_of(params->scheduler.ranks);
    params->finds_own_tiles = is_varlen(p) && !params->scheduler.list;
    params->sees_all = sees_all_keys(p);
    params->scale_log2 = p->scale * LOG2_E;
    params->inverse_out_scale = 1 / p->out_scale;
    for (int i = 0; i < (backward ? MAPS : MAP_GRAD_OUT); i++) {
        const bool of_qk = i == MAP_K || i == MAP_Q || i == MAP_GRAD_Q || i == MAP_GRAD_K;
        const bool written = i >= (backward ? MAP_GRAD_Q : MAP_OUT);
        TRY((written || i == MAP_OUT ? ak_map_rows : ak_map_operand)(
            &params->maps[i], &params->views[i], of_qk ? p->head_size : p->v_head_size,
            written ? WARP_ROWS : SHORT_ROWS));
    }
    return ak_launch(context, l, params);
}
