/* A row of the kernel table: what one attention kernel supports, what it costs, and how it is
 * planned and launched. Each row is defined in the .c file beside its kernel, and listed in
 * table.c.
 *
 * All but the launch is a pure function of the request, so any machine can test it. */
#pragma once

#include "core/call.h"
#include "core/decode.h"
#include "cuda/attention/family.h"
#include "cuda/slices.h"

typedef struct {
    const attention_problem *problem;
    const decode_problem *step; /* if the problem is a decode step's, and else NULL */
    bool routes;                /* a tiled forward takes that step's long samples */
    feature_set features;
    const gpu *device;
    kernel_families families;
} attention_request;

/* Costs that are rules, not times. Of several last resorts, the table's last is taken. */
#define PREFERRED (-INFINITY)
#define LAST_RESORT INFINITY

typedef struct forward_plan forward_plan;
typedef struct backward_plan backward_plan;

typedef struct {
    family family;
    feature_set features; /* an allow list */

    /* The compiled variant, or NULL if the dtype, a size or a layout rules the kernel out. */
    const kernel *(*variant)(const attention_request *r);

    /* A time by the model of cost.h, or a rule. */
    double (*cost)(const attention_request *r);

    /* `plan` reserves the workspace and sizes the grid. `launch` runs within ak_on_gpu. */
    union {
        struct {
            ak_status (*plan)(const attention_request *r, ak_call *call, forward_plan *plan);
            ak_status (*launch)(const ak_context *context, forward_plan *plan);
        } forward;
        struct {
            ak_status (*plan)(const attention_request *r, ak_call *call, backward_plan *plan);
            ak_status (*launch)(const ak_context *context, const backward_plan *plan, int pass);
        } backward;
    };
} attention_kernel;

typedef struct {
    const attention_kernel *row;
    const kernel *variant;
} kernel_choice;

/* Features that a kernel gains by building on a shared piece. */
enum {
    /* core/sequence.h, through the tile scheduler */
    SEQUENCE_FEATURES = FEATURE_VARLEN_Q | FEATURE_VARLEN_K | FEATURE_WINDOW | FEATURE_DIAGONAL |
                        FEATURE_KEY_BEGIN | FEATURE_KEY_END,
    /* decode/append.cu, after which a step is a problem of plain attention */
    PREFILL_FEATURES = FEATURE_RAGGED_STEP | FEATURE_SLOTS | FEATURE_NEW_IN_LENGTHS,
    /* lib/scores.cuh and backward/softmax_backward.cuh */
    SCORE_MOD_FEATURES = FEATURE_MASK | FEATURE_BIAS | FEATURE_ALIBI | FEATURE_SOFTCAP |
                         FEATURE_DROPOUT | FEATURE_UPPER_TRIANGLE | FEATURE_UNUSUAL_SCALE,
    /* lib/epilogue.cuh, and the backward's row statistics */
    EPILOGUE_FEATURES = FEATURE_SINKS | FEATURE_OUT_SCALE,
};

/* The tightest variant of `job` for the problem's dtype and head sizes, or NULL. */
static inline const kernel *variant_for(kernel_job job, const attention_problem *p,
                                        int score_mods) {
    return ak_find_kernel(job, math_for(p->q.dtype, p->allow_tf32), p->head_size, p->v_head_size,
                          score_mods);
}

/* The same for a job that takes a wide head in slices. */
static inline const kernel *slice_variant_for(kernel_job job, const attention_problem *p,
                                              int score_mods) {
    if (!is_sliced(p)) return variant_for(job, p, score_mods);
    const int columns = (widest_head(p) + 1) / 2;
    return ak_find_kernel(job, math_for(p->q.dtype, false), columns, columns, score_mods);
}

/* Whether each query has a mask of its own, whose hidden blocks only the sm80 kernels skip. A
 * varlen batch's mask may have one row by chance, which must not decide a deterministic plan. */
static inline bool has_mask_rows(const attention_problem *p) {
    return has(&p->mask) && (p->mask.row_stride || (p->deterministic && p->queries.offsets.data));
}
