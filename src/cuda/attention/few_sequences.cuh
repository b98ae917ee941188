// For a batch with a lane for each sequence, a warp does the work of list_tiles.cu itself. That
// spares a small call a launch and its workspace.
#pragma once

#include "cuda/attention/tile_scheduler.h"
#include "cuda/ptx/common.cuh"

// Returns `valid`, as find_sequence takes it.
DEVICE int check_offsets(const attention_problem *p, const tile_scheduler *scheduler) {
    const fault own = lane_id() < p->samples ? offsets_fault(p, lane_id()) : NO_FAULT;
    const unsigned bad = __ballot_sync(ALL_LANES, own != NO_FAULT);
    const int valid = bad ? __ffs(bad) - 1 : p->samples;
    if (bad && blockIdx.x == 0 && threadIdx.x == valid)
        record_fault(&scheduler->faults, own, valid);
    return valid;
}

// Gives the sequence and the rank of a head's tile of queries number `place`, if there is one.
DEVICE bool find_place(const attention_problem *p, const tile_scheduler *scheduler, int valid,
                       unsigned place, tile *t) {
    const range rows = lane_id() < sequence_count(p)
                           ? rows_of(&p->queries, p->samples, valid, lane_id())
                           : range{};
    const unsigned tiles = (length_of(rows) + scheduler->tile_rows - 1U) / scheduler->tile_rows;
    const unsigned through = warp_prefix_sum(tiles);
    t->index = __popc(__ballot_sync(ALL_LANES, through <= place));
    t->rank = place - __shfl_sync(ALL_LANES, through - tiles, t->index);
    return t->index < 32;
}
