#include "cuda/attention/tiling.h"

#include <inttypes.h>

#include "cuda/runtime/faults.h"

/* Two schedulers may share a grid. */
#define MAX_TILES (INT32_MAX / 2)

tiling ak_tiling_for(const attention_problem *p, const gpu *device, int tile_rows) {
    return (tiling){
        .tile_rows = tile_rows,
        .streamed_bytes = (int64_t)(p->head_size + p->v_head_size) * dtype_bytes(p->q.dtype),
        .cache_bytes = device->l2_bytes / 6, /* more starts to miss, and less balances worse */
        .sms = device->sms,
    };
}

static void group_pairs(const attention_problem *p, const tiling *t, int64_t ranks,
                        tile_scheduler *scheduler) {
    const int64_t pairs = (int64_t)p->samples * scheduler->heads;
    const int streamed = max_int(scheduler->over_keys ? p->queries.rows : p->keys.rows, 1);
    /* If all tiles are equally long, there is nothing to sort, and one head at a time caches best.
     */
    const bool uneven =
        p->window_left < NO_WINDOW || p->window_right < NO_WINDOW || has_prepared_mask(p);
    const int64_t fitting = uneven ? max_int(scheduler->cached_rows / streamed, 1) : 1;
    const int64_t group = min_i64(fitting * scheduler->heads_sharing, pairs);
    /* The SMs end together only if the last group has two tiles for each. */
    const int64_t last_pairs = uneven ? divide_up(2 * (int64_t)t->sms, ranks) : 1;
    scheduler->samples_first =
        p->bias.row_stride && p->bias.head_stride && !p->bias.sample_stride && p->group == 1;
    scheduler->by_live_cells = has_prepared_mask(p) && !t->all_alike &&
                               STRIPE % t->tile_rows == 0 && ranks * t->tile_rows % STRIPE == 0;
    if (scheduler->by_live_cells && scheduler->over_keys && ranks >= 16) {
        scheduler->early_pairs = (unsigned)min_i64(pairs, t->sms / 4);
        scheduler->tile_count += scheduler->early_pairs;
    }
    scheduler->ranks = (int)ranks;
    scheduler->group = (unsigned)group;
    scheduler->last_group = (unsigned)(max_i64(pairs - last_pairs, 0) / group * group);
}

/* Of one head. If the side is varlen, each sequence that has rows may end in a partial tile. */
static int64_t most_tiles(const attention_problem *p, const side *s, int tile_rows) {
    const int64_t whole = divide_up(s->rows, tile_rows);
    if (!s->offsets.data) return whole * p->samples;
    const int too_long = min_int(p->samples, s->rows / (s->limit + 1));
    return min_i64(whole + p->samples + 2 + too_long, s->rows);
}

static bool sides_are_alike(const attention_problem *p) {
    const side *q = &p->queries, *k = &p->keys;
    return q->offsets.data == k->offsets.data && q->offsets.stride == k->offsets.stride &&
           q->offsets.wide == k->offsets.wide && q->rows == k->rows &&
           q->max_length == k->max_length;
}

static int64_t most_tiles_of_both(const attention_problem *p, int tile_rows) {
    const int64_t queries = most_tiles(p, &p->queries, tile_rows);
    const int64_t keys = most_tiles(p, &p->keys, tile_rows);
    return is_varlen(p) && !sides_are_alike(p) ? queries + keys : max_i64(queries, keys);
}

/* Sequence by sequence, the last one's long tiles start late, which shows if an SM gets only a few.
 * But with all sequences in flight, the L2 must hold them or see each read by several SMs. */
static bool should_interleave(const attention_problem *p, const tiling *t,
                              const tile_scheduler *scheduler, int64_t slots) {
    const bool causal = p->window_right < NO_WINDOW && p->window_left == NO_WINDOW;
    const bool few_long = slots <= LIST_THREADS && slots > 3L * p->samples + 2 &&
                          scheduler->tile_count > (unsigned)t->sms &&
                          scheduler->tile_count <= 16U * t->sms;
    const int64_t streams = scheduler->heads / scheduler->heads_sharing;
    const bool cached =
        streams * p->keys.rows <= 5L * scheduler->cached_rows || 4 * streams * p->samples <= t->sms;
    return t->assignment != CTA_PER_TILE && causal && scheduler->sides_alike && few_long && cached;
}

ak_status ak_plan_tiles(const attention_problem *p, const tiling *t, ak_call *call,
                        tile_scheduler *scheduler) {
    const bool over_keys = t->key_heads > 0;
    const side *tiled = over_keys ? &p->keys : &p->queries;
    const int streamed_heads = over_keys ? p->heads / t->key_heads : 1;
    *scheduler = (tile_scheduler){
        .tile_rows = t->tile_rows,
        .over_keys = over_keys,
        .both_sides = t->both_sides,
        .sides_alike = sides_are_alike(p),
        .mixed_samples = p->samples - p->samples / 4,
        .heads = over_keys ? t->key_heads : p->heads,
        .heads_sharing = over_keys ? 1 : p->group,
        .cached_rows = (int)(t->cache_bytes / (t->streamed_bytes * streamed_heads)),
    };
    const int64_t slots =
        t->both_sides ? most_tiles_of_both(p, t->tile_rows) : most_tiles(p, tiled, t->tile_rows);
    if (slots == 0 || scheduler->heads == 0) return AK_OK;
    if (slots > MAX_TILES / scheduler->heads)
        return FAIL(AK_UNSUPPORTED, "%d heads of %" PRId64 " tiles each exceed the limit of 2^30",
                    scheduler->heads, slots);
    scheduler->tile_count = (unsigned)(slots * scheduler->heads);

    if (is_varlen(p)) {
        /* Tiles that all start at once need no order. */
        if (t->may_skip_list && sequence_count(p) <= 32 && scheduler->tile_count <= 2U * t->sms)
            return AK_OK;
        scheduler->interleaved = should_interleave(p, t, scheduler, slots);
        scheduler->list = ak_reserve(call, sizeof(tile_list) + (size_t)slots * sizeof(tile_slot));
        return AK_OK;
    }
    group_pairs(p, t, slots / p->samples, scheduler);
    if (t->assignment == PERSISTENT_DYNAMIC ||
        (t->assignment == PERSISTENT && scheduler->tile_count > 2U * t->sms))
        scheduler->list = ak_reserve(call, sizeof(tile_list));
    return AK_OK;
}

ak_status ak_list_tiles(const ak_context *context, const attention_problem *p, operation source,
                        tile_scheduler *schedulers, int count) {
    list_params params;
    int lists = 0;
    for (int i = 0; i < count; i++) {
        if (!schedulers[i].faults.word)
            TRY(ak_open_fault_record(context, source, &schedulers[i].faults));
        if (schedulers[i].list) params.schedulers[lists++] = schedulers[i];
    }
    if (lists == 0) return AK_OK;
    params.problem = *p;
    const launch l = {.kernel = only_kernel(JOB_LIST_TILES),
                      .ctas = lists,
                      .threads = is_varlen(p) ? LIST_THREADS : 32,
                      .pdl = true};
    return ak_launch(context, &l, &params);
}
