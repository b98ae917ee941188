// A map's elementwise arithmetic. `Bits` is an integer as wide as an element of out.
#pragma once

#include "core/jagged_map.h"
#include "cuda/jagged/work_item.cuh"

#if MATH == MATH_ANY // integers, which are their own values

template <typename Bits> DEVICE Bits value_at(const char *at, ak_dtype) {
    return __ldg((const Bits *)at);
}
template <typename Bits> DEVICE Bits bits_of(Bits value) { return value; }

template <typename Bits> DEVICE uint4 map_vector(ak_map map, uint4 a, uint4 b) {
    Bits x[VECTOR_BYTES / sizeof(Bits)], y[VECTOR_BYTES / sizeof(Bits)];
    memcpy(x, &a, VECTOR_BYTES), memcpy(y, &b, VECTOR_BYTES);
    UNROLL
    for (int i = 0; i < COUNT_OF(x); i++) x[i] = MAPPED(map, x[i], y[i]);
    memcpy(&a, x, VECTOR_BYTES);
    return a;
}

#else

template <typename Bits> DEVICE float value_at(const char *at, ak_dtype dtype) {
    if (dtype == math_dtype(MATH)) return float_of(__ldg((const Bits *)at));
    return dtype == AK_BOOL ? __ldg(at) != 0 : load_float(at, dtype);
}

DEVICE Element bits_of(float value) { return element_from(value); }

// Every map is one FMA, and so rounds once. For halves, that gives the same bits as rounding to
// float32 first.
DEVICE uint32_t fma_word(uint32_t a, uint32_t b, uint32_t c) {
    if (MATH == MATH_F32)
        return bits_of_float(fmaf(float_of_bits(a), float_of_bits(b), float_of_bits(c)));
    return fma_halves(a, b, c);
}

template <typename Bits> DEVICE uint4 map_vector(ak_map map, uint4 a, uint4 b) {
    const auto word = [](float x) {
        return MATH == MATH_F32 ? bits_of_float(x) : pack_halves(x, x);
    };
    const uint32_t sign = word(map == AK_SUBTRACT ? -1 : 1), nothing = word(-0.0F);
    const auto one = [=](uint32_t x, uint32_t y) {
        return fma_word(y, map == AK_MULTIPLY ? x : sign, map == AK_MULTIPLY ? nothing : x);
    };
    return {one(a.x, b.x), one(a.y, b.y), one(a.z, b.z), one(a.w, b.w)};
}

#endif

// Each map kernel defines its own.
template <typename Bits> DEVICE void map(const jagged_params *params);

DEVICE void map_by_dtype(const jagged_params *params) {
#if MATH == MATH_ANY
    if (params->problem.operands[OPERAND_OUT].values.dtype == AK_I64) return map<uint64_t>(params);
#endif
    map<Element>(params);
}
