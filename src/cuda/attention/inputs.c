#include "cuda/attention/inputs.h"

#include "cuda/attention/mask/mask.h"
#include "cuda/attention/score_mods.h"

static void plan_tile_bias(input_plan *plan, attention_problem *p, bool forward, ak_call *call) {
    const int samples = p->bias.sample_stride ? p->samples : 1;
    const int heads = p->bias.head_stride ? p->heads : 1;
    if (!ak_suits_fragments(p, forward)) return;
    const int rows = (int)divide_up(p->queries.rows, WARP_ROWS);
    const int columns = (int)divide_up(p->keys.rows, WARP_ROWS);
    const int runs = (int)divide_up(columns, TILE_BIAS_WARPS);
    const int64_t row_bytes = columns * (int64_t)sizeof(bias_fragment);
    const int64_t head_bytes = rows * row_bytes;
    p->bias_fragments = (view){.data = ak_reserve(call, (size_t)(head_bytes * heads * samples)),
                               .sample_stride = samples > 1 ? heads * head_bytes : 0,
                               .head_stride = heads > 1 ? head_bytes : 0,
                               .row_stride = row_bytes,
                               .column_stride = sizeof(bias_fragment),
                               .dtype = p->bias.dtype};
    plan->tile_params = (tile_bias_params){p->bias,         p->bias_fragments, {0},  heads,
                                           p->queries.rows, p->keys.rows,      rows, runs};
    plan->tile_bias = (launch){.kernel = only_kernel(JOB_TILE_BIAS),
                               .ctas = (int64_t)samples * heads * rows * runs,
                               .threads = 32 * TILE_BIAS_WARPS,
                               .pdl = true};
}

static void plan_trim_keys(input_plan *plan, attention_problem *p, ak_call *call) {
    const bool is_padding_mask =
        p->mask.row_stride == 0 && !p->keys.offsets.data && !p->key_begin.data && !p->key_end.data;
    /* With few keys or queries, what trimming saves is less than its launch. */
    const bool pays = p->keys.rows > 128 && p->queries.rows > 16 && p->samples && p->heads;
    if (!is_padding_mask || !pays) return;
    if (p->deterministic && is_varlen(p)) return; /* the row count is the whole batch's */
    const int samples = p->mask.sample_stride ? p->samples : 1;
    const int64_t range_bytes = sizeof *plan->trim_params.ranges;
    char *ranges = ak_reserve(call, samples * range_bytes);
    plan->trim_params =
        (trim_params){p->mask, p->mask.head_stride ? p->heads : 1, p->keys.rows, (void *)ranges};
    plan->trim_keys = (launch){.kernel = only_kernel(JOB_TRIM_KEYS),
                               .ctas = samples,
                               .threads = TRIM_THREADS,
                               .pdl = true};
    const int64_t stride = p->mask.sample_stride ? range_bytes : 0;
    /* Blocks must start where the fragments of a bias do. */
    if (!has(&p->bias_fragments)) p->key_begin = (integers){ranges, stride, false};
    p->key_end = (integers){ranges + sizeof(int32_t), stride, false};
}

void ak_plan_inputs(input_plan *plan, attention_problem *p, tensor_use out, ak_call *call) {
    ak_repack_problem(&plan->repacked, p, out, call);
    if (has(&p->bias)) plan_tile_bias(plan, p, out == WRITTEN, call);
    if (has(&p->mask)) plan_trim_keys(plan, p, call);
}

ak_status ak_prepare_inputs(const ak_context *context, const input_plan *plan) {
    TRY(ak_copy_repacked(context, &plan->repacked, READ));
    if (has(&plan->mask.pairs)) TRY(ak_launch_prepare_mask(context, &plan->mask));
    TRY(ak_launch(context, &plan->trim_keys, &plan->trim_params));
    return ak_launch(context, &plan->tile_bias, &plan->tile_params);
}
