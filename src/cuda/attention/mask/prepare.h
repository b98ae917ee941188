/* What the host and prepare.cu agree on. */
#pragma once

#include "core/prepare_mask.h"
#include "cuda/fault_record.h"

#define MASK_THREADS 256

/* Each is a launch. */
typedef enum { RESET_STEP, CELLS_STEP, WORDS_STEP, ORDER_STEP } mask_step;

typedef struct {
    mask_problem problem;
    fault_record faults; /* only if the problem has a counter */
} mask_params;

/* Most cells of a grid of blocks are known at a glance, which one lane can take. */
INLINE int cells_per_warp(const mask_problem *m) { return has(&m->blocks) ? 32 : 1; }
