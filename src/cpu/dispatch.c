/* Chooses the ISA for each call: the best that the CPU runs, or the one that AK_ISA names. */
#include "cpu/dispatch.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/auxv.h>

#define MOST_ISAS 5
#define ARM_BF16 (1 << 14) /* Linux's HWCAP2_BF16, which older glibc headers lack */

/* The builds that this CPU runs, best first. */
static int list_kernels(const cpu_kernels *usable[MOST_ISAS]) {
    int count = 0;
#ifdef HAS_AVX512
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
        /* Only on AMD's cores is a dot product known to be quicker than the FMAs it replaces. */
        const bool dots = __builtin_cpu_supports("avx512bf16"), quicker = __builtin_cpu_is("amd");
        if (dots && quicker) usable[count++] = &ak_kernels_avx512_bf16;
        usable[count++] = &ak_kernels_avx512;
        if (dots && !quicker) usable[count++] = &ak_kernels_avx512_bf16;
    }
#endif
#ifdef HAS_AVX2
    /* F16C needs no check: it is older than AVX2 and FMA. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        usable[count++] = &ak_kernels_avx2;
#endif
#ifdef HAS_NEON_BF16
    if (getauxval(AT_HWCAP2) & ARM_BF16) usable[count++] = &ak_kernels_neon_bf16;
#endif
#ifdef HAS_NEON
    usable[count++] = &ak_kernels_neon;
#endif
    usable[count++] = &ak_kernels_portable;
#ifdef HAS_PORTABLE512
    usable[count++] = &ak_kernels_portable512;
#endif
    return count;
}

static ak_status choose_kernels(const cpu_kernels **chosen) {
    const cpu_kernels *usable[MOST_ISAS];
    const int count = list_kernels(usable);
    const char *wanted = getenv("AK_ISA");
    for (int i = 0; i < count; i++) {
        *chosen = usable[i];
        if (!wanted || !*wanted || strcmp(wanted, usable[i]->isa) == 0) return AK_OK;
    }
    char names[64];
    for (int i = 0, used = 0; i < count; i++)
        used += snprintf(names + used, sizeof names - used, "%s%s", i ? ", " : "", usable[i]->isa);
    return FAIL(AK_UNSUPPORTED, "AK_ISA is \"%s\", but this build and CPU offer only %s", wanted,
                names);
}

ak_status ak_cpu_attention(const attention_problem *p, ak_call *call) {
    const cpu_kernels *kernels;
    TRY(choose_kernels(&kernels));
    return kernels->attention(p, call);
}

ak_status ak_cpu_attention_backward(const attention_problem *p, const attention_gradients *grads,
                                    ak_call *call) {
    const cpu_kernels *kernels;
    TRY(choose_kernels(&kernels));
    return kernels->attention_backward(p, grads, call);
}

ak_status ak_cpu_decode(const decode_problem *d, ak_call *call) {
    const cpu_kernels *kernels;
    const feature_set others =
        features_of(&d->attention) & ~(DECODE_FEATURES | FEATURE_8_BIT | FEATURE_VARLEN_Q);
    if (others) return FAIL(AK_UNSUPPORTED, "a CPU cannot decode with %s", feature_name(others));
    TRY(choose_kernels(&kernels));
    return kernels->decode(d, call);
}

static ak_status merge(const merge_problem *p, const merge_backward_problem *backward) {
    const cpu_kernels *kernels;
    TRY(choose_kernels(&kernels));
    kernels->merge(p, backward);
    return AK_OK;
}

ak_status ak_cpu_merge(const merge_problem *p) { return merge(p, NULL); }
ak_status ak_cpu_merge_backward(const merge_backward_problem *b) { return merge(&b->problem, b); }

ak_status ak_cpu_window(const window_problem *w, const attention_gradients *grads, ak_call *call) {
    const cpu_kernels *kernels;
    TRY(choose_kernels(&kernels));
    return kernels->window(w, grads, call);
}

ak_status ak_cpu_jagged(const jagged_problem *p, ak_call *call) {
    const cpu_kernels *kernels;
    TRY(choose_kernels(&kernels));
    return kernels->jagged(p, call);
}
