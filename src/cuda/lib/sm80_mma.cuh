// Products by mma.sync, in 16 x 16 fragments, with the same interface for every kind of arithmetic.
#pragma once

#include "cuda/lib/fragment.cuh"
#include "cuda/lib/sm80_rows.cuh"

#if MATH == MATH_F16 || MATH == MATH_BF16

struct Fragment {
    uint32_t r[4];
};

template <bool TRANSPOSED = false> DEVICE Fragment left_from_rows(Row *rows, int step) {
    Fragment a;
    ldmatrix_x4(a.r, row_byte(rows, lane_id() % 16, lane_id() / 16 * 16, 32 * step));
    return a;
}

DEVICE Fragment left_from_scores(const float *s) {
    Fragment a;
    pack_operand<8>(a.r, s);
    return a;
}

// The right operand whose columns are these 16 rows.
template <bool TRANSPOSED = false> DEVICE Fragment right_along_columns(Row *rows, int step) {
    Fragment b;
    const int row = lane_id() % 8 + lane_id() / 16 * 8;
    ldmatrix_x4(b.r, row_byte(rows, row, lane_id() / 8 % 2 * 16, 32 * step));
    return b;
}

// The right operand whose rows are these 16 rows.
DEVICE Fragment right_down_rows(Row *rows, int step) {
    Fragment b;
    ldmatrix_x4_trans(b.r, row_byte(rows, lane_id() % 16, lane_id() / 16 * 16, 32 * step));
    return b;
}

template <int DEPTH, bool TRANSPOSED = false>
DEVICE void multiply_add(float *d, const Fragment (&left)[DEPTH], const Fragment (&right)[DEPTH]) {
    static_assert(DEPTH == 1);
    const Fragment &a = *left, &b = *right;
    UNROLL
    for (int n = 0; n < 2; n++) mma_m16n8k16(d + 4 * n, a.r, b.r + 2 * n);
}

DEVICE void write_fragment(Row *rows, int step, const float *x) {
    UNROLL
    for (int i = 0; i < 4; i++)
        *(uint32_t *)row_byte(rows + i % 2 * 8, lane_id() / 4, lane_id() % 4 * 4,
                              32 * step + i / 2 * 16) = pack_halves(x[2 * i], x[2 * i + 1]);
}

#else

// 3xTF32: a float is high + low, each with TF32's 11 bits. MATH_TF32 drops low.
struct Fragment {
    uint32_t high[8], low[8];
};

// Truncating is one instruction shorter. One of the two operands must be rounded, or the dropped
// product of the lows would always have the same sign.
enum Split { ROUNDED, TRUNCATED };

template <Split SPLIT> DEVICE Fragment split(const uint32_t *bits) {
    Fragment x;
    UNROLL
    for (int i = 0; i < 8; i++) {
        if (MATH == MATH_TF32) {
            x.high[i] = cvt_rna_tf32(__uint_as_float(bits[i]));
            continue;
        }
        x.high[i] = (SPLIT == ROUNDED ? bits[i] + 0x1000 : bits[i]) & ~0x1fffU;
        x.low[i] = __float_as_uint(__uint_as_float(bits[i]) - __uint_as_float(x.high[i]));
    }
    return x;
}

template <bool TRANSPOSED = false> DEVICE Fragment left_from_rows(Row *rows, int step) {
    uint32_t bits[8];
    UNROLL
    for (int half = 0; half < 2; half++)
        ldmatrix_x4(bits + 4 * half,
                    row_byte(rows, lane_id() % 16, lane_id() / 16 * 16, 64 * step + 32 * half));
    return split < TRANSPOSED ? TRUNCATED : ROUNDED > (bits);
}

// The instruction wants columns t and t + 4 of a thread that holds 2t and 2t + 1. The sum's order
// does not matter, so right_down_rows reads its rows in the same order instead.
DEVICE Fragment left_from_scores(const float *s) {
    uint32_t bits[8];
    UNROLL
    for (int i = 0; i < 8; i++) bits[i] = __float_as_uint(s[i / 4 * 4 + i % 2 * 2 + i / 2 % 2]);
    return split<ROUNDED>(bits);
}

template <bool TRANSPOSED = false> DEVICE Fragment right_along_columns(Row *rows, int step) {
    uint32_t bits[8];
    UNROLL
    for (int n = 0; n < 2; n++)
        ldmatrix_x4(bits + 4 * n,
                    row_byte(rows + 8 * n, lane_id() % 8, lane_id() / 8 * 16, 64 * step));
    return split < TRANSPOSED ? ROUNDED : TRUNCATED > (bits);
}

