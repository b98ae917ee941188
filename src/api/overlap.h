/* Outputs must not share memory with themselves or with other arguments. Every tensor that these
 * functions see must be absent or have passed ak_check_tensor. */
#pragma once

#include "api/args.h"
#include "api/check.h"

/* `updates` says whether this call writes the struct's UPDATED fields. */
ak_status ak_check_overlap(const field_table *table, const void *args, bool updates);

/* A backward reads all of its forward's tensors, the outputs too. */
ak_status ak_check_backward_overlap(const field_table *table, const void *args,
                                    const field_table *forward_table, const void *forward);

typedef struct {
    argument argument;
    bool written;
} tensor_use;

/* The first half of ak_check_overlap, for a call that writes only some of its UPDATED fields.
 * Returns the number of uses. */
int ak_list_uses(const field_table *table, const void *args, bool updates,
                 tensor_use uses[MAX_FIELDS]);

/* For tensors that have no table row of their own, such as a merge's parts. None is absent. */
ak_status ak_check_uses(const tensor_use *uses, int count);
