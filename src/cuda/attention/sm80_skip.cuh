// Finds the blocks that a boolean mask hides wholly, before anything is loaded for them.
#pragma once

#include "core/score.h"
#include "cuda/ptx/common.cuh"

// The same for the whole CTA, which must call this together.
DEVICE bool mask_hides(const attention_problem *p, const sequence *s, int head, range queries,
                       range keys) {
    if (!SCORE_MODS || !has(&p->mask)) return false;
    enum { RUN = 16 };
    const int rows = p->mask.row_stride ? queries.end - queries.begin : 1;
    const int runs = (keys.end - keys.begin + RUN - 1) / RUN;
    bool kept = false;
    for (int i = threadIdx.x; i < rows * runs && !kept; i += blockDim.x) {
        const int query = queries.begin + i / runs, key = keys.begin + i % runs * RUN;
        const char *run = view_at(&p->mask, s->sample, head, query, key);
        if (p->mask.column_stride == 1 && (uintptr_t)run % RUN == 0 && key + RUN <= keys.end) {
            const uint4 bytes = __ldg((const uint4 *)run);
            kept = bytes.x | bytes.y | bytes.z | bytes.w;
        } else {
            UNROLL
            for (int j = 0; j < RUN; j++)
                kept |= key + j < keys.end && mask_keeps(p, s, head, query, key + j);
        }
    }
    return !__syncthreads_or(kept);
}
