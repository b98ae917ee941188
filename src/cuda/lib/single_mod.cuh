// The score mods of the variants that take only one (variant.h). Such a variant has registers to
// fetch what its mod needs while the products are still on their way.
//
// As in scores.cuh, every rounding is spelt out: a huge score must have the same bits in each
// kernel.
#pragma once

#include "core/dropout.h"
#include "cuda/lib/bias_loads.cuh"

template <int COUNT> struct Fetched {
    uint32_t bias[COUNT / 2];
    bool holes;            // in the padding mask that may come with it
    float slope, distance; // ALiBi's, in the units of the products; that of element 0
    dropout_stream stream; // at element 0
};

DEVICE float distance_of(FragmentCoord at) {
    return (float)((int64_t)at.query + at.seq->diagonal - at.key);
}

DEVICE dropout_stream stream_of(FragmentCoord at) {
    return dropout_stream_at(dropout_stream_of(__ldg(at.p->dropout_seed), at.seq->sample, at.head),
                             at.query, at.key);
}

template <int COUNT, bool TRANSPOSED = false> DEVICE Fetched<COUNT> fetch_mod(FragmentCoord at) {
    Fetched<COUNT> f;
    if (SCORE_MODS == ONLY_BIAS) load_fragments<COUNT, TRANSPOSED>(at, f.bias);
    if (SCORE_MODS == ONLY_BIAS) f.holes = has_holes(at);
    if (SCORE_MODS == ONLY_DROPOUT) f.stream = stream_of(at);
    if (SCORE_MODS == ONLY_ALIBI) {
        f.slope = __fdividef(alibi_slope(at.p, at.seq, at.head), at.p->scale);
        f.distance = distance_of(at);
    }
    return f;
}

// For the kernels that have no such variants.
template <int COUNT> DEVICE Fetched<COUNT> nothing_fetched() {
    static_assert(COUNT > 0 && SCORE_MODS <= ALL_MODS);
    return {};
}

// 1 over the softcap, in the units of the scores.
DEVICE float inverse_cap(const attention_problem *p) {
    return SCALED_SCORES ? 1 / p->softcap : __fdividef(p->scale, p->softcap);
}

template <int COUNT> DEVICE void cap_products(const attention_problem *p, float *s) {
    const float inverse = inverse_cap(p), cap = __fdividef(p->softcap, p->scale);
    UNROLL
    for (int i = 0; i < COUNT; i++) s[i] = __fmul_rn(cap, tanh_approx(s[i] * inverse));
}

DEVICE float with_bias(float product, float scale, uint16_t bias) {
    return fmaf(product, scale, load_float(&bias, math_dtype(MATH)));
}

template <int COUNT, bool TRANSPOSED, int FETCHED>
DEVICE void add_fetched(FragmentCoord at, const Fetched<FETCHED> &f, float *s) {
    UNROLL
    for (int i = 0; i < COUNT && SCORE_MODS == ONLY_ALIBI; i++)
        s[i] = fmaf(-f.slope, fabsf(f.distance + (query_of<TRANSPOSED>(i) - key_of<TRANSPOSED>(i))),
                    s[i]);
    if (SCORE_MODS != ONLY_BIAS) return;
    for_each_in_fragments<COUNT, TRANSPOSED>(
        f.bias, [&](int i, uint16_t x) { s[i] = with_bias(s[i], at.p->scale, x); });
}
