#pragma once

#include "cuda/driver.h"
#include "cuda/kernels/sm90/row_map.h"

/* For a 16-bit tensor that is ready for the kernels, moved in boxes of `box_rows` by one slab. */
ak_status ak_map_rows(CUtensorMap *map, const view *v, int columns, int box_rows);
