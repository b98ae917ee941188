// Puts one element before each sequence of single elements. That is too little work to pay for
// finding a map's regions, so a thread just makes one element of out. A warp's 32 then hold at most
// 32 starts of samples, since no sample of out is empty.
#include "cuda/jagged/work_item.cuh"

template <typename Bits> DEVICE void prepend(const jagged_params *params, int checkers) {
    const jagged_problem *p = &params->problem;
    const jagged *out = &p->operands[OPERAND_OUT];
    const view *a = &p->operands[OPERAND_A].values, *b = &p->operands[OPERAND_B].values;
    const int row = (blockIdx.x - checkers) * JAGGED_THREADS + threadIdx.x;
    const int rows = out->limit + p->samples, lane = lane_id(), top = row - lane;
    if (top >= rows) return;
    if (row < out->limit) prefetch_to_l2(b->data + row * b->row_stride);
    if (row < p->samples) prefetch_to_l2(a->data + row * a->sample_stride);

    const int earliest = find_sample(out, p->samples, top);
    const int first = sample_start(out, max(earliest, 0));
    const int later = earliest + 1 + lane;
    const unsigned ahead = later <= p->samples ? sample_start(out, later) - top : 32;
    const unsigned starts = __reduce_or_sync(ALL_LANES, ahead < 32 ? 1U << ahead : 0) << 31 - lane;
    const int sample = earliest + __popc(starts), place = starts ? __clz(starts) : row - first;
    const unsigned source = row - sample - 1;

    Bits bits = p->fill;
    if ((unsigned)sample < p->samples && place == 0)
        bits = *(const Bits *)(a->data + sample * a->sample_stride);
    else if ((unsigned)sample < p->samples && place <= p->max_length && source < out->limit)
        bits = *(const Bits *)(b->data + source * b->row_stride);
    if (row < rows) *(Bits *)(out->values.data + row * out->values.row_stride) = bits;
}

// The first CTAs have a thread for each offset.
DEVICE void write_offsets(const jagged_params *params) {
    const jagged_problem *p = &params->problem;
    const int sample = blockIdx.x * JAGGED_THREADS + threadIdx.x;
    if (sample > p->samples) return;
    store_integer(&p->new_offsets, sample, sample_start(&p->operands[OPERAND_OUT], sample));
    sample_matrix m;
    const fault kind = find_matrix(p, OPERAND_B, sample, &m);
    if (kind) record_fault(&params->faults, kind, sample);
}

KERNEL(JAGGED_THREADS, 4)(const __grid_constant__ jagged_params params) {
    const int checkers = params.problem.samples / JAGGED_THREADS + 1;
    pdl_launch_and_wait();
    if (blockIdx.x < checkers) return write_offsets(&params);
    switch (dtype_bytes(params.problem.operands[OPERAND_OUT].values.dtype)) {
    case 2: prepend<uint16_t>(&params, checkers); break;
    case 4: prepend<uint32_t>(&params, checkers); break;
    default: prepend<uint64_t>(&params, checkers);
    }
}
