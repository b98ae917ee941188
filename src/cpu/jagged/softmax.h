/* One share of a sample's softmax, or of its backward. The softmax always runs down the columns
 * of a strip, a lane for each, and so needs no sums across lanes. A strip that is longer than
 * one block is read twice: by an online softmax, and then to normalise. */
#pragma once

#include "core/score.h"
#include "cpu/jagged/packing.h"

enum { STRIP_COLUMNS = 64, STRIP_VECTORS = STRIP_COLUMNS / LANES, SOFTMAX_ROWS = 256 };

typedef struct {
    matrix x, grad, out, transposed;
} strip_scratch;

static strip_scratch take_strip_scratch(arena *from) {
    strip_scratch s;
    s.x = take_rows(from, SOFTMAX_ROWS, STRIP_COLUMNS);
    s.grad = take_rows(from, SOFTMAX_ROWS, STRIP_COLUMNS);
    s.out = take_rows(from, SOFTMAX_ROWS, STRIP_COLUMNS);
    s.transposed = take_rows(from, STRIP_COLUMNS, SOFTMAX_ROWS);
    return s;
}

typedef struct {
    matrix x, grad;
    int rows, vectors;
} strip_block;

/* In the backward, `sum` is that of x * grad. */
typedef struct {
    vec row_max[STRIP_VECTORS], sum[STRIP_VECTORS];
} strip_sums;

#define FOR_EACH_VECTOR(in, row, j)                                                                \
    for (int row = 0; row < (in)->rows; row++)                                                     \
        for (int j = 0; j < (in)->vectors; j++)

INLINE vec vector_at(matrix m, int row, int vector) {
    return vec_load(row_of(m, row) + (int64_t)vector * LANES);
}

INLINE void set_vector(matrix m, int row, int vector, vec x) {
    vec_store(row_of(m, row) + (int64_t)vector * LANES, x);
}

/* Leaves e^(x - row_max) in `weights`, and their sums in `totals`. */
INLINE void exponentiate_block(const strip_block *in, const strip_sums *sums, matrix weights,
                               vec *totals) {
    for (int j = 0; j < in->vectors; j++) totals[j] = vec_of(0);
    FOR_EACH_VECTOR(in, row, j) {
        const vec weight = vec_exp_from(-87, vector_at(in->x, row, j) - sums->row_max[j]);
        set_vector(weights, row, j, weight);
        totals[j] += weight;
    }
}

INLINE void accumulate_block(const strip_block *in, bool backward, strip_sums *sums,
                             matrix weights) {
    vec before[STRIP_VECTORS], totals[STRIP_VECTORS];
    for (int j = 0; j < in->vectors; j++) before[j] = sums->row_max[j], totals[j] = vec_of(0);
    if (backward) {
        FOR_EACH_VECTOR(in, row, j) {
            totals[j] = vec_fma(vector_at(in->x, row, j), vector_at(in->grad, row, j), totals[j]);
        }
    } else {
        FOR_EACH_VECTOR(in, row, j) {
            sums->row_max[j] = vec_max(vector_at(in->x, row, j), sums->row_max[j]);
        }
        exponentiate_block(in, sums, weights, totals);
    }
    for (int j = 0; j < in->vectors; j++)
        sums->sum[j] = vec_fma(sums->sum[j], vec_exp(before[j] - sums->row_max[j]), totals[j]);
}

INLINE void finish_block(const strip_block *in, bool backward, const strip_sums *sums, matrix out) {
    vec norm[STRIP_VECTORS];
    for (int j = 0; j < in->vectors; j++)
        norm[j] = vec_select(sums->sum[j] == 0, vec_of(0), 1 / sums->sum[j]);
    FOR_EACH_VECTOR(in, row, j) {
        set_vector(out, row, j,
                   backward
                       ? vector_at(in->x, row, j) * (vector_at(in->grad, row, j) - sums->sum[j])
                       : vector_at(out, row, j) * norm[j]);
    }
}

/* A constant `vectors` keeps the sums in registers. */
INLINE void softmax_strip(const sample_matrix *m, ak_dtype dtype, bool backward, int column,
                          int vectors, const strip_scratch *s) {
    const int length = m[OPERAND_OUT].used_rows;
    strip_sums sums;
    strip_block in = {.vectors = vectors};
    for (int j = 0; j < STRIP_VECTORS; j++)
        sums.row_max[j] = vec_of(LOWEST_MAX), sums.sum[j] = vec_of(0);
    for (int pass = 0; pass < 2; pass++) {
        for (int row = 0; row < length; row += SOFTMAX_ROWS) {
            sample_matrix part[OPERANDS];
            for (int i = 0; i < OPERANDS; i++)
                part[i] = submatrix(&m[i], row, column, SOFTMAX_ROWS, STRIP_COLUMNS);
            const matrix out = room_for(&part[OPERAND_OUT], dtype, s->out);
            in.rows = part[OPERAND_OUT].used_rows;
            if (pass == 0 || length > SOFTMAX_ROWS) {
                in.x = read_matrix(&part[OPERAND_A], dtype, s->x, s->transposed);
                if (backward)
                    in.grad = read_matrix(&part[OPERAND_B], dtype, s->grad, s->transposed);
            }
            if (pass == 0) {
                accumulate_block(&in, backward, &sums, length > SOFTMAX_ROWS ? s->out : out);
                continue;
            }
            vec unused[STRIP_VECTORS];
            if (!backward && length > SOFTMAX_ROWS) exponentiate_block(&in, &sums, out, unused);
            finish_block(&in, backward, &sums, out);
            write_matrix(&part[OPERAND_OUT], dtype, out, s->transposed);
        }
    }
}

static void softmax_share(const jagged_problem *p, const work_share *own, arena scratch) {
    const strip_scratch s = take_strip_scratch(&scratch);
    const ak_dtype dtype = p->operands[OPERAND_OUT].values.dtype;
    const bool backward = has(&p->operands[OPERAND_B].values);
    sample_matrix m[OPERANDS];
    for (int i = 0; i < OPERANDS; i++) m[i] = p->down_columns ? own->m[i] : transpose_of(own->m[i]);
    const int columns = m[OPERAND_OUT].used_columns;
    const offset_pair strips = share_of(own, divide_up(columns, STRIP_COLUMNS));
    for (int column = (int)strips.begin * STRIP_COLUMNS; column < strips.end * STRIP_COLUMNS;
         column += STRIP_COLUMNS) {
        if (columns - column >= STRIP_COLUMNS)
            softmax_strip(m, dtype, backward, column, STRIP_VECTORS, &s);
        else
            softmax_strip(m, dtype, backward, column, vectors_for(columns - column), &s);
    }
}
