// Repacking: copies tensors of any layout to or from ones that the other kernels take. A thread
// moves one 16-byte vector.
#include "cuda/ptx/common.cuh"
#include "cuda/runtime/copy_rows.h"

template <typename Element> DEVICE void copy_vector(const copy_params *c, uint64_t vector) {
    enum { WIDTH = VECTOR_BYTES / sizeof(Element) };
    // Neighbouring threads take what is close in the original, whose elements move one by one.
    const bool transposed = c->original.row_stride == sizeof(Element);
    int row = transposed ? take_digit(&vector, c->rows) : 0;
    const int column = take_digit(&vector, c->row_vectors) * WIDTH,
              head = take_digit(&vector, c->heads);
    if (!transposed) row = take_digit(&vector, c->rows);
    const int sample = vector;
    uint4 *repacked = (uint4 *)view_at(&c->repacked, sample, head, row, column);

    union {
        uint4 whole;
        Element elements[WIDTH];
    } data = {c->back ? *repacked : uint4{}};
    char *first = view_at(&c->original, sample, head, row, column);
    UNROLL
    for (int i = 0; i < WIDTH; i++) {
        Element *original = (Element *)(first + i * c->original.column_stride);
        if (column + i < c->columns && c->back) *original = data.elements[i];
        if (column + i < c->columns && !c->back) data.elements[i] = *original;
    }
    if (!c->back) *repacked = data.whole;
}

KERNEL(COPY_THREADS, 1)(const __grid_constant__ copy_rows_params params) {
    pdl_launch_and_wait();
    unsigned index = 0, first_cta = 0;
    while (blockIdx.x >= params.end_ctas[index]) first_cta = params.end_ctas[index++];
    const copy_params &c = params.copies[index];
    const uint64_t vector = (uint64_t)(blockIdx.x - first_cta) * COPY_THREADS + threadIdx.x;
    if (vector >= copied_vectors(&c)) return;
    if (c.original.dtype == AK_F32)
        copy_vector<uint32_t>(&c, vector);
    else
        copy_vector<uint16_t>(&c, vector);
}
