// Readies a tile scheduler: resets its counter and, for varlen sequences, checks the offsets and
// lists the tiles. One CTA does a scheduler, by a counting sort of as many samples at a time as its
// registers hold. Short sequences wait for all this, so it is kept quick.
//
// Long sequences go first, longest first, so that the SMs end together. Short ones stay mixed as
// they come, since the shortest alone would not keep memory busy; only the last few are sorted.
#include "cuda/attention/tile_scheduler.h"
#include "cuda/ptx/common.cuh"

enum { CLASSES = 64, WARPS = LIST_THREADS / 32, HELD = 4, SHORT_LENGTH = 288 };
static_assert(CLASSES == 2 * WARPS && WARPS == 32, "the layout of start_classes");

// Each lane has its own count of each class, so that the atomics meet no bank conflict.
__shared__ __align__(8) unsigned counts[CLASSES][32];
__shared__ unsigned warp_totals[WARPS];
__shared__ int first_invalid;
__shared__ bool has_padding_rows;

// Four classes for each doubling of length from 16 on, the longest first.
DEVICE int length_class(int rows) {
    const int steps = (int)(bits_of_float((float)rows + 16) - bits_of_float(16)) >> 21;
    return max_int(CLASSES - HELD - 1 - steps, 0);
}

// Turns the counts into starts, and returns their total.
DEVICE unsigned start_classes() {
    uint2 *pair = (uint2 *)counts + threadIdx.x;
    __syncthreads();
    const uint2 own = *pair;
    const unsigned through = warp_prefix_sum(own.x + own.y);
    if (lane_id() == 31) warp_totals[threadIdx.x / 32] = through;
    __syncthreads();
    const unsigned total = warp_totals[lane_id()];
    const unsigned end =
        through + __reduce_add_sync(ALL_LANES, lane_id() < threadIdx.x / 32 ? total : 0);
    *pair = {end - own.x - own.y, end - own.y};
    __syncthreads();
    return __reduce_add_sync(ALL_LANES, total);
}

DEVICE sequence lengths_of(range queries, range keys) {
    return {.q_length = queries.end - queries.begin, .k_length = keys.end - keys.begin};
}

DEVICE void write_slots(const tile_scheduler *scheduler, tile_slot slot, int tiles) {
    NO_UNROLL
    for (int i = 0; i < tiles; i++) slots_of(scheduler->list)[slot.first_slot + i] = slot;
}

// Whether a sample leaves rows to a padding sequence.
DEVICE bool leaves_rows(const attention_problem *p, const side *s, int sample, sample_rows rows) {
    return rows.used.end < rows.end || (sample == 0 && rows.used.begin > 0) ||
           (sample == p->samples - 1 && rows.end < s->rows);
}

DEVICE bool is_on_route(const tile_route *route, int sample, const sequence *s) {
    if (route->tiled.data) return integer_at(&route->tiled, sample);
    return is_empty(route->lengths) || contains(route->lengths, max_int(s->q_length, s->k_length));
}

// Lists the valid samples from `base` on after `slots` others, and returns the new total.
template <bool ALIKE>
DEVICE unsigned list_samples(const attention_problem *p, const tile_scheduler *scheduler, int base,
                             unsigned slots) {
    sample_rows queries[HELD] = {}, keys[HELD] = {};
    const auto for_each_held = [&](int end, auto visit) {
        UNROLL
        for (int i = 0; i < HELD; i++) {
            const int sample = base + i * LIST_THREADS + threadIdx.x;
            if (sample >= end) break;
            visit(i, sample);
        }
    };
    // The reads below wait one by one, so their trips to memory start here.
    UNROLL
    for (int i = 0; i < HELD; i++) {
        const int sample = min_int(base + i * LIST_THREADS + threadIdx.x, p->samples - 1);
        if (i > 0 && p->queries.offsets.data)
            prefetch_to_l1(p->queries.offsets.data + sample * p->queries.offsets.stride);
    }
    for_each_held(p->samples, [&](int i, int sample) {
        queries[i] = rows_of_sample(&p->queries, sample);
        keys[i] = ALIKE ? queries[i] : rows_of_sample(&p->keys, sample);
        if (!queries[i].valid || !keys[i].valid) atomicMin(&first_invalid, sample);
        if (leaves_rows(p, &p->queries, sample, queries[i]) ||
            (!ALIKE && leaves_rows(p, &p->keys, sample, keys[i])))
            has_padding_rows = true;
    });
    __syncthreads();
    if (scheduler->unlisted) return 0;
    const int valid = first_invalid;
    unsigned *count[HELD], place[HELD], tiles[HELD];
    UNROLL
    for (int i = 0; i < HELD; i++) {
        const int sample = base + i * LIST_THREADS + threadIdx.x;
        if (sample - lane_id() >= valid) break;
        sequence s = lengths_of(queries[i].used, keys[i].used);
        if (sample >= valid || !is_on_route(&scheduler->route, sample, &s)) s = {};
        const int by_length = length_class(streamed_rows(scheduler, &s));
        const int first_short = length_class(SHORT_LENGTH);
        const bool is_short = by_length >= first_short;
        const bool mixed = is_short && sample < scheduler->mixed_samples;
        tiles[i] = tiles_in(scheduler, &s);
        // The mixed ones have HELD classes of their own, with a count for each warp.
        unsigned *of_warp = &counts[first_short + i][threadIdx.x / 32];
        const unsigned through = warp_prefix_sum(mixed ? tiles[i] : 0);
        if (lane_id() == 31) *of_warp = through;
        count[i] = mixed ? of_warp : &counts[by_length + HELD * is_short][lane_id()];
        place[i] = mixed ? through - tiles[i] : atomicAdd(count[i], tiles[i]);
    }
    const unsigned total = start_classes();
    for_each_held(valid, [&](int i, int sample) {
        write_slots(scheduler, {sample, slots + *count[i] + place[i], queries[i].used}, tiles[i]);
    });
    return slots + total;
}

