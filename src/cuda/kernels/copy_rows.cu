// Copies a tensor of any layout to or from one that the other kernels take. A thread moves a chunk.
#include "cuda/kernels/copy_rows.h"
#include "cuda/kernels/ptx.cuh"

template <typename Element> DEVICE void copy_chunk(const copy_params *c, uint64_t chunk) {
    enum { WIDTH = CHUNK_BYTES / sizeof(Element) };
    const uint64_t line = chunk / c->row_chunks, token = line / c->heads;
    const int column = chunk % c->row_chunks * WIDTH, head = line % c->heads;
    const int row = token % c->rows, sample = token / c->rows;
    uint4 *staged = (uint4 *)view_at(&c->staged, sample, head, row, column);

    union {
        uint4 whole;
        Element elements[WIDTH];
    } data = {c->back ? *staged : uint4{}};
    UNROLL for (int i = 0; i < WIDTH; i++) {
        Element *original = (Element *)view_at(&c->original, sample, head, row, column + i);
        if (column + i < c->columns && c->back) *original = data.elements[i];
        if (column + i < c->columns && !c->back) data.elements[i] = *original;
    }
    if (!c->back) *staged = data.whole;
}

KERNEL(COPY_THREADS, 1)(const __grid_constant__ copy_params c) {
    const uint64_t chunk = (uint64_t)blockIdx.x * COPY_THREADS + threadIdx.x;
    if (chunk >= copied_chunks(&c)) return;
    if (c.original.dtype == AK_F32)
        copy_chunk<uint32_t>(&c, chunk);
    else
        copy_chunk<uint16_t>(&c, chunk);
}
