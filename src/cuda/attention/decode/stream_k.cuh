// How decode's CTAs share out the keys, from lengths that only the device knows.
//
// Each sample counts for a number of units, one for each tile of its keys. The samples lie end to
// end, and are cut into equal shares. What a share has of one sample is a piece. The CTAs of one
// share, one for each key head, walk the same slots at the same time, which suits the DRAM.
//
// A DETERMINISTIC sample is split into fixed pieces by its own length instead, and a share takes
// those that begin within it, one at a time. The batch then decides only which CTA computes a part.
#pragma once

#include "cuda/attention/decode/params.h"
#include "cuda/ptx/common.cuh"

constexpr decode_shape SHAPE = decode_shape_for(MATH, HEAD_SIZE);
enum { WARPS = SHAPE.warps, THREADS = 32 * WARPS, TILE_KEYS = SHAPE.tile_keys };

struct Cuts {
    unsigned units, count; // of the batch; the shares that it uses
    float step;
};

struct Units {
    unsigned begin, end;
};

struct Share {
    Cuts cuts;
    unsigned begin, end;
};

struct Piece {
    int sample;
    step_place at;
    range keys;
    unsigned begin, end; // the units of its sample, up to the end of this piece if that is fixed
    unsigned index;      // among its sample's fixed pieces
};

// A sample's fixed pieces.
struct FixedSplit {
    unsigned pieces;
    unsigned tiles, units; // of each
};

// Even an empty sample takes the time of one tile for each warp.
DEVICE unsigned tiles_of(step_place at) {
    const unsigned tiles = (unsigned)(at.used.end - at.used.begin + TILE_KEYS - 1) / TILE_KEYS;
    return max(tiles, (unsigned)WARPS);
}

DEVICE FixedSplit split_of(const decode_params *params, step_place at) {
    const unsigned all = tiles_of(at);
    const unsigned pieces = count_fixed_pieces((all + WARPS - 1) / WARPS, params->most_pieces);
    const unsigned tiles = pieces == 1 ? all : (all + pieces - 1) / pieces;
    return {pieces, tiles, min(tiles, params->most_units)};
}

DEVICE unsigned units_of(const decode_params *params, step_place at) {
    if (!DETERMINISTIC) return min(tiles_of(at), params->most_units);
    const FixedSplit split = split_of(params, at);
    return split.pieces * split.units;
}

// Merging through the workspace costs as much as a CTA's second round, and more with each piece. So
// short samples stay within a cluster, and the pieces of long ones grow in number as a square root.
DEVICE Cuts cuts_for(const decode_params *params, unsigned units) {
    const int samples = params->problem.attention.samples;
    const float rounds = __fdividef(units, samples * (float)WARPS) + 0x1p-10F;
    const float balanced = 6 * rounds * rsqrtf(rounds);
    const unsigned cluster = params->cluster.value;
    const unsigned pieces =
        rounds < 2.5F * cluster ? fminf(rounds + 0.5F, cluster) : fminf(rounds, balanced);
    const unsigned count =
        min((unsigned)params->shares, DETERMINISTIC ? units : max(pieces, 1U) * samples);
    return {units, count, __fdividef(units, count)};
}

// In floats, since integers divide slowly. All that matters is that every CTA agrees.
DEVICE unsigned cut_before(Cuts cuts, unsigned share) {
    return share < cuts.count ? __float2uint_rz(fmaf(share, cuts.step, 0.5F)) : cuts.units;
}

DEVICE unsigned share_with_unit(Cuts cuts, unsigned unit) {
    const unsigned above = __float2uint_rn(__fdividef(unit + 0.5F, cuts.step));
    return above - (cut_before(cuts, above) > unit);
}

DEVICE Piece piece_of(const decode_params *params, const Share &share, int sample, step_place at,
                      unsigned begin) {
    const unsigned end = begin + units_of(params, at);
    const auto key_at = [&](unsigned unit) {
        const unsigned key = at.used.begin + (max(unit, begin) - begin) * TILE_KEYS;
        return unit >= end ? at.used.end : (int)min(key, (unsigned)at.used.end);
    };
    return {sample, at, {key_at(share.begin), key_at(share.end)}, begin, end};
}

// The fixed pieces that begin within a sample's first `units`.
DEVICE unsigned pieces_before(FixedSplit split, unsigned units) {
    return (units + split.units - 1) / split.units;
}

// The first fixed piece that begins in `left`, the rest of a share, or false if none does. `left`
// starts within the given sample, whose first unit is `begin`, or just after it.
DEVICE bool find_fixed_piece(const decode_params *params, Units left, int sample, step_place at,
                             unsigned begin, Piece *piece) {
    FixedSplit split = split_of(params, at);
    unsigned index = pieces_before(split, left.begin - begin);
    const unsigned first_unit = begin + index * split.units;
    if (first_unit >= left.end) return false;
    if (index == split.pieces) {
        at = place_step(&params->problem, ++sample);
        split = split_of(params, at);
        begin = first_unit;
        index = 0;
    }
    const auto key_at = [&](unsigned i) {
        return (int)min(at.used.begin + i * split.tiles * TILE_KEYS, (unsigned)at.used.end);
    };
    *piece = {sample, at, {key_at(index), key_at(index + 1)}, begin, first_unit + split.units,
              index};
    return true;
}

// The whole CTA finds its share and that share's first piece, or false if it has none.
DEVICE bool find_share(const decode_params *params, unsigned index, unsigned *warp_units,
                       Share *found, Piece *piece) {
    const int samples = params->problem.attention.samples;
    const int run = (unsigned)(samples + THREADS - 1) / THREADS;
    int sample = min_int(threadIdx.x * run, samples - 1);
    const int end = min_int((threadIdx.x + 1) * run, samples);
    step_place at = place_step(&params->problem, sample);
    unsigned units = units_of(params, at), own = threadIdx.x * run < samples ? units : 0,
             before = 0;
    if (samples > 1) {
        NO_UNROLL
        for (int i = sample + 1; i < end; i++)
            own += units_of(params, place_step(&params->problem, i));
        before = warp_prefix_sum(own);
        if (lane_id() == 31) warp_units[threadIdx.x / 32] = before;
        __syncthreads();
        const unsigned other = lane_id() < WARPS ? warp_units[lane_id()] : 0;
        units = __reduce_add_sync(ALL_LANES, other);
        before += __reduce_add_sync(ALL_LANES, lane_id() < threadIdx.x / 32 ? other : 0) - own;
    }
    const Cuts cuts = cuts_for(params, units);
    const Share share = {cuts, cut_before(cuts, index), cut_before(cuts, index + 1)};
    bool has_piece = !DETERMINISTIC && index < cuts.count;
    if (share.begin - before < own) {
        NO_UNROLL
        while (__builtin_expect(before + units_of(params, at) <= share.begin, 0)) {
            before += units_of(params, at);
            at = place_step(&params->problem, ++sample);
        }
        *found = share;
        if (DETERMINISTIC)
            has_piece =
                find_fixed_piece(params, {share.begin, share.end}, sample, at, before, piece);
        else
            *piece = piece_of(params, share, sample, at, before);
    }
    return __syncthreads_or(has_piece);
}
