// How a jagged kernel finds its samples, and fills what lies outside their windows.
#pragma once

#include "cuda/kernels/jagged/params.h"
#include "cuda/kernels/ptx.cuh"

extern __shared__ __align__(1024) char smem[];

enum { BATCH = 32 / OPERANDS }; // shares that one warp describes at once

struct Found {
    work_share shares[BATCH];
    unsigned faulty; // a bit for each, OPERANDS apart
    int count;
    int next_sample, samples_left; // the latter bounds the walk over bad offsets
};
static_assert(sizeof(Found) <= SHARE_BYTES, "the description must fit its room");

// The rest of shared memory.
DEVICE char *room() { return smem + SHARE_BYTES; }

// The first CTAs have a thread for each sample, since bad offsets can leave one without a share.
DEVICE void check_offsets(const jagged_params *params) {
    const jagged_problem *p = &params->problem;
    const int sample = blockIdx.x * blockDim.x + threadIdx.x;
    if (sample <= p->samples && p->new_offsets.data)
        store_integer(&p->new_offsets, sample, sample_start(&p->operands[OPERAND_OUT], sample));
    if (sample >= p->samples) return;
    sample_matrix m[OPERANDS];
    const fault kind = find_matrices(p, sample, m);
    if (kind) record_fault(&params->faults, kind, sample);
}

// False if the CTA only checks.
DEVICE bool begin_kernel(const jagged_params *params) {
    let_next_kernel_start();
    await_previous_kernel();
    if (blockIdx.x < params->checkers) check_offsets(params);
    return blockIdx.x >= params->checkers;
}

// A warp narrows the range 33-fold in each round. Whatever the offsets, the sample found starts at
// or before `unit`, and the next one after it.
DEVICE int find_sample(const jagged_problem *p, cost_rule rule, int unit) {
    if (is_dense(&p->operands[rule.role])) return (unsigned)unit / rule.each;
    int sample = -1;
    for (int past = p->samples + 1; past - sample > 1;) {
        const int step = (unsigned)(past - sample + 32) / 33;
        const int probe = min(sample + (lane_id() + 1) * step, past);
        sample +=
            step * __clz(__brev(__ballot_sync(ALL_LANES, cost_before(p, rule, probe) > unit)));
        past = min(sample + step, past);
    }
    return sample;
}

// By the first warp, with a lane for each operand of each share.
DEVICE void describe_shares(const jagged_params *params, bool first_batch, Found *found) {
    const jagged_problem *p = &params->problem;
    const int lane = lane_id(), own = lane / OPERANDS, role = lane % OPERANDS;
    const int low = (blockIdx.x - params->checkers) * params->units, high = low + params->units;
    const int earliest = first_batch ? find_sample(p, params->rule, low) : found->next_sample;
    const int left = first_batch ? params->units : found->samples_left;
    const int sample = min(earliest + own, p->samples);
    const int first = cost_before(p, params->rule, sample + (role > 0));
    const int end = __shfl_down_sync(ALL_LANES, first, 1);
    work_share *share = &found->shares[own];
    bool faulty = own < BATCH && find_matrix(p, role, sample, &share->m[role]);
    const unsigned faults = __ballot_sync(ALL_LANES, faulty);
    const bool past = role == 0 && (first >= high || earliest + own > p->samples || own >= left);
    const int count = __clz(__brev(__ballot_sync(ALL_LANES, past))) / OPERANDS;
    const bool more = __all_sync(ALL_LANES, !past);
    __syncwarp();
    faulty = false;
    if (role == 0 && own < BATCH) {
        faulty = faults >> lane & 7 || lengths_fault(p, sample, share->m);
        if (faulty) share->m[OPERAND_OUT].used_rows = 0;
        share->from = fraction_at(low, first, end);
        share->to = fraction_at(high, first, end);
    }
    found->faulty = __ballot_sync(ALL_LANES, faulty);
    found->count = count;
    found->next_sample = earliest + BATCH;
    found->samples_left = more ? left - BATCH : 0;
}

template <typename Bits>
DEVICE void fill_rectangle(const work_share *own, int64_t row, int column, int64_t rows,
                           Bits bits) {
    const sample_matrix *out = &own->m[OPERAND_OUT];
    const int columns = out->columns - column;
    const offset_pair part = share_of(own, rows * columns);
    NO_UNROLL
    for (int64_t i = part.begin + threadIdx.x; i < part.end; i += blockDim.x) {
        const int64_t down = i / columns;
        *(Bits *)element_of(out, row + down, column + i - down * columns) = bits;
    }
}

// Calls work(share) for each whose window has elements. `Bits` is as wide as an element of out.
template <typename Bits, typename Work>
DEVICE void for_each_share(const jagged_params *params, Work work) {
    Found *found = (Found *)smem;
    if (!begin_kernel(params)) return;
    NO_UNROLL
    for (int index = -1;; index++) {
        if (index < 0 || index == found->count) {
            if (index >= 0 && found->samples_left <= 0) return;
            if (index >= 0) __syncthreads();
            if (threadIdx.x < 32) describe_shares(params, index < 0, found);
            __syncthreads();
            if (found->count == 0) return;
            index = 0;
        }
        const work_share *own = &found->shares[index];
        const sample_matrix *out = &own->m[OPERAND_OUT];
        if (out->used_rows < out->rows || out->used_columns < out->columns) {
            const bool faulty = found->faulty >> index * OPERANDS & 1;
            const Bits bits = faulty ? ~Bits(0) : (Bits)params->problem.fill; // all ones are NaN
            NO_UNROLL
            for (int below = 0; below < 2; below++)
                fill_rectangle(own, below * out->used_rows, below ? 0 : out->used_columns,
                               below ? out->rows - out->used_rows : out->used_rows, bits);
        }
        if (out->used_rows && out->used_columns) work(own);
    }
}

// The aligned bytes that one access moves. A load may take in bytes just outside its tensor, which
// share a granule, and so a page, with an element.
enum { GRANULE = 16 };

DEVICE int phase_of(const void *at) { return (uintptr_t)at % GRANULE; }

// A pointer that comes from shared memory has lost its address space.
template <typename T> DEVICE void store_global(void *at, T value) {
    __builtin_assume(__isGlobal(at));
    *(T *)at = value;
}

// The 16 bytes from `phase` on, of two granules. `Bits` is as wide as an element.
template <typename Bits> DEVICE uint4 shifted(uint4 low, uint4 high, int phase) {
    uint32_t w[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    UNROLL
    for (int i = 0; i < 6; i++) w[i] = phase & 8 ? w[i + 2] : w[i];
    UNROLL
    for (int i = 0; i < 5 && sizeof(Bits) < 8; i++) w[i] = phase & 4 ? w[i + 1] : w[i];
    UNROLL
    for (int i = 0; i < 4 && sizeof(Bits) < 4; i++)
        w[i] = __funnelshift_r(w[i], w[i + 1], 8 * phase);
    return {w[0], w[1], w[2], w[3]};
}

#if MATH == MATH_F16 || MATH == MATH_BF16
typedef uint16_t Element;
#else
typedef uint32_t Element;
#endif

DEVICE float float_of(Element bits) { return load_float(&bits, math_dtype(MATH)); }

DEVICE Element element_from(float x) {
    return sizeof(Element) == 4 ? bits_of_float(x) : pack_halves(x, 0);
}
