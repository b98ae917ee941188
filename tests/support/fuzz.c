/* The ways to mutate a call. None lets a tensor that could be accepted leave its own memory. */
#include "support/fuzz.h"

#include "support/random.h"
#include "support/scratch.h"

enum { MUTATIONS_OF_A_CALL = 16, CHECKED_BYTES = 32 };

typedef enum {
    UNCHANGED,
    REFUSED_BY_NAME, /* the message names the argument */
    REFUSED,
    REPORTED, /* refused on the CPU, but a fault on a GPU */
    EITHER
} verdict;

typedef struct {
    stage *s;
    const target *all, *chosen;
    int count;
} victim;

static bool has_elements(const ak_tensor *t) {
    for (int axis = 0; axis < t->rank; axis++)
        if (t->shape[axis] == 0) return false;
    return t->dtype != AK_ABSENT;
}

static verdict null_data(const victim *v, ak_tensor *t, int axis) {
    (void)v, (void)axis;
    t->data = NULL;
    return REFUSED_BY_NAME;
}

static verdict misaligned_data(const victim *v, ak_tensor *t, int axis) {
    (void)v, (void)axis;
    if (element_bytes(t->dtype) == 1) return UNCHANGED;
    t->data = (char *)t->data + between(1, element_bytes(t->dtype) - 1);
    return REFUSED_BY_NAME;
}

static verdict impossible_field(const victim *v, ak_tensor *t, int axis) {
    static const int32_t values[] = {-1, 7, 32, 64, INT32_MAX, INT32_MIN};
    const ak_dtype before = t->dtype;
    (void)v;
    switch (between(0, t->rank ? 2 : 1)) {
    case 0: t->dtype = (ak_dtype)ONE_OF(values); return t->dtype == before ? UNCHANGED : REFUSED;
    case 1: t->rank = ONE_OF(values); break;
    default: t->shape[axis] = one_in(2) ? -1 : INT64_MIN;
    }
    return REFUSED;
}

static verdict overflowing_stride(const victim *v, ak_tensor *t, int axis) {
    static const int64_t strides[] = {INT64_MAX, INT64_MIN, INT64_MAX / 2 + 1, -((int64_t)1 << 57)};
    (void)v;
    t->strides[axis] = ONE_OF(strides);
    return t->rank && t->shape[axis] > 1 ? REFUSED_BY_NAME : EITHER;
}

/* Cut to 32 bits, some of these would be right. */
static verdict overflowing_size(const victim *v, ak_tensor *t, int axis) {
    const int64_t sizes[] = {INT64_MAX, t->shape[axis] + ((int64_t)1 << 32), (int64_t)1 << 31};
    if (!t->rank) return UNCHANGED;
    t->shape[axis] = ONE_OF(sizes);
    t->strides[axis] = 0;
    return v->chosen->traits & (TIED | WRITTEN) ? REFUSED : EITHER;
}

static verdict other_size(const victim *v, ak_tensor *t, int axis) {
    if (!t->rank) return UNCHANGED;
    const int64_t before = t->shape[axis];
    t->shape[axis] = one_in(2) ? before + between(1, 9) : between(0, (int)before - 1);
    if (t->shape[axis] > before) t->strides[axis] = 0;
    return v->chosen->traits & TIED ? REFUSED : EITHER;
}

static verdict other_rank(const victim *v, ak_tensor *t, int axis) {
    const int before = t->rank;
    t->rank = between(0, AK_MAX_RANK);
    for (axis = before; axis < t->rank; axis++) t->shape[axis] = 1;
    return t->rank == before ? UNCHANGED : v->chosen->traits & TIED ? REFUSED : EITHER;
}

static verdict other_dtype(const victim *v, ak_tensor *t, int axis) {
    (void)v, (void)axis;
    const ak_dtype dtype = (ak_dtype)between(AK_ABSENT, AK_I64);
    if (element_bytes(dtype) > element_bytes(t->dtype)) return UNCHANGED;
    t->dtype = dtype;
    return EITHER;
}

