#include "cuda/attention/forward/tma.h"

#include "cuda/runtime/tensor_map.h"

slot_strides ak_slot_strides(const view *v, const attention_problem *p) {
    const key_map *m = &p->cache;
    const int rows = min_int(run_length(m), p->keys.rows);
    const int64_t page_stride = m->pages > 1 ? v->sample_stride : 0,
                  row_stride = rows > 1 ? v->row_stride : 0;
    const int64_t bits = page_stride | row_stride | 1 << 30, unit = bits & -bits;
    const double extent = fabs((double)page_stride * m->pages) + fabs((double)row_stride * rows);
    if (extent / (double)unit > INT32_MAX) return (slot_strides){0};
    return (slot_strides){(int)unit, (int)(page_stride / unit), (int)(row_stride / unit)};
}

ak_status ak_plan_tma_forward(const attention_request *r, sm90_forward_shape shape, ak_call *call,
                              forward_plan *plan) {
    plan->main.threads = shape.threads;
    plan->main.smem_bytes = shape.smem_bytes;
    plan->main.pdl = true;
    ak_plan_inputs(&plan->inputs, &plan->problem, WRITTEN, call);
    tiling t = ak_tiling_for(&plan->problem, r->device, shape.tile_rows);
    t.assignment = PERSISTENT;
    plan->main.cluster = plan->main.slices = slices_for(widest_head(&plan->problem));
    t.sms = max_int(t.sms / plan->main.slices, 1); /* a cluster counts as one */
    return ak_plan_tiled_forward(r, t, t.sms, call, plan);
}

/* TMA takes two codes of an 8-bit cache for one element. */
static ak_status map_keys(CUtensorMap *map, view keys, int columns, int box_keys) {
    if (!is_8_bit(keys.dtype)) return ak_map_rows(map, &keys, columns, box_keys);
    keys.dtype = AK_F16;
    keys.column_stride = 2;
    return ak_map_rows(map, &keys, columns / 2, box_keys);
}

ak_status ak_launch_tma_forward(const ak_context *context, sm90_forward_shape shape,
                                const forward_plan *plan) {
    const attention_problem *p = &plan->problem;
    sm90_forward_params params = {.problem = *p,
                                  .scheduler = plan->scheduler,
                                  .partials = plan->combine.partials,
                                  .scale_log2 = p->scale * LOG2_E,
                                  .box_keys = sm90_box_keys(p, shape.block_keys)};
    if (params.box_keys) {
        TRY(map_keys(&params.k, p->k, p->head_size, params.box_keys));
        TRY(map_keys(&params.v, p->v, p->v_head_size, params.box_keys));
    } else {
        params.slot_strides[0] = ak_slot_strides(&p->k, p);
        params.slot_strides[1] = ak_slot_strides(&p->v, p);
    }
    TRY(ak_map_rows(&params.q, &p->q, p->head_size, shape.tile_rows));
    TRY(ak_map_rows(&params.out, &p->out, p->v_head_size, WARP_ROWS));
    if (plan->inputs.bias_by_tma) {
        params.bias_at = plan->inputs.bias;
        TRY(ak_map_rows(&params.bias, &params.bias_at.rows, p->keys.rows, WARP_ROWS));
    }
    return ak_launch(context, &plan->main, &params);
}
