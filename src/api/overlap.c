/* Whether two strided views share an element is a knapsack problem. The check here accepts the
 * views that simple rules prove disjoint, which covers every way of slicing one buffer, and no
 * others. */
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

/* Whether each tensor keeps to its own part of every period, like q, k and v in one projection. */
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

ak_status ak_check_uses(const tensor_use *uses, int count) {
    for (int i = 0; i < count; i++) {
        if (!uses[i].written) continue;
        const argument output = uses[i].argument;
        const footprint written = footprint_of(output.tensor, 0);
        if (written.bytes == 0) continue;
        if (overlaps_itself(output.tensor))
            return FAIL(AK_INVALID, "%s is an output, but its strides make elements overlap",
                        output.name);
        for (int j = 0; j < count; j++) {
            if (j <= i && uses[j].written) continue; /* each pair of outputs once */
            const argument other = uses[j].argument;
            const footprint used = footprint_of(other.tensor, 0);
            const bool apart = used.start + used.bytes <= written.start ||
                               written.start + written.bytes <= used.start;
            if (!apart && !interleave(output.tensor, other.tensor) &&
                !interleave(other.tensor, output.tensor))
                return FAIL(AK_INVALID, "%s is an output, but overlaps %s", output.name,
                            other.name);
        }
    }
    return AK_OK;
}

/* Lists a struct's given tensors, and returns their number. `written` has a bit for each role. */
static int list_uses(const field_table *table, const char *args, unsigned written,
                     tensor_use *uses) {
    int count = 0;
    for (const field *f = table->fields, *end = f + table->count; f < end; f++) {
        if (f->kind != TENSOR_FIELD) continue;
        const argument a = {f->name, (const void *)(args + f->offset)};
        if (given(a)) uses[count++] = (tensor_use){a, written >> f->role & 1};
    }
    return count;
}

int ak_list_uses(const field_table *table, const void *args, bool updates,
                 tensor_use uses[MAX_FIELDS]) {
    return list_uses(table, args, 1U << OUTPUT | (updates ? 1U << UPDATED : 0), uses);
}

ak_status ak_check_overlap(const field_table *table, const void *args, bool updates) {
    tensor_use uses[MAX_FIELDS];
    return ak_check_uses(uses, ak_list_uses(table, args, updates, uses));
}

ak_status ak_check_backward_overlap(const field_table *table, const void *args,
                                    const field_table *forward_table, const void *forward) {
    tensor_use uses[2 * MAX_FIELDS];
    const int own = list_uses(table, args, 1U << OUTPUT, uses);
    return ak_check_uses(uses, own + list_uses(forward_table, forward, 0, uses + own));
}