static verdict output_over_itself(const victim *v, ak_tensor *t, int axis) {
    const int other = between(0, (int)fmax(t->rank - 1, 0));
    if (!(v->chosen->traits & WRITTEN) || t->shape[axis] < 2) return UNCHANGED;
    t->strides[axis] = other != axis && t->shape[other] > 1 ? -t->strides[other] : 0;
    return REFUSED;
}

static ptrdiff_t random_element(const ak_tensor *t) {
    ptrdiff_t index = 0;
    for (int axis = 0; axis < t->rank; axis++)
        index += between(0, (int)t->shape[axis] - 1) * t->strides[axis];
    return index * element_bytes(t->dtype);
}

/* One element of each lands on the same byte. */
static verdict output_over_another(const victim *v, ak_tensor *t, int axis) {
    (void)axis;
    const ak_tensor *other = v->all[between(0, v->count - 1)].tensor;
    if (!(v->chosen->traits & WRITTEN) || other == t || !has_elements(other)) return UNCHANGED;
    char *shared = (char *)other->data + random_element(other);
    t->data = shared - (uintptr_t)shared % element_bytes(t->dtype) - random_element(t);
    return REFUSED;
}

static bool has_work(const victim *v) {
    for (int i = 0; i < v->count; i++) {
        const ak_tensor *t = v->all[i].tensor;
        if (t->dtype != AK_ABSENT && !has_elements(t)) return false;
    }
    return true;
}

static verdict other_integer(const victim *v, ak_tensor *t, int axis) {
    (void)axis;
    if ((t->dtype != AK_I32 && t->dtype != AK_I64) || v->chosen->traits & WRITTEN) return UNCHANGED;
    ak_tensor open = *t;
    if (v->chosen->traits & OPAQUE) open.shape[0] = CHECKED_BYTES / element_bytes(t->dtype);
    char *element = v->s->sent + stage_offset(v->s, t->data) + random_element(&open);
    const double now = t->dtype == AK_I64 ? (double)*(int64_t *)element : *(int32_t *)element;
    const double near[] = {-1, 0, now - 1, now + 1, now - 70, now + 70, 70000, AK_MAX_LENGTH};
    const double far[] = {INT32_MIN, INT32_MAX, now + 0x1p32, -0x1p63, 0x1p63 - 1024};
    const bool is_far = one_in(2);
    encode(element, t->dtype, is_far ? far[between(0, t->dtype == AK_I64 ? 4 : 1)] : ONE_OF(near));
    const bool bounded = v->chosen->traits & (t->shape[0] > 1 ? BOUNDED | OFFSETS : BOUNDED);
    return is_far && bounded && has_work(v) ? REPORTED : EITHER;
}

