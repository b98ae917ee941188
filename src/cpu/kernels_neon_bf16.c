#include "cpu/isa/neon_bf16.h"
#include "cpu/kernels.h"

const cpu_kernels ak_kernels_neon_bf16 = KERNELS;
