/* The checks of a prepared mask, for the call that builds it and for those that use it. */
#pragma once

#include "api/check.h"
#include "core/mask.h"

/* Whether any of its members is. */
bool ak_is_mask_given(const ak_prepared_mask *given_mask);

/* `name` is the struct's, for messages. The capacity is all that the storage has room for. */
ak_status ak_read_prepared_mask(const char *name, const ak_prepared_mask *given_mask,
                                prepared_mask *m);
