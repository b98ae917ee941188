// How a jagged kernel finds its piece of a sample, and fills what lies outside the window.
#pragma once

#include "cuda/jagged/granule.cuh"
#include "cuda/jagged/params.h"

extern __shared__ __align__(1024) char smem[];

// The CTA's piece of one sample.
struct Piece {
    sample_matrix m[OPERANDS];
    unsigned index, count; // among the sample's
    bool invalid;
    bool unfilled; // out has elements outside its window
};
static_assert(sizeof(Piece) <= PIECE_BYTES, "the description must fit its room");

DEVICE const Piece *own_piece() { return (Piece *)smem; }

// The rest of shared memory.
DEVICE char *room() { return smem + PIECE_BYTES; }

// A warp narrows the range 33-fold in each round. Whatever the offsets, the sample found starts at
// or before `place`, and the next one after it.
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

struct Place {
    int sample;
    unsigned run, part;
};

// By whole warps, which here wait for the previous kernel. False if the piece's slot finds no run.
DEVICE bool find_place(const jagged_params *params, unsigned piece, Place *at) {
    const jagged *out = &params->problem.operands[OPERAND_OUT];
    const division *d = &params->division;
    const unsigned slot = quotient(piece, d->each);
    const unsigned searchers = __umulhi(slot, d->searchers); // before this slot
    *at = {(int)(slot - searchers) + d->first_sample, 0, piece - slot * d->each.value};
    const bool searches = __umulhi(slot + 1, d->searchers) > searchers;
    // A signal from every CTA would slow the start of many small ones.
    if (blockIdx.x >= d->last_wave) pdl_launch_dependents();
    pdl_wait();
    if (!searches) return true;
    const int64_t cut = searchers + 1LL << d->run_bits;
    at->sample = find_sample(out, params->problem.samples, cut);
    at->run = (cut - (at->sample < 0 ? 0 : sample_start(out, at->sample)) - 1 >> d->run_bits) + 1;
    return at->run > 0;
}

// By the first warp, with a lane for each operand.
DEVICE void describe_piece(const jagged_params *params, Piece *own) {
    const jagged_problem *p = &params->problem;
    const jagged *out = &p->operands[OPERAND_OUT];
    const division *d = &params->division;
    Place at;
    if (!find_place(params, blockIdx.x, &at)) {
        if (threadIdx.x == 0) own->index = own->count = 0;
        return;
    }
    const int sample = at.sample, role = threadIdx.x;
    fault kind = role < OPERANDS ? find_matrix(p, role, sample, &own->m[role]) : NO_FAULT;
    kind = (fault)__reduce_max_sync(ALL_LANES, (unsigned)kind);
    __syncwarp();
    if (role > 0) return;
    sample_matrix *m = &own->m[OPERAND_OUT];
    if (!kind) kind = lengths_fault(p, sample, own->m);
    const int64_t size = out->blocks ? m->rows * m->columns : m->rows;
    const unsigned runs = is_dense(out) ? 1 : size + (1LL << d->run_bits) - 1 >> d->run_bits;
    own->index = at.run * d->each.value + at.part;
    own->count = runs * d->each.value;
    own->invalid = kind;
    own->unfilled = kind | m->used_rows < m->rows | m->used_columns < m->columns;
    if (kind) m->used_rows = 0, record_fault(&params->faults, kind, sample);
    if (p->new_offsets.data && sample >= 0)
        store_integer(&p->new_offsets, sample, sample_start(out, sample));
}

// False if the CTA has nothing to do.
DEVICE bool find_piece(const jagged_params *params) {
    if (threadIdx.x < 32) describe_piece(params, (Piece *)smem);
    __syncthreads();
    return own_piece()->index < own_piece()->count;
}

// The piece's part of `count` things. Two pieces get the same value for their border.
DEVICE offset_pair share_of(const Piece *own, int64_t count) {
    if (own->count == 1) return {0, count};
    const auto border = [=](unsigned index) {
        const float fraction = index == own->count ? 1 : fminf(__fdividef(index, own->count), 1);
        return (int64_t)((double)count * fraction + 0.5);
    };
    return {border(own->index), border(own->index + 1)};
}

template <typename Bits>
DEVICE void fill_rectangle(const Piece *own, int64_t row, int column, int64_t rows, Bits bits) {
    const sample_matrix *out = &own->m[OPERAND_OUT];
    const int columns = out->columns - column;
    const offset_pair part = share_of(own, rows * columns);
    NO_UNROLL
    for (int64_t i = part.begin + threadIdx.x; i < part.end; i += blockDim.x) {
        const int64_t down = i / columns;
        *(Bits *)element_of(out, row + down, column + i - down * columns) = bits;
    }
}

// What lies outside the window. All ones are NaN.
DEVICE uint64_t fill_of(const jagged_problem *p) { return own_piece()->invalid ? ~0ULL : p->fill; }

// Finds the piece and fills its part of that. False if nothing is left to do. `Bits` is as wide as
// an element of out.
template <typename Bits> DEVICE bool find_window(const jagged_params *params) {
    if (!find_piece(params)) return false;
    const Piece *own = own_piece();
    const sample_matrix *out = &own->m[OPERAND_OUT];
    NO_UNROLL
    for (int below = 0; below < 2 && own->unfilled; below++)
        fill_rectangle(own, below * out->used_rows, below ? 0 : out->used_columns,
                       below ? out->rows - out->used_rows : out->used_rows,
                       (Bits)fill_of(&params->problem));
    return out->used_rows && out->used_columns;
}
