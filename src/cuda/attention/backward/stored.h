/* What the host and the kernels of the stored backward agree on.
 *
 * No SM has room for a tile of a head over 256 beside its gradients, so this backward keeps nothing
 * resident. It is five plain GEMMs, with P and dS in the workspace between them:
 *
 *     stored_scores.cu      S = Q K^T      dP = dO V^T      and from those P and dS
 *     stored_gradients.cu   dV = P^T dO    dK = dS^T Q      dQ += dS K
 *
 * To bound the workspace, the two run once for each *section*: some heads over some of their keys.
 */
#pragma once

#include <cuda.h>

#include "cuda/attention/backward/params.h"
#include "cuda/tma_rows.h"

#define STORED_THREADS 384
#define STORED_SMEM_BYTES (227 * 1024)
#define STORED_TILE 128       /* the rows of each GEMM's tile */
#define STORED_BLOCK_KEYS 192 /* the columns of a tile of scores */

enum { STORED_P, STORED_DS };

/* The gradients, in the order of their tasks. */
enum { GRAD_V, GRAD_K, GRAD_Q, GRADS };

typedef struct {
    int first_head, heads; /* counted through the whole batch, in whole head splits */
    int first_key, keys;   /* counted from the first that some query sees, in whole tiles */
} section;

typedef struct {
    CUtensorMap q, k, v, grad_out, scores, grads[GRADS];
    backward_params common;

    /* Sample 2 h + STORED_P or STORED_DS is of the section's head h. Its heads are slabs of keys,
     * so that each TMA box is contiguous. */
    view scores_view;
    float *grad_q_sums; /* over a head's sections so far, as the threads hold them */

    section section;
    int query_tiles;
    int slice_columns;
    unsigned task_ids;
    unsigned group, last_group; /* of the gradients' tasks, as in tile_scheduler */
} stored_params;

/* A task id stands for two tiles of scores. */
INLINE unsigned score_tiles(const stored_params *params) {
    return (unsigned)params->query_tiles *
           ((unsigned)(params->section.keys + STORED_BLOCK_KEYS - 1) / STORED_BLOCK_KEYS);
}

/* The most tiles that one gradient of a head split has. */
INLINE int gradient_ranks(const stored_params *params) {
    return max_int(params->section.keys / STORED_TILE,
                   params->query_tiles * params->common.heads_per_split);
}
