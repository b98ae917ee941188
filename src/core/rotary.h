/* RoPE, the rotary position embedding: which columns of a token form pairs, and each pair's angle.
 */
#pragma once

#include "core/view.h"

typedef struct {
    int pairs; /* R / 2, or 0 for no rotation */
    bool interleaved;
    bool same_queries; /* all queries take token 0's position */
    bool by_token;     /* the tables' rows count the call's tokens, not positions */
    int last_start;    /* the latest position that token 0 may have; if ragged, before its tokens */
    integers start;    /* each sample's position of token 0; optional */
    view cos, sin;     /* tables; optional */
    double ratio;      /* without tables: a pair's angle over that of the pair before */
} rotary;

typedef struct {
    float cos, sin;
} rope_angle;

typedef struct {
    int first, second;
} column_pair;

/* Pairs past the rotated columns are neighbours, so that the pairs cover any row. */
INLINE column_pair columns_of_pair(const rotary *r, int pair) {
    const bool neighbours = r->interleaved || pair >= r->pairs;
    const column_pair c = {neighbours ? 2 * pair : pair,
                           neighbours ? 2 * pair + 1 : pair + r->pairs};
    return c;
}

/* In float32 an angle would be off by 0.06 at position one million, so whole revolutions are
 * taken off in float64. */
INLINE rope_angle angle_from_base(const rotary *r, int position, int pair) {
    double revolutions = position * 0.15915494309189533577, power = r->ratio;
    /* NOLINTNEXTLINE(cert-flp30-c): the integer ends the loop */
    for (int bit = 1; bit < AK_MAX_HEAD_SIZE / 2; bit *= 2, power *= power)
        revolutions *= pair & bit ? power : 1;
    revolutions -= rint(revolutions);
    const float angle = (float)(revolutions * 6.28318530717958647692);
#ifdef __CUDA_ARCH__
    const rope_angle t = {__cosf(angle), __sinf(angle)}; /* good to 2^-21 in [-pi, pi] */
#else
    const rope_angle t = {cosf(angle), sinf(angle)};
#endif
    return t;
}

INLINE int token_of_query(const rotary *r, int query) { return r->same_queries ? 0 : query; }

INLINE void rotate_pair(rope_angle t, float *first, float *second) {
    const float x = *first, y = *second;
    *first = x * t.cos - y * t.sin;
    *second = x * t.sin + y * t.cos;
}
