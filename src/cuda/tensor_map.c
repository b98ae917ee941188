#include "cuda/tensor_map.h"

ak_status ak_map_rows(CUtensorMap *map, const view *v, int columns, int box_rows) {
    const cuuint64_t sizes[] = {(cuuint64_t)columns, MAP_ROWS, MAP_ROWS, MAP_ROWS};
    const cuuint64_t strides[] = {map_row_stride(v), 1ULL << MAP_FINE_BITS,
                                  1ULL << MAP_COARSE_BITS};
    const cuuint32_t box[] = {SLAB_COLUMNS, (cuuint32_t)box_rows, 1, 1}, steps[] = {1, 1, 1, 1};
    return DRIVER(cuTensorMapEncodeTiled, map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, v->data, sizes,
                  strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}
