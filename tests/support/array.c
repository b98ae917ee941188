#include "support/array.h"

#include "support/scratch.h"

array zeros(int samples, int heads, int rows, int columns) {
    array a = {.shape = {samples, heads, rows, columns}};
    ptrdiff_t count = 1;
    for (int axis = COLUMNS; axis >= SAMPLES; axis--) {
        a.steps[axis] = a.shape[axis] == 1 ? 0 : count;
        count *= a.shape[axis];
    }
    a.data = scratch((size_t)count * sizeof(double));
    return a;
}

array zeros_like(array a) {
    return a.data ? zeros(a.shape[SAMPLES], a.shape[HEADS], a.shape[ROWS], a.shape[COLUMNS]) : a;
}

array copy_of(array a) {
    const array copy = zeros_like(a);
    accumulate(copy, a);
    return copy;
}

array normal(array a, double deviation) {
    FOR_EACH(a, s, h, r, c) * at(&a, s, h, r, c) = deviation * random_normal();
    return a;
}

void fill(array a, double value) { FOR_EACH(a, s, h, r, c) * at(&a, s, h, r, c) = value; }

void scale_array(array a, double factor) { FOR_EACH(a, s, h, r, c) * at(&a, s, h, r, c) *= factor; }

void round_array(array a, precision p) {
    if (p == FP64) return;
    FOR_EACH(a, s, h, r, c) * at(&a, s, h, r, c) = rounded(*at(&a, s, h, r, c), p);
}

array slice(array a, int axis, int begin, int end) {
    if (!a.data) return a;
    a.data += begin * a.steps[axis];
    a.shape[axis] = end - begin;
    return a;
}

array matrix_of(array a, int sample, int head) {
    return slice(slice(a, SAMPLES, sample, sample + 1), HEADS, head, head + 1);
}

array transposed(array matrix) {
    return (array){matrix.data,
                   {1, 1, matrix.shape[COLUMNS], matrix.shape[ROWS]},
                   {0, 0, matrix.steps[COLUMNS], matrix.steps[ROWS]}};
}

array squared(array a) {
    const array result = zeros_like(a);
    FOR_EACH(a, s, h, r, c) * at(&result, s, h, r, c) = *at(&a, s, h, r, c) * *at(&a, s, h, r, c);
    return result;
}

array side_by_side(array a, array b) {
    const int first = a.shape[COLUMNS], both = first + b.shape[COLUMNS];
    const array result = zeros(a.shape[SAMPLES], a.shape[HEADS], a.shape[ROWS], both);
    FOR_EACH(result, s, h, r, c) {
        *at(&result, s, h, r, c) = c < first ? *at(&a, s, h, r, c) : *at(&b, s, h, r, c - first);
    }
    return result;
}

void accumulate(array sum, array term) {
    FOR_EACH(term, s, h, r, c) * at(&sum, s, h, r, c) += *at(&term, s, h, r, c);
}

/* Products are most of the suite's time, so they are blocked, and built for AVX2 too. */
enum { BLOCK = 8, LANES = 4 };
typedef double doubles __attribute__((vector_size(LANES * sizeof(double))));
typedef float floats __attribute__((vector_size(LANES * sizeof(float))));

/* The rows in groups of BLOCK, each group stored column by column. */
static const double *panels_of(array matrix, precision p) {
    const size_t rows = (size_t)matrix.shape[ROWS], depth = (size_t)matrix.shape[COLUMNS];
    double *panels = scratch((rows + BLOCK - 1) / BLOCK * BLOCK * depth * sizeof(double));
    FOR_EACH_CELL(matrix, r, c) {
        const double x = *cell(&matrix, r, c);
        panels[(r / BLOCK * depth + c) * BLOCK + r % BLOCK] = p == TF32 ? round_to_bits(x, 11) : x;
    }
    return panels;
}

#ifdef __x86_64__
#define ALSO_FOR_AVX2 __attribute__((target_clones("avx2", "default")))
#else
#define ALSO_FOR_AVX2
#endif

#define IN_FP32(x) __builtin_convertvector(__builtin_convertvector(x, floats), doubles)

/* Plain code sums in fp32 whatever its dtype, but only in fp32 does that show. */
ALSO_FOR_AVX2 static void multiply_panels(double result[BLOCK][BLOCK], const double *a,
                                          const double *b, ptrdiff_t depth, bool sum_in_fp32) {
    for (int column = 0; column < BLOCK; column += LANES) {
        doubles sums[BLOCK] = {{0}};
        for (ptrdiff_t k = 0; k < depth * BLOCK; k += BLOCK) {
            const doubles row = *(const doubles *)(b + k + column);
            for (int r = 0; r < BLOCK; r++) sums[r] += a[k + r] * row;
            if (sum_in_fp32)
                for (int r = 0; r < BLOCK; r++) sums[r] = IN_FP32(sums[r]);
        }
        for (int r = 0; r < BLOCK; r++)
            for (int c = 0; c < LANES; c++) result[r][column + c] = sums[r][c];
    }
}

array product(array a, array b, precision p) {
    const int rows = a.shape[ROWS], depth = a.shape[COLUMNS], columns = b.shape[COLUMNS];
    const array result = zeros(1, 1, rows, columns);
    const size_t mark = scratch_mark();
    const double *left = panels_of(a, p), *right = panels_of(transposed(b), p);
    for (int row = 0; row < rows; row += BLOCK)
        for (int column = 0; column < columns; column += BLOCK) {
            double block[BLOCK][BLOCK];
            multiply_panels(block, left + (ptrdiff_t)row * depth, right + (ptrdiff_t)column * depth,
                            depth, p == FP32);
            for (int r = 0; r < BLOCK && row + r < rows; r++)
                for (int c = 0; c < BLOCK && column + c < columns; c++)
                    *cell(&result, row + r, column + c) = rounded(block[r][c], p);
        }
    scratch_release(mark);
    return result;
}
