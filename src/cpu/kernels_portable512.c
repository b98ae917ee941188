/* AVX-512's vector and tile sizes, so that a machine without it can test them. */
#define ISA "portable512"
#define LANES 16
#define MR 8
#define NR_VECTORS 2

#include "cpu/isa/portable.h"
#include "cpu/kernels.h"

const cpu_kernels ak_kernels_portable512 = KERNELS;
