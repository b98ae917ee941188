// Attention's two kinds of product by wgmma: rows with rows, as in Q K^T, and weights with rows, as
// in P V.
#pragma once

#include "cuda/lib/sm90_matrix.cuh"
#include "cuda/ptx/wgmma.cuh"

// Issues and commits d = (64 rows of own) (N rows of block)^T, in pieces of WIDTH. The first HELD
// steps of own are in registers, which spares shared memory's bandwidth.
template <int N, int COLUMNS, int HELD = 0, int WIDTH = N, int OWN_ROWS, int BLOCK_ROWS>
DEVICE void issue_row_products(float *d, Operand<OWN_ROWS> own, Operand<BLOCK_ROWS> block,
                               const uint32_t *held = nullptr) {
    forget<N / 2>(d);
    wgmma_fence();
    UNROLL
    for (int row = 0; row < N; row += WIDTH, d += WIDTH / 2) {
        UNROLL
        for (int i = 0; i < COLUMNS / 16; i++) {
            const uint32_t a = step_of<ALONG_COLUMNS>(own, i);
            const uint32_t b = step_of<ALONG_COLUMNS>(block, i) + row * SLAB_ROW_BYTES / 16;
            if (HELD > 0 && i < HELD)
                wgmma<WIDTH, ALONG_COLUMNS>(d, held + 4 * i, b, i > 0);
            else
                wgmma<WIDTH, ALONG_COLUMNS, ALONG_COLUMNS>(d, a, b, i > 0);
        }
    }
    wgmma_commit();
}

// Issues sum += weights (N rows of block), between the caller's fence and commit.
template <int N, int COLUMNS, int ROWS>
DEVICE void issue_weighted_rows(float *sum, const uint32_t *weights,
                                char (*block)[ROWS][SLAB_ROW_BYTES], bool accumulate,
                                int first_row = 0) {
    const auto rows = operand<DOWN_ROWS>(block, first_row);
    UNROLL
    for (int i = 0; i < N / 16; i++)
        wgmma<COLUMNS, DOWN_ROWS>(sum, weights + 4 * i, step_of<DOWN_ROWS>(rows, i),
                                  i > 0 || accumulate);
}
