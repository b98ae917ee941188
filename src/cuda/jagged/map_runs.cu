// A plain map whose matrices are each one run of whole granules. A warp has a piece.
#include "cuda/jagged/combine.cuh"
#include "cuda/jagged/plain.cuh"

enum { OWN = 4 }; // granules that a thread has in flight

template <typename Bits> DEVICE void map(const jagged_params *params) {
    const jagged_problem *p = &params->problem;
    const plain_operand *all = params->plain.operands;
    const plain_operand &out = all[OPERAND_OUT], &a = all[OPERAND_A], &b = all[OPERAND_B];
    const unsigned piece = blockIdx.x * (RUN_THREADS / 32) + threadIdx.x / 32;
    PlainSample s;
    if (piece >= params->division.pieces || !find_plain_sample(params, piece, &s)) return;

    const unsigned width = out.pitch / GRANULE;
    const unsigned first =
        (s.at.run * params->division.each.value + s.at.part) * params->piece_size;
    const unsigned end = min(first + params->piece_size, rows_of(out, s) * width);
    const unsigned used = min(used_rows_of(out, s) * width, end);
    unsigned a_end = min(used_rows_of(a, s) * width, used);
    unsigned b_end = min(used_rows_of(b, s) * width, used);
    if (p->map != AK_ADD) a_end = b_end = min(a_end, b_end);
    const uint32_t low = p->fill, high = p->fill >> 32;
    unsigned index = first + lane_id();
    const uint4 *from_a = (uint4 *)first_row(a, s) + index;
    const uint4 *from_b = (uint4 *)first_row(b, s) + index;
    uint4 *to = (uint4 *)first_row(out, s) + index;
    NO_UNROLL
    for (; index < end; index += 32 * OWN, from_a += 32 * OWN, from_b += 32 * OWN, to += 32 * OWN) {
        uint4 x[OWN], y[OWN];
        UNROLL
        for (int i = 0; i < OWN; i++) {
            x[i] = {low, high, low, high};
            if (index + 32 * i < a_end) x[i] = __ldg(from_a + 32 * i);
            if (index + 32 * i < b_end) y[i] = __ldg(from_b + 32 * i);
        }
        UNROLL
        for (int i = 0; i < OWN; i++) {
            if (index + 32 * i >= end) break;
            if (index + 32 * i < b_end)
                x[i] = index + 32 * i < a_end ? combined<Bits>(p->map, x[i], y[i]) : y[i];
            store_global(to + 32 * i, x[i]);
        }
    }
}

KERNEL(RUN_THREADS, 8)(const __grid_constant__ jagged_params params) { map_own_dtype(&params); }
