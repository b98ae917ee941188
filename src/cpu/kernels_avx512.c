#include "cpu/isa/avx512.h"
#include "cpu/kernels.h"

const cpu_kernels ak_kernels_avx512 = KERNELS;
