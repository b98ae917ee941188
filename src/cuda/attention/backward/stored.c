/* The table's row for the stored backward (stored.h), which takes dense heads over 256 on Hopper.
 */
#include "cuda/attention/backward/plan.h"
#include "cuda/attention/cost.h"
#include "cuda/runtime/tensor_map.h"

/* A section has about this many scores. With few keys, dK and dV would have too few tasks for the
 * SMs, and with many, so would dQ. */
#define SECTION_SCORES (1 << 27)
#define LEAST_SECTION_KEYS 4096
#define MOST_SECTION_KEYS 8192

/* The passes suit the rest better: they follow windows and varlen sequences, split the keys of a
 * few queries, and need no gigabytes for very many. */
static const kernel *find_variant(const attention_request *r) {
    const attention_problem *p = r->problem;
    if (!is_sliced(p) || p->deterministic || p->window_left < p->keys.rows) return NULL;
    const double queries = (double)p->samples * p->heads * p->queries.rows;
    const int64_t least_scores =
        (int64_t)p->queries.rows * min_int(p->keys.rows, LEAST_SECTION_KEYS);
    if (p->keys.rows > 8 * queries || least_scores > 4L * SECTION_SCORES) return NULL;
    const bool empty = !p->keys.rows || !p->head_size || !p->v_head_size;
    return empty ? NULL : slice_variant_for(JOB_SM90_STORED_GRADIENTS, p, NO_MODS);
}

static double cost(const attention_request *r) {
    return ak_sm90_backward_cost(r->problem, r->device->sms);
}

/* The size of the fewest equal parts, none over `most`. */
static int64_t even_part(int64_t total, int64_t most) {
    return divide_up(total, divide_up(total, most));
}

static section largest_section(const attention_problem *p, int heads_per_split) {
    const int64_t rows = (int64_t)p->queries.rows * heads_per_split;
    const int64_t most_keys =
        clamp_int(SECTION_SCORES / rows, LEAST_SECTION_KEYS, MOST_SECTION_KEYS);
    const int64_t keys =
        STORED_TILE * even_part(divide_up(p->keys.rows, STORED_TILE), most_keys / STORED_TILE);
    /* A short head's tiles count as whole, which bounds the task ids. */
    const int64_t scores =
        divide_up(p->queries.rows, STORED_TILE) * STORED_TILE * heads_per_split * keys;
    const int64_t splits = even_part((int64_t)p->samples * p->heads / heads_per_split,
                                     max_i64(SECTION_SCORES / scores, 1));
    return (section){.heads = (int)splits * heads_per_split, .keys = (int)keys};
}

static ak_status plan_kernel(const attention_request *r, ak_call *call, backward_plan *plan) {
    const attention_problem *p = &plan->common.problem;
    const int most_heads = max_int(SECTION_SCORES / LEAST_SECTION_KEYS / p->queries.rows, 1);
    ak_plan_head_splits(ak_count_head_splits(p, most_heads, r->device->sms), call, plan);
    TRY(ak_plan_prepare(r->device, true, call, plan));
    plan->schedulers[FIRST_PASS_SCHEDULER].list = ak_reserve(call, sizeof(tile_list));
    launch *l = &plan->passes[0].main;
    *l = (launch){l->kernel, r->device->sms, STORED_THREADS, STORED_SMEM_BYTES, .pdl = true};

    const section s = plan->stored.section = largest_section(p, plan->common.heads_per_split);
    const int64_t slab_bytes = (int64_t)p->queries.rows * SLAB_ROW_BYTES;
    const int64_t matrix_bytes = slab_bytes * slabs_for(s.keys);
    plan->stored.scores = (view){.data = ak_reserve(call, (size_t)(2 * matrix_bytes * s.heads)),
                                 .sample_stride = matrix_bytes,
                                 .head_stride = slab_bytes,
                                 .row_stride = SLAB_ROW_BYTES,
                                 .column_stride = 2,
                                 .dtype = p->q.dtype};
    const int64_t tiles = divide_up(p->queries.rows, STORED_TILE) * s.heads;
    if (s.keys < p->keys.rows)
        plan->stored.grad_q_sums = ak_reserve(call, sizeof(float) * (size_t)tiles * STORED_TILE *
                                                        2 * l->kernel->head_size);
    return AK_OK;
}

