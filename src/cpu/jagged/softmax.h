/* One share of a sample's softmax, or of its backward. It always runs down the columns of a strip,
 * a lane for each, and so needs no sums across lanes. A long strip is read twice, in pieces. */
#pragma once

#include "core/score.h"
#include "cpu/jagged/packing.h"

enum { STRIP_COLUMNS = 64, STRIP_VECTORS = STRIP_COLUMNS / LANES, PIECE_ROWS = 256 };

typedef struct {
    matrix x, grad, out, transposed;
} strip_scratch;

static strip_scratch take_strip_scratch(arena *from) {
    strip_scratch s;
    s.x = take_rows(from, PIECE_ROWS, STRIP_COLUMNS);
    s.grad = take_rows(from, PIECE_ROWS, STRIP_COLUMNS);
    s.out = take_rows(from, PIECE_ROWS, STRIP_COLUMNS);
    s.transposed = take_rows(from, STRIP_COLUMNS, PIECE_ROWS);
    return s;
}

typedef struct {
    matrix x, grad;
    int rows, vectors;
} piece;

/* In the backward, `sum` is that of x * grad. */
typedef struct {
    vec base[STRIP_VECTORS], sum[STRIP_VECTORS];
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

/* Leaves e^(x - base) in `weights`. */
INLINE void weigh_piece(const piece *in, const strip_sums *sums, matrix weights, vec *totals) {
    for (int j = 0; j < in->vectors; j++) totals[j] = vec_of(0);
    FOR_EACH_VECTOR(in, row, j) {
        const vec weight = vec_exp_from(-87, vector_at(in->x, row, j) - sums->base[j]);
        set_vector(weights, row, j, weight);
        totals[j] += weight;
    }
}

INLINE void fold_piece(const piece *in, bool backward, strip_sums *sums, matrix weights) {
    vec before[STRIP_VECTORS], totals[STRIP_VECTORS];
    for (int j = 0; j < in->vectors; j++) before[j] = sums->base[j], totals[j] = vec_of(0);
    if (backward) {
        FOR_EACH_VECTOR(in, row, j) {
            totals[j] = vec_fma(vector_at(in->x, row, j), vector_at(in->grad, row, j), totals[j]);
        }
    } else {
        FOR_EACH_VECTOR(in, row, j) {
            sums->base[j] = vec_max(vector_at(in->x, row, j), sums->base[j]);
        }
        weigh_piece(in, sums, weights, totals);
    }
    for (int j = 0; j < in->vectors; j++)
        sums->sum[j] = vec_fma(sums->sum[j], vec_exp(before[j] - sums->base[j]), totals[j]);
}

INLINE void finish_piece(const piece *in, bool backward, const strip_sums *sums, matrix out) {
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
    piece in = {.vectors = vectors};
    for (int j = 0; j < STRIP_VECTORS; j++)
        sums.base[j] = vec_of(LOWEST_MAX), sums.sum[j] = vec_of(0);
    for (int pass = 0; pass < 2; pass++) {
        for (int row = 0; row < length; row += PIECE_ROWS) {
            sample_matrix part[OPERANDS];
            for (int i = 0; i < OPERANDS; i++)
                part[i] = part_of(&m[i], row, column, PIECE_ROWS, STRIP_COLUMNS);
            const matrix out = room_for(&part[OPERAND_OUT], dtype, s->out);
            in.rows = part[OPERAND_OUT].used_rows;
            if (pass == 0 || length > PIECE_ROWS) {
                in.x = read_matrix(&part[OPERAND_A], dtype, s->x, s->transposed);
                if (backward)
                    in.grad = read_matrix(&part[OPERAND_B], dtype, s->grad, s->transposed);
            }
            if (pass == 0) {
                fold_piece(&in, backward, &sums, length > PIECE_ROWS ? s->out : out);
                continue;
            }
            vec unused[STRIP_VECTORS];
            if (!backward && length > PIECE_ROWS) weigh_piece(&in, &sums, out, unused);
            finish_piece(&in, backward, &sums, out);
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