// Wider loads would fill pairs of registers along the wrong axis, and cost more in moves.
DEVICE Fragment right_down_rows(Row *rows, int step) {
    uint32_t bits[8];
    UNROLL
    for (int i = 0; i < 8; i++) {
        const int row = lane_id() % 4 * 2 + i % 2, column = 16 * step + i / 4 * 8;
        bits[i] =
            *(const uint32_t *)row_byte(rows + i / 2 % 2 * 8, row, lane_id() / 4 * 4, 4 * column);
    }
    return split<TRUNCATED>(bits);
}

// A 16 x 8 result over 16 terms.
DEVICE void mma_tf32(float *d, const uint32_t *a, const uint32_t *b) {
    UNROLL
    for (int half = 0; half < 2; half++) mma_m16n8k8(d, a + 4 * half, b + 2 * half);
}

// Tensor cores round their sums toward zero, which over a long sum costs far more than float32's
// accuracy. So they sum only DEPTH fragments, small terms first.
template <int DEPTH, bool TRANSPOSED = false>
DEVICE void multiply_add(float *d, const Fragment (&a)[DEPTH], const Fragment (&b)[DEPTH]) {
    UNROLL
    for (int n = 0; n < 8; n += 4) {
        if (MATH == MATH_TF32) {
            mma_tf32(d + n, a->high, b->high + n);
            continue;
        }
        float sum[4] = {};
        UNROLL
        for (int k = 0; k < DEPTH; k++) {
            if (!TRANSPOSED) mma_tf32(sum, a[k].low, b[k].high + n);
            mma_tf32(sum, a[k].high, b[k].low + n);
            if (TRANSPOSED) mma_tf32(sum, a[k].low, b[k].high + n);
        }
        UNROLL
        for (int k = 0; k < DEPTH; k++) mma_tf32(sum, a[k].high, b[k].high + n);
        UNROLL
        for (int i = 0; i < 4; i++) d[n + i] += sum[i];
    }
}

DEVICE void write_fragment(Row *rows, int step, const float *x) {
    UNROLL
    for (int i = 0; i < 4; i++)
        *(float2 *)row_byte(rows + i % 2 * 8, lane_id() / 4, lane_id() % 4 * 8,
                            64 * step + i / 2 * 32) = {x[2 * i], x[2 * i + 1]};
}

#endif

// d += a b, for one fragment.
DEVICE void multiply_add(float *d, const Fragment &a, const Fragment &b) {
    multiply_add<1>(d, {a}, {b});
}

// 3xTF32 products take two fragments at once, which saves additions, if registers allow.
CONSTEXPR int depth_for(int fragments, int m_tiles) {
    return MATH == MATH_F32 && fragments % 2 == 0 && m_tiles == 1 && HEAD_SIZE == 64 ? 2 : 1;
}

// 3xTF32 products cost enough to skip the zeros that pad a head to its bucket, which is at least
// half full.
DEVICE bool is_needed(int step, int columns) {
    return MATH != MATH_F32 || (HEAD_SIZE <= 64 && !SCORE_MODS) || step < STEPS / 2 ||
           16 * step < columns;
}

// A sum has all the columns, or every other 32 of them. This is where its fragment i belongs.
template <int SIZE> CONSTEXPR int step_of_fragment(int i) {
    return SIZE == HEAD_SIZE / 2 ? i : i / 2 * 4 + i % 2;
}

template <bool TRANSPOSED, int DEPTH, int M_TILES, int COUNT>
DEVICE void add_row_products(float (&s)[M_TILES][COUNT], Row *own, Row *block, int step) {
    Fragment a[M_TILES][DEPTH], b[DEPTH];
    UNROLL
    for (int i = 0; i < M_TILES * DEPTH; i++)
        a[i / DEPTH][i % DEPTH] =
            left_from_rows<TRANSPOSED>(own + WARP_ROWS * (i / DEPTH), step + i % DEPTH);
    UNROLL
    for (int n = 0; n < COUNT / 8; n++) {
        UNROLL
        for (int k = 0; k < DEPTH; k++)
            b[k] = right_along_columns<TRANSPOSED>(block + 16 * n, step + k);
        UNROLL
        for (int m = 0; m < M_TILES; m++) multiply_add<DEPTH, TRANSPOSED>(s[m] + 8 * n, a[m], b);
    }
}

