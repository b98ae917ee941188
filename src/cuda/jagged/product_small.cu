// out = a b by the small GEMM, for any samples. A CTA loops over its work item's tiles.
#include "cuda/jagged/small_gemm.cuh"

template <bool A_K_MAJOR, bool B_K_MAJOR>
DEVICE void multiply_work_item(const jagged_params *params) {
    if (!begin_work_item<Element>(params)) return;
    const small_gemm_tiling *t = &params->tiling;
    const WorkItem *item = work_item();
    const sample_matrix *out = &item->m[OPERAND_OUT], *a = &item->m[OPERAND_A],
                        *b = &item->m[OPERAND_B];
    NO_UNROLL
    for (unsigned index = item->index;; index += item->count) {
        unsigned down = index;
        const int panel = take_digit(&down, (out->used_columns - 1 >> t->column_bits) + 1);
        if (down > out->used_rows - 1 >> t->row_bits) return;
        if (index != item->index) __syncthreads();
        const int top = down << t->row_bits, left = panel << t->column_bits;
        const GemmTile tile = {
            from_line<true>(offset_by(out->data, left, ELEMENT), out->row_stride, top),
            from_line<A_K_MAJOR>(a->data, A_K_MAJOR ? a->row_stride : a->column_stride, top),
            from_line<B_K_MAJOR>(b->data, B_K_MAJOR ? b->column_stride : b->row_stride, left),
            min(out->used_rows - top, 1 << t->row_bits),
            min(out->used_columns - left, 1 << t->column_bits),
            a->used_columns};
        multiply_tile(t, thread_layout<A_K_MAJOR, B_K_MAJOR>(t), tile);
    }
}
