/* The embedded kernel variants, made from variants.cmake. */
#pragma once

#include "core/status.h"
#include "cuda/variant.h"

/* One for each ak_job in variants.cmake. */
typedef enum {
#include "jobs.inc"
    JOBS
} kernel_job;

typedef struct {
    const char *name;
    kernel_job job;
    int math;
    int head_size, v_head_size;
    int score_mods; /* NO_MODS, ALL_MODS or another set of variant.h */
    const char *image;
    struct kernel_state *state;
} kernel;

/* What the driver has been told of a kernel so far. It belongs to no context, and so outlasts a
 * device reset. */
struct kernel_state {
    void *_Atomic handle;
    _Atomic uint64_t ready_devices;
};

/* A line of the build's variants.inc expands once to embed its image, and once to describe it. */
#define KERNEL_IMAGE(name, job, math, head_size, v_head_size, score_mods, path)                    \
    __asm__(".pushsection .rodata\n.balign 16\n.globl ak_image_" #name "\n.hidden ak_image_" #name \
            "\nak_image_" #name ":\n.incbin \"" path "\"\n.popsection");                           \
    extern const char ak_image_##name[];                                                           \
    static struct kernel_state name##_state;
#define KERNEL_ROW(name, job, math, head_size, v_head_size, score_mods, path)                      \
    {#name, job, math, head_size, v_head_size, score_mods, ak_image_##name, &name##_state},

/* The tightest variant that can do the job, or NULL. */
const kernel *ak_find_kernel(kernel_job job, int math, int head_size, int v_head_size,
                             int score_mods);

/* For a job with one variant. */
static inline const kernel *only_kernel(kernel_job job) {
    return ak_find_kernel(job, MATH_ANY, 0, 0, NO_MODS);
}

/* For a job with one variant for each dtype. */
static inline const kernel *kernel_for_dtype(kernel_job job, ak_dtype dtype) {
    return ak_find_kernel(job, math_for(dtype, false), 0, 0, NO_MODS);
}

/* The error for a missing variant, which only a build with AK_KERNEL_FILTER can have. */
ak_status ak_no_kernel(void);
