#include "cpu/isa/portable.h"
#include "cpu/kernels.h"

const cpu_kernels ak_kernels_portable = KERNELS;
