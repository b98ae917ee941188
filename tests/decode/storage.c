#include "decode/storage.h"

const char *format_name(ak_dtype dtype) { return dtype == AK_I8 ? "int8" : "e4m3"; }

const char *scale_kind_name(scale_kind kind) {
    static const char *const names[SCALE_KINDS] = {"none", "scalar", "one", "head", "slot"};
    return names[kind];
}

cache_format draw_format(ak_dtype dtype, scale_kind kind, int heads) {
    cache_format f = {dtype, kind};
    if (kind == NO_SCALE || kind == BY_SLOT) return f;
    f.fixed = zeros(1, kind == BY_HEAD ? heads : 1, 1, 1);
    FOR_EACH(f.fixed, s, h, r, c) {
        *at(&f.fixed, s, h, r, c) = (float)((2.5 + 4 * random_uniform()) / largest_code(dtype));
    }
    return f;
}

static double scale_of(const cache_format *f, const array *values, int sample, int head, int row) {
    if (f->kind != BY_SLOT) return f->fixed.data ? *at(&f->fixed, 0, head, 0, 0) : 1;
    double largest = 0;
    for (int c = 0; c < values->shape[COLUMNS]; c++) {
        const double size = fabs(*at(values, sample, head, row, c));
        if (!isfinite(size)) return NAN;
        if (size > largest) largest = size;
    }
    return (float)(largest / largest_code(f->dtype));
}

stored_rows store_rows(const cache_format *f, array values) {
    if (f->dtype == AK_ABSENT) return (stored_rows){.codes = values, .values = values};
    const int *shape = values.shape;
    const stored_rows stored = {zeros_like(values),
                                zeros(shape[SAMPLES], shape[HEADS], shape[ROWS], 1),
                                zeros_like(values)};
    FOR_EACH(stored.scales, s, h, r, unused) {
        const double scale = *at(&stored.scales, s, h, r, 0) = scale_of(f, &values, s, h, r);
        for (int c = 0; c < shape[COLUMNS] && scale != 0; c++) {
            const double code = quantised((float)(*at(&values, s, h, r, c) / scale), f->dtype);
            *at(&stored.codes, s, h, r, c) = code;
            *at(&stored.values, s, h, r, c) = code * scale;
        }
    }
    return stored;
}

bool is_near_tie(double x, double margin, double scale, ak_dtype dtype) {
    return quantised((x - margin) / scale, dtype) < quantised((x + margin) / scale, dtype);
}
