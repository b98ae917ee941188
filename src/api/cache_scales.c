#include "api/cache_scales.h"

#include "api/check.h"

static ak_status read_scale(argument a, const ak_tensor *cache, cache_scale *scale) {
    *scale = (cache_scale){0};
    if (!is_8_bit(cache->dtype))
        return given(a) ? FAIL(AK_INVALID, "%s is given, but the caches are not 8-bit", a.name)
                        : AK_OK;
    if (!given(a))
        return cache->dtype == AK_I8 ? FAIL(AK_INVALID, "%s is required for int8 caches", a.name)
                                     : AK_OK;
    TRY(ak_check_tensor(a, DTYPE(AK_F32)));
    extents size = {cache->shape[0], cache->shape[2], cache->shape[1], 1};
    if (a.tensor->rank <= 1) return ak_read_broadcast(a, DTYPE(AK_F32), "h", &size, &scale->view);
    if (a.tensor->rank != 3)
        return FAIL(AK_INVALID, "%s has %d axes, but must have shape (), (1), (Hk) or (N, P, Hk)",
                    a.name, a.tensor->rank);
    scale->per_token = true;
    return ak_read_view(a, DTYPE(AK_F32), "srh", size, &scale->view);
}

ak_status ak_read_cache_scales(const ak_decode_args *args, cache_scales *scales) {
    TRY(read_scale(ARGUMENT(args, k_scale), &args->k_cache, &scales->k));
    return read_scale(ARGUMENT(args, v_scale), &args->v_cache, &scales->v);
}

static ak_status check_fixed_scale(const char *name, const cache_scale *scale, int heads) {
    for (int head = 0; head < heads; head++)
        if (!is_scale_valid(scale, head))
            return FAIL(AK_INVALID, "%s is %g for head %d, but must be positive and at most 2^119",
                        name, scale_at(scale, 0, head, 0), head);
    return AK_OK;
}

static ak_status check_finite(const char *name, const view *v, int sample, int head, int row,
                              int width) {
    const char *at = view_at(v, sample, head, row, 0);
    for (int column = 0; column < width; column++) {
        const float x = load_float(at + column * v->column_stride, v->dtype);
        if (!isfinite(x))
            return FAIL(AK_INVALID,
                        "%s has %g in row %d for sample %d, but an int8 cache with a fixed scale "
                        "holds only finite values",
                        name, x, row, sample);
    }
    return AK_OK;
}

/* int8 has no NaN, and a fixed scale cannot carry one, so it would never reach a result. */
static ak_status check_int8_token(const decode_problem *d, const decode_step *step, int token) {
    const attention_problem *p = &d->attention;
    const cache_scales *scales = &p->cache.scales;
    const int sample = step->s.sample, row = step->tokens.keys.begin + token;
    const rotary *r = &d->rotation;
    if (!scales->k.per_token && has(&r->cos)) {
        const int position = step->at.rotary_start + token;
        TRY(check_finite("rotary_cos", &r->cos, sample, 0, position, r->pairs));
        TRY(check_finite("rotary_sin", &r->sin, sample, 0, position, r->pairs));
    }
    for (int head = 0; head < p->kv_heads; head++) {
        if (!runs_any(d, head * p->group, p->group)) continue;
        if (!scales->k.per_token)
            TRY(check_finite("k", &d->new_k, sample, head, row, p->head_size));
        if (!scales->v.per_token)
            TRY(check_finite("v", &d->new_v, sample, head, row, p->v_head_size));
    }
    return AK_OK;
}

ak_status ak_check_scaled_values(const decode_problem *d) {
    const attention_problem *p = &d->attention;
    const cache_scales *scales = &p->cache.scales;
    if (!is_8_bit(p->k.dtype)) return AK_OK;
    TRY(check_fixed_scale("k_scale", &scales->k, p->kv_heads));
    TRY(check_fixed_scale("v_scale", &scales->v, p->kv_heads));
    for (int sample = 0; sample < p->samples && p->k.dtype == AK_I8; sample++) {
        decode_step step;
        find_step(d, sample, &step);
        /* Padding, and a token that goes nowhere, may hold anything. */
        const int first = max_int(step.at.padding - step.at.cached, 0);
        for (int token = first; token < length_of(step.tokens.keys); token++)
            if (place_new_key(d, &step, token).page >= 0) TRY(check_int8_token(d, &step, token));
    }
    return AK_OK;
}
