// The end of a decode split: its warps' partials are combined, then those of the sample's splits.
// Whoever has a row's total stores it, and one warp appends the new keys.
#pragma once

#include "cuda/attention/decode/prologue.cuh"
#include "cuda/lib/softmax.cuh"

// An element of a warp's partials. Columns are swizzled, or the rows would share banks.
DEVICE float *warp_o(int warp, int row, int column) {
    return &smem.warps[warp].o[row][column ^ row % 4 * 8];
}

// Moves a warp's accumulator fragments to shared memory, over its K and V tiles.
DEVICE void store_warp_partials(Work w, const Softmax *softmax, const float *o) {
    const int warp = warp_id(), pair = lane_id() % 4;
    const float sums[] = {reduce_row_sum(softmax->sum[0]), reduce_row_sum(softmax->sum[1])};
    __syncwarp();
    UNROLL
    for (int r = 0; r < 2; r++) {
        const int row = lane_id() / 4 + 8 * r;
        if (row >= w.rows) break;
        smem.stats[row][warp] = {softmax->row_max[r], sums[r]};
        UNROLL
        for (int step = 0; step < STEPS; step++) {
            const float *x = o + 8 * step + 2 * r;
            *(float2 *)warp_o(warp, row, 16 * step + 2 * pair) = {x[0], x[1]};
            *(float2 *)warp_o(warp, row, 16 * step + 2 * pair + 8) = {x[4], x[5]};
        }
    }
}

// Sends a row's partial to the CTA of the sample's first split. There it returns true, with the
// total of all splits in `partial`. That split ends its partition, so the wait delays no other
// work.
DEVICE bool combine_in_cluster(const Params *params, int row, Partial *partial, bool *invalid) {
    const int split = smem.plan.split, num_splits = smem.plan.num_splits;
    float *inbox =
        (float *)(dynamic_smem + SHAPE.smem_bytes) + row * params->cluster.value * PARTIAL_FLOATS;
    send_partial(*partial, *invalid, inbox + split * PARTIAL_FLOATS, &smem.delivered[row],
                 smem.plan.combiner);
    if (split > 0) return false;
    await_partials(&smem.delivered[row], num_splits);
    *invalid = __any_sync(ALL_LANES, lane_id() < num_splits &&
                                         inbox[lane_id() * PARTIAL_FLOATS + HEAD_SIZE + 2]);
    *partial = empty_partial();
    add_partials<MAX_CLUSTER_CTAS, PARTIAL_FLOATS, PARTIAL_FLOATS>(
        partial, inbox + lane_id() * LANE_COLUMNS, inbox + HEAD_SIZE, num_splits);
    return true;
}

// Leaves a row's partial in the workspace. For the last to arrive it returns true, with the total
// in `partial`. Splits are added by index, so the order of arrival changes no bit.
DEVICE bool combine_in_workspace(const Params *params, int row, Partial *partial, bool *invalid) {
    enum { BATCH = min_int(16, 64 / LANE_COLUMNS) };
    const Plan *plan = &smem.plan;
    float *partials = plan->partials + row * row_floats(params);
    float *own = partials + plan->split * PARTIAL_FLOATS;
    int left = plan->num_splits;
    ((Columns *)own)[lane_id()] = partial->o;
    // The statistics fill a whole sector, or reading them would first fetch the rest from DRAM.
    if (lane_id() < 4) ((float2 *)(own + HEAD_SIZE))[lane_id()] = {partial->row_max, partial->sum};
    const int arrivals = DETERMINISTIC ? plan->arrivals : 1;
    if (DETERMINISTIC && arrivals == left)
        __syncwarp(); // the warp has written all the partials itself
    else if (!arrivals || !arrives_last(plan->counters + row, arrivals, left, invalid))
        return false;
    *partial = empty_partial();
    NO_UNROLL
    for (; left > 0; left -= BATCH, partials += BATCH * PARTIAL_FLOATS)
        add_partials<BATCH, PARTIAL_FLOATS, PARTIAL_FLOATS>(
            partial, partials + lane_id() * LANE_COLUMNS, partials + HEAD_SIZE, left);
    return true;
}

// An invalid row is NaN. Otherwise a head that was not chosen gets 0 and an lse of -inf.
DEVICE void store_result(const attention_problem *p, RowPlan row, const Partial &total,
                         bool invalid) {
    const bool counts = !SCORE_MODS || row.chosen || invalid;
    const row_result result = finish_row(total.row_max, total.sum, invalid ? NAN : row.sink);
    const float norm = result.norm * p->out_scale;
    char *out = row.out + lane_id() * LANE_COLUMNS * p->out.column_stride;
    UNROLL
    for (int c = 0; c < LANE_COLUMNS; c++, out += p->out.column_stride)
        if (lane_id() * LANE_COLUMNS + c < p->v_head_size)
            store_float(out, O_DTYPE, counts ? total.o.x[c] * norm : 0);
    if (row.lse && lane_id() == 0) *row.lse = counts ? result.lse : -INFINITY;
}

// An invalid sample's cache must stay as it is, and any split may be the one that finds a bad page.
// So a paged sample with several splits is appended to late, by the warp that has its first row's
// total. Otherwise the first split's last warp, the likeliest to be idle, appends without waiting.
DEVICE void epilogue(const Params *params, Work w, bool bad_page) {
    const bool is_split = smem.plan.num_splits > 1;
    const bool split_invalid = bad_page || smem.plan.seq.invalid;
    const bool appends_late = is_split && params->problem.attention.cache.table.data;
    const int warp = warp_id();
    bool appends = !appends_late && !split_invalid && smem.plan.split == 0 && warp == WARPS - 1;
    NO_UNROLL
    for (int row = warp; row < w.rows; row += WARPS) {
        Partial partial = empty_partial();
        add_partials<WARPS, sizeof smem.warps[0] / sizeof(float), 2>(
            &partial, warp_o(0, row, lane_id() * LANE_COLUMNS), &smem.stats[row][0].x, WARPS);
        bool invalid = split_invalid;
        if (is_split && !(!DETERMINISTIC && smem.plan.combiner >= 0
                              ? combine_in_cluster(params, row, &partial, &invalid)
                              : combine_in_workspace(params, row, &partial, &invalid)))
            continue;
        store_result(&params->problem.attention, smem.plan.rows[row], partial, invalid);
        appends |= appends_late && row == 0 && !invalid;
    }
    if (!appends || w.first_row > 0 || !w.chosen) return;
    UNROLL
    for (int side = K; side <= V; side++)
        append_rows(cache_of(params, side), smem.plan.slots[side], smem.new_kv[side],
                    params->fused_keys);
}
