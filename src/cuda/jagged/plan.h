/* What the planners of the jagged kernels share. */
#pragma once

#include "core/call.h"
#include "cuda/jagged/params.h"
#include "cuda/runtime/driver.h"

typedef struct {
    launch main, multiply, sum; /* the last two are usually empty */
    /* The next kernel's CTAs would crowd the SMs that finish first. That costs more than their
     * early start saves where instructions set the pace, as they do if rows must be shifted. */
    bool holds_next;
    jagged_params params;
    parts_params multiplied, summed;
} jagged_plan;

/* Each chooses the kernel and its CTAs' size, and says how out is divided. */
void ak_plan_jagged_product(jagged_plan *plan, const gpu *device, ak_call *call);
void ak_plan_jagged_map(jagged_plan *plan, const gpu *device);

/* Gives a piece about `elements` of out. */
division ak_divide_elements(const jagged_problem *p, int64_t elements);

/* Completes a division, and returns its pieces. */
int64_t ak_count_pieces(const jagged_problem *p, division *d);

/* Small samples get small CTAs, whose threads have about `bytes` of out each. */
int ak_jagged_threads(const jagged_problem *p, int bytes, int most);

/* Whether the problem is plain. If so, this describes it. */
bool ak_find_plain_problem(const jagged_problem *p, plain_problem *plain);

static inline int out_bytes(const jagged_problem *p) {
    return dtype_bytes(p->operands[OPERAND_OUT].values.dtype);
}

/* Of out, in the mean. */
static inline int64_t sample_elements(const jagged_problem *p) {
    return element_count(p, OPERAND_OUT) / max_int(p->samples, 1);
}

/* They fit an int, and are not negative. */
static inline bool has_short_strides(const view *v) {
    return (uint64_t)(v->sample_stride | v->row_stride | v->column_stride) <= INT32_MAX;
}

/* Of the least power of two from `count` on, within the bounds. */
static inline int bits_for(int64_t count, int least, int most) {
    while (least < most && 1LL << least < count) least++;
    return least;
}
