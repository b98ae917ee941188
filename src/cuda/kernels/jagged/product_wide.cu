enum { TILE_COLUMNS = 128 };
#include "cuda/kernels/jagged/product.cuh"
