/* What a source means, straight from attnkit.h, and whether a prepared mask says the same. */
#pragma once

#include "mask/fixture.h"

bool is_visible(const mask_source *source, int sample, int head, int query, int key);

/* Judges each part of the private format, also those that only a GPU's kernels read. Returns the
 * number of partial cells. */
int expect_prepared(const mask_source *source, array storage);

/* Counts and prepares, with that capacity and with the default, and judges all three. */
void expect_source(const mask_source *source, const backend *on);

/* Preparation is the same code on all back ends of a device, so one of each is enough. */
#define FOR_EACH_DEVICE(on)                                                                        \
    for (unsigned seen = 0, once = 1; once; once = 0)                                              \
    FOR_EACH_BACKEND(on) if (is_first_of_device(on, &seen))

static inline bool is_first_of_device(const backend *on, unsigned *seen) {
    const unsigned before = *seen;
    *seen |= 1U << on->device;
    return *seen != before;
}
