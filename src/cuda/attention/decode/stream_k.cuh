// Stream-K: how decode's CTAs divide the batch's keys, from lengths that only the device knows.
//
// An *iteration* is one warp's pass over a tile of keys, and a *round* is an iteration for each
// warp of a CTA. The samples' iterations are laid end to end and divided into equal *partitions*.
// What a partition holds of one sample is a *split*, as in split-KV:
//
//     samples      |        0        | 1 |    2    |
//     partitions   |    0    |    1    |     2     |
//     splits       |    0    |   1   |0|1|    0    |
//
// Every CTA works this out for itself, so no planning kernel runs. A partition has a CTA for each
// key head and row tile. Those read the same slots at the same time, which suits the DRAM.
//
// A DETERMINISTIC sample has *fixed splits*, which follow from its own length alone. A partition
// takes those that begin within it, so the batch decides only which CTA computes each partial.
#pragma once

#include "cuda/attention/decode/params.h"
#include "cuda/ptx/common.cuh"

constexpr decode_shape SHAPE = decode_shape_for(MATH, HEAD_SIZE);
enum { WARPS = SHAPE.warps, THREADS = 32 * WARPS, TILE_KEYS = SHAPE.tile_keys };

// The division of the whole batch.
struct StreamK {
    unsigned total_iters;
    unsigned partitions; // in use; the CTAs of any others exit
    float iters_per_partition;
};

struct Iters {
    unsigned begin, end;
};

struct Partition {
    StreamK stream;
    unsigned begin, end; // its iterations
};

struct KvSplit {
    int sample;
    step_place at;
    range keys;
    unsigned begin,
        end;        // the iterations of its whole sample, but a fixed split ends at its own end
    unsigned index; // among its sample's fixed splits
};

// The division of a DETERMINISTIC sample.
struct FixedSplits {
    unsigned count;
    unsigned tiles, iters; // of each
};

DEVICE step_place place_sample(const decode_params *params, int sample) {
    return place_step(&params->problem, sample, dense_tokens(&params->problem, sample));
}

// Even an empty sample takes the time of one round.
DEVICE unsigned tiles_of(step_place at) {
    const unsigned tiles = (unsigned)(at.used.end - at.used.begin + TILE_KEYS - 1) / TILE_KEYS;
    return max(tiles, (unsigned)WARPS);
}

DEVICE FixedSplits fixed_splits_of(const decode_params *params, step_place at) {
    const unsigned all = tiles_of(at);
    const unsigned count = count_fixed_splits((all + WARPS - 1) / WARPS, params->max_splits);
    const unsigned tiles = count == 1 ? all : (all + count - 1) / count;
    return {count, tiles, min(tiles, params->max_iters)};
}

// A sample with more tiles than the cap only balances less well: its last split takes the excess.
DEVICE unsigned iters_of(const decode_params *params, step_place at) {
    if (!DETERMINISTIC) return min(tiles_of(at), params->max_iters);
    const FixedSplits fixed = fixed_splits_of(params, at);
    return fixed.count * fixed.iters;
}

// Chooses how many partitions to use, from the mean sample's rounds. Combining through the
// workspace costs as much as a CTA's second round, and more with each split. So a short sample
// stays within a cluster, and a long one's num_splits grows as a square root.
DEVICE StreamK divide_batch(const decode_params *params, unsigned total_iters) {
    const int samples = params->problem.attention.samples;
    const float rounds = __fdividef(total_iters, samples * (float)WARPS) + 0x1p-10F;
    const float balanced = 6 * rounds * rsqrtf(rounds);
    const unsigned cluster = params->cluster.value;
    const unsigned num_splits =
        rounds < 2.5F * cluster ? fminf(rounds + 0.5F, cluster) : fminf(rounds, balanced);
    const unsigned partitions = min((unsigned)params->partitions,
                                    DETERMINISTIC ? total_iters : max(num_splits, 1U) * samples);
    return {total_iters, partitions, __fdividef(total_iters, partitions)};
}

// Computed in floats, since integers divide slowly. All that matters is that every CTA agrees.
DEVICE unsigned first_iter_of(StreamK stream, unsigned partition) {
    return partition < stream.partitions
               ? __float2uint_rz(fmaf(partition, stream.iters_per_partition, 0.5F))
               : stream.total_iters;
}

