// A warp reads one head of a new token, at any strides, and rotates it. A lane has a pair of
// columns out of every 64. Loads leave raw bits, so that nothing waits for them until they are
// used.
#pragma once

#include "core/decode.h"
#include "cuda/ptx/common.cuh"

constexpr ak_dtype DTYPE = math_dtype(MATH);
enum { LANE_PAIRS = HEAD_SIZE / 64 };

struct Token {
    uint32_t first[LANE_PAIRS], second[LANE_PAIRS];
};

// The same form holds cosines and sines: float32, unless they come from 16-bit tables.
typedef Token Turns;

DEVICE int lane_pair(int i) { return 32 * i + lane_id(); }

// Predicated, since a branch would keep loads apart. What does not exist is 0.
DEVICE uint32_t load_bits(const char *at, ak_dtype dtype, bool exists) {
    uint32_t bits = 0;
    asm volatile("{.reg .pred wide, narrow; setp.ne.b32 wide, %2, 0; setp.ne.b32 narrow, %3, 0;"
                 "@wide ld.global.b32 %0, [%1]; @narrow ld.global.u16 %0, [%1];}"
                 : "+r"(bits)
                 : "l"(at), "r"((int)(exists && dtype == AK_F32)),
                   "r"((int)(exists && dtype != AK_F32)));
    return bits;
}

DEVICE float value_of(uint32_t bits, ak_dtype dtype) {
    return dtype == AK_F16 ? float_of_f16(bits)
                           : float_of_bits(bits << (dtype == AK_BF16 ? 16 : 0));
}

DEVICE uint32_t bits_of(float x) { return DTYPE == AK_F32 ? bits_of_float(x) : pack_halves(x, x); }

DEVICE Turns load_turns(const rotary *r, int sample, int start, int token) {
    Turns t = {};
    if (has(&r->cos)) {
        const int row = table_row(r, start, token);
        UNROLL
        for (int i = 0; i < LANE_PAIRS; i++) {
            const bool exists = lane_pair(i) < r->pairs;
            t.first[i] =
                load_bits(view_at(&r->cos, sample, 0, row, lane_pair(i)), r->cos.dtype, exists);
            t.second[i] =
                load_bits(view_at(&r->sin, sample, 0, row, lane_pair(i)), r->cos.dtype, exists);
        }
    } else if (r->pairs) {
        UNROLL
        for (int i = 0; i < LANE_PAIRS; i++) {
            const turn by = turn_from_base(r, start + token, lane_pair(i));
            t.first[i] = bits_of_float(by.cos);
            t.second[i] = bits_of_float(by.sin);
        }
    }
    return t;
}

// Columns from `columns` on are 0.
DEVICE Token load_token(const rotary *r, const char *row, int64_t stride, int columns) {
    Token t;
    UNROLL
    for (int i = 0; i < LANE_PAIRS; i++) {
        const column_pair c = columns_of_pair(r, lane_pair(i));
        t.first[i] = load_bits(row + (unsigned)c.first * stride, DTYPE, c.first < columns);
        t.second[i] = load_bits(row + (unsigned)c.second * stride, DTYPE, c.second < columns);
    }
    return t;
}

DEVICE void rotate_token(const rotary *r, const Turns &turns, Token *t) {
    UNROLL
    for (int i = 0; i < LANE_PAIRS; i++) {
        const turn by = {value_of(turns.first[i], r->cos.dtype),
                         value_of(turns.second[i], r->cos.dtype)};
        float first = value_of(t->first[i], DTYPE), second = value_of(t->second[i], DTYPE);
        rotate_pair(by, &first, &second);
        t->first[i] = lane_pair(i) < r->pairs ? bits_of(first) : t->first[i];
        t->second[i] = lane_pair(i) < r->pairs ? bits_of(second) : t->second[i];
    }
}

DEVICE void store_bits(char *to, uint32_t bits) {
    if (DTYPE == AK_F32)
        *(uint32_t *)to = bits;
    else
        *(uint16_t *)to = bits;
}

// `place` gives a column's address. A full row of HEAD_SIZE needs no `columns`.
template <typename Place>
DEVICE void store_token(const rotary *r, const Token &t, Place place, int columns = INT32_MAX) {
    UNROLL
    for (int i = 0; i < LANE_PAIRS; i++) {
        const column_pair c = columns_of_pair(r, lane_pair(i));
        if (columns == INT32_MAX || c.first < columns) store_bits(place(c.first), t.first[i]);
        if (columns == INT32_MAX || c.second < columns) store_bits(place(c.second), t.second[i]);
    }
}

// For the whole CTA.
DEVICE bool chosen_are_valid(const decode_problem *d) {
    if (d->chosen_count <= 0) return true;
    bool valid = true;
    NO_UNROLL
    for (int i = threadIdx.x; i < d->chosen_count; i += blockDim.x) valid &= is_chosen_valid(d, i);
    return __syncthreads_and(valid);
}
