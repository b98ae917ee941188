#include "views.h"

#include "core/element.h"

static bool join(ak_tensor *t, int64_t size, int64_t stride) {
    if (t->rank == 0) return false;
    const int last = t->rank - 1;
    if (size == 1) return true;
    if (t->shape[last] != 1 && t->strides[last] != size * stride) return false;
    t->shape[last] *= size;
    t->strides[last] = stride;
    return true;
}

static bool append(ak_tensor *t, int64_t size, int64_t stride) {
    if (t->rank == AK_MAX_RANK) return false;
    t->shape[t->rank] = size;
    t->strides[t->rank++] = stride;
    return true;
}

static bool follow(ak_tensor *t, const char *view, bool regroups) {
    const ak_tensor given = *t;
    int used = 0;
    t->rank = 0;
    for (; *view; view++) {
        if (*view == '+') {
            if (regroups && !append(t, 1, 0)) return false;
            continue;
        }
        const bool joins = *view == '*';
        view += joins;
        const int axis = *view - '0';
        if (axis < 0 || axis >= given.rank) return false;
        if (!(joins && regroups ? join : append)(t, given.shape[axis], given.strides[axis]))
            return false;
        used++;
    }
    return used == given.rank;
}

bool apply_view(ak_tensor *t, const char *view) {
    return t->dtype == AK_ABSENT || follow(t, view, true);
}

bool reorder_as_view(ak_tensor *t, const char *view) { return follow(t, view, false); }

static ak_tensor part_of(ak_tensor stack, int index) {
    const int axis = stack.rank-- - 3;
    stack.data = (char *)stack.data + index * stack.strides[axis] * dtype_bytes(stack.dtype);
    for (int i = axis; i < stack.rank; i++) {
        stack.shape[i] = stack.shape[i + 1];
        stack.strides[i] = stack.strides[i + 1];
    }
    return stack;
}

bool unstack(ak_tensor *q, ak_tensor *k, ak_tensor *v) {
    if (v->dtype != AK_ABSENT) return true;
    const int count = k->dtype == AK_ABSENT ? 3 : 2;
    const ak_tensor stack = count == 3 ? *q : *k;
    if (stack.rank < 4 || stack.shape[stack.rank - 3] != count) return false;
    if (count == 3) *q = part_of(stack, 0);
    *k = part_of(stack, count - 2);
    *v = part_of(stack, count - 1);
    return true;
}