#define FUZZ(function)                                                                             \
    { #function, function }
static const struct {
    const char *name;
    verdict (*apply)(const victim *v, ak_tensor *t, int axis);
} mutations[] = {FUZZ(null_data),          FUZZ(misaligned_data),     FUZZ(impossible_field),
                 FUZZ(overflowing_stride), FUZZ(overflowing_size),    FUZZ(other_size),
                 FUZZ(other_rank),         FUZZ(other_dtype),         FUZZ(output_over_itself),
                 FUZZ(other_integer),      FUZZ(output_over_another), FUZZ(other_integer),
                 FUZZ(other_integer)};

static void forget_writes(stage *s, const ak_tensor *t) {
    const int bytes = element_bytes(t->dtype);
    for (int64_t element = 0, beyond = 0; !beyond; element++) {
        ptrdiff_t offset = stage_offset(s, t->data);
        beyond = element;
        for (int axis = t->rank - 1; axis >= 0; axis--) {
            offset += beyond % t->shape[axis] * t->strides[axis] * bytes;
            beyond /= t->shape[axis];
        }
        memcpy(s->received + offset, s->sent + offset, bytes);
    }
}

static void judge(const victim *v, operation op, const void *args, verdict due, const char *how) {
    stage *s = v->s;
    const ak_status status = stage_try(s, op, args);
    const char *name = v->chosen->name, *message = status == AK_OK ? "" : ak_last_error();
    const bool may_be_fault = s->on->device == AK_CUDA && due >= REPORTED;
    if (status == AK_DEVICE_ERROR || (status == AK_OK && due != EITHER) ||
        (due == REFUSED_BY_NAME && (status != AK_INVALID || !strstr(message, name))))
        fail("%s of %s gave status %d and \"%s\"", how, name, (int)status, message);
    for (const target *t = v->all; t < v->all + v->count && (status == AK_OK || s->faulted); t++)
        if (t->traits & WRITTEN && has_elements(t->tensor)) forget_writes(s, t->tensor);
    if (s->faulted && !may_be_fault) fail("%s of %s was launched", how, name);
    if (memcmp(s->sent, s->received, s->bytes) != 0)
        fail("%s of %s wrote where it must not, with status %d", how, name, (int)status);
}

static void fuzz_context(stage *s, operation op, size_t *args) {
    const size_t size = *args;
    stage_send(s);
    begin_calls(s->on);
    EXPECT(stage_workspace(s, op, args) == AK_OK);
    ak_context scant = s->context, missing = s->context;
    scant.workspace_bytes = one_in(2) ? scant.workspace_bytes - 1 : scant.workspace_bytes / 2;
    missing.workspace = NULL;
    if (s->context.workspace_bytes) {
        EXPECT(op.run(args, &scant) == AK_INVALID && strstr(ak_last_error(), "workspace"));
        EXPECT(op.run(args, &missing) == AK_INVALID && strstr(ak_last_error(), "workspace"));
    }
    EXPECT(op.run(args, NULL) == AK_INVALID);
    const size_t shorter = between(0, (int)size - 1);
    *args = shorter | (shorter > size / 2); /* odd, or it might be an earlier release's */
    EXPECT(op.run(args, &s->context) == AK_INVALID);
    *args = size;
    end_calls(false);
    stage_receive(s);
    expect_intact(s);
}

/* Only both of decode's caches together may become 8-bit. */
static void refuse_8_bits(stage *s, operation op, const void *args, const target *targets,
                          int count) {
    stage_send(s);
    begin_calls(s->on);
    for (const target *t = targets; t < targets + count; t++) {
        const ak_dtype before = t->tensor->dtype;
        for (ak_dtype dtype = AK_E4M3; dtype <= AK_I8 && before != AK_ABSENT; dtype++) {
            if (dtype == before) continue;
            t->tensor->dtype = dtype;
            if (op.run(args, &s->context) != AK_INVALID || !strstr(ak_last_error(), "has dtype"))
                fail("an 8-bit %s was not refused for its dtype", t->name);
        }
        t->tensor->dtype = before;
    }
    end_calls(false);
    stage_receive(s);
    expect_intact(s);
}

void fuzz_arguments(stage *s, operation op, void *args, const target *targets, int count) {
    char *sound = memcpy(scratch(s->bytes), s->sent, s->bytes);
    fuzz_context(s, op, args);
    if (s->on->device == AK_CPU) refuse_8_bits(s, op, args, targets, count);
    for (int done = 0, tries = 0; done < MUTATIONS_OF_A_CALL && tries < 1000; tries++) {
        const victim v = {s, targets, &targets[between(0, count - 1)], count};
        ak_tensor *t = v.chosen->tensor;
        if (!has_elements(t)) continue;
        const ak_tensor before = *t;
        const int way = between(0, LENGTH(mutations) - 1),
                  axis = t->rank ? between(0, t->rank - 1) : 0;
        const verdict due = mutations[way].apply(&v, t, axis);
        if (due == UNCHANGED) continue;
        judge(&v, op, args, due, mutations[way].name);
        *t = before;
        memcpy(s->sent, sound, s->bytes);
        done++;
    }
}
