#include "cuda/kernels.h"

#define VARIANT(name, job, math, head_size, general, path)                                         \
    __asm__(".pushsection .rodata\n.balign 16\n.globl ak_image_" #name "\n.hidden ak_image_" #name \
            "\nak_image_" #name ":\n.incbin \"" path "\"\n.popsection");                           \
    extern const char ak_image_##name[];                                                           \
    static struct kernel_state name##_state;
#include "variants.inc"
#undef VARIANT

static const kernel kernels[] = {
#define VARIANT(name, job, math, head_size, general, path)                                         \
    {#name, job, math, head_size, general, ak_image_##name, &name##_state},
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
