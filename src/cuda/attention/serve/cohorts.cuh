// Finds, from the page table alone, the samples whose tables begin with the same pages.
//
// Samples are matched by the page at a few depths, and each joins those that it matches deepest. So
// a short system prompt that all share does not hide a long document that some do. The tables are
// then compared in full, which alone decides what counts as shared.
#pragma once

#include "cuda/attention/serve/params.h"
#include "cuda/ptx/common.cuh"

enum { DEPTHS = 4, NOBODY = -1 };

// By thread, and so by sample.
struct Matching {
    int leaders[2 * SCHEDULE_THREADS]; // a hash table
    int pages[SCHEDULE_THREADS], limits[SCHEDULE_THREADS];
    int prefixes[SCHEDULE_THREADS]; // of a leader: the keys that its cohort shares
    int firsts[SCHEDULE_THREADS];   // of a thread in the table: the first with its page, if several
};
__shared__ Matching matching;

// The whole CTA calls this. Returns the first thread that gives the same page, or NOBODY if no
// other gives it. A negative page matches none.
DEVICE int match_page(int page) {
    const unsigned size = 2 * blockDim.x;
    matching.leaders[threadIdx.x] = matching.leaders[blockDim.x + threadIdx.x] = NOBODY;
    matching.pages[threadIdx.x] = page;
    matching.firsts[threadIdx.x] = INT32_MAX;
    __syncthreads();
    int leader = NOBODY;
    for (unsigned at = __umulhi(page * 0x9e3779b1U, size); page >= 0; at = (at + 1) % size) {
        leader = atomicCAS(&matching.leaders[at], NOBODY, threadIdx.x);
        if (leader == NOBODY || matching.pages[leader] == page) break;
    }
    if (leader != NOBODY) atomicMin(&matching.firsts[leader], min_int(leader, threadIdx.x));
    __syncthreads();
    const int first = matching.firsts[leader == NOBODY ? threadIdx.x : leader];
    return first == INT32_MAX ? NOBODY : first;
}

// A warp compares two tables, and returns how many of the first `keys` they share. With the
// entries' type known, its loads go out together.
template <typename Entry>
DEVICE int shared_keys(const key_map *m, int sample, int other, int keys) {
    enum { AT_ONCE = 48 / sizeof(Entry) };
    const int entries = quotient(keys - 1, m->page_size) + 1;
    const auto entry_of = [&](int owner, int entry) {
        return *(const Entry *)(m->table.data + owner * m->table.stride + entry * m->entry_stride);
    };
    NO_UNROLL
    for (int first = 0; first < entries; first += 32 * AT_ONCE) {
        int differs = INT32_MAX;
        UNROLL
        for (int i = AT_ONCE - 1; i >= 0; i--) {
            const int entry = min_int(first + 32 * i + lane_id(), entries - 1);
            if (entry_of(sample, entry) != entry_of(other, entry)) differs = entry;
        }
        differs = __reduce_min_sync(ALL_LANES, differs);
        if (differs < entries) return differs * m->page_size.value;
    }
    return keys;
}

struct Cohort {
    int leader; // a thread, or NOBODY
    int prefix;
};

// The whole CTA calls this, with a thread for each of `samples`. `keys` is the most that the
// thread's sample can share.
DEVICE Cohort find_cohort(const key_map *m, range samples, int keys) {
    const int sample = samples.begin + threadIdx.x;
    int deepest = NOBODY;
    NO_UNROLL
    for (int depth = 0; depth < DEPTHS; depth++) {
        const int key = (LEAST_PREFIX << 2 * depth) - 1;
        const int page = key < keys ? place_key(m, sample, key).page : NOBODY;
        const bool matched = match_page(page) != NOBODY;
        if (matched) deepest = page;
        if (__syncthreads_or(matched)) continue;
        if (depth == 0) return {NOBODY, 0};
        break;
    }
    const int leader = match_page(deepest);
    matching.prefixes[threadIdx.x] = matching.limits[threadIdx.x] = keys;
    matching.leaders[threadIdx.x] = leader;
    __syncthreads();
    NO_UNROLL
    for (int member = threadIdx.x / 32; member < length_of(samples); member += blockDim.x / 32) {
        const int other = matching.leaders[member];
        if (other == NOBODY || other == member) continue;
        const int own = samples.begin + member, leading = samples.begin + other;
        const int most = min_int(matching.limits[member], matching.limits[other]);
        const int common = m->table.wide ? shared_keys<int64_t>(m, own, leading, most)
                                         : shared_keys<int32_t>(m, own, leading, most);
        if (lane_id() == 0) atomicMin(&matching.prefixes[other], common);
    }
    __syncthreads();
    const int prefix = leader == NOBODY ? 0 : matching.prefixes[leader];
    return prefix < LEAST_PREFIX ? Cohort{NOBODY, 0} : Cohort{leader, prefix};
}
