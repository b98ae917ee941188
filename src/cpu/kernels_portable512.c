/* AVX-512's vector and tile sizes, and bf16 dot products, so that any machine can test them. */
#define ISA "portable512"
#define LANES 16
#define REGISTERS 32
#define MR 8
#define NR_VECTORS 2
#define BF16_DOTS 1
#define EMULATED_PAIRS

#include "cpu/isa/portable.h"
#include "cpu/kernels.h"

const cpu_kernels ak_kernels_portable512 = KERNELS;
