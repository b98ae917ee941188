/* The tile scheduler: which tiles a kernel has, and in what order. A tile is some rows of one head
 * of one sequence, and its id is its place in the order.
 *
 * Heads go in groups whose streamed rows fit in the L2 cache. Within a group the tiles go by rank,
 * longest first (LPT), so that the SMs end together. A prepared mask says which those are. Varlen
 * sequences, unless few, are first sorted by length on the device, by list_tiles.cu. */
#pragma once

#include "core/sequence.h"
#include "cuda/fault_record.h"

typedef struct __attribute__((aligned(16))) {
    unsigned drawn;       /* tile ids taken so far, for persistent kernels */
    unsigned count;       /* of tile ids */
    int valid;            /* see find_sequence */
    unsigned valid_count; /* the tile ids after these are of padding or invalid sequences */
} tile_list;

/* The list is followed by one of these for each tile of one head. */
typedef struct __attribute__((aligned(16))) {
    int sequence;
    unsigned first_slot; /* this slot minus its rank in that sequence */
    range queries;       /* its rows, which spares short tiles a trip to the offsets */
} tile_slot;

/* Which varlen sequences a kernel takes, if it shares the batch with another. Zeroed, it takes all.
 */
typedef struct {
    range lengths;        /* of a sample's longer side, unless empty */
    bool leaves_rest;     /* the other takes the padding and the invalid sequences */
    integers tiled;       /* from serve/schedule.cu: 0 for a sample that serve.cu takes */
    const int *idle_ctas; /* likewise: a persistent kernel's last CTAs, this many, leave at once */
} tile_route;

typedef struct {
    int tile_rows;
    bool over_keys;   /* tiles hold keys and stream queries, instead of the reverse */
    bool both_sides;  /* tile i holds the i-th rows of both, and is as long as the other tiles */
    bool sides_alike; /* keys have the same rows as queries */
    bool interleaved; /* the varlen sequences' tiles go by their own lengths, with all heads
                         together */
    bool unlisted;    /* each varlen sample is one tile, so only the other sequences are listed */
    bool checked_beside; /* the kernel starts once list_tiles.cu has, and awaits only `valid` */
    bool by_live_cells;  /* the ranks follow a prepared mask's order of stripes */
    int heads;
    int heads_sharing;   /* neighbouring heads that stream the same rows */
    int cached_rows;     /* how many streamed rows a group may have */
    int mixed_samples;   /* if short, these first ones keep their order */
    unsigned tile_count; /* if varlen, an upper bound */

    /* For dense problems. A pair is a head of a sample. */
    bool samples_first; /* neighbouring pairs share a head's bias, instead of a sample */
    int ranks;
    unsigned group, last_group; /* pairs in a group; first pair of the last, which may be larger */
    /* Under a prepared mask one tile of keys, such as the sinks', may outlast all the rest of many
     * pairs. So the longest tiles of the last pairs, this many, start before any other. */
    unsigned early_pairs;

    tile_list *list; /* in the workspace; may be NULL if dense, or see few_sequences.cuh */
    fault_record faults;
    tile_route route;
    int fixed_splits; /* of split-KV, at most; or 0 if every sample has one for each row of the grid
                       */
} tile_scheduler;

/* A deterministic step divides each sample's keys by their own number. Shorter splits would cost a
 * full batch too much in partials. */
INLINE int fixed_splits_of(int keys, int most) { return clamp_int(keys / 1024, 1, most); }

typedef struct {
    sequence seq;
    int index; /* of the sequence */
    int head;
    int rank, ranks;
} tile;

#define LIST_THREADS 1024
#define MAX_LISTS 5

typedef struct {
    attention_problem problem;
    tile_scheduler schedulers[MAX_LISTS]; /* one for each CTA */
} list_params;

INLINE tile_slot *slots_of(tile_list *list) { return (tile_slot *)(list + 1); }

INLINE int tiles_in(const tile_scheduler *scheduler, const sequence *s) {
    const int rows = scheduler->both_sides  ? max_int(s->q_length, s->k_length)
                     : scheduler->over_keys ? s->k_length
                                            : s->q_length;
    return (int)((unsigned)(rows + scheduler->tile_rows - 1) / (unsigned)scheduler->tile_rows);
}

INLINE int streamed_rows(const tile_scheduler *scheduler, const sequence *s) {
    return scheduler->over_keys ? s->q_length : s->k_length;
}