// s = own block^T, for the warp's m16 tiles. TRANSPOSED rounds as block own^T would: a
// large score that differs from the forward's in its last bits has a visibly wrong weight.
template <bool TRANSPOSED = false, int M_TILES, int COUNT>
DEVICE void multiply_rows(float (&s)[M_TILES][COUNT], Row *own, Row *block,
                          int columns = HEAD_SIZE) {
    // 3xTF32 products are so long that unrolling them only costs registers. But each is a chain,
    // and a block of one fragment has too few of those to keep the tensor core busy.
    constexpr int DEPTH = depth_for(STEPS, M_TILES);
    constexpr int AT_ONCE = MATH != MATH_F32 ? STEPS : COUNT == 8 ? 2 : DEPTH;
    UNROLL
    for (int i = 0; i < M_TILES * COUNT; i++) s[i / COUNT][i % COUNT] = 0;
    NO_UNROLL
    for (int first = 0; first < STEPS && is_needed(first, columns); first += AT_ONCE) {
        UNROLL
        for (int step = 0; step < AT_ONCE; step += DEPTH)
            add_row_products<TRANSPOSED, DEPTH>(s, own, block, first + step);
    }
}

// The same for rows that are held in registers.
template <int M_TILES, int COUNT>
DEVICE void multiply_held_rows(float (&s)[M_TILES][COUNT], const Fragment (&own)[M_TILES][STEPS],
                               Row *block) {
    UNROLL
    for (int i = 0; i < M_TILES * COUNT; i++) s[i / COUNT][i % COUNT] = 0;
    UNROLL
    for (int i = 0; i < STEPS * COUNT / 8; i++) {
        const int step = i / (COUNT / 8), n = i % (COUNT / 8);
        const Fragment b = right_along_columns(block + 16 * n, step);
        UNROLL
        for (int m = 0; m < M_TILES; m++) multiply_add(s[m] + 8 * n, own[m][step], b);
    }
}

// Adds the same for another slice of the columns.
template <bool TRANSPOSED = false, int M_TILES, int COUNT>
DEVICE void add_slice_product(float (&s)[M_TILES][COUNT], Row *own, Row *block, int columns) {
    float product[M_TILES][COUNT];
    multiply_rows<TRANSPOSED>(product, own, block, columns);
    UNROLL
    for (int i = 0; i < M_TILES * COUNT; i++)
        s[i / COUNT][i % COUNT] += product[i / COUNT][i % COUNT];
}

// sum += weights block.
template <int M_TILES, int SIZE, int COUNT>
DEVICE void add_weighted_rows(float (&sum)[M_TILES][SIZE], const float (&weights)[M_TILES][COUNT],
                              Row *block, int columns = HEAD_SIZE) {
    constexpr int DEPTH = depth_for(COUNT / 8, M_TILES);
    UNROLL
    for (int n = 0; n < COUNT / 8; n += DEPTH) {
        Fragment a[M_TILES][DEPTH], b[DEPTH];
        UNROLL
        for (int i = 0; i < M_TILES * DEPTH; i++)
            a[i / DEPTH][i % DEPTH] = left_from_scores(weights[i / DEPTH] + 8 * (n + i % DEPTH));
        UNROLL
        for (int i = 0; i < SIZE / 8; i++) {
            const int step = step_of_fragment<SIZE>(i);
            if (step % 2 == 0 && !is_needed(step, columns)) break;
            UNROLL
            for (int k = 0; k < DEPTH; k++) b[k] = right_down_rows(block + 16 * (n + k), step);
            UNROLL
            for (int m = 0; m < M_TILES; m++) multiply_add(sum[m] + 8 * i, a[m], b);
        }
    }
}

// Writes an m16 tile of such a sum, times a factor for each row, to 16 rows.
template <int SIZE> DEVICE void write_sum(const float *sum, const float *factor, Row *rows) {
    __syncwarp();
    UNROLL
    for (int fragment = 0; fragment < SIZE / 8; fragment++) {
        float x[8];
        UNROLL
        for (int i = 0; i < 8; i++) x[i] = sum[8 * fragment + i] * factor[row_of(i)];
        write_fragment(rows, step_of_fragment<SIZE>(fragment), x);
    }
}

// Stores it through the warp's own rows.
DEVICE void store_sum(const float *sum, const float *factor, Row *own, Rows to) {
    write_sum<HEAD_SIZE / 2>(sum, factor, own);
    store_m_tile(own, to);
}
