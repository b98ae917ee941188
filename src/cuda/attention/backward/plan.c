#include "cuda/attention/backward/plan.h"

#include "cuda/attention/cost.h"

/* Points one or two gradients at the workspace, where each head has `splits` to be summed. */
static planned_head_sum plan_head_sum(const attention_problem *p, const side *s, int heads,
                                      int splits, view *first, view *second, ak_call *call) {
    const int columns[] = {p->head_size, second ? p->v_head_size : 0};
    const int vector_columns = VECTOR_BYTES / dtype_bytes(p->q.dtype);
    sum_heads_params sum = {.columns = {columns[0], columns[1]},
                            .samples = s->offsets.data ? 1 : p->samples,
                            .heads = heads,
                            .rows = s->rows,
                            .splits = splits,
                            .row_vectors = max_int(columns[0], columns[1]) / vector_columns};
    view *const gradients[] = {first, second};
    for (int i = 0; i < 2 && gradients[i]; i++) {
        sum.totals[i] = *gradients[i];
        sum.partials[i] = *gradients[i] =
            ak_reserve_rows(p->q.dtype, sum.samples, heads * splits, sum.rows, columns[i], call);
    }
    const launch l = {.kernel = kernel_for_dtype(JOB_SUM_HEADS, p->q.dtype),
                      .ctas =
                          divide_up(all_rows(p, s) * heads * sum.row_vectors, SUM_HEADS_THREADS),
                      .threads = SUM_HEADS_THREADS,
                      .pdl = true};
    return (planned_head_sum){l, sum};
}

void ak_plan_head_splits(int head_splits, ak_call *call, backward_plan *plan) {
    const attention_problem *p = &plan->common.problem;
    attention_gradients *grads = &plan->common.grads;
    /* A tile's heads visit the same blocks. */
    if (has_prepared_mask(p) && p->prepared.shape.heads > 1) head_splits = p->group;
    if (all_rows(p, &p->keys) == 0 || p->heads == 0) head_splits = 1;
    plan->common.heads_per_split = p->group / head_splits;
    if (head_splits > 1)
        plan->sum_head_splits =
            plan_head_sum(p, &p->keys, p->kv_heads, head_splits, &grads->k, &grads->v, call);
}

static bool sees_every_key(const attention_problem *p) {
    if (has_sequence_tensors(p)) return false;
    sequence s;
    find_sequence(p, 1, 0, &s);
    return keys_seen(&s).begin == 0 && keys_seen(&s).end == s.k_length;
}

ak_status ak_plan_prepare(const gpu *device, bool clears_keys, ak_call *call, backward_plan *plan) {
    const attention_problem *p = &plan->common.problem;
    tiling t = ak_tiling_for(p, device, PREPARE_ROWS);
    t.all_alike = true;
    TRY(ak_plan_tiles(p, &t, call, &plan->schedulers[QUERY_SCHEDULER]));
    t.key_heads = p->heads / plan->common.heads_per_split;
    if (clears_keys && !sees_every_key(p))
        TRY(ak_plan_tiles(p, &t, call, &plan->schedulers[KEY_SCHEDULER]));
    const size_t m_tiles =
        size_product((size_t)m_tiles_per_head(p, STATS_PADDING), (size_t)p->heads);
    plan->common.stats = ak_reserve(call, size_product(m_tiles, sizeof(m_tile_stats)));
    return AK_OK;
}

ak_status ak_plan_pass(int index, tiling t, int resident, ak_call *call, backward_plan *plan) {
    const attention_problem *p = &plan->common.problem;
    tile_scheduler *scheduler = &plan->schedulers[FIRST_PASS_SCHEDULER + index];
    launch *l = &plan->passes[index].main;
    if (plan->passes[index].pass == PASS_Q)
        l->num_splits = ak_count_kv_splits(p, t.tile_rows, resident);
    else
        t.key_heads = p->heads / plan->common.heads_per_split;
    if (l->num_splits > 1) {
        plan->sum_kv_splits = plan_head_sum(p, &p->queries, p->heads, l->num_splits,
                                            &plan->common.grads.q, NULL, call);
        t.assignment = CTA_PER_TILE;
    }
    TRY(ak_plan_tiles(p, &t, call, scheduler));
    /* Without queries, prepare.cu writes all the gradients. */
    l->ctas = plan->schedulers[QUERY_SCHEDULER].tile_count ? ctas_for(scheduler, &t) : 0;
    return AK_OK;
}

const kernel *ak_first_pass_variant(const kernel_job *jobs, const attention_problem *p,
                                    bool general) {
    const bool score_mods = general || has_score_mods(p) || has_prepared_mask(p);
    const kernel *k = slice_variant_for(jobs[PASS_KV], p, score_mods);
    return k || jobs[PASS_K] == JOBS ? k : slice_variant_for(jobs[PASS_K], p, score_mods);
}

static ak_status add_pass(const kernel_job *jobs, backward_pass pass, backward_plan *plan) {
    const kernel *k = slice_variant_for(jobs[pass], &plan->common.problem,
                                        plan->passes[0].main.kernel->score_mods);
    plan->passes[plan->pass_count++] = (planned_pass){pass, {.kernel = k}, plan->passes[0].row};
    return k ? AK_OK : ak_no_kernel();
}

ak_status ak_add_passes(const kernel_job *jobs, const gpu *device, ak_call *call,
                        backward_plan *plan) {
    const attention_problem *p = &plan->common.problem;
    if (plan->passes[0].main.kernel->job == jobs[PASS_K]) {
        plan->passes[0].pass = PASS_K;
        TRY(add_pass(jobs, PASS_V, plan));
    }
    TRY(add_pass(jobs, PASS_Q, plan));
    ak_plan_head_splits(ak_count_head_splits(p, p->group, device->sms), call, plan);
    return ak_plan_prepare(device, true, call, plan);
}
