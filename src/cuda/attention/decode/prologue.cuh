// What a decode CTA does while a split's first tiles load: it brings in the new tokens, and fills
// in the Plan.
#pragma once

#include "cuda/attention/decode/shared.cuh"
#include "cuda/attention/decode/tokens.cuh"

// ---- Tokens ----

// The CTA's token rows are its queries, then each new key and its value. A warp loads one at a
// time.
struct TokenRow {
    const view *from;
    QueryHead at; // for a new key or value, its number and key head
    bool is_query, is_value;
};

DEVICE int token_rows(const Params *params, Work w) { return w.rows + 2 * params->fused_keys; }

DEVICE TokenRow token_row(const Params *params, Work w, int row) {
    const decode_problem *d = &params->problem;
    const bool is_query = row < w.rows, is_value = !is_query && (row - w.rows) % 2 == V;
    return {is_query   ? &d->attention.q
            : is_value ? &d->new_v
                       : &d->new_k,
            is_query ? query_at(params, w, row) : QueryHead{(row - w.rows) >> 1, w.kv_head},
            is_query, is_value};
}

struct LoadingToken {
    Token x;
    CosSin angles;
};

// Issues the loads, and does not wait for them.
DEVICE LoadingToken start_token(const Params *params, TokenRow t, const KvSplit &split) {
    const attention_problem *p = &params->problem.attention;
    const rotary *r = &params->problem.rotation;
    return {load_token(r, view_at(t.from, split.sample, t.at.head, t.at.query, 0),
                       t.from->column_stride, t.is_value ? p->v_head_size : p->head_size),
            load_cos_sin(r, split.sample, split.at.rotary_start,
                         t.is_query ? token_of_query(r, t.at.query) : t.at.query)};
}

// Applies RoPE to a query or key, and stores the token in shared memory.
DEVICE void finish_token(const Params *params, TokenRow t, int row, LoadingToken loading) {
    const rotary *r = &params->problem.rotation;
    Row *to = t.is_query ? smem.q : smem.new_kv[t.is_value];
    if (!t.is_value) apply_rope(r, loading.angles, &loading.x);
    store_token(r, loading.x, [&](int column) {
        return row_byte(to, t.is_query ? row : t.at.query, column * ELEMENT_BYTES, 0);
    });
}

// ---- The plan ----

// One warp checks the sample and plans the rows, with a lane for each.
DEVICE void plan_rows(const Params *params, Work w, const KvSplit &split) {
    const decode_problem *d = &params->problem;
    const attention_problem *p = &d->attention;
    const QueryHead q = query_at(params, w, lane_id());
    sequence s;
    const fault found = check_step(d, split.sample, dense_tokens(d, split.sample), split.at, &s);
    s.invalid |= !w.subset_valid;
    if (s.invalid) record_fault(&params->faults, w.subset_valid ? found : BAD_HEAD, split.sample);
    if (lane_id() == 0) smem.plan.seq = s;
    if (lane_id() < WARP_ROWS)
        smem.plan.rows[lane_id()] = {
            keys_seen_by(&s, q.query),
            result_of(p, split.sample, q.head, q.query, sink_score(p, &s, q.head)),
            !SCORE_MODS || runs_any(d, q.head, 1)};
}

// The floats of one row's partials in the workspace.
DEVICE unsigned row_floats(const Params *params) { return params->row_partials * PARTIAL_FLOATS; }

// Which of its sample's splits a CTA has, and where their partials are combined.
struct CombineSite {
    int first_partition; // of the sample
    int split, num_splits;
    int first_partial;  // in a row of the workspace
    bool needs_counter; // the splits are in several clusters, or if DETERMINISTIC several CTAs
};

// A row of the workspace has two partials for each partition, which may end one sample and start
// another. A sample's partials lie together, from twice its first partition on.
DEVICE CombineSite combine_site(const Params *params, Work w, const Partition &partition,
                                const KvSplit &split) {
    const int first = partition_with(partition.stream, split.begin);
    const int num_splits = partition_with(partition.stream, split.end - 1) - first + 1;
    return {first, w.partition - first, num_splits, 2 * first,
            modulo(first, params->cluster) + num_splits > params->cluster.value};
}

