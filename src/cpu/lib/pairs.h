/* Operands for bf16 dot-product instructions, which do two multiply-adds where an FMA does one.
 *
 * A pair is two bf16 that are neighbours along a product's depth, in the place of one float. So a
 * matrix of pairs goes through the same GEMM, at half the depth. Sums stay fp32. */
#pragma once

#include "cpu/lib/packing.h"

INLINE int pairs_for(int count) { return (count + 1) / 2; }

INLINE void pair_rows_as(ak_dtype dtype, matrix to, source from, int rows, int width, bool odd) {
    for (int first = -odd; first < rows; first += 2, to.data += to.pitch) {
        for (int64_t i = 0; i < width; i += LANES) {
            vec halves[2];
            UNROLL
            for (int half = 0; half < 2; half++) {
                const int row = first + half;
                halves[half] =
                    row < 0 || row == rows
                        ? vec_of(0)
                        : load_elements(source_from(from, row).data + i * dtype_bytes(dtype),
                                        dtype);
            }
            vec_store(to.data + i, (vec)vec_pair(halves[0], halves[1]));
        }
    }
}

/* Pairs each row with the next, rounded to bf16. If `odd`, row 0 is the second of its pair. Missing
 * rows are zeros. `from` is fp32 or bf16, and may be `to` itself. */
static void pair_rows(matrix to, source from, int rows, int width, bool odd) {
    if (from.dtype == AK_BF16)
        pair_rows_as(AK_BF16, to, from, rows, width, odd);
    else
        pair_rows_as(AK_F32, to, from, rows, width, odd);
}

/* Pairs each column with the next, which is to round the rows to bf16. `from` may be `to` itself.
 */
static source pair_columns(matrix to, matrix from, int rows, int width) {
    for (int row = 0; row < rows; row++)
        for (int i = 0; i < width; i += LANES)
            store_elements(row_of(to, row) + i / 2, AK_BF16, vec_load(row_of(from, row) + i));
    return (source){(char *)to.data, source_of(to).stride, AK_BF16};
}
