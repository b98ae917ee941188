#include "cpu/isa/avx512_bf16.h"
#include "cpu/kernels.h"

const cpu_kernels ak_kernels_avx512_bf16 = KERNELS;
