#include "core/mask.h"

static void *take(uintptr_t *next, size_t count, size_t bytes_each) {
    const uintptr_t start = *next;
    *next += round_up((int64_t)(count * bytes_each), _Alignof(stripe));
    return (void *)start; /* NOLINT(performance-no-int-to-ptr) */
}

size_t ak_lay_out_mask(void *storage, prepared_mask *m) {
    uintptr_t next = (uintptr_t)storage;
    m->header = take(&next, 1, sizeof(mask_header));
    for (int axis = BY_QUERY; axis <= BY_KEY; axis++) {
        m->stripes[axis] = take(&next, all_stripes(m->shape, axis), sizeof(stripe));
        m->words[axis] = take(&next, all_words(m->shape, axis), sizeof(stripe_word));
    }
    m->cells = take(&next, all_cells(m->shape), sizeof *m->cells);
    m->patterns = take(&next, FIRST_PARTIAL_CELL + (size_t)m->capacity, sizeof(cell_pattern));
    return next - (uintptr_t)storage;
}
