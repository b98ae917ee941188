// A map of a simple problem whose matrices are contiguous and made of whole 16-byte vectors. Each
// warp has a work item, and waits for no other.
#include "cuda/jagged/map_ops.cuh"
#include "cuda/jagged/simple.cuh"

enum { PER_THREAD = 4 }; // vectors that a thread has in flight

template <typename Bits> DEVICE void map(const jagged_params *params) {
    const jagged_problem *p = &params->problem;
    const simple_operand *all = params->simple.operands;
    const simple_operand &out = all[OPERAND_OUT], &a = all[OPERAND_A], &b = all[OPERAND_B];
    const unsigned item_id = blockIdx.x * (MAP_VECTORS_THREADS / 32) + threadIdx.x / 32;
    SimpleSample s;
    if (item_id >= params->partition.items || !find_simple_sample(params, item_id, &s)) return;

    const unsigned width = out.pitch / VECTOR_BYTES;
    const unsigned first =
        (s.at.span * params->partition.items_per_span.value + s.at.index) * params->item_size;
    const unsigned end = min(first + params->item_size, rows_of(out, s) * width);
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
    for (; index < end; index += 32 * PER_THREAD, from_a += 32 * PER_THREAD,
                        from_b += 32 * PER_THREAD, to += 32 * PER_THREAD) {
        uint4 x[PER_THREAD], y[PER_THREAD];
        UNROLL
        for (int i = 0; i < PER_THREAD; i++) {
            x[i] = {low, high, low, high};
            if (index + 32 * i < a_end) x[i] = __ldg(from_a + 32 * i);
            if (index + 32 * i < b_end) y[i] = __ldg(from_b + 32 * i);
        }
        UNROLL
        for (int i = 0; i < PER_THREAD; i++) {
            if (index + 32 * i >= end) break;
            if (index + 32 * i < b_end)
                x[i] = index + 32 * i < a_end ? map_vector<Bits>(p->map, x[i], y[i]) : y[i];
            store_global(to + 32 * i, x[i]);
        }
    }
}

KERNEL(MAP_VECTORS_THREADS, 8)(const __grid_constant__ jagged_params params) {
    map_by_dtype(&params);
}
