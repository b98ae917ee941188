// Readies a schedule: resets its ticket counter and, for packed sequences, checks the offsets and
// lists the tiles, longest sequence first. One CTA does a schedule, by a counting sort.
#include "cuda/kernels/ptx.cuh"
#include "cuda/kernels/schedule.h"

enum { CLASSES = 4 * 32 };

// Four classes for each doubling of length, the longest first.
DEVICE int length_class(int rows) {
    return CLASSES - 1 - (int)((bits_of_float((float)rows + 1) - bits_of_float(1)) >> 21);
}

// Turns counts into starts, and returns the total. For one whole warp.
DEVICE unsigned start_classes(unsigned *slots) {
    unsigned total = 0;
    UNROLL for (int at = lane_id(); at < CLASSES; at += 32) {
        const unsigned own = slots[at], through = warp_prefix_sum(own);
        slots[at] = total + through - own;
        total += __shfl_sync(ALL_LANES, through, 31);
    }
    return total;
}

KERNEL(LIST_THREADS, 1)(const __grid_constant__ list_params params) {
    const attention_problem *p = &params.problem;
    const schedule *order = &params.schedules[blockIdx.x];
    follow_previous_kernel();
    if (threadIdx.x == 0) order->list->drawn = 0;
    if (!is_packed(p)) return;

    __shared__ int sound;
    __shared__ unsigned class_slots[CLASSES];
    if (threadIdx.x == 0) sound = p->samples;
    if (threadIdx.x < CLASSES) class_slots[threadIdx.x] = 0;
    __syncthreads();
    for (int sample = threadIdx.x; sample < p->samples; sample += LIST_THREADS)
        if (offsets_fault(p, sample)) atomicMin(&sound, sample);
    __syncthreads();

    sequence s;
    for (int index = threadIdx.x; index < sequence_count(p); index += LIST_THREADS) {
        find_sequence(p, sound, index, &s);
        atomicAdd(&class_slots[length_class(streamed_rows(order, &s))], tiles_in(order, &s));
    }
    __syncthreads();
    if (threadIdx.x < 32) order->list->count = start_classes(class_slots) * order->heads;
    if (threadIdx.x == 32) {
        order->list->sound = sound;
        if (sound < p->samples) record_fault(&order->faults, offsets_fault(p, sound), sound);
    }
    __syncthreads();

    for (int index = threadIdx.x; index < sequence_count(p); index += LIST_THREADS) {
        find_sequence(p, sound, index, &s);
        const int count = tiles_in(order, &s);
        const unsigned first =
            atomicAdd(&class_slots[length_class(streamed_rows(order, &s))], count);
        for (int i = 0; i < count; i++) slots_of(order->list)[first + i] = {index, first};
    }
}