// With fixed splits, a row of the workspace has an area for each sample's partials, or two for each
// partition if that is fewer. The samples that lie wholly within a partition reuse its first area,
// one after another. Its second is for the sample that goes on into later partitions, whose CTAs
// may write at any time.
DEVICE CombineSite fixed_combine_site(const Params *params, const Partition &partition,
                                      const KvSplit &split, FixedSplits fixed) {
    const unsigned last_begin = split.begin + (fixed.count - 1) * fixed.iters;
    const int first = partition_with(partition.stream, split.begin);
    const bool needs_counter = split.begin < partition.begin || last_begin >= partition.end;
    const bool by_sample = params->problem.attention.samples <= 2 * params->partitions;
    const int area = by_sample ? split.sample : 2 * first + needs_counter;
    return {first, (int)split.index, (int)fixed.count, area * params->max_splits, needs_counter};
}

// What a fixed split adds to the counter. A CTA counts all its splits of a sample with the last of
// them, so the others add 0.
DEVICE int count_arrivals(const Partition &partition, const KvSplit &split, FixedSplits fixed) {
    if (split.end < partition.end && split.index + 1 < fixed.count) return 0;
    return split.index + 1 - splits_before(fixed, max(partition.begin, split.begin) - split.begin);
}

// One warp finds where the new keys and the split's partials go, and the CTA's next split.
DEVICE void plan_epilogue(const Params *params, Work w, const KvSplit &split, bool first,
                          KvSplit *next) {
    const Partition partition = smem.partition;
    const bool last = split.end >= partition.end;
    if (lane_id() < params->fused_keys) {
        const attention_problem *p = &params->problem.attention;
        const key_place at = place_key(&p->cache, split.sample, split.at.cached + lane_id());
        smem.plan.slots[K][lane_id()] = view_at(&p->k, at.page, w.kv_head, at.row, 0);
        smem.plan.slots[V][lane_id()] = view_at(&p->v, at.page, w.kv_head, at.row, 0);
    }
    const FixedSplits fixed = DETERMINISTIC ? fixed_splits_of(params, split.at) : FixedSplits{};
    const CombineSite site = DETERMINISTIC ? fixed_combine_site(params, partition, split, fixed)
                                           : combine_site(params, w, partition, split);
    const size_t rows_before = (size_t)w.in_partition * params->tile_rows;
    const auto counters_of = [&](int index) {
        return params->counters + rows_before * params->partitions + index * params->tile_rows;
    };
    // The CTA's own counters serve a sample that starts in its partition and ends in a later one.
    // Only its last split shows whether there is such a sample, but others must not wait that long.
    // So the first split opens the counters, and the last closes them if they are not needed.
    const bool needed = site.first_partition == w.partition && site.needs_counter;
    if (params->counters && lane_id() < w.rows && (first || (last && !needed)))
        set_counter(counters_of(w.partition) + lane_id(), !last || needed);
    if (lane_id() != 0) return;
    smem.plan.split = site.split;
    smem.plan.num_splits = site.num_splits;
    smem.plan.partials =
        params->partials + rows_before * row_floats(params) + site.first_partial * PARTIAL_FLOATS;
    smem.plan.counters = counters_of(site.first_partition);
    if (DETERMINISTIC) {
        smem.plan.arrivals = count_arrivals(partition, split, fixed);
        find_fixed_split(params, {split.end, partition.end}, split.sample, split.at, split.begin,
                         next);
        return;
    }
    smem.plan.combiner = site.needs_counter ? -1 : modulo(site.first_partition, params->cluster);
    if (!last)
        *next = split_of(params, partition, split.sample + 1,
                         place_sample(params, split.sample + 1), split.end);
}