// The padding and the invalid sequences go last, in any order.
DEVICE unsigned list_others(const attention_problem *p, const tile_scheduler *scheduler, int valid,
                            unsigned slots) {
    __shared__ unsigned total;
    total = slots;
    __syncthreads();
    NO_UNROLL
    for (int index = valid + threadIdx.x; index < sequence_count(p); index += LIST_THREADS) {
        const range queries = rows_of(&p->queries, p->samples, valid, index);
        const sequence s = lengths_of(queries, rows_of(&p->keys, p->samples, valid, index));
        const int tiles = tiles_in(scheduler, &s);
        if (tiles) write_slots(scheduler, {index, atomicAdd(&total, tiles), queries}, tiles);
    }
    if (threadIdx.x == 0 && valid < p->samples)
        record_fault(&scheduler->faults, offsets_fault(p, valid), valid);
    __syncthreads();
    return total;
}

// Under a causal mask, a tile is as long as the number of tiles from it to its sequence's last. A
// sequence's tiles stay in order, which the fused backward needs.
DEVICE void interleave(const tile_scheduler *scheduler, unsigned slots) {
    static_assert(LIST_THREADS < CLASSES * 32, "a count for each length");
    __syncthreads();
    ((uint2 *)counts)[threadIdx.x] = {};
    const bool used = threadIdx.x < slots;
    tile_slot slot = used ? slots_of(scheduler->list)[threadIdx.x] : tile_slot{};
    const sequence s = lengths_of(slot.queries, slot.queries);
    const int rank = threadIdx.x - slot.first_slot;
    unsigned *count = *counts + (used ? LIST_THREADS - (tiles_in(scheduler, &s) - rank) : 0);
    __syncthreads();
    const unsigned place = used ? atomicAdd(count, 1) : 0;
    start_classes();
    slot.first_slot = *count + place - rank;
    if (used) slots_of(scheduler->list)[*count + place] = slot;
}

KERNEL(LIST_THREADS, 1)(const __grid_constant__ list_params params) {
    const attention_problem *p = &params.problem;
    const tile_scheduler *scheduler = &params.schedulers[blockIdx.x];
    const int *idle_ctas = scheduler->route.idle_ctas;
    // A kernel that starts beside the main one relies on all before this one being complete.
    if (scheduler->checked_beside || idle_ctas) pdl_wait();
    pdl_launch_dependents();
    first_invalid = p->samples;
    has_padding_rows = p->samples == 0;
    __syncthreads();
    pdl_wait();

    unsigned slots = 0;
    for (int base = 0; base < p->samples && is_varlen(p); base += HELD * LIST_THREADS) {
        if (base > 0) __syncthreads();
        ((uint2 *)counts)[threadIdx.x] = {};
        slots = scheduler->sides_alike ? list_samples<true>(p, scheduler, base, slots)
                                       : list_samples<false>(p, scheduler, base, slots);
    }
    if (scheduler->interleaved) interleave(scheduler, slots);
    const int valid = first_invalid;
    const unsigned all = !scheduler->route.leaves_rest && (has_padding_rows || valid < p->samples)
                             ? list_others(p, scheduler, valid, slots)
                             : slots;
    if (threadIdx.x == 0)
        *scheduler->list = {idle_ctas ? 0U - *idle_ctas : 0, all * scheduler->heads, valid,
                            slots * scheduler->heads};
}
