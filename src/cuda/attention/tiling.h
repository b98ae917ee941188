/* The host's part of a schedule: see kernels/schedule.h. */
#pragma once

#include "core/call.h"
#include "cuda/attention/tile_scheduler.h"
#include "cuda/runtime/driver.h"

typedef enum {
    BY_BLOCK_INDEX, /* a CTA for each tile */
    PERSISTENT,     /* a CTA for each SM: see sm90/tickets.cuh */
    DRAWN_ONLY      /* the same, but every ticket comes from the counter */
} assignment;

typedef struct {
    int tile_rows;
    int key_heads;   /* if not 0, tiles hold keys, and this many heads share out the query heads */
    bool both_sides; /* or tiles hold both queries and keys */
    int64_t streamed_bytes; /* for each row and head that a tile streams */
    int64_t cache_bytes;    /* what a group of heads may stream */
    int sms;
    assignment assignment;
} tiling;

/* Tiles of queries, with a CTA for each. */
tiling ak_tiling_for(const attention_problem *p, const gpu *device, int tile_rows);

static inline int64_t ctas_for(const tile_scheduler *scheduler, const tiling *t) {
    return t->assignment == BY_BLOCK_INDEX ? scheduler->tile_count
                                           : min_i64(scheduler->tile_count, t->sms);
}

/* Reserves the schedule's list if it needs one. */
ak_status ak_plan_tiles(const attention_problem *p, const tiling *t, ak_call *call,
                        tile_scheduler *scheduler);

/* Readies up to MAX_LISTS schedules for their kernels. Only within ak_on_gpu. */
ak_status ak_list_tiles(const ak_context *context, const attention_problem *p, operation source,
                        tile_scheduler *schedulers, int count);
