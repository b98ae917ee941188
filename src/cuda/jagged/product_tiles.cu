// out = a b in large tiles, for large samples and for any strides.
#include "cuda/jagged/params.h"

enum { TILE_COLUMNS = product_tile_columns(MATH) };
#include "cuda/jagged/tile.cuh"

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

KERNEL(JAGGED_THREADS, 2)
(const __grid_constant__ jagged_params params) {
    if (!find_window<Element>(&params)) return;
    // Tiles are counted down each panel of columns. Their number is found again after each, which
    // spares registers.
    const Piece *own = own_piece();
    const sample_matrix *out = &own->m[OPERAND_OUT];
    const auto down = [=] { return (out->used_rows + TILE_ROWS - 1U) / TILE_ROWS; };
    NO_UNROLL
    for (unsigned index = own->index;
         index < down() * ((out->used_columns + TILE_COLUMNS - 1U) / TILE_COLUMNS);
         index += own->count) {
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
}
