// out = a b by the small GEMM, for a simple problem. A CTA has one tile, and works out all that it
// can before it waits for the previous kernel and the offsets.
#include "cuda/jagged/simple.cuh"
#include "cuda/jagged/small_gemm.cuh"

// Zeros for the rows of the span that lie past the window.
DEVICE void fill_rest(const jagged_params *params, const SimpleSample &s, Strided out, int top,
                      int columns) {
    const int end = min(s.rows - top, 1 << params->partition.span_bits);
    NO_UNROLL
    for (int row = max(s.used_rows - top, 0) + threadIdx.x / 32; row < end;
         row += blockDim.x / 32) {
        NO_UNROLL
        for (int column = lane_id(); column < columns; column += 32)
            store_global<Element>(offset_by(out.data, row, out.stride) + column * ELEMENT, 0);
    }
}

template <bool A_K_MAJOR, bool B_K_MAJOR>
DEVICE void multiply_work_item(const jagged_params *params) {
    const jagged *given = params->problem.operands;
    const simple_operand *all = params->simple.operands;
    const simple_operand &out = all[OPERAND_OUT], &a = all[OPERAND_A], &b = all[OPERAND_B];
    const small_gemm_tiling *t = &params->tiling;
    const auto layout = thread_layout<A_K_MAJOR, B_K_MAJOR>(t);
    const unsigned index = modulo(blockIdx.x, params->partition.items_per_span);
    const unsigned down = quotient(index, t->panels);
    const int left = computed_now(index - down * t->panels.value << t->column_bits);
    const int columns = computed_now(min(given[OPERAND_OUT].columns - left, 1 << t->column_bits));
    int top = computed_now(down << t->row_bits);
    SimpleSample s;
    if (!find_simple_sample(params, blockIdx.x, &s)) return;
    top += s.at.span << params->partition.span_bits;
    const int rows = min(used_rows_of(out, s) - top, 1 << t->row_bits);
    const Strided to = from_line<true>(offset_by(first_row(out, s), left, ELEMENT), out.pitch, top);
    if ((s.rows - s.used_rows & out.jagged) > 0) fill_rest(params, s, to, top, columns);
    if (rows <= 0) return;
    const int depth = out.jagged ? given[OPERAND_A].columns : s.used_rows;
    multiply_tile(t, layout,
                  {to, from_line<A_K_MAJOR>(first_row(a, s), a.pitch, top),
                   from_line<B_K_MAJOR>(first_row(b, s), b.pitch, left), rows, columns, depth});
}
