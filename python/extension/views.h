/* Views that a direct call takes of its tensors. torch would take a microsecond for each. */
#pragma once

#include "attnkit.h"

/* `view` lists the tensor's axes in their new order, as digits. "+" is a new axis of size 1, and
 * "*" joins the next axis to the one before: "1+0" transposes a matrix and puts an axis between.
 * False if the tensor has another rank, or strides that cannot be joined. An absent one stays so.
 */
bool apply_view(ak_tensor *t, const char *view);

/* Puts the axes in the view's order, but adds and joins none. */
bool reorder_as_view(ak_tensor *t, const char *view);

/* Without v, k is both as (..., 2, H, D); without k too, q is all three. False for other shapes. */
bool unstack(ak_tensor *q, ak_tensor *k, ak_tensor *v);
