enum { TILE_COLUMNS = 64 };
#include "cuda/kernels/jagged/product.cuh"
