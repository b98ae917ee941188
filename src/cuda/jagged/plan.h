/* What the planners of the jagged kernels share. */
#pragma once

#include "core/call.h"
#include "cuda/jagged/params.h"
#include "cuda/runtime/driver.h"

typedef struct {
    launch main, split, combine; /* the last two are for split-K, and usually empty */
    /* Under PDL, the next kernel's CTAs would crowd the SMs that finish first. That costs more
     * than their early start saves in a kernel bound by instructions, as one is that shifts its
     * rows. */
    bool delays_pdl;
    jagged_params params;
    split_k_params split_params, combine_params;
} jagged_plan;

/* Each chooses the kernel and its CTAs' size, and says how out is divided. */
void ak_plan_jagged_product(jagged_plan *plan, const gpu *device, ak_call *call);
void ak_plan_jagged_map(jagged_plan *plan, const gpu *device);

/* Gives a work item about `elements` of out. */
work_partition ak_divide_elements(const jagged_problem *p, int64_t elements);

/* Completes a partition, and returns its count of work items. */
int64_t ak_count_work_items(const jagged_problem *p, work_partition *d);

/* Small samples get small CTAs, whose threads have about `bytes` of out each. */
int ak_jagged_threads(const jagged_problem *p, int bytes, int most);

/* Whether the problem is simple. If so, fills in `simple`. */
bool ak_find_simple_problem(const jagged_problem *p, simple_problem *simple);

static inline int out_bytes(const jagged_problem *p) {
    return dtype_bytes(p->operands[OPERAND_OUT].values.dtype);
}

/* A sample's mean count of elements of out. */
static inline int64_t sample_elements(const jagged_problem *p) {
    return element_count(p, OPERAND_OUT) / max_int(p->samples, 1);
}

/* Whether the strides fit an int, and are not negative. */
static inline bool has_short_strides(const view *v) {
    return (uint64_t)(v->sample_stride | v->row_stride | v->column_stride) <= INT32_MAX;
}

/* log2 of `count`, rounded up and kept within the bounds. */
static inline int bits_for(int64_t count, int least, int most) {
    while (least < most && 1LL << least < count) least++;
    return least;
}
