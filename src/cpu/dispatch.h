/* The table of kernels that each ISA's build fills in. */
#pragma once

#include "cpu/cpu.h"

typedef struct {
    const char *isa;
    ak_status (*attention)(const attention_problem *p, ak_call *call);
    ak_status (*attention_backward)(const attention_problem *p, const attention_gradients *grads,
                                    ak_call *call);
    ak_status (*decode)(const decode_problem *d, ak_call *call);
    void (*merge)(const merge_problem *p, const merge_backward_problem *backward);
    ak_status (*window)(const window_problem *w, const attention_gradients *grads, ak_call *call);
    ak_status (*jagged)(const jagged_problem *p, ak_call *call);
} cpu_kernels;

extern const cpu_kernels ak_kernels_avx512_bf16, ak_kernels_avx512, ak_kernels_avx2,
    ak_kernels_neon_bf16, ak_kernels_neon, ak_kernels_portable, ak_kernels_portable512;
