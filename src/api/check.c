#include "api/check.h"

#include <inttypes.h>
#include <stdio.h>

/* Keeps every byte offset, and the sum of a few, within int64. */
#define MAX_SPAN_BYTES ((int64_t)1 << 56)

typedef struct {
    char text[160];
} phrase;

static const char *const dtype_names[] = {"absent", "float32", "float16",       "bfloat16", "bool",
                                          "int32",  "int64",   "float8_e4m3fn", "int8"};

static void append(phrase *p, const char *text) {
    const size_t used = strlen(p->text);
    (void)snprintf(p->text + used, sizeof p->text - used, "%s", text);
}

static phrase describe_dtypes(unsigned dtypes) {
    phrase p = {""};
    for (int dtype = 0; dtype < COUNT_OF(dtype_names); dtype++) {
        if (!(dtypes & DTYPE(dtype))) continue;
        if (p.text[0]) append(&p, dtypes >> dtype == 1 ? " or " : ", ");
        append(&p, dtype_names[dtype]);
    }
    return p;
}

static phrase describe_shape(int rank, const int64_t *shape) {
    phrase p = {"("};
    for (int axis = 0; axis < rank; axis++) {
        char size[24] = "any";
        if (shape[axis] >= 0) (void)snprintf(size, sizeof size, "%" PRId64, shape[axis]);
        append(&p, axis ? ", " : "");
        append(&p, size);
    }
    append(&p, ")");
    return p;
}

ak_tensor ak_contiguous(void *data, ak_dtype dtype, int32_t rank, const int64_t *shape) {
    ak_tensor t = {.data = data, .dtype = dtype, .rank = rank};
    uint64_t stride = 1; /* may wrap: the operation rejects such a shape, or a bad rank */
    for (int axis = min_int(rank, AK_MAX_RANK); axis > 0; axis--) {
        t.shape[axis - 1] = shape[axis - 1];
        t.strides[axis - 1] = (int64_t)stride;
        stride *= (uint64_t)shape[axis - 1];
    }
    return t;
}

ak_status ak_check_context(const ak_context *context) {
    if (!context) return FAIL(AK_INVALID, "context is NULL");
    if (context->device != AK_CPU && context->device != AK_CUDA)
        return FAIL(AK_INVALID, "device is %d, not AK_CPU or AK_CUDA", (int)context->device);
    return AK_OK;
}

ak_status ak_check_head_size(const char *name, int64_t size) {
    if (size >= 1 && size <= AK_MAX_HEAD_SIZE) return AK_OK;
    return FAIL(size < 1 ? AK_INVALID : AK_UNSUPPORTED,
                "%s has head size %" PRId64 ", but it must be 1 to %d", name, size,
                AK_MAX_HEAD_SIZE);
}

static ak_status check_memory(argument a) {
    const ak_tensor *t = a.tensor;
    const int bytes = dtype_bytes(t->dtype);
    bool empty = false;
    for (int axis = 0; axis < t->rank; axis++) {
        const int64_t size = t->shape[axis], limit = MAX_SPAN_BYTES / bytes;
        int64_t span;
        if (size < 0)
            return FAIL(AK_INVALID, "axis %d of %s has the negative size %" PRId64, axis, a.name,
                        size);
        if (size > 1 && (__builtin_mul_overflow(size, t->strides[axis], &span) || span > limit ||
                         span < -limit))
            return FAIL(AK_INVALID,
                        "axis %d of %s, with size %" PRId64 " and stride %" PRId64
                        ", spans more than 2^56 bytes",
                        axis, a.name, size, t->strides[axis]);
        empty |= size == 0;
    }
    if (empty) return AK_OK;
    if (!t->data) return FAIL(AK_INVALID, "%s has elements, but its data is NULL", a.name);
    if ((uintptr_t)t->data % (unsigned)bytes)
        return FAIL(AK_INVALID, "%s's data, at %p, is not aligned to its %d-byte elements", a.name,
                    t->data, bytes);
    return AK_OK;
}

