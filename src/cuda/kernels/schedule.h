/* Which tiles a kernel has, and in what order. A tile is some rows of one head of one sequence,
 * and a ticket is its place in the order.
 *
 * Heads go in groups whose streamed rows fit in the L2 cache. Within a group the tiles go by rank,
 * longest first, so that the SMs end together. Packed sequences are
 * first sorted by length on the device, by list_tiles.cu. */
#pragma once

#include "core/sequence.h"
#include "cuda/kernels/fault_record.h"

typedef struct __attribute__((aligned(16))) {
    unsigned drawn;       /* tickets taken so far, for persistent kernels */
    unsigned count;       /* of tickets */
    int sound;            /* see find_sequence */
    unsigned sound_count; /* the tickets after these are of spare or faulty sequences */
} tile_list;

/* The list is followed by one of these for each tile of one head. */
typedef struct __attribute__((aligned(16))) {
    int sequence;
    unsigned first_slot; /* this slot minus its rank in that sequence */
    range queries;       /* its rows, which spares short tiles a trip to the offsets */
} tile_slot;

typedef struct {
    int tile_rows;
    bool over_keys;   /* tiles hold keys and stream queries, instead of the reverse */
    bool both_sides;  /* tile i holds the i-th rows of both, and is as long as the other tiles */
    bool sides_alike; /* keys have the same rows as queries */
    bool interleaved; /* the packed sequences' tiles go by their own lengths, with all heads
                         together */
    bool unlisted;    /* each packed sample is one tile, so only the other sequences are listed */
    bool checked_beside; /* the kernel starts once list_tiles.cu has, and awaits only `sound` */
    int heads;
    int heads_sharing; /* neighbouring heads that stream the same rows */
    int cached_rows;   /* how many streamed rows a group may have */
    int mixed_samples; /* if short, these first ones keep their order */
    unsigned tickets;  /* if packed, an upper bound */

    /* For dense problems. A pair is a head of a sample. */
    bool samples_first; /* neighbouring pairs share a head's bias, instead of a sample */
    int ranks;
    unsigned group, last_group; /* pairs in a group; first pair of the last, which may be larger */

    tile_list *list; /* in the workspace; may be NULL if dense */
    fault_record faults;
} schedule;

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
    schedule schedules[MAX_LISTS]; /* one for each CTA */
} list_params;

INLINE tile_slot *slots_of(tile_list *list) { return (tile_slot *)(list + 1); }

INLINE int tiles_in(const schedule *order, const sequence *s) {
    const int rows = order->both_sides  ? max_int(s->q_length, s->k_length)
                     : order->over_keys ? s->k_length
                                        : s->q_length;
    return (int)((unsigned)(rows + order->tile_rows - 1) / (unsigned)order->tile_rows);
}

INLINE int streamed_rows(const schedule *order, const sequence *s) {
    return order->over_keys ? s->q_length : s->k_length;
}

/* Under a causal mask the last queries and the first keys have the most work. */
INLINE range tile_rows(const schedule *order, const tile *t) {
    const int begin = (order->over_keys ? t->rank : t->ranks - 1 - t->rank) * order->tile_rows;
    const int length = order->over_keys ? t->seq.k_length : t->seq.q_length;
    const range rows = {begin, min_int(begin + order->tile_rows, length)};
    return rows;
}

/* Returns the pair, and gives the rank. */
INLINE unsigned place_ticket(unsigned ticket, unsigned pairs, unsigned group, unsigned last_group,
                             tile *t) {
    const unsigned grouped = ticket / (group * (unsigned)t->ranks) * group;
    const unsigned first = grouped < last_group ? grouped : last_group;
    const unsigned members = first == last_group ? pairs - first : group;
    const unsigned within = ticket - first * (unsigned)t->ranks;
    t->rank = (int)(within / members);
    return first + within % members;
}

INLINE unsigned heads_in_group(const schedule *order, const sequence *s) {
    if (order->interleaved || order->heads == order->heads_sharing) return (unsigned)order->heads;
    const int fitting = order->cached_rows / max_int(streamed_rows(order, s), 1);
    return (unsigned)(order->heads_sharing *
                      clamp_int(fitting, 1, order->heads / order->heads_sharing));
}

/* False if the ticket is past the last tile. */
INLINE bool find_tile(const attention_problem *p, const schedule *order, unsigned ticket, tile *t) {
    const unsigned heads = (unsigned)order->heads;
    int sound = p->samples;
    if (ticket >= order->tickets) return false;
    if (is_packed(p)) {
        /* These are read together, though the slot may be unset. */
        const tile_list list = *order->list;
        const tile_slot slot = slots_of(order->list)[ticket / heads];
        if (ticket >= list.count) return false;
        t->index = slot.sequence;
        ticket -= slot.first_slot * heads;
        sound = list.sound;
    } else {
        t->ranks = order->ranks;
        const unsigned pair =
            place_ticket(ticket, (unsigned)p->samples * heads, order->group, order->last_group, t);
        const unsigned inner = order->samples_first ? (unsigned)p->samples : heads;
        t->index = (int)(order->samples_first ? pair % inner : pair / inner);
        t->head = (int)(order->samples_first ? pair / inner : pair % inner);
    }
    const fault found = find_sequence(p, sound, t->index, &t->seq);
    if (found) record_fault(&order->faults, found, t->index);
    if (is_packed(p)) {
        const unsigned group = heads_in_group(order, &t->seq);
        t->ranks = tiles_in(order, &t->seq);
        t->head = (int)place_ticket(ticket, heads, group, (heads - 1) / group * group, t);
    }
    return true;
}
