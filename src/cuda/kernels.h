/* The table of embedded kernels, made from variants.cmake. */
#pragma once

#include "cuda/kernels/variant.h"

/* One for each .cu file, named after its path. */
typedef enum {
    JOB_APPEND,
    JOB_COPY_ROWS,
    JOB_DECODE,
    JOB_DECODE_DETERMINISTIC,
    JOB_JOIN_PARTS,
    JOB_LIST_TILES,
    JOB_MERGE,
    JOB_MERGE_BACKWARD,
    JOB_POOL,
    JOB_PREPARE_BACKWARD,
    JOB_SPLIT_LSE,
    JOB_SUM_HEADS,
    JOB_SUM_TERMS,
    JOB_TILE_BIAS,
    JOB_TRIM_KEYS,
    JOB_WINDOW_SPLIT_LSE,
    JOB_JAGGED_MAP_ELEMENTS,
    JOB_JAGGED_MAP_REGIONS,
    JOB_JAGGED_MAP_RUNS,
    JOB_JAGGED_OFFSETS,
    JOB_JAGGED_PREPEND,
    JOB_JAGGED_PRODUCT_PARTS,
    JOB_JAGGED_PRODUCT_PATCHES,
    JOB_JAGGED_PRODUCT_PLAIN,
    JOB_JAGGED_PRODUCT_TILES,
    JOB_JAGGED_SOFTMAX,
    JOB_JAGGED_SUM_PARTS,
    JOB_SM80_FORWARD,
    JOB_SM80_BACKWARD_Q,
    JOB_SM80_BACKWARD_KV,
    JOB_SM80_BACKWARD_K,
    JOB_SM80_BACKWARD_V,
    JOB_SM80_BIAS_GRADIENT,
    JOB_SM100_FORWARD,
    JOB_SM90_FORWARD,
    JOB_SM90_BACKWARD_Q,
    JOB_SM90_BACKWARD_KV,
    JOB_SM90_BACKWARD_K,
    JOB_SM90_BACKWARD_V,
    JOB_SM90_FUSED_BACKWARD,
    JOB_SM90_CONVERT_GRAD_Q,
    JOB_SM80_WINDOW_FORWARD,
    JOB_SM80_WINDOW_Q,
    JOB_SM80_WINDOW_KV,
    JOB_SM80_WINDOW_K,
    JOB_SM80_WINDOW_V,
    JOB_SM90_WINDOW_FORWARD,
    JOB_SM90_WINDOW_Q,
    JOB_SM90_WINDOW_KV,
    JOB_SM90_SHORT_FORWARD,
    JOB_SM90_SHORT_BACKWARD,
    JOBS
} kernel_job;

typedef struct {
    const char *name;
    kernel_job job;
    int math;
    int head_size;
    bool general; /* takes the options that has_plain_scores rules out */
    const char *image;
    struct kernel_state *state;
} kernel;

/* What the driver has been told of a kernel so far. It belongs to no context, and so outlasts a
 * device reset. */
struct kernel_state {
    void *_Atomic handle;
    _Atomic uint64_t ready_devices;
};

/* The two readings of a line of the build's list. */
#define KERNEL_IMAGE(name, job, math, head_size, general, path)                                    \
    __asm__(".pushsection .rodata\n.balign 16\n.globl ak_image_" #name "\n.hidden ak_image_" #name \
            "\nak_image_" #name ":\n.incbin \"" path "\"\n.popsection");                           \
    extern const char ak_image_##name[];                                                           \
    static struct kernel_state name##_state;
#define KERNEL_ROW(name, job, math, head_size, general, path)                                      \
    {#name, job, math, head_size, general, ak_image_##name, &name##_state},

/* The tightest variant that can do the job, or NULL. */
const kernel *ak_find_kernel(kernel_job job, int math, int head_size, bool general);

/* For a job with one variant. */
static inline const kernel *only_kernel(kernel_job job) {
    return ak_find_kernel(job, MATH_ANY, 0, false);
}
