// How a warp loads one head of a new token, at any strides, applies RoPE and stores it. A lane has
// one pair of columns in every 64. Loads leave raw bits, so nothing waits until they are used.
#pragma once

#include "core/decode.h"
#include "cuda/ptx/global_memory.cuh"

static_assert(Q_DTYPE == KV_DTYPE, "queries, keys and values are all loaded as a Token");
constexpr ak_dtype TOKEN_DTYPE = Q_DTYPE;
enum { LANE_PAIRS = HEAD_SIZE / 64 };

struct Token {
    uint32_t first[LANE_PAIRS], second[LANE_PAIRS];
};

// RoPE's angles for the lane's pairs, as bits: float32, unless they come from 16-bit tables.
struct CosSin {
    uint32_t cos[LANE_PAIRS], sin[LANE_PAIRS];
};

DEVICE int lane_pair(int i) { return 32 * i + lane_id(); }

// An element that does not exist is 0.
DEVICE uint32_t load_bits(const char *at, ak_dtype dtype, bool exists) {
    return load_either_if(at, exists && dtype == AK_F32, exists && dtype != AK_F32);
}

DEVICE float value_of(uint32_t bits, ak_dtype dtype) {
    return dtype == AK_F16 ? float_of_f16(bits)
                           : float_of_bits(bits << (dtype == AK_BF16 ? 16 : 0));
}

DEVICE uint32_t bits_of(float x) {
    return TOKEN_DTYPE == AK_F32 ? bits_of_float(x) : pack_halves(x, x);
}

DEVICE CosSin load_cos_sin(const rotary *r, int sample, int start, int token) {
    CosSin t = {};
    if (has(&r->cos)) {
        const int row = start + token;
        UNROLL
        for (int i = 0; i < LANE_PAIRS; i++) {
            const bool exists = lane_pair(i) < r->pairs;
            t.cos[i] =
                load_bits(view_at(&r->cos, sample, 0, row, lane_pair(i)), r->cos.dtype, exists);
            t.sin[i] =
                load_bits(view_at(&r->sin, sample, 0, row, lane_pair(i)), r->cos.dtype, exists);
        }
    } else if (r->pairs) {
        UNROLL
        for (int i = 0; i < LANE_PAIRS; i++) {
            const rope_angle by = angle_from_base(r, start + token, lane_pair(i));
            t.cos[i] = bits_of_float(by.cos);
            t.sin[i] = bits_of_float(by.sin);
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
        t.first[i] = load_bits(row + (unsigned)c.first * stride, TOKEN_DTYPE, c.first < columns);
        t.second[i] = load_bits(row + (unsigned)c.second * stride, TOKEN_DTYPE, c.second < columns);
    }
    return t;
}

DEVICE float2 pair_of(const Token &t, int i) {
    return {value_of(t.first[i], TOKEN_DTYPE), value_of(t.second[i], TOKEN_DTYPE)};
}

// Only of use if the pair is one that RoPE turns.
DEVICE float2 rotated_pair(const rotary *r, const CosSin &angles, const Token &t, int i) {
    float2 x = pair_of(t, i);
    rotate_pair({value_of(angles.cos[i], r->cos.dtype), value_of(angles.sin[i], r->cos.dtype)},
                &x.x, &x.y);
    return x;
}

DEVICE void apply_rope(const rotary *r, const CosSin &angles, Token *t) {
    UNROLL
    for (int i = 0; i < LANE_PAIRS; i++) {
        const float2 x = rotated_pair(r, angles, *t, i);
        t->first[i] = lane_pair(i) < r->pairs ? bits_of(x.x) : t->first[i];
        t->second[i] = lane_pair(i) < r->pairs ? bits_of(x.y) : t->second[i];
    }
}

DEVICE void store_bits(char *to, uint32_t bits) {
    if (TOKEN_DTYPE == AK_F32)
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
