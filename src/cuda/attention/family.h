/* Families of kernels: which of them a GPU may run, and which one AK_KERNEL asks for. */
#pragma once

#include "cuda/runtime/driver.h"

typedef enum { SM80 = 1, SM90 = 2, SM100 = 4, SHORT = 8, FEW_QUERIES = 16, DECODE = 32 } family;

typedef struct {
    unsigned allowed; /* a set of families, which always has SM80 */
    family forced;    /* the one that AK_KERNEL names, or 0 */
} kernel_families;

/* Fails if AK_KERNEL names no family, or one that the GPU cannot run. */
ak_status ak_find_families(const gpu *device, kernel_families *families);
