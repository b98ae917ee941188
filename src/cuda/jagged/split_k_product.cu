// Split-K: one tile of a long sample's partial, over one segment of its rows, by the large GEMM.
enum { TILE_COLUMNS = 64 };
#include "cuda/jagged/large_gemm.cuh"
#include "cuda/jagged/split_k.cuh"

KERNEL(JAGGED_THREADS, 1)(const __grid_constant__ split_k_params params) {
    const int partial = blockIdx.x / params.ctas_per_split,
              tile = blockIdx.x % params.ctas_per_split;
    const int top = partial / 2 * SEGMENT_ROWS, later = partial % 2;
    LongSample s;
    if (!find_long_sample(&params.problem, top + later * (SEGMENT_ROWS - 1), &s)) return;
    if (later && s.start <= top) return;

    const int begin = max(top - s.start, 0), depth = top + SEGMENT_ROWS - s.start - begin;
    const int width = s.m[OPERAND_OUT].columns, panels = (width + TILE_COLUMNS - 1) / TILE_COLUMNS;
    const int top_row = tile / panels * TILE_ROWS, panel = tile % panels;
    const sample_matrix a = submatrix(&s.m[OPERAND_A], 0, begin, AK_MAX_LENGTH, depth);
    const sample_matrix b = submatrix(&s.m[OPERAND_B], begin, 0, depth, AK_MAX_LENGTH);
    if (threadIdx.x == OPERAND_A) describe_tile(&a, top_row, panel);
    if (threadIdx.x == OPERAND_B) describe_tile(&b, top_row, panel);
    __syncthreads();

    const Accumulators sums = multiply_tile(params.last_vectors);
    float *to = partial_at(&params, partial / 2, later);
    for_each_pair(&sums, [&](int row, int column, float x, float y) {
        row += top_row, column += panel * TILE_COLUMNS;
        if (row < a.used_rows && column < width) to[row * width + column] = x;
        if (row < a.used_rows && column + 1 < width) to[row * width + column + 1] = y;
    });
}
