/* What the rows of the two flash-decoding kernels share. */
#pragma once

#include "cuda/attention/kernel.h"

static inline bool is_in_vectors(const view *v, int64_t chunk_stride, int columns) {
    const int bytes = dtype_bytes(v->dtype);
    const uint64_t address_bits =
        (uintptr_t)v->data | (uint64_t)(v->sample_stride | v->head_stride | v->row_stride |
                                        chunk_stride | (int64_t)columns * bytes);
    return address_bits % VECTOR_BYTES == 0 && v->column_stride == bytes;
}

static inline bool is_k_in_vectors(const attention_problem *p) {
    return is_in_vectors(&p->k, p->cache.k_chunk_stride, p->head_size);
}

static inline bool is_v_in_vectors(const attention_problem *p) {
    return is_in_vectors(&p->v, 0, p->v_head_size);
}

/* Whether flash-decoding beats a tiled forward on a dense problem. */
bool ak_has_few_queries(const attention_request *r);

/* How many CTAs fit each SM, if `by_registers` would. To leave SMs free, there must be just one. */
static inline int resident_ctas(const decode_problem *d, const gpu *device, int smem_bytes,
                                int by_registers) {
    if (d->free_sms) return 1;
    return clamp_int(ctas_that_fit(device, smem_bytes), 1, by_registers);
}