/* Under a causal mask the last queries and the first keys have the most work. */
INLINE range tile_rows(const tile_scheduler *scheduler, const tile *t) {
    const int begin =
        (scheduler->over_keys ? t->rank : t->ranks - 1 - t->rank) * scheduler->tile_rows;
    const int length = scheduler->over_keys ? t->seq.k_length : t->seq.q_length;
    const range rows = {begin, min_int(begin + scheduler->tile_rows, length)};
    return rows;
}

/* Returns the pair, and gives the rank. */
INLINE unsigned place_tile_id(unsigned tile_id, unsigned pairs, unsigned group, unsigned last_group,
                              tile *t) {
    const unsigned grouped = tile_id / (group * (unsigned)t->ranks) * group;
    const unsigned first = grouped < last_group ? grouped : last_group;
    const unsigned pairs_in_group = first == last_group ? pairs - first : group;
    const unsigned within = tile_id - first * (unsigned)t->ranks;
    t->rank = (int)(within / pairs_in_group);
    return first + within % pairs_in_group;
}

INLINE unsigned heads_in_group(const tile_scheduler *scheduler, const sequence *s) {
    if (scheduler->interleaved || scheduler->heads == scheduler->heads_sharing)
        return (unsigned)scheduler->heads;
    const int fitting = scheduler->cached_rows / max_int(streamed_rows(scheduler, s), 1);
    return (unsigned)(scheduler->heads_sharing *
                      clamp_int(fitting, 1, scheduler->heads / scheduler->heads_sharing));
}

/* Turns a rank into the one that tile_rows maps to that place in the mask's order. */
INLINE int rank_by_mask(const prepared_mask *m, const tile_scheduler *scheduler, const tile *t) {
    const unsigned tiles = STRIPE / (unsigned)scheduler->tile_rows, rank = (unsigned)t->rank;
    const stripe *entry = stripe_at(m, plane_of(m, t->index, t->head),
                                    scheduler->over_keys ? BY_KEY : BY_QUERY, (int)(rank / tiles));
    const int place = (int)((unsigned)entry->ranked * tiles + rank % tiles);
    return scheduler->over_keys ? place : t->ranks - 1 - place;
}

/* False if the id is past the last tile. */
INLINE bool find_tile(const attention_problem *p, const tile_scheduler *scheduler, unsigned tile_id,
                      tile *t) {
    const unsigned heads = (unsigned)scheduler->heads;
    int valid = p->samples;
    if (tile_id >= scheduler->tile_count) return false;
    if (is_varlen(p)) {
        /* These are read together, though the slot may be unset. */
        const tile_list list = *scheduler->list;
        const tile_slot slot = slots_of(scheduler->list)[tile_id / heads];
        if (tile_id >= list.count) return false;
        t->index = slot.sequence;
        tile_id -= slot.first_slot * heads;
        valid = list.valid;
    } else {
        t->ranks = scheduler->ranks;
        const unsigned pairs = (unsigned)p->samples * heads;
        const unsigned early = has_prepared_mask(p) ? scheduler->early_pairs : 0;
        unsigned pair =
            place_tile_id(tile_id - early, pairs, scheduler->group, scheduler->last_group, t);
        if (tile_id < early) {
            pair = pairs - 1 - tile_id;
            t->rank = 0;
        } else if (early && t->rank == 0 && pair >= pairs - early) {
            t->rank = t->ranks; /* which has no rows */
        }
        const unsigned inner = scheduler->samples_first ? (unsigned)p->samples : heads;
        t->index = (int)(scheduler->samples_first ? pair % inner : pair / inner);
        t->head = (int)(scheduler->samples_first ? pair / inner : pair % inner);
    }
    const fault found = find_sequence(p, valid, t->index, &t->seq);
    if (found) record_fault(&scheduler->faults, found, t->index);
    if (is_varlen(p)) {
        const unsigned group = heads_in_group(scheduler, &t->seq);
        t->ranks = tiles_in(scheduler, &t->seq);
        t->head = (int)place_tile_id(tile_id, heads, group, (heads - 1) / group * group, t);
    }
    if (has_prepared_mask(p) && scheduler->by_live_cells && !found && t->rank < t->ranks)
        t->rank = rank_by_mask(&p->prepared, scheduler, t);
    return true;
}
