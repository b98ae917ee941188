/* Plans the gradients that are sums over broadcast axes: the bias's and the sinks'. */
#include <inttypes.h>

#include "cuda/attention/backward/plan.h"
#include "cuda/attention/sm80_shape.h"

static float *plan_sum(planned_sum *sum, int64_t elements, ak_call *call) {
    const size_t count = size_product((size_t)elements, (size_t)sum->params.count);
    float *terms = ak_reserve(call, size_product(count, sizeof *terms));
    sum->params.terms = terms;
    sum->launch = (launch){.kernel = only_kernel(JOB_SUM_TERMS),
                           .ctas = elements,
                           .threads = 32 * clamp_int(sum->params.count / 256, 1, 32)};
    return terms;
}

static void plan_sinks(ak_call *call, backward_plan *plan) {
    const attention_problem *p = &plan->common.problem;
    plan->sink_sum.params = (sum_terms_params){.count = all_rows(p, &p->queries),
                                               .total = plan->common.grads.sinks,
                                               .heads = p->heads,
                                               .rows = 1,
                                               .columns = 1};
    plan->sink_terms = plan_sum(&plan->sink_sum, p->heads, call);
}

/* Along one axis the bias has tiles, or else the scores have blocks to sum over. */
static void divide_axis(int bias_size, int longest, int tile_size, int *tiles, int *blocks) {
    *tiles = (int)divide_up(bias_size, tile_size);
    *blocks = bias_size == 1 ? (int)divide_up(longest, tile_size) : 1;
}

static int entries_by_distance(const backward_params *common) {
    const attention_problem *p = &common->problem;
    if (!p->bias_by_distance) return 0;
    return table_entries(common->grads.bias_rows, common->grads.bias_columns, p->bias_grid);
}

static ak_status plan_bias(const gpu *device, ak_call *call, backward_plan *plan) {
    const attention_problem *p = &plan->common.problem;
    const attention_gradients *grads = &plan->common.grads;
    const kernel *k = slice_variant_for(JOB_SM80_BIAS_GRADIENT, p, true);
    if (!k) return ak_no_kernel();
    const sm80_shape shape = sm80_bias_shape(k->math, k->head_size);
    bias_gradient_params *b = &plan->bias_params;
    const int longest = plan->schedulers[QUERY_SCHEDULER].tile_count ? p->queries.max_length : 0;
    /* A table by distance is one row. Its tiles cover the diagonals where they cross the first tile
     * of queries, which for those below the main one is left of key 0. */
    const int rows = p->bias_by_distance ? 1 : grads->bias_rows;
    b->columns = p->bias_by_distance ? entries_by_distance(&plan->common) : grads->bias_columns;
    b->first_key = -(int)round_up(grads->bias_rows - rows, shape.block_rows);
    const int end_key = grads->bias_columns + (p->bias_by_distance ? shape.tile_rows : 0);
    divide_axis(rows, longest, shape.tile_rows, &b->row_tiles, &b->query_blocks);
    divide_axis(end_key - b->first_key, p->keys.max_length, shape.block_rows, &b->column_tiles,
                &b->key_blocks);
    if (longest == 0) b->query_blocks = 0;

    const int64_t pairs = (int64_t)grads->bias_samples * grads->bias_heads;
    const int64_t tiles = pairs * b->row_tiles * b->column_tiles * diagonal_parts(p->bias_grid);
    const int64_t elements = pairs * rows * b->columns;
    if (tiles == 0) return AK_OK;
    const double terms =
        (double)p->samples * p->heads / (double)pairs * b->query_blocks * b->key_blocks;
    /* A small bias under a large batch would otherwise leave most SMs idle. */
    b->slices = clamp_int(4L * device->sms / tiles, 1, (int)fmin(fmax(terms, 1), INT32_MAX));
    b->element_terms = b->slices * (rows == 1 ? shape.tile_rows : 1) *
                       (grads->bias_columns == 1 ? shape.block_rows : 1);
    if ((b->element_terms > 1 ? elements : tiles) > INT32_MAX)
        return FAIL(AK_UNSUPPORTED, "grad_bias has %" PRId64 " elements, too many to sum",
                    elements);
    plan->bias = (launch){.kernel = k,
                          .ctas = tiles * b->slices,
                          .threads = 32 * shape.warps,
                          .smem_bytes = shape.smem_bytes};
    if (b->element_terms == 1) return AK_OK;
    plan->bias_sum.params = (sum_terms_params){.count = b->element_terms,
                                               .total = grads->bias,
                                               .heads = grads->bias_heads,
                                               .rows = rows,
                                               .columns = b->columns};
    b->terms = plan_sum(&plan->bias_sum, elements, call);
    return AK_OK;
}

void ak_plan_bias_sums(const attention_request *r, ak_call *call, backward_plan *plan) {
    const attention_problem *p = &plan->common.problem;
    const attention_gradients *grads = &plan->common.grads;
    tile_bias_params *tiles = &plan->inputs.tile_params;
    /* A bias that was expanded has more gradients than fragments, and a shared row has fewer. */
    const bool like_fragments = grads->bias_samples == tiles->samples &&
                                grads->bias_heads == tiles->heads &&
                                (p->bias_by_distance || !repeats_fragments(p));
    if (!plan->sums_bias || plan->passes[0].main.kernel->score_mods != ONLY_BIAS ||
        !like_fragments || r->features & FEATURE_DETERMINISTIC)
        return;
    tiles->sums = ak_reserve_fragments(tiles, sizeof(bias_sums), call);
    plan->common.bias_sums = fragments_by_pair(p, tiles->sums);
    plan->sums_bias = false;
    plan->convert_grad_bias = plan->inputs.tile_bias;
    plan->convert_grad_bias.kernel = only_kernel(JOB_CONVERT_GRAD_BIAS);
    plan->convert_grad_bias_params = (convert_grad_bias_params){*tiles, grads->bias, p->out_scale,
                                                                entries_by_distance(&plan->common)};
}

ak_status ak_plan_summed_gradients(const gpu *device, ak_call *call, backward_plan *plan) {
    if (has(&plan->common.grads.sinks)) plan_sinks(call, plan);
    return plan->sums_bias ? plan_bias(device, call, plan) : AK_OK;
}
