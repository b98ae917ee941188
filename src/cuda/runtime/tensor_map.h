/* TMA tensor maps, of the one kind that tma_rows.h describes. */
#pragma once

#include "cuda/runtime/driver.h"
#include "cuda/tma_rows.h"

/* For an aligned tensor (see repack.h), moved in boxes of `box_rows` by one slab. */
ak_status ak_map_rows(CUtensorMap *map, const view *v, int columns, int box_rows);

/* The same, but loads round float32 to TF32, which the tensor cores would truncate. */
ak_status ak_map_operand(CUtensorMap *map, const view *v, int columns, int box_rows);
