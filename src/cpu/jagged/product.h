/* One share of a sample's product: tiles of out, each summed over blocks of the depth. */
#pragma once

#include "cpu/jagged/packing.h"
#include "cpu/lib/gemm.h"

enum { PRODUCT_ROWS = 256, PRODUCT_COLUMNS = 256, PRODUCT_DEPTH = 128 };

typedef struct {
    matrix a, a_transposed, b, b_transposed, c;
} product_scratch;

static product_scratch take_product_scratch(arena *from) {
    product_scratch s;
    s.a = take_rows(from, PRODUCT_ROWS, PRODUCT_DEPTH);
    s.a_transposed = take_rows(from, PRODUCT_DEPTH, PRODUCT_ROWS);
    s.b = take_rows(from, PRODUCT_DEPTH, PRODUCT_COLUMNS);
    s.b_transposed = take_rows(from, PRODUCT_COLUMNS, PRODUCT_DEPTH);
    s.c = take_rows(from, PRODUCT_ROWS, PRODUCT_COLUMNS);
    return s;
}

/* The microkernel broadcasts single elements of A, so an fp32 A needs no packing. */
static void read_left(gemm_args *m, sample_matrix a, ak_dtype dtype, const product_scratch *s) {
    m->a_transposed = is_column_major(&a, dtype);
    if (m->a_transposed) a = transpose_of(a);
    const bool in_place = dtype == AK_F32 && a.column_stride == sizeof(float);
    m->a = in_place ? float_rows_of(&a) : m->a_transposed ? s->a_transposed : s->a;
    if (!in_place) pack_matrix(m->a, &a, dtype);
}

static void product_tile(const sample_matrix *all, ak_dtype dtype, int row, int column,
                         const product_scratch *s) {
    const sample_matrix out =
        submatrix(&all[OPERAND_OUT], row, column, PRODUCT_ROWS, PRODUCT_COLUMNS);
    gemm_args m = {
        .c = room_for(&out, dtype, s->c), .rows = out.used_rows, .width = out.used_columns};
    int k = 0;
    do { /* a depth of 0 writes zeros */
        const sample_matrix b = submatrix(&all[OPERAND_B], k, column, PRODUCT_DEPTH, m.width);
        read_left(&m, submatrix(&all[OPERAND_A], row, k, m.rows, PRODUCT_DEPTH), dtype, s);
        m.b = source_of(read_matrix(&b, dtype, s->b, s->b_transposed));
        m.depth = b.used_rows;
        m.accumulate = k > 0;
        gemm(&m);
    } while ((k += PRODUCT_DEPTH) < all[OPERAND_B].used_rows);
    if (!is_float_rows(&out, dtype)) unpack_matrix(&out, dtype, m.c);
}

static void product_share(const jagged_problem *p, const work_share *own, arena scratch) {
    const product_scratch s = take_product_scratch(&scratch);
    const sample_matrix *out = &own->m[OPERAND_OUT];
    const int64_t across = divide_up(out->used_columns, PRODUCT_COLUMNS);
    const offset_pair tiles = share_of(own, divide_up(out->used_rows, PRODUCT_ROWS) * across);
    for (int64_t tile = tiles.begin; tile < tiles.end; tile++)
        product_tile(own->m, p->operands[OPERAND_OUT].values.dtype,
                     (int)(tile / across) * PRODUCT_ROWS, (int)(tile % across) * PRODUCT_COLUMNS,
                     &s);
}
