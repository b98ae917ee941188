// The first kernel of the stored backward (stored.h). A task makes P and dS for a tile of 128
// queries and 192 keys, and stores them in 16 bits.
#include "cuda/attention/backward/softmax_backward.cuh"
#include "cuda/attention/backward/stored.h"

struct Task {
    sequence seq;
    int head, query, key;
    int slabs;      // of its keys, within the section
    row_run out[2]; // the first of those, in P and dS
};

enum { B_ROWS = STORED_BLOCK_KEYS, B_COLUMNS = SLAB_COLUMNS, STAGES = 4, OUT_SLABS = 4 };
#include "cuda/attention/backward/stored_gemm.cuh"

enum { SCORES = STORED_BLOCK_KEYS / 2, SLAB_SCORES = SLAB_COLUMNS / 2 };

DEVICE void load_product(Progress *at, const CUtensorMap *query_map, row_run queries,
                         const CUtensorMap *key_map, row_run keys, int columns) {
    NO_UNROLL
    for (int slab = 0; slab < slabs_for(columns); slab++)
        load_step(at, [&](Stage &to, uint64_t *full) {
            tma_load(to.a, query_map, queries, 0, slab, full, READ_AGAIN);
            tma_load(to.b, key_map, keys, 0, slab, full, READ_AGAIN);
        });
}

DEVICE void load_task(const Params *params, const SectionHead *h, int index, unsigned tile,
                      Progress *at) {
    const attention_problem *p = &params->common.problem;
    const sequence *s = &h->seq;
    const int first =
        STORED_BLOCK_KEYS * take_digit(&tile, score_tiles(params) / params->query_tiles);
    const range queries = tile_from(STORED_TILE * tile, s->q_length);
    // The gradients read whole tiles of keys, of which these queries see some.
    const range seen = intersection(keys_seen_by_any(s, queries.begin, queries.end), h->keys);
    const range needed = {(seen.begin - h->first_key) & -STORED_TILE,
                          (seen.end - h->first_key + STORED_TILE - 1) & -STORED_TILE};
    if (is_empty(seen) || is_empty(intersection(needed, {first, first + STORED_BLOCK_KEYS})))
        return;
    const int key = h->first_key + first;
    const range keys = {key, max_int(h->keys.end, key)};
    *task_of(at) = {*s,
                    h->head,
                    queries.begin,
                    key,
                    (needed.end - first) / SLAB_COLUMNS,
                    {stored_run(params, index, STORED_P, first / SLAB_COLUMNS, queries),
                     stored_run(params, index, STORED_DS, first / SLAB_COLUMNS, queries)}};
    at->tasks++;
    load_product(at, &params->q, query_run(&p->q, s, h->head, queries), &params->k,
                 key_run(&p->k, s, h->kv_head, keys), p->head_size);
    load_product(at, &params->grad_out, query_run(&params->common.grads.out, s, h->head, queries),
                 &params->v, key_run(&p->v, s, h->kv_head, keys), p->v_head_size);
}

// An id has a tile and the one opposite. A causal mask hides about one of the two, so the producer
// never draws for long in vain.
DEVICE void load_tasks(const Params *params, unsigned id, Progress *at) {
    const unsigned tiles = score_tiles(params), tile = take_digit(&id, (tiles + 1) / 2);
    NO_UNROLL
    for (int i = 0; i < (2 * tile + 1 == tiles ? 1 : 2); i++) {
        const SectionHead h = find_head(params, id);
        load_task(params, &h, id, i ? tiles - 1 - tile : tile, at);
    }
}

DEVICE void make_scores(const Params *params, bool split_rows, Progress *at) {
    const attention_problem *p = &params->common.problem;
    const Task *t = task_of(at);
    const int query = t->query + WARP_ROWS * consumer_warp();
    const RowStats stats = load_row_stats(&params->common, &t->seq, t->head, query);
    const auto add_up = [&](float *sum, int columns) {
        UNROLL
        for (int i = 0; i < SCORES; i++) sum[i] = 0;
        multiply<STORED_BLOCK_KEYS, ALONG_COLUMNS, ALONG_COLUMNS>(at, sum, slabs_for(columns));
    };
    // Summed by slices, a huge score has the bits that split_lse.cu gives it.
    float s[SCORES], dp[SCORES];
    add_up(s, min_int(p->head_size, params->slice_columns));
    if (p->head_size > params->slice_columns) {
        add_up(dp, p->head_size - params->slice_columns);
        UNROLL
        for (int i = 0; i < SCORES; i++) s[i] += dp[i];
    }
    add_up(dp, p->v_head_size);

    BlockIterator block = uniform(blocks_from(&t->seq, t->key, query, WARP_ROWS));
    UNROLL
    for (int slab = 0; slab < slabs_for(STORED_BLOCK_KEYS); slab++, block.key += SLAB_COLUMNS) {
        if (slab >= uniform(t->slabs)) break;
        float *const results[] = {s + slab * SLAB_SCORES, dp + slab * SLAB_SCORES};
        softmax_backward<SLAB_SCORES, false, PRODUCT_GRADIENTS>(
            fragment_coord(p, &t->seq, t->head, query, block.key), params->common.scale_log2, stats,
            results[STORED_P], results[STORED_DS], masks_start(block),
            masks_end(block, SLAB_COLUMNS), split_rows);
        UNROLL
        for (int i = 0; i < 2; i++)
            store_slab(at, results[i], 1, &params->scores,
                       heads_on(t->out[i], &params->scores_view, slab), 0);
    }
}

KERNEL(STORED_THREADS, 1)(const __grid_constant__ Params params) {
    bool split_rows = false;
    run_tasks(
        &params, [&](unsigned id, Progress *at) { load_tasks(&params, id, at); },
        [&](Progress *at) {
            if (at->tasks == 0) split_rows = has_split_rows(&params.common.problem);
            make_scores(&params, split_rows, at);
        });
}
