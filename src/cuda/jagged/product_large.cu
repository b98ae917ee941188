// out = a b by the large GEMM, for large samples and for any strides.
#include "cuda/jagged/params.h"

enum { TILE_COLUMNS = large_gemm_columns(MATH) };
#include "cuda/jagged/large_gemm.cuh"

// The epilogue, through a staging tile that takes the place of the mainloop's stages.
DEVICE void store_tile(const Accumulators *s, const sample_matrix *tile) {
    const StagingTile m = staging_tile_for(tile, scratch());
    if ((misalignment_of(m.first) | m.pitch | tile->columns * ELEMENT) % (2 * ELEMENT) == 0) {
        for_each_pair(s, [&](int row, int column, float x, float y) {
            char *at = m.first + row * m.pitch + column * ELEMENT;
            if (column >= tile->columns) return;
            if (WIDE_ELEMENTS)
                *(float2 *)at = {x, y};
            else
                *(uint32_t *)at = pack_halves(x, y);
        });
    } else {
        for_each_pair(s, [&](int row, int column, float x, float y) {
            Element *at = (Element *)(m.first + row * m.pitch) + column;
            if (column < tile->columns) at[0] = element_from(x);
            if (column + 1 < tile->columns) at[1] = element_from(y);
        });
    }
    __syncthreads();
    store_staging_tile(tile, m);
}

KERNEL(JAGGED_THREADS, 2)
(const __grid_constant__ jagged_params params) {
    if (!begin_work_item<Element>(&params)) return;
    // Tiles are counted down each panel of columns. Their number is found again after each, which
    // spares registers.
    const WorkItem *item = work_item();
    const sample_matrix *out = &item->m[OPERAND_OUT];
    const auto down = [=] { return (out->used_rows + TILE_ROWS - 1U) / TILE_ROWS; };
    NO_UNROLL
    for (unsigned index = item->index;
         index < down() * ((out->used_columns + TILE_COLUMNS - 1U) / TILE_COLUMNS);
         index += item->count) {
        __syncthreads();
        if (threadIdx.x < OPERANDS) {
            const unsigned panel = index < down() ? 0 : index / down();
            describe_tile(&item->m[threadIdx.x], (index - panel * down()) * TILE_ROWS, panel);
        }
        __syncthreads();
        const Accumulators sums = multiply_tile(params.last_vectors);
        __syncthreads();
        const sample_matrix tile = ((Shared *)scratch())->tile[OPERAND_OUT];
        store_tile(&sums, &tile);
    }
}
