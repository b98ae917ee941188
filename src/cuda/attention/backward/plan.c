#include "cuda/attention/backward/plan.h"

#include "cuda/attention/backward/sm90.h"
#include "cuda/attention/cost.h"
#include "cuda/attention/decode/decode.h"
#include "cuda/attention/short_plan.h"
#include "cuda/attention/sm80_shape.h"

static const kernel_job pass_jobs[][4] = {
    [SM80] = {JOB_SM80_BACKWARD_Q, JOB_SM80_BACKWARD_KV, JOB_SM80_BACKWARD_K, JOB_SM80_BACKWARD_V},
    [SM90] = {JOB_SM90_BACKWARD_Q, JOB_SM90_BACKWARD_KV, JOB_SM90_BACKWARD_K, JOB_SM90_BACKWARD_V},
};

static int64_t all_rows(const attention_problem *p, const side *s) {
    return (int64_t)s->rows * (s->offsets.data ? 1 : p->samples);
}

static void stage(backward_plan *plan, ak_call *call) {
    attention_problem *p = &plan->common.problem;
    attention_gradients *grads = &plan->common.grads;
    ak_repack_queries(&plan->repacked, p, &grads->out, p->v_head_size, READ, call);
    ak_repack_queries(&plan->repacked, p, &grads->q, p->head_size, WRITTEN, call);
    ak_repack_keys(&plan->repacked, p, &grads->k, p->head_size, WRITTEN, call);
    ak_repack_keys(&plan->repacked, p, &grads->v, p->v_head_size, WRITTEN, call);
    ak_repack_problem(&plan->repacked, p, READ, call);
    if (!grads->out.data) grads->out.data = p->q.data; /* as there, for TMA */
}

static bool add_pass(backward_plan *plan, backward_pass pass, kernel_job job) {
    const kernel *k = ak_kernel_for(job, &plan->common.problem);
    if (k) plan->passes[plan->pass_count++] = (planned_pass){pass, {.kernel = k}};
    return k != NULL;
}

static bool add_short_pass(backward_plan *plan, const gpu *device) {
    const kernel *k = ak_short_backward_kernel(&plan->common.problem, device);
    plan->family = SHORT;
    plan->pass_count = 1;
    plan->passes[0].main.kernel = k;
    return k != NULL;
}

static bool add_passes(backward_plan *plan, family f) {
    plan->family = f;
    plan->pass_count = 0;
    plan->fused = f == SM90 && all_rows(&plan->common.problem, &plan->common.problem.keys) > 0 &&
                  !plan->common.grads.deterministic &&
                  add_pass(plan, PASS_KV, JOB_SM90_FUSED_BACKWARD);
    if (plan->fused) return true;
    const kernel_job *jobs = pass_jobs[f];
    return (add_pass(plan, PASS_KV, jobs[PASS_KV]) ||
            (add_pass(plan, PASS_K, jobs[PASS_K]) && add_pass(plan, PASS_V, jobs[PASS_V]))) &&
           add_pass(plan, PASS_Q, jobs[PASS_Q]);
}

/* A tile of keys serves a whole group of query heads, unless that leaves too few tiles to balance,
 * or the fused kernel's sums for all the heads in flight would not stay in the L2. */
static int shares_of_group(const backward_plan *plan, const gpu *device) {
    const attention_problem *p = &plan->common.problem;
    if (all_rows(p, &p->keys) == 0 || p->heads == 0) return 1;
    if (plan->family == SHORT) return p->group;
    /* The few tiles of a short sequence start together, and so use a block at the same time. */
    const bool drifts = plan->fused && all_rows(p, &p->queries) > 1024L * p->samples;
    const int64_t member_bytes =
        8L * device->sms * FUSED_TILE_KEYS * plan->passes[0].main.kernel->head_size;
    return ak_count_head_splits(p, drifts ? (int)(device->l2_bytes / member_bytes) : p->group,
                                device->sms);
}

