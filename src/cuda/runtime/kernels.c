#include "cuda/runtime/kernels.h"

#include <pthread.h>

#define VARIANT KERNEL_IMAGE
#include "variants.inc"
#undef VARIANT

static const kernel kernels[] = {
#define VARIANT KERNEL_ROW
#include "variants.inc"
#undef VARIANT
};

/* The rows between which each job's variants lie. A small call would notice a search of all. */
static struct { int begin, end; } rows_of[JOBS];

static void index_kernels(void) {
    for (int row = 0; row < COUNT_OF(kernels); row++) {
        if (!rows_of[kernels[row].job].end) rows_of[kernels[row].job].begin = row;
        rows_of[kernels[row].job].end = row + 1;
    }
}

const kernel *ak_find_kernel(kernel_job job, int math, int head_size, bool score_mods) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, index_kernels);
    const kernel *best = NULL;
    for (const kernel *k = kernels + rows_of[job].begin; k < kernels + rows_of[job].end; k++) {
        const bool able = k->job == job && k->math == math && k->head_size >= head_size &&
                          k->score_mods == score_mods;
        if (able && (!best || k->head_size < best->head_size)) best = k;
    }
    /* Full accuracy is always allowed. */
    return best || math != MATH_TF32 ? best : ak_find_kernel(job, MATH_F32, head_size, score_mods);
}
