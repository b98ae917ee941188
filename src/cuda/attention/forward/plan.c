#include "cuda/attention/forward/plan.h"

#include "cuda/attention/cost.h"

static combine_params plan_combine(int num_splits, ak_call *call, const forward_plan *plan) {
    const attention_problem *p = &plan->problem;
    const int rows = num_splits * p->queries.rows;
    split_partials partials;
    partials.out = ak_reserve_rows(AK_F32, p->samples, p->heads, rows, p->v_head_size, call);
    partials.log_sum = ak_reserve_row_stats(p->samples, p->heads, rows, call);
    partials.row_max = ak_reserve_row_stats(p->samples, p->heads, rows, call);
    return (combine_params){.partials = partials,
                            .combined = {p->out, p->lse},
                            .unit = has_scaled_scores(plan->main.kernel->score_mods) ? 1 : p->scale,
                            .count = num_splits,
                            .samples = p->samples,
                            .heads = p->heads,
                            .rows = p->queries.rows,
                            .columns = p->v_head_size};
}

/* A few waves of CTAs are enough, and find quickly if no sample has partials. */
static ak_status launch_combine(const ak_context *context, combine_params *combine) {
    enum { ENOUGH_THREADS = 1 << 18 };
    const int64_t threads = (int64_t)combine->heads * combine->rows * combine->columns / 4;
    combine->samples_at_once =
        (int)min_i64(divide_up(ENOUGH_THREADS, max_i64(threads, 1)), combine->samples);
    const launch l = {.kernel = kernel_for_dtype(JOB_COMBINE, combine->combined.out.dtype),
                      .ctas = divide_up(threads * combine->samples_at_once, COMBINE_THREADS),
                      .threads = COMBINE_THREADS,
                      .pdl = true};
    return ak_launch(context, &l, combine);
}

/* In a full batch, a persistent CTA takes all of a tile's splits, so that none starts for nothing.
 */
static int count_grid_rows(const attention_problem *p, int tile_rows, int resident, int most) {
    const int64_t tiles = divide_up(p->queries.rows, tile_rows) * p->heads * p->samples;
    return clamp_int(4L * resident / max_i64(tiles, 1), 1, most);
}

ak_status ak_plan_tiled_forward(const attention_request *r, tiling t, int resident, ak_call *call,
                                forward_plan *plan) {
    const attention_problem *p = &plan->problem;
    const bool fixed = r->features & FEATURE_ANY_CAPACITY;
    int num_splits = fixed ? ak_most_fixed_splits(p, t.tile_rows, resident)
                           : ak_count_kv_splits(p, t.tile_rows, resident);
    /* The capacity only rules out counts that no sample reaches, and so changes no bit. */
    if (fixed) num_splits = fixed_splits_of(p->keys.rows, num_splits);
    plan->main.num_splits = fixed && t.assignment == PERSISTENT
                                ? count_grid_rows(p, t.tile_rows, resident, num_splits)
                                : num_splits;
    if (num_splits > 1) plan->combine = plan_combine(num_splits, call, plan);
    if (plan->main.num_splits > 1) t.assignment = CTA_PER_TILE;
    TRY(ak_plan_tiles(p, &t, call, &plan->scheduler));
    if (fixed && num_splits > 1) {
        plan->scheduler.fixed_splits = num_splits;
        plan->combine.key_end = p->key_end;
    }
    plan->main.ctas = ctas_for(&plan->scheduler, &t);
    return AK_OK;
}

ak_status ak_run_forward(const ak_context *context, void *data) {
    forward_plan *plan = data;
    TRY(ak_prepare_inputs(context, &plan->inputs));
    TRY(ak_list_tiles(context, &plan->problem, OP_ATTENTION, &plan->scheduler, 1));
    if (plan->for_long) TRY(ak_run_forward(context, plan->for_long));
    TRY(plan->row->forward.launch(context, plan));
    if (plan->combine.count > 1) TRY(launch_combine(context, &plan->combine));
    return ak_copy_repacked(context, &plan->inputs.repacked, WRITTEN);
}
