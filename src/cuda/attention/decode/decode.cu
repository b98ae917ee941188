// Flash-decoding in one launch: RoPE on q and the new keys, their append to the cache, and
// out = softmax(scale * q K^T) V for a few queries. The work is bound by reading the cache.
//
// Tiling. By GQA packing, the queries of all heads in one key head's group are rows of one matrix.
// A CTA takes an m16 tile of those rows, and a stream-K partition of the batch's keys
// (stream_k.cuh). It goes through the partition split by split, a split being keys of one sample.
//
// Roles. All warps hold the same rows, and take the split's tiles of keys round-robin. Each has its
// own K and V buffers, cp.async loads, mma.sync products and online softmax. For each split:
//   1. Prologue (prologue.cuh). Warps start their first tiles' loads. Meanwhile they put q and the
//      new keys and values in shared memory, and two of them fill in the Plan. A CTA barrier
//      follows.
//   2. Mainloop. No warp waits for another. New keys are copied into their tile from shared memory,
//      so nothing waits for the append either. A CTA barrier follows.
//   3. Epilogue (epilogue.cuh). A warp for each row combines the warps' partials, and then those of
//      the sample's other splits: in a cluster the first split's CTA waits for them, and through
//      the workspace the last CTA to arrive takes them. The append comes last.
//
// A small step is a chain of latencies, in which 300 instructions cost a microsecond. Hence the
// Plan, PDL, and the prefetches of prefetch.cuh.
//
// All variants take softcap. Those with SCORE_MODS add the other score mods, subsets of the heads,
// and caches that are not in aligned vectors. DETERMINISTIC ones differ only in their splits.
#include "cuda/attention/decode/epilogue.cuh"
#include "cuda/attention/decode/head_subset.cuh"
#include "cuda/attention/decode/prefetch.cuh"
#include "cuda/lib/sm80_mma.cuh"

// A dependent kernel that starts early lands unevenly on the SMs, which only a short step repays.
enum { PDL_MAX_ROUNDS = 8 };

// finish_scores under GQA packing, where a thread's two rows may differ in head. The keys that each
// row sees come from the Plan.
DEVICE void finish_packed_scores(const Params *params, Work w, int first_key, float *s) {
    const attention_problem *p = &params->problem.attention;
    const int key = first_key + lane_id() % 4 * 2, row = lane_id() / 4;
    const range seen[] = {smem.plan.rows[row].seen, smem.plan.rows[row + 8].seen};
    scale_scores<SCORES>(p, s);
    if (SCORE_MODS && biases_rows(p)) {
        UNROLL
        for (int r = 0; r < 2; r++)
            if (8 * r < w.rows)
                bias_row_scores<SCORES>(p, &smem.plan.seq, query_at(params, w, row + 8 * r),
                                        seen[r], key, s + 2 * r);
    }
    UNROLL
    for (int i = 0; i < SCORES; i++) {
        const range visible = {seen[row_of(i)].begin - key, seen[row_of(i)].end - key};
        if (column_of(i) < visible.begin || column_of(i) >= visible.end) s[i] = -INFINITY;
    }
}

// Whether the CTA's split before its `nth` was of the same sample, whose tokens it then still has.
DEVICE bool continues_sample(const KvSplit &split, unsigned nth) {
    return DETERMINISTIC && nth > 0 && split.index > 0;
}

