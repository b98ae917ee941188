#include "cuda/attention/inputs.h"

#include "cuda/attention/mask/mask.h"
#include "cuda/attention/score_mods.h"

view ak_reserve_fragments(const tile_bias_params *tiles, int64_t bytes_each, ak_call *call) {
    const int64_t row_bytes = divide_up(tiles->keys, WARP_ROWS) * bytes_each;
    const int64_t head_bytes = tiles->rows * row_bytes, sample_bytes = tiles->heads * head_bytes;
    const int64_t bytes = tiles->samples * sample_bytes + SPARE_FRAGMENTS * bytes_each;
    return (view){.data = ak_reserve(call, (size_t)bytes),
                  .sample_stride = tiles->samples > 1 ? sample_bytes : 0,
                  .head_stride = tiles->heads > 1 ? head_bytes : 0,
                  .row_stride = row_bytes,
                  .column_stride = bytes_each,
                  .dtype = tiles->bias.dtype};
}

static bias_rows rows_of_copy(const attention_problem *p, view stored) {
    const int bytes = dtype_bytes(stored.dtype);
    stored.column_stride = (int64_t)WARP_ROWS * bytes;
    view rows = fragments_by_pair(p, stored);
    const int64_t m_tile_stride = rows.row_stride;
    rows.row_stride = stored.row_stride / WARP_ROWS;
    rows.column_stride = bytes;
    return (bias_rows){rows, m_tile_stride};
}

static void plan_tile_bias(input_plan *plan, attention_problem *p, ak_call *call) {
    tile_bias_params *tiles = &plan->tile_params;
    const int shift = WARP_ROWS * fragments_before(p);
    *tiles = (tile_bias_params){.bias = p->bias,
                                .samples = p->bias.sample_stride ? p->samples : 1,
                                .heads = p->bias.head_stride ? p->heads : 1,
                                .queries = p->queries.rows,
                                .keys = p->keys.rows,
                                .distances = {shift + 1 - p->queries.rows, shift + p->keys.rows},
                                .grid = p->bias_grid};
    if (repeats_fragments(p)) {
        tiles->bias.data -= shift * p->bias.column_stride;
        tiles->queries = WARP_ROWS;
        if (p->bias_by_distance) tiles->keys = shift + (int)round_up(p->keys.rows, WARP_ROWS);
    }
    tiles->rows = (int)divide_up(tiles->queries, WARP_ROWS);
    tiles->runs = (int)divide_up(tiles->keys, (int64_t)WARP_ROWS * TILE_BIAS_WARPS);
    tiles->fragments = ak_reserve_fragments(tiles, sizeof(bias_fragment), call);
    tiles->by_rows = plan->bias_by_tma;
    if (tiles->by_rows)
        plan->bias = rows_of_copy(p, tiles->fragments);
    else
        p->bias_fragments = fragments_by_pair(p, tiles->fragments);
    plan->tile_bias =
        (launch){.kernel = only_kernel(JOB_TILE_BIAS),
                 .ctas = (int64_t)tiles->samples * tiles->heads * tiles->rows * tiles->runs,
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
    char *kept = ak_reserve(call, samples * sizeof(kept_keys));
    plan->trim_params =
        (trim_params){p->mask, p->mask.head_stride ? p->heads : 1, p->keys.rows, (void *)kept};
    plan->trim_keys = (launch){.kernel = only_kernel(JOB_TRIM_KEYS),
                               .ctas = samples,
                               .threads = TRIM_THREADS,
                               .pdl = true};
    const int64_t stride = p->mask.sample_stride ? sizeof(kept_keys) : 0;
    /* Blocks must start where a bias's fragments or vectors do. */
    if (!has(&p->bias_fragments) && !plan->bias_by_tma)
        p->key_begin = (integers){kept, stride, false};
    p->key_end = (integers){kept + offsetof(kept_keys, end), stride, false};
    p->mask_holes = (integers){kept + offsetof(kept_keys, holes), stride, false};
}

void ak_plan_inputs(input_plan *plan, attention_problem *p, tensor_use out, ak_call *call) {
    ak_repack_problem(&plan->repacked, p, out, call);
    if (plan->bias_by_tma && ak_is_bias_in_rows(p))
        plan->bias = (bias_rows){p->bias, WARP_ROWS * p->bias.row_stride};
    else if (has(&p->bias) && ak_suits_fragments(p, out == WRITTEN))
        plan_tile_bias(plan, p, call);
    if (has(&p->mask)) plan_trim_keys(plan, p, call);
}

ak_status ak_prepare_inputs(const ak_context *context, const input_plan *plan) {
    TRY(ak_copy_repacked(context, &plan->repacked, READ));
    if (has(&plan->mask.pairs)) TRY(ak_launch_prepare_mask(context, &plan->mask));
    TRY(ak_launch(context, &plan->trim_keys, &plan->trim_params));
    return ak_launch(context, &plan->tile_bias, &plan->tile_params);
}
