// Copies tensors of any layout to or from ones that the other kernels take. A thread moves a chunk.
#include "cuda/kernels/copy_rows.h"
#include "cuda/kernels/ptx.cuh"

template <typename Element> DEVICE void copy_chunk(const copy_params *c, uint64_t chunk) {
    enum { WIDTH = CHUNK_BYTES / sizeof(Element) };
    // Neighbouring threads take what is close in the original, whose elements move one by one.
    const bool transposed = c->original.row_stride == sizeof(Element);
    int row = transposed ? take_digit(&chunk, c->rows) : 0;
    const int column = take_digit(&chunk, c->row_chunks) * WIDTH,
              head = take_digit(&chunk, c->heads);
    if (!transposed) row = take_digit(&chunk, c->rows);
    const int sample = chunk;
    uint4 *staged = (uint4 *)view_at(&c->staged, sample, head, row, column);

    union {
        uint4 whole;
        Element elements[WIDTH];
    } data = {c->back ? *staged : uint4{}};
    char *first = view_at(&c->original, sample, head, row, column);
    UNROLL
    for (int i = 0; i < WIDTH; i++) {
        Element *original = (Element *)(first + i * c->original.column_stride);
        if (column + i < c->columns && c->back) *original = data.elements[i];
        if (column + i < c->columns && !c->back) data.elements[i] = *original;
    }
    if (!c->back) *staged = data.whole;
}

KERNEL(COPY_THREADS, 1)(const __grid_constant__ copy_rows_params params) {
    follow_previous_kernel();
    unsigned index = 0, first_cta = 0;
    while (blockIdx.x >= params.end_ctas[index]) first_cta = params.end_ctas[index++];
    const copy_params &c = params.copies[index];
    const uint64_t chunk = (uint64_t)(blockIdx.x - first_cta) * COPY_THREADS + threadIdx.x;
    if (chunk >= copied_chunks(&c)) return;
    if (c.original.dtype == AK_F32)
        copy_chunk<uint32_t>(&c, chunk);
    else
        copy_chunk<uint16_t>(&c, chunk);
}
