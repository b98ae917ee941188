// out = a b for a plain problem, by patches. A CTA has one tile.
#include "cuda/jagged/patches.cuh"
#include "cuda/jagged/plain.cuh"

// Zeros for the rows of the run that lie past the window.
DEVICE void fill_rest(const jagged_params *params, const PlainSample &s, Strided out, int top,
                      int columns) {
    const int end = min(s.rows - top, 1 << params->division.run_bits);
    NO_UNROLL
    for (int row = max(s.used_rows - top, 0) + threadIdx.x / 32; row < end;
         row += blockDim.x / 32) {
        NO_UNROLL
        for (int column = lane_id(); column < columns; column += 32)
            store_global<Element>(moved(out.data, row, out.stride) + column * ELEMENT, 0);
    }
}

template <bool A_ALONG, bool B_ALONG> DEVICE void multiply_piece(const jagged_params *params) {
    const jagged *given = params->problem.operands;
    const plain_operand *all = params->plain.operands;
    const plain_operand &out = all[OPERAND_OUT], &a = all[OPERAND_A], &b = all[OPERAND_B];
    const patch_tiling *t = &params->tiling;
    const auto worker = new_worker<A_ALONG, B_ALONG>(t);
    const unsigned part = modulo(blockIdx.x, params->division.each);
    const unsigned down = quotient(part, t->panels);
    const int left = pinned(part - down * t->panels.value << t->column_bits);
    const int columns = pinned(min(given[OPERAND_OUT].columns - left, 1 << t->column_bits));
    int top = pinned(down << t->row_bits);
    PlainSample s;
    if (!find_plain_sample(params, blockIdx.x, &s)) return;
    top += s.at.run << params->division.run_bits;
    const int rows = min(used_rows_of(out, s) - top, 1 << t->row_bits);
    const Strided to = from_line<true>(moved(first_row(out, s), left, ELEMENT), out.pitch, top);
    if ((s.rows - s.used_rows & out.jagged) > 0) fill_rest(params, s, to, top, columns);
    if (rows <= 0) return;
    const int depth = out.jagged ? given[OPERAND_A].columns : s.used_rows;
    multiply_tile(t, worker,
                  {to, from_line<A_ALONG>(first_row(a, s), a.pitch, top),
                   from_line<B_ALONG>(first_row(b, s), b.pitch, left), rows, columns, depth});
}
