#include "cpu/isa/avx2.h"
#include "cpu/kernels.h"

const cpu_kernels ak_kernels_avx2 = KERNELS;
