/* What the host and sm100.cu agree on. The parameters are the Hopper forward's. */
#pragma once

#include "cuda/attention/forward/sm90.h"

#define SM100_PART_ROWS 128 /* of a consumer: one for each lane of tensor memory */

/* Two subtiles share each block of keys, which halves what the L2 must deliver. */
CONSTEXPR sm90_forward_shape sm100_forward_shape_for(int head_size) {
    const int stages = head_size == 64 ? 2 : 1;
    return pipeline_shape(head_size, 2, SM100_PART_ROWS, 128, stages, 2 * stages);
}