/* Points one or two gradients at the workspace, where each head has `terms` to be summed. */
static planned_head_sum sum_from_terms(const attention_problem *p, const side *s, int heads,
                                       int terms, view *first, view *second, ak_call *call) {
    const int columns[] = {p->head_size, second ? p->v_head_size : 0};
    const int vector_columns = VECTOR_BYTES / dtype_bytes(p->q.dtype);
    sum_heads_params sum = {.columns = {columns[0], columns[1]},
                            .samples = s->offsets.data ? 1 : p->samples,
                            .heads = heads,
                            .rows = s->rows,
                            .shares = terms,
                            .row_vectors = max_int(columns[0], columns[1]) / vector_columns};
    view *const gradients[] = {first, second};
    for (int i = 0; i < 2 && gradients[i]; i++) {
        sum.totals[i] = *gradients[i];
        sum.parts[i] = *gradients[i] =
            ak_reserve_rows(p->q.dtype, sum.samples, heads * terms, sum.rows, columns[i], call);
    }
    const launch l = {
        .kernel = ak_find_kernel(JOB_SUM_HEADS, math_for(p->q.dtype, false), 0, false),
        .ctas = divide_up(all_rows(p, s) * heads * sum.row_vectors, SUM_HEADS_THREADS),
        .threads = SUM_HEADS_THREADS,
        .pdl = true};
    return (planned_head_sum){l, sum};
}

static void share_groups(backward_plan *plan, const gpu *device, ak_call *call) {
    const attention_problem *p = &plan->common.problem;
    attention_gradients *grads = &plan->common.grads;
    const int shares = shares_of_group(plan, device);
    plan->common.heads_per_split = p->group / shares;
    if (shares > 1)
        plan->shares_sum =
            sum_from_terms(p, &p->keys, p->kv_heads, shares, &grads->k, &grads->v, call);
}

static bool sees_every_key(const attention_problem *p) {
    if (has_sequence_tensors(p)) return false;
    sequence s;
    find_sequence(p, 1, 0, &s);
    return keys_seen(&s).begin == 0 && keys_seen(&s).end == s.k_length;
}

static ak_status plan_prepare(backward_plan *plan, const gpu *device, ak_call *call) {
    const attention_problem *p = &plan->common.problem;
    /* The short kernel prepares for itself, but not for the summed gradients. */
    if (plan->family == SHORT && !plan->sums_bias && !has(&plan->common.grads.sinks)) return AK_OK;
    tiling t = ak_tiling_for(p, device, PREPARE_ROWS);
    TRY(ak_plan_tiles(p, &t, call, &plan->schedulers[QUERY_SCHEDULER]));
    t.key_heads = p->heads / plan->common.heads_per_split;
    if (plan->family != SHORT && !sees_every_key(p))
        TRY(ak_plan_tiles(p, &t, call, &plan->schedulers[KEY_SCHEDULER]));
    const size_t m_tiles =
        size_product((size_t)m_tiles_per_head(p, STATS_PADDING), (size_t)p->heads);
    plan->common.stats = ak_reserve(call, size_product(m_tiles, sizeof(m_tile_stats)));
    return AK_OK;
}

static ak_status plan_pass(backward_plan *plan, int index, const gpu *device, ak_call *call) {
    const attention_problem *p = &plan->common.problem;
    const backward_pass pass = plan->passes[index].pass;
    launch *l = &plan->passes[index].main;
    const kernel *k = l->kernel;
    tile_scheduler *scheduler = &plan->schedulers[FIRST_PASS_SCHEDULER + index];
    if (plan->family == SHORT) return ak_plan_short(p, device, call, l, scheduler);
    tiling t;
    if (plan->fused) {
        t = ak_tiling_for(p, device, FUSED_TILE_KEYS);
        t.assignment = DRAWN_ONLY;
        t.streamed_bytes += 4L * k->head_size; /* the sums */
        l->threads = FUSED_THREADS;
        l->smem_bytes = FUSED_SMEM_BYTES;
    } else if (plan->family == SM90) {
        t = ak_tiling_for(p, device, SM90_PASS_ROWS);
        t.assignment = PERSISTENT;
        l->threads = SM90_PASS_THREADS;
        l->smem_bytes = SM90_PASS_SMEM_BYTES;
    } else {
        const sm80_shape shape = sm80_backward_shape(pass, k->math, k->head_size, k->score_mods);
        t = ak_tiling_for(p, device, shape.tile_rows);
        l->threads = 32 * shape.warps;
        l->smem_bytes = shape.smem_bytes;
    }
    if (pass != PASS_Q) t.key_heads = p->heads / plan->common.heads_per_split;
    if (pass == PASS_Q)
        l->parts = ak_count_kv_splits(p, t.tile_rows, device->sms * (plan->family == SM80 ? 2 : 1));
    if (l->parts > 1) {
        plan->parts_sum =
            sum_from_terms(p, &p->queries, p->heads, l->parts, &plan->common.grads.q, NULL, call);
        t.assignment = BY_BLOCK_INDEX;
    }
    TRY(ak_plan_tiles(p, &t, call, scheduler));
    l->ctas = ctas_for(scheduler, &t);
    l->pdl = plan->family == SM90;
    return AK_OK;
}

