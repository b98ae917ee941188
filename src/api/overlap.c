/* Whether two strided views share an element is a knapsack problem, so this proves that they do not
 * by simple arguments, which cover every way of slicing one buffer, and refuses the rest. */
#include "api/overlap.h"

#include <stdlib.h>

typedef struct {
    int64_t start, bytes;
} footprint;

static int64_t step_bytes(const ak_tensor *t, int axis) {
    return t->shape[axis] > 1 ? t->strides[axis] * dtype_bytes(t->dtype) : 0;
}

/* The bytes that a tensor touches, without the axes whose step is a multiple of `period`. */
static footprint footprint_of(const ak_tensor *t, int64_t period) {
    footprint f = {(int64_t)(uintptr_t)t->data, dtype_bytes(t->dtype)};
    for (int axis = 0; axis < t->rank; axis++) {
        if (t->shape[axis] == 0) return (footprint){0, 0};
        const int64_t step = step_bytes(t, axis);
        if (period && step % period == 0) continue;
        f.start += min_i64(step, 0) * (t->shape[axis] - 1);
        f.bytes += llabs(step) * (t->shape[axis] - 1);
    }
    return f;
}

/* Like q, k and v within one projection: each keeps to its own part of every period. */
static bool interleave(const ak_tensor *a, const ak_tensor *b) {
    for (int axis = 0; axis < a->rank; axis++) {
        const int64_t period = llabs(step_bytes(a, axis));
        if (period == 0) continue;
        const footprint first = footprint_of(a, period), second = footprint_of(b, period);
        const int64_t gap = ((second.start - first.start) % period + period) % period;
        if (first.bytes <= gap && gap + second.bytes <= period) return true;
    }
    return false;
}

/* Each axis must step over all that the axes with smaller steps cover. */
static bool overlaps_itself(const ak_tensor *t) {
    for (int axis = 0; axis < t->rank; axis++) {
        if (t->shape[axis] == 1) continue;
        const int64_t step = llabs(step_bytes(t, axis));
        int64_t covered = dtype_bytes(t->dtype);
        for (int other = 0; other < t->rank; other++) {
            const int64_t other_step = llabs(step_bytes(t, other));
            if (other != axis && other_step <= step) covered += other_step * (t->shape[other] - 1);
        }
        if (step < covered) return true;
    }
    return false;
}

ak_status ak_check_overlap(const argument *arguments, int count, int outputs) {
    for (int i = 0; i < outputs; i++) {
        if (!given(arguments[i])) continue;
        const ak_tensor *output = arguments[i].tensor;
        const footprint written = footprint_of(output, 0);
        if (written.bytes == 0) continue;
        if (overlaps_itself(output))
            return FAIL(AK_INVALID, "%s is an output, but its strides make elements overlap",
                        arguments[i].name);
        for (int j = i + 1; j < count; j++) {
            if (!given(arguments[j])) continue;
            const ak_tensor *other = arguments[j].tensor;
            const footprint used = footprint_of(other, 0);
            const bool apart = used.start + used.bytes <= written.start ||
                               written.start + written.bytes <= used.start;
            if (!apart && !interleave(output, other) && !interleave(other, output))
                return FAIL(AK_INVALID, "%s is an output, but overlaps %s", arguments[i].name,
                            arguments[j].name);
        }
    }
    return AK_OK;
}