// The prologue and mainloop of the CTA's `nth` split. Leaves each warp's partials in shared memory,
// and returns whether a page was out of range.
DEVICE bool attend_to_split(const Params *params, Work w, unsigned nth) {
    enum { ROUND_KEYS = WARPS * TILE_KEYS };
    const KvSplit &split = smem.splits[nth % 2];
    const int warp = warp_id(), end = w.chosen ? split.keys.end : 0, sample = split.sample;
    const int first_new = params->fused_keys ? split.at.cached : end;
    Row(*tiles)[TILE_KEYS] = smem.warps[warp].tiles;
    bool bad_page = false;
    // A lane's key of the tile at `first`. New keys and left padding are not read from the cache.
    const auto locate = [&](int first) {
        const int key = first + lane_id() % TILE_KEYS;
        key_place at = {-1, 0};
        if (key < end) at = place_key(&params->problem.attention.cache, sample, key);
        bad_page |= key < end && at.page < 0;
        if (key >= first_new || key < split.at.padding) at.page = -1;
        return at;
    };
    const auto await = [&](int side, int key) {
        await_older_tile();
        if (is_chunked_k(cache_of(params, side))) transpose_chunked_tile(tiles[side]);
        if (first_new - key < TILE_KEYS)
            insert_rows(tiles[side], first_new - key, smem.new_kv[side],
                        {split.at.padding - first_new, params->fused_keys});
    };

    int key = split.keys.begin + warp * TILE_KEYS;
    // The first tokens' loads go ahead of the tiles', or they would queue behind all of them.
    const int tokens = continues_sample(split, nth) ? 0 : token_rows(params, w);
    const TokenRow first = token_row(params, w, warp);
    LoadingToken loading = {};
    if (warp < tokens) loading = start_token(params, first, split);
    if (key < end) {
        const key_place at = locate(key);
        load_tile(tiles[K], cache_of(params, K), w.kv_head, at);
        load_tile(tiles[V], cache_of(params, V), w.kv_head, at);
    }
    if (warp == WARPS - 1) plan_rows(params, w, split);
    if (warp == WARPS - 2) plan_epilogue(params, w, split, nth == 0, &smem.splits[~nth % 2]);
    if (warp < tokens) finish_token(params, first, warp, loading);
    NO_UNROLL
    for (int row = warp + WARPS; row < tokens; row += WARPS) {
        const TokenRow t = token_row(params, w, row);
        finish_token(params, t, row, start_token(params, t, split));
    }
    __syncthreads();

    // The mainloop. Each buffer is refilled as soon as its product is done.
    float o[1][HEAD_SIZE / 2] = {}, s[1][SCORES];
    Softmax softmax = {{LOWEST_MAX, LOWEST_MAX}, {0, 0}};
    NO_UNROLL
    for (; key < end; key += ROUND_KEYS) {
        const bool more = key + ROUND_KEYS < end;
        key_place next = {};
        if (more) next = locate(key + ROUND_KEYS);
        await(K, key);
        multiply_rows(s, smem.q, tiles[K]);
        if (more)
            load_tile(tiles[K], cache_of(params, K), w.kv_head, next);
        else
            cp_async_commit(); // an empty group, so that the V tile is the older one
        finish_packed_scores(params, w, key, s[0]);
        online_softmax<SCORES>(&softmax, LOG2_E, s[0], o[0]);
        await(V, key);
        add_weighted_rows(o, s, tiles[V]);
        if (more) load_tile(tiles[V], cache_of(params, V), w.kv_head, next);
    }
    store_warp_partials(softmax.row_max, softmax.sum, o[0], w.rows, smem.warps[warp].o, smem.stats,
                        warp);
    return __syncthreads_or(bad_page);
}

// From its fastest digit, blockIdx.x is the partition within a cluster, the key head, the row tile,
// and the cluster's group of partitions.
DEVICE Work find_work(const Params *params) {
    const int cluster = quotient(blockIdx.x, params->cluster),
              tile = quotient(cluster, params->kv_heads);
    const int outer = quotient(tile, params->row_tiles);
    const int first_row = modulo(tile, params->row_tiles) * WARP_ROWS;
    const int all_rows = params->problem.attention.queries.rows * params->group.value;
    return {.kv_head = modulo(cluster, params->kv_heads),
            .first_row = first_row,
            .rows = min_int(WARP_ROWS, all_rows - first_row),
            .partition = outer * params->cluster.value + modulo(blockIdx.x, params->cluster),
            .in_partition = cluster - outer * ctas_per_partition(params)};
}

KERNEL(THREADS, 2)(const __grid_constant__ Params params) {
    const decode_problem *d = &params.problem;
    const bool clustered = !DETERMINISTIC && params.cluster.value > 1;
    Work w = find_work(&params);
    if (clustered) open_inboxes(smem.delivered);
    prefetch_first_split(&params, w);
    if (clustered) await_open_inboxes();
    pdl_wait();
    w.subset_valid = !SCORE_MODS || chosen_are_valid(d);
    w.chosen = !SCORE_MODS || runs_any(d, w.kv_head * params.group.value, params.group.value);
    if (!find_partition(&params, w.partition, smem.warp_iters, &smem.partition, &smem.splits[0]))
        return;

    bool bad_page = false; // in any of the CTA's splits of this sample
    for (unsigned nth = 0;; nth++) {
        const KvSplit &split = smem.splits[nth % 2];
        bad_page = attend_to_split(&params, w, nth) || (bad_page && continues_sample(split, nth));
        if (smem.partition.end - smem.partition.begin <= PDL_MAX_ROUNDS * WARPS)
            pdl_launch_dependents();
        if (bad_page && !smem.plan.seq.invalid)
            record_fault(&params.faults, BAD_PAGE, split.sample);
        const bool last = split.end >= smem.partition.end;
        epilogue(&params, w, bad_page);
        if (last) break;
        __syncthreads();
    }
}
