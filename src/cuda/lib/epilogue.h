/* Where a forward leaves the partials of split-KV, for forward/combine.cu. */
#pragma once

#include "core/view.h"

/* All float32. Along the rows, each split has all the queries, and follows the one before. See
 * lse_terms for the last two. */
typedef struct {
    view out, log_sum, row_max;
} split_partials;
