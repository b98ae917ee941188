/* The order in which the few-query kernel reads a span of K or V.
 *
 * A core reads fastest from a few sequential streams at once, since its hardware prefetcher then
 * runs ahead on each. On Zen 3, four streams give 1.6 times the rate of one. So a span is cut into
 * quarters, and a product reads a bundle at a time: one whole row from each. Meanwhile it
 * prefetches a later bundle, which is near enough to stay in the L1 cache. */
#pragma once

#include "attnkit.h"
#include "core/portable.h"

#define STREAMS 4

/* How far ahead each stream is prefetched. Wide vectors use the bytes up sooner. */
#define LEAD_BYTES (LANES == 16 ? 3072 : 1024)
#define MOST_LEAD 32 /* bundles */

typedef struct {
    const char *rows[STREAMS];
    float *tile; /* the first stream's key, at the first row of this KV head */
    float *x;    /* that row's query or sums */
} bundle;

typedef struct {
    bundle *bundles; /* with room for the first MOST_LEAD of the list that is read next */
    int count;
    int64_t apart; /* floats of the tile, from one stream's key to the next's */
    bool chunked;  /* the rows are pieces of chunked K: see chunked_k.h */
} bundle_list;

/* What a stream reads where it is shorter than the first. */
static const char zero_row[sizeof(float) * AK_MAX_HEAD_SIZE];

INLINE int lead_for(int row_bytes) {
    return min_int((LEAD_BYTES + row_bytes - 1) / row_bytes, MOST_LEAD);
}

INLINE void link_lists(const bundle_list *list, const bundle_list *next, int lead) {
    for (int i = 0; i < lead; i++)
        list->bundles[list->count + i] = i < next->count ? next->bundles[i] : list->bundles[0];
}
