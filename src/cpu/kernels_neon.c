#include "cpu/isa/neon.h"
#include "cpu/kernels.h"

const cpu_kernels ak_kernels_neon = KERNELS;