ak_status ak_check_tensor(argument a, unsigned dtypes) {
    const ak_tensor *t = a.tensor;
    if (!given(a)) return FAIL(AK_INVALID, "%s is required", a.name);
    if ((unsigned)t->dtype >= COUNT_OF(dtype_names))
        return FAIL(AK_INVALID, "%s has the unknown dtype %d", a.name, (int)t->dtype);
    if (!(dtypes & DTYPE(t->dtype)))
        return FAIL(AK_INVALID, "%s has dtype %s, but must be %s", a.name, dtype_names[t->dtype],
                    describe_dtypes(dtypes).text);
    if (t->rank < 0 || t->rank > AK_MAX_RANK)
        return FAIL(AK_INVALID, "%s has rank %d, outside 0 to %d", a.name, t->rank, AK_MAX_RANK);
    return check_memory(a);
}

static int64_t *extent_of(extents *size, char axis) {
    return axis == 's'   ? &size->samples
           : axis == 'h' ? &size->heads
           : axis == 'r' ? &size->rows
                         : &size->columns;
}

static int64_t *stride_of(view *v, char axis) {
    return axis == 's'   ? &v->sample_stride
           : axis == 'h' ? &v->head_stride
           : axis == 'r' ? &v->row_stride
                         : &v->column_stride;
}

/* In find_extents and find_view, `axes` has a letter for each axis of the tensor. */

static void find_extents(const ak_tensor *t, const char *axes, extents *size) {
    *size = (extents){1, 1, 1, 1};
    for (int axis = 0; axis < t->rank; axis++) *extent_of(size, axes[axis]) = t->shape[axis];
}

static void find_view(const ak_tensor *t, const char *axes, view *v) {
    *v = (view){.data = t->data, .dtype = t->dtype};
    for (int axis = 0; axis < t->rank; axis++)
        if (t->shape[axis] > 1)
            *stride_of(v, axes[axis]) = t->strides[axis] * dtype_bytes(t->dtype);
}

ak_status ak_read_extents(argument a, unsigned dtypes, const char *axes, extents *size) {
    TRY(ak_check_tensor(a, dtypes));
    const ak_tensor *t = a.tensor;
    if (t->rank != (int)strlen(axes))
        return FAIL(AK_INVALID, "%s has shape %s, but must have %zu axes", a.name,
                    describe_shape(t->rank, t->shape).text, strlen(axes));
    for (int axis = 0; axis < t->rank; axis++)
        if (t->shape[axis] > AK_MAX_LENGTH)
            return FAIL(AK_UNSUPPORTED, "%s has shape %s, but an axis is limited to %d", a.name,
                        describe_shape(t->rank, t->shape).text, AK_MAX_LENGTH);
    find_extents(t, axes, size);
    return AK_OK;
}

static ak_status read_shaped(argument a, unsigned dtypes, const char *axes, bool broadcast,
                             extents *size, view *v) {
    TRY(ak_check_tensor(a, dtypes));
    const ak_tensor *t = a.tensor;
    const int rank = (int)strlen(axes), missing = rank - t->rank;
    int64_t wanted[4] = {0};
    bool fits = broadcast ? missing >= 0 : missing == 0;
    for (int axis = 0; axis < rank; axis++) {
        wanted[axis] = *extent_of(size, axes[axis]);
        if (!fits || axis < missing) continue;
        const int64_t actual = t->shape[axis - missing];
        fits = actual == wanted[axis] ||
               (broadcast && (actual == 1 || (wanted[axis] < 0 && actual <= AK_MAX_LENGTH)));
    }
    if (!fits)
        return FAIL(AK_INVALID, "%s has shape %s, but must %s %s", a.name,
                    describe_shape(t->rank, t->shape).text, broadcast ? "broadcast to" : "have",
                    describe_shape(rank, wanted).text);
    if (broadcast) find_extents(t, axes + missing, size);
    find_view(t, axes + missing, v);
    return AK_OK;
}

ak_status ak_read_view(argument a, unsigned dtypes, const char *axes, extents size, view *v) {
    return read_shaped(a, dtypes, axes, false, &size, v);
}

ak_status ak_read_broadcast(argument a, unsigned dtypes, const char *axes, extents *size, view *v) {
    return read_shaped(a, dtypes, axes, true, size, v);
}

ak_status ak_read_integers(argument a, int64_t count, bool broadcast, integers *list) {
    if (!given(a)) return AK_OK;
    extents size = {.samples = count};
    view v;
    TRY(read_shaped(a, INTEGER_DTYPES, "s", broadcast, &size, &v));
    *list = (integers){v.data, v.sample_stride, v.dtype == AK_I64};
    return AK_OK;
}
