// out = a b by patches, for any samples.
#include "cuda/jagged/patches.cuh"

template <bool A_ALONG, bool B_ALONG> DEVICE void multiply_piece(const jagged_params *params) {
    if (!find_window<Element>(params)) return;
    const patch_tiling *t = &params->tiling;
    const Piece *own = own_piece();
    const sample_matrix *out = &own->m[OPERAND_OUT], *a = &own->m[OPERAND_A],
                        *b = &own->m[OPERAND_B];
    NO_UNROLL
    for (unsigned index = own->index;; index += own->count) {
        unsigned down = index;
        const int panel = take_digit(&down, (out->used_columns - 1 >> t->column_bits) + 1);
        if (down > out->used_rows - 1 >> t->row_bits) return;
        if (index != own->index) __syncthreads();
        const int top = down << t->row_bits, left = panel << t->column_bits;
        const Tile tile = {
            from_line<true>(moved(out->data, left, ELEMENT), out->row_stride, top),
            from_line<A_ALONG>(a->data, A_ALONG ? a->row_stride : a->column_stride, top),
            from_line<B_ALONG>(b->data, B_ALONG ? b->column_stride : b->row_stride, left),
            min(out->used_rows - top, 1 << t->row_bits),
            min(out->used_columns - left, 1 << t->column_bits),
            a->used_columns};
        multiply_tile(t, new_worker<A_ALONG, B_ALONG>(t), tile);
    }
}