static ak_status map_inputs(stored_params *params, int query_rows, int key_rows, int score_rows) {
    const attention_problem *p = &params->common.problem;
    TRY(ak_map_rows(&params->q, &p->q, p->head_size, query_rows));
    TRY(ak_map_rows(&params->grad_out, &params->common.grads.out, p->v_head_size, query_rows));
    TRY(ak_map_rows(&params->k, &p->k, p->head_size, key_rows));
    TRY(ak_map_rows(&params->v, &p->v, p->v_head_size, key_rows));
    return ak_map_rows(&params->scores, &params->scores_view, SLAB_COLUMNS, score_rows);
}

static ak_status launch_tasks(const ak_context *context, launch l, const stored_params *params) {
    l.ctas = min_i64(l.ctas, params->task_ids);
    return ak_launch(context, &l, params);
}

/* Tasks of unequal length go longest first among a few gradients, and at the end among enough that
 * the SMs finish together. Equal ones share the L2 best by one gradient at a time. */
static void order_gradients(stored_params *params, int64_t sms) {
    const unsigned gradients = GRADS * params->section.heads / params->common.heads_per_split;
    const unsigned tasks = 2U * gradient_ranks(params);
    const bool causal = params->common.problem.window_right < NO_WINDOW;
    const int64_t last = causal ? divide_up(2 * sms, tasks) : 1;
    params->task_ids = gradients * tasks;
    params->group = causal ? GRADS : 1;
    params->last_group = (unsigned)max_i64(gradients - last, 0) / params->group * params->group;
}

static ak_status launch_kernel(const ak_context *context, const backward_plan *plan, int index) {
    const attention_problem *p = &plan->common.problem;
    const attention_gradients *grads = &plan->common.grads;
    const launch second = plan->passes[index].main;
    launch first = second;
    first.kernel = kernel_for_dtype(JOB_SM90_STORED_SCORES, p->q.dtype);
    stored_params scores = {.common = params_with_scheduler(plan, FIRST_PASS_SCHEDULER),
                            .scores_view = plan->stored.scores,
                            .grad_q_sums = plan->stored.grad_q_sums,
                            .query_tiles = (int)divide_up(p->queries.rows, STORED_TILE),
                            .slice_columns = second.kernel->head_size};
    stored_params gradients = scores;
    TRY(map_inputs(&scores, STORED_TILE, STORED_BLOCK_KEYS, WARP_ROWS));
    TRY(map_inputs(&gradients, SLAB_COLUMNS, SLAB_COLUMNS, SLAB_COLUMNS));
    TRY(ak_map_rows(&gradients.grads[GRAD_V], &grads->v, p->v_head_size, WARP_ROWS));
    TRY(ak_map_rows(&gradients.grads[GRAD_K], &grads->k, p->head_size, WARP_ROWS));
    TRY(ak_map_rows(&gradients.grads[GRAD_Q], &grads->q, p->head_size, WARP_ROWS));

    const section most = plan->stored.section;
    const int heads = p->samples * p->heads;
    for (section s = most; s.first_head < heads; s.first_head += s.heads) {
        s.heads = min_int(most.heads, heads - s.first_head);
        for (s.first_key = 0; s.first_key < p->keys.rows; s.first_key += s.keys) {
            scores.section = gradients.section = s;
            scores.task_ids = (score_tiles(&scores) + 1) / 2 * s.heads;
            order_gradients(&gradients, second.ctas);
            TRY(launch_tasks(context, first, &scores));
            TRY(launch_tasks(context, second, &gradients));
        }
    }
    return AK_OK;
}

const attention_kernel ak_stored_backward = {
    .family = SM90,
    .features = (SEQUENCE_FEATURES & ~(FEATURE_VARLEN_Q | FEATURE_VARLEN_K)) | EPILOGUE_FEATURES |
                FEATURE_DETERMINISTIC,
    .variant = find_variant,
    .cost = cost,
    .backward = {plan_kernel, launch_kernel},
};
