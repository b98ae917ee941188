/* The host's part of the tile scheduler: see tile_scheduler.h. */
#pragma once

#include "core/call.h"
#include "cuda/attention/tile_scheduler.h"
#include "cuda/runtime/driver.h"

typedef enum {
    CTA_PER_TILE,      /* the tile id is the block index */
    PERSISTENT,        /* a CTA for each SM: see tile_scheduler.cuh */
    PERSISTENT_DYNAMIC /* the same, but even a CTA's first tile ids come from the counter */
} assignment;

typedef struct {
    int tile_rows;
    int key_heads;          /* if not 0, tiles hold keys, with this many heads of tiles */
    bool both_sides;        /* or tiles hold both queries and keys */
    bool all_alike;         /* tiles stream nothing, so a mask does not order them */
    bool may_skip_list;     /* the kernel can do without, by few_sequences.cuh */
    int64_t streamed_bytes; /* for each row and head that a tile streams */
    int64_t cache_bytes;    /* what a group of heads may stream */
    int sms;
    assignment assignment;
} tiling;

/* Tiles of queries, with a CTA for each. */
tiling ak_tiling_for(const attention_problem *p, const gpu *device, int tile_rows);

static inline int64_t ctas_for(const tile_scheduler *scheduler, const tiling *t) {
    return t->assignment == CTA_PER_TILE ? scheduler->tile_count
                                         : min_i64(scheduler->tile_count, t->sms);
}

/* Reserves the scheduler's list if it needs one. */
ak_status ak_plan_tiles(const attention_problem *p, const tiling *t, ak_call *call,
                        tile_scheduler *scheduler);

/* Gives each of up to MAX_LISTS schedulers a fault record, unless it has one, and runs
 * list_tiles.cu for those that have a list. Only within ak_on_gpu. */
ak_status ak_list_tiles(const ak_context *context, const attention_problem *p, operation source,
                        tile_scheduler *schedulers, int count);
