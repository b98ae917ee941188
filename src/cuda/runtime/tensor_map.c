#include "cuda/runtime/tensor_map.h"

/* The driver sets bit 85 of a map that declares 128 KiB or more, as all of these do. Blackwell may
 * then probe that far past the base, however small the tensor is. Hopper does not use the bit. */
static void forbid_probing(CUtensorMap *map) { map->opaque[1] &= ~(1ULL << 21); }

static ak_status map_as(CUtensorMapDataType type, CUtensorMap *map, const view *v, int columns,
                        int box_rows) {
    const cuuint64_t sizes[] = {(cuuint64_t)columns, MAP_ROWS, MAP_ROWS, MAP_ROWS};
    const cuuint64_t strides[] = {map_row_stride(v), 1ULL << MAP_FINE_BITS,
                                  1ULL << MAP_COARSE_BITS};
    const cuuint32_t box[] = {SLAB_ROW_BYTES / (cuuint32_t)dtype_bytes(v->dtype),
                              (cuuint32_t)box_rows, 1, 1},
                     steps[] = {1, 1, 1, 1};
    TRY(DRIVER(cuTensorMapEncodeTiled, map, type, 4, v->data, sizes, strides, box, steps,
               CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
               CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
    forbid_probing(map);
    return AK_OK;
}

ak_status ak_map_rows(CUtensorMap *map, const view *v, int columns, int box_rows) {
    const bool wide = v->dtype == AK_F32;
    return map_as(wide ? CU_TENSOR_MAP_DATA_TYPE_UINT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16, map, v,
                  columns, box_rows);
}

ak_status ak_map_operand(CUtensorMap *map, const view *v, int columns, int box_rows) {
    if (v->dtype != AK_F32) return ak_map_rows(map, v, columns, box_rows);
    return map_as(CU_TENSOR_MAP_DATA_TYPE_TFLOAT32, map, v, columns, box_rows);
}
