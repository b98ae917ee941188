// The jagged kernels' tile scheduler: how a CTA finds its work item (see work_partition), and fills
// what lies outside the sample's window.
#pragma once

#include "cuda/jagged/params.h"
#include "cuda/jagged/vector_access.cuh"

extern __shared__ __align__(1024) char smem[];

// A CTA's work: item `index` of the `count` that divide one sample's output.
struct WorkItem {
    sample_matrix m[OPERANDS];
    unsigned index, count;
    bool invalid;
    bool unfilled; // out has elements outside its window
};
static_assert(sizeof(WorkItem) <= WORK_ITEM_BYTES, "the description must fit its room");

DEVICE const WorkItem *work_item() { return (WorkItem *)smem; }

// Shared memory after the WorkItem.
DEVICE char *scratch() { return smem + WORK_ITEM_BYTES; }

// Searches the offsets, with a whole warp, which narrows the range 33-fold in each round. Whatever
// the offsets, the sample found starts at or before `place`, and the next one after it.
DEVICE int find_sample(const jagged *t, int samples, int64_t place) {
    int sample = -1;
    for (int past = samples + 1; past - sample > 1;) {
        const int step = (unsigned)(past - sample + 32) / 33;
        const int probe = sample + (lane_id() + 1) * step;
        const bool after = sample_start(t, min(probe, samples)) > place | probe >= past;
        sample += step * __clz(__brev(__ballot_sync(ALL_LANES, after)));
        past = min(sample + step, past);
    }
    return sample;
}

struct ItemCoord {
    int sample;
    unsigned span, index; // the item within the span
};

// Called by whole warps, which wait here for the previous kernel (PDL). False if the item's slot
// finds no span.
DEVICE bool locate_work_item(const jagged_params *params, unsigned item_id, ItemCoord *at) {
    const jagged *out = &params->problem.operands[OPERAND_OUT];
    const work_partition *d = &params->partition;
    const unsigned slot = quotient(item_id, d->items_per_span);
    const unsigned searchers = __umulhi(slot, d->search_fraction); // before this slot
    *at = {(int)(slot - searchers) + d->first_sample, 0, item_id - slot * d->items_per_span.value};
    const bool searches = __umulhi(slot + 1, d->search_fraction) > searchers;
    // A signal from every CTA would slow the start of many small ones.
    if (blockIdx.x >= d->last_wave) pdl_launch_dependents();
    pdl_wait();
    if (!searches) return true;
    const int64_t cut = searchers + 1LL << d->span_bits;
    at->sample = find_sample(out, params->problem.samples, cut);
    at->span = (cut - (at->sample < 0 ? 0 : sample_start(out, at->sample)) - 1 >> d->span_bits) + 1;
    return at->span > 0;
}

// Called by the first warp, with a lane for each operand. Also records the sample's fault.
DEVICE void describe_work_item(const jagged_params *params, WorkItem *item) {
    const jagged_problem *p = &params->problem;
    const jagged *out = &p->operands[OPERAND_OUT];
    const work_partition *d = &params->partition;
    ItemCoord at;
    if (!locate_work_item(params, blockIdx.x, &at)) {
        if (threadIdx.x == 0) item->index = item->count = 0;
        return;
    }
    const int sample = at.sample, role = threadIdx.x;
    fault kind = role < OPERANDS ? find_matrix(p, role, sample, &item->m[role]) : NO_FAULT;
    kind = (fault)__reduce_max_sync(ALL_LANES, (unsigned)kind);
    __syncwarp();
    if (role > 0) return;
    sample_matrix *m = &item->m[OPERAND_OUT];
    if (!kind) kind = lengths_fault(p, sample, item->m);
    const int64_t size = out->blocks ? m->rows * m->columns : m->rows;
    const unsigned spans = is_dense(out) ? 1 : size + (1LL << d->span_bits) - 1 >> d->span_bits;
    item->index = at.span * d->items_per_span.value + at.index;
    item->count = spans * d->items_per_span.value;
    item->invalid = kind;
    item->unfilled = kind | m->used_rows < m->rows | m->used_columns < m->columns;
    if (kind) m->used_rows = 0, record_fault(&params->faults, kind, sample);
    if (p->new_offsets.data && sample >= 0)
        store_integer(&p->new_offsets, sample, sample_start(out, sample));
}

// False if the CTA has nothing to do.
DEVICE bool find_work_item(const jagged_params *params) {
    if (threadIdx.x < 32) describe_work_item(params, (WorkItem *)smem);
    __syncthreads();
    return work_item()->index < work_item()->count;
}

// The item's even fraction of `count` things. Neighbouring items get the same value for their
// border.
DEVICE offset_pair item_range(const WorkItem *item, int64_t count) {
    if (item->count == 1) return {0, count};
    const auto border = [=](unsigned index) {
        const float fraction = index == item->count ? 1 : fminf(__fdividef(index, item->count), 1);
        return (int64_t)((double)count * fraction + 0.5);
    };
    return {border(item->index), border(item->index + 1)};
}

template <typename Bits>
DEVICE void fill_rectangle(const WorkItem *item, int64_t row, int column, int64_t rows, Bits bits) {
    const sample_matrix *out = &item->m[OPERAND_OUT];
    const int columns = out->columns - column;
    const offset_pair cells = item_range(item, rows * columns);
    NO_UNROLL
    for (int64_t i = cells.begin + threadIdx.x; i < cells.end; i += blockDim.x) {
        const int64_t down = i / columns;
        *(Bits *)element_of(out, row + down, column + i - down * columns) = bits;
    }
}

// The value outside the window. An invalid sample gets all ones, which is NaN.
DEVICE uint64_t fill_of(const jagged_problem *p) { return work_item()->invalid ? ~0ULL : p->fill; }

// Finds the CTA's work item, and does its fraction of the fill outside the window. False if nothing
// is left to do. `Bits` is as wide as an element of out.
template <typename Bits> DEVICE bool begin_work_item(const jagged_params *params) {
    if (!find_work_item(params)) return false;
    const WorkItem *item = work_item();
    const sample_matrix *out = &item->m[OPERAND_OUT];
    NO_UNROLL
    for (int below = 0; below < 2 && item->unfilled; below++)
        fill_rectangle(item, below * out->used_rows, below ? 0 : out->used_columns,
                       below ? out->rows - out->used_rows : out->used_rows,
                       (Bits)fill_of(&params->problem));
    return out->used_rows && out->used_columns;
}
