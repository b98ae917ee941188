/* A head over 256 is too wide for one CTA's registers, so its columns are cut into two *slices*,
 * each as wide as the variant's head. Layer z of the grid makes slice z of the outputs.
 *
 * On Hopper the two CTAs are a cluster. In the forward they divide the keys, and trade weights. In
 * the backward's passes each has one slice's products, and they trade those: a score is their sum,
 * which has the same bits in either order. The sm80 kernels compute both, and so do more work. */
#pragma once

#include "core/problem.h"

#define WIDEST_SLICE 256

INLINE int widest_head(const attention_problem *p) { return max_int(p->head_size, p->v_head_size); }
INLINE bool is_sliced(const attention_problem *p) { return widest_head(p) > WIDEST_SLICE; }

/* Of outputs that have this many columns. */
INLINE int slices_for(int columns) { return columns > WIDEST_SLICE ? 2 : 1; }
