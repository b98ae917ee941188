/* What the host and prepare.cu agree on. */
#pragma once

#include "cuda/attention/backward/fused.h"

#define PREPARE_THREADS 256

typedef struct {
    backward_params common;       /* with a tile scheduler over queries */
    tile_scheduler key_scheduler; /* has no tiles if the host knows that every key is seen */
    float *sink_terms;            /* (heads, all queries), if the sinks' gradient is wanted */
    float unit;                   /* of the problem's row_max: see lse_terms */
    float lse_factor;             /* of the main kernel */
    dq_accum accum;               /* to clear; all 0 unless fused */
    int fused_head_size;
    tile_list *lists[MAX_PASSES]; /* the main kernels', to reset, which saves a launch if dense */
} prepare_params;
