#include "api/cache_scales.h"

#include "api/check.h"

static ak_status read_scale(argument a, const ak_tensor *cache, cache_scale *scale) {
    static const float one = 1;
    *scale = (cache_scale){0};
    if (!is_8_bit(cache->dtype))
        return given(a) ? FAIL(AK_INVALID, "%s is given, but the caches are not 8-bit", a.name)
                        : AK_OK;
    if (!given(a)) {
        scale->view = (view){.data = (char *)&one, .dtype = AK_F32};
        return cache->dtype == AK_I8 ? FAIL(AK_INVALID, "%s is required for int8 caches", a.name)
                                     : AK_OK;
    }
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

/* Under this, every stored value is a finite float. */
#define LARGEST_SCALE 0x1p119F

static ak_status check_fixed_scale(const char *name, const cache_scale *scale, int heads) {
    for (int head = 0; head < heads && !scale->per_token; head++) {
        const float x = view_float(&scale->view, 0, head, 0, 0);
        if (!(x > 0 && x <= LARGEST_SCALE))
            return FAIL(AK_INVALID, "%s is %g for head %d, but must be positive and at most 2^119",
                        name, x, head);
    }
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
static ak_status check_int8_token(const decode_problem *d, const cache_scales *scales, int sample,
                                  step_place at, int token) {
    const attention_problem *p = &d->attention;
    const rotary *r = &d->rotation;
    if (!scales->k.per_token && has(&r->cos)) {
        const int row = at.rotary_start + token;
        TRY(check_finite("rotary_cos", &r->cos, sample, 0, row, r->pairs));
        TRY(check_finite("rotary_sin", &r->sin, sample, 0, row, r->pairs));
    }
    for (int head = 0; head < p->kv_heads; head++) {
        if (!runs_any(d, head * p->group, p->group)) continue;
        if (!scales->k.per_token)
            TRY(check_finite("k", &d->new_k, sample, head, token, p->head_size));
        if (!scales->v.per_token)
            TRY(check_finite("v", &d->new_v, sample, head, token, p->v_head_size));
    }
    return AK_OK;
}

ak_status ak_check_scaled_values(const decode_problem *d, const cache_scales *scales) {
    const attention_problem *p = &d->attention;
    if (!is_8_bit(p->k.dtype)) return AK_OK;
    TRY(check_fixed_scale("k_scale", &scales->k, p->kv_heads));
    TRY(check_fixed_scale("v_scale", &scales->v, p->kv_heads));
    for (int sample = 0; sample < p->samples && p->k.dtype == AK_I8; sample++) {
        const step_place at = place_step(d, sample, tokens_of(d, sample));
        /* Padding may hold anything. */
        for (int token = max_int(at.padding - at.cached, 0); token < d->new_keys.rows; token++)
            TRY(check_int8_token(d, scales, sample, at, token));
    }
    return AK_OK;
}
