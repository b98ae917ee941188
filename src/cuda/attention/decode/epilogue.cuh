// The end of a decode split: its warps' partials are combined, then those of the sample's splits.
// Whoever has a row's total stores it, and one warp appends the new keys.
#pragma once

#include "cuda/attention/decode/prologue.cuh"
#include "cuda/lib/softmax.cuh"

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
    const Plan *plan = &smem.plan;
    float *partials = plan->partials + row * row_floats(params);
    const int count = plan->num_splits;
    store_partial(partials + plan->split * PARTIAL_FLOATS, *partial);
    const int arrivals = DETERMINISTIC ? plan->arrivals : 1;
    if (DETERMINISTIC && arrivals == count)
        __syncwarp(); // the warp has written all the partials itself
    else if (!arrivals || !arrives_last(plan->counters + row, arrivals, count, invalid))
        return false;
    *partial = empty_partial();
    add_stored_partials(partial, partials, count);
    return true;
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
            &partial, swizzled(smem.warps[0].o, row, lane_id() * LANE_COLUMNS),
            &smem.stats[row][0].x, WARPS);
        bool invalid = split_invalid;
        if (is_split && !(!DETERMINISTIC && smem.plan.combiner >= 0
                              ? combine_in_cluster(params, row, &partial, &invalid)
                              : combine_in_workspace(params, row, &partial, &invalid)))
            continue;
        RowResult result = smem.plan.rows[row].result;
        if (SCORE_MODS && !smem.plan.rows[row].chosen) {
            partial = empty_partial();
            result.sink = -INFINITY;
        }
        if (invalid) result.sink = NAN;
        store_result(&params->problem.attention, result, partial, O_DTYPE);
        appends |= appends_late && row == 0 && !invalid;
    }
    if (!appends || w.first_row > 0 || !w.chosen) return;
    UNROLL
    for (int side = K; side <= V; side++)
        append_rows(cache_of(params, side), smem.plan.slots[side], smem.new_kv[side],
                    params->fused_keys);
}
