#include "cuda/kernels.h"

#define VARIANT KERNEL_IMAGE
#include "variants.inc"
#undef VARIANT

static const kernel kernels[] = {
#define VARIANT KERNEL_ROW
#include "variants.inc"
#undef VARIANT
};

const kernel *ak_find_kernel(kernel_job job, int math, int head_size, bool general) {
    const kernel *best = NULL;
    for (const kernel *k = kernels; k < kernels + COUNT_OF(kernels); k++) {
        const bool able =
            k->job == job && k->math == math && k->head_size >= head_size && k->general == general;
        if (able && (!best || k->head_size < best->head_size)) best = k;
    }
    /* Full accuracy is always allowed. */
    return best || math != MATH_TF32 ? best : ak_find_kernel(job, MATH_F32, head_size, general);
}