DEVICE unsigned partition_with(StreamK stream, unsigned iter) {
    const unsigned above = __float2uint_rn(__fdividef(iter + 0.5F, stream.iters_per_partition));
    return above - (first_iter_of(stream, above) > iter);
}

// The partition's split of the sample whose first iteration is `begin`.
DEVICE KvSplit split_of(const decode_params *params, const Partition &partition, int sample,
                        step_place at, unsigned begin) {
    const unsigned end = begin + iters_of(params, at);
    const auto key_at = [&](unsigned iter) {
        const unsigned key = at.used.begin + (max(iter, begin) - begin) * TILE_KEYS;
        return iter >= end ? at.used.end : (int)min(key, (unsigned)at.used.end);
    };
    return {sample, at, {key_at(partition.begin), key_at(partition.end)}, begin, end};
}

// How many fixed splits begin within a sample's first `iters`.
DEVICE unsigned splits_before(FixedSplits fixed, unsigned iters) {
    return (iters + fixed.iters - 1) / fixed.iters;
}

// Finds the first fixed split that begins in `left`, the rest of a partition, or returns false.
// `left` starts within or just after the given sample, whose first iteration is `begin`.
DEVICE bool find_fixed_split(const decode_params *params, Iters left, int sample, step_place at,
                             unsigned begin, KvSplit *split) {
    FixedSplits fixed = fixed_splits_of(params, at);
    unsigned index = splits_before(fixed, left.begin - begin);
    const unsigned first_iter = begin + index * fixed.iters;
    if (first_iter >= left.end) return false;
    if (index == fixed.count) {
        at = place_sample(params, ++sample);
        fixed = fixed_splits_of(params, at);
        begin = first_iter;
        index = 0;
    }
    const auto key_at = [&](unsigned i) {
        return (int)min(at.used.begin + i * fixed.tiles * TILE_KEYS, (unsigned)at.used.end);
    };
    *split = {sample, at, {key_at(index), key_at(index + 1)}, begin, first_iter + fixed.iters,
              index};
    return true;
}

// The whole CTA finds partition `index` and its first split, or returns false if it has no work.
// Each thread counts the iterations of some samples, and a prefix sum places them in the batch. The
// thread whose samples hold the partition's start then writes `found` and `split`.
DEVICE bool find_partition(const decode_params *params, unsigned index, unsigned *warp_iters,
                           Partition *found, KvSplit *split) {
    const int samples = params->problem.attention.samples;
    const int per_thread = (unsigned)(samples + THREADS - 1) / THREADS;
    int sample = min_int(threadIdx.x * per_thread, samples - 1);
    const int end = min_int((threadIdx.x + 1) * per_thread, samples);
    step_place at = place_sample(params, sample);
    unsigned total = iters_of(params, at), own = threadIdx.x * per_thread < samples ? total : 0,
             before = 0;
    if (samples > 1) {
        NO_UNROLL
        for (int i = sample + 1; i < end; i++) own += iters_of(params, place_sample(params, i));
        before = warp_prefix_sum(own);
        if (lane_id() == 31) warp_iters[threadIdx.x / 32] = before;
        __syncthreads();
        const unsigned other = lane_id() < WARPS ? warp_iters[lane_id()] : 0;
        total = __reduce_add_sync(ALL_LANES, other);
        before += __reduce_add_sync(ALL_LANES, lane_id() < threadIdx.x / 32 ? other : 0) - own;
    }
    const StreamK stream = divide_batch(params, total);
    const Partition partition = {stream, first_iter_of(stream, index),
                                 first_iter_of(stream, index + 1)};
    bool has_split = !DETERMINISTIC && index < stream.partitions;
    if (partition.begin - before < own) {
        NO_UNROLL
        while (__builtin_expect(before + iters_of(params, at) <= partition.begin, 0)) {
            before += iters_of(params, at);
            at = place_sample(params, ++sample);
        }
        *found = partition;
        if (DETERMINISTIC)
            has_split = find_fixed_split(params, {partition.begin, partition.end}, sample, at,
                                         before, split);
        else
            *split = split_of(params, partition, sample, at, before);
    }
    return __syncthreads_or(has_split);
}
