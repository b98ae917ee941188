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

/* Variants that differ only in their head sizes form a list, from the tightest to the widest. A
 * tiny call would notice a search of all. */
static const kernel *tightest[JOBS][MATHS][MOD_SETS], *next_wider[COUNT_OF(kernels)];

static int width_of(const kernel *k) { return k->head_size + k->v_head_size; }

static void link_variants(void) {
    for (const kernel *k = kernels; k < kernels + COUNT_OF(kernels); k++) {
        const kernel **link = &tightest[k->job][k->math][k->score_mods];
        while (*link && width_of(*link) <= width_of(k)) link = &next_wider[*link - kernels];
        next_wider[k - kernels] = *link;
        *link = k;
    }
}

static const kernel *first_fitting(const kernel *k, int head_size, int v_head_size) {
    while (k && (k->head_size < head_size || k->v_head_size < v_head_size))
        k = next_wider[k - kernels];
    return k;
}

const kernel *ak_find_kernel(kernel_job job, int math, int head_size, int v_head_size,
                             int score_mods) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, link_variants);
    const kernel *k = first_fitting(tightest[job][math][score_mods], head_size, v_head_size);
    if (!k && score_mods > ALL_MODS)
        k = first_fitting(tightest[job][math][ALL_MODS], head_size, v_head_size);
    /* Full accuracy is always allowed. */
    return !k && math == MATH_TF32
               ? ak_find_kernel(job, MATH_F32, head_size, v_head_size, score_mods)
               : k;
}

ak_status ak_no_kernel(void) {
    return FAIL(AK_UNSUPPORTED, "this build has no kernel for the problem");
}