/* To finish grad_q itself, the fused kernel waits for the other tiles of a sequence. That costs
 * less than a pass over the sums only if they are few, and do not all start together. */
static bool finishes_grad_q(const attention_problem *p, const tile_scheduler *scheduler,
                            int head_size, const gpu *device) {
    const int64_t keys = all_rows(p, &p->keys), mean_keys = keys / max_int(p->samples, 1);
    const bool slanted = p->window_right < NO_WINDOW;
    if (keys >= 2 * all_rows(p, &p->queries) ||
        (!slanted && scheduler->tile_count <= 3U * device->sms && mean_keys > 512))
        return false;
    /* Narrow heads have the least time to wait, under a causal mask or with options. */
    const int most_keys = head_size == 64 && (slanted || has_score_mods(p)) ? 512 : 4096;
    return min_i64(mean_keys, p->window_left + p->window_right) <= most_keys;
}

static void plan_query_sums(backward_plan *plan, const gpu *device, ak_call *call) {
    const attention_problem *p = &plan->common.problem;
    const int head_size = plan->passes[0].main.kernel->head_size;
    query_sums *sums = &plan->sums;
    const size_t m_tiles = size_product((size_t)m_tiles_per_head(p, 0), (size_t)p->heads);
    sums->head_m_tiles = (unsigned)m_tiles_per_head(p, 0);
    sums->slab_m_tiles = (unsigned)m_tiles;
    sums->counts = ak_reserve(call, size_product(m_tiles, sizeof *sums->counts));
    sums->m_tiles =
        ak_reserve(call, size_product(m_tiles, slabs_for(head_size) * sizeof *sums->m_tiles));

    plan->finish = finishes_grad_q(p, &plan->schedulers[FIRST_PASS_SCHEDULER], head_size, device);
}

ak_status ak_plan_backward(const attention_problem *p, const attention_gradients *grads,
                           const gpu *device, ak_call *call, backward_plan *plan) {
    family newest;
    TRY(ak_choose_family(p, device, &newest));
    if (newest == SM100) newest = SM80; /* it has only a forward */
    /* Wide heads have no short backward, and sm80's tiles are half as long as sm90's. */
    const bool is_tiny =
        max_i64(all_rows(p, &p->queries), all_rows(p, &p->keys)) <= 64L * p->samples &&
        !(p->deterministic && is_varlen(p));
    if (!device->forced && is_tiny && max_int(p->head_size, p->v_head_size) > 128) newest = SM80;
    memset(plan, 0, sizeof *plan);
    plan->common =
        (backward_params){.problem = *p, .grads = *grads, .scale_log2 = p->scale * LOG2_E};
    /* Weights come back from lse only by the forward's arithmetic, and decode's is never TF32. */
    if (p->allow_tf32 && ak_suits_decode(p, device)) plan->common.problem.allow_tf32 = false;
    if (!add_short_pass(plan, device) && !add_passes(plan, newest) && !add_passes(plan, SM80))
        return ak_no_kernel();
    stage(plan, call);
    TRY(ak_plan_lse_split(JOB_SPLIT_LSE, plan->passes[0].main.kernel, &plan->common.problem, call,
                          &plan->lse_split));
    plan->sums_bias =
        has(&grads->bias) &&
        !(plan->family == SHORT && ak_short_makes_grad_bias(&plan->common.problem, grads));
    share_groups(plan, device, call);
    TRY(plan_prepare(plan, device, call));
    for (int i = 0; i < plan->pass_count; i++) TRY(plan_pass(plan, i, device, call));
    if (plan->fused) plan_query_sums(plan, device, call);
    return ak_plan_summed_gradients(device, call, plan);
}
