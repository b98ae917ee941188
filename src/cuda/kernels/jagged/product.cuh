// out = a b for each sample, tile by tile.
#pragma once

#include "cuda/kernels/jagged/tile.cuh"

DEVICE void store_tile(const Squares *s, const sample_matrix *tile) {
    const Mirror m = mirror_of(tile, room());
    if ((phase_of(m.first) | m.pitch | tile->columns * ELEMENT) % (2 * ELEMENT) == 0) {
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
    store_mirror(tile, m);
}

KERNEL(JAGGED_THREADS, TILE_COLUMNS == 64 && !WIDE_ELEMENTS ? 3 : 2)
(const __grid_constant__ jagged_params params) {
    for_each_share<Element>(&params, [&](const work_share *own) {
        // Tiles are counted down each panel of columns. Their number is found again after each,
        // which spares registers.
        const sample_matrix *out = &own->m[OPERAND_OUT];
        const auto down = [=] { return (out->used_rows + TILE_ROWS - 1U) / TILE_ROWS; };
        const auto part = [=] {
            return share_of(own, down() * ((out->used_columns + TILE_COLUMNS - 1U) / TILE_COLUMNS));
        };
        NO_UNROLL
        for (unsigned index = part().begin; index < part().end; index++) {
            __syncthreads();
            if (threadIdx.x < OPERANDS) {
                const unsigned panel = index < down() ? 0 : index / down();
                describe_tile(&own->m[threadIdx.x], (index - panel * down()) * TILE_ROWS, panel);
            }
            __syncthreads();
            const Squares sums = multiply_tile();
            __syncthreads();
            const sample_matrix tile = ((Shared *)room())->tile[OPERAND_OUT];
            store_tile(&sums, &tile);
        }
    });
}
