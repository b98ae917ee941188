/* Kernels take rows of whole, aligned 16-byte chunks, at any outer strides. Other tensors go
 * through the workspace, and so do a shared bias and the key ranges that a padding mask implies. */
#pragma once

#include "core/call.h"
#include "core/problem.h"
#include "cuda/attention/tile_bias.h"
#include "cuda/attention/trim_keys.h"
#include "cuda/runtime/copy_rows.h"

typedef struct {
    copy_params copies[MAX_COPIES];
    int count;
    int gathered_columns; /* if not 0, the kernel reads this many of q where it is */
    trim_params trim;
    int trimmed_samples;
    tile_bias_params tiling;
    int64_t tiling_ctas;
} repacking;

typedef enum { READ, WRITTEN } tensor_use;

bool ak_is_ready(const view *v, int rows, int columns);

/* A tensor in the workspace that the kernels take. */
view ak_reserve_rows(ak_dtype dtype, int samples, int heads, int rows, int columns, ak_call *call);

/* The same with one float32 for each row, as lse has. It is contiguous. */
view ak_reserve_row_stats(int samples, int heads, int rows, ak_call *call);

/* If a tensor with a row for each query or key needs it, reserves a copy and points `v` there. */
void ak_repack_queries(repacking *s, const attention_problem *p, view *v, int columns,
                       tensor_use use, ak_call *call);
void ak_repack_keys(repacking *s, const attention_problem *p, view *v, int columns, tensor_use use,
                    ak_call *call);

/* Stages q, k, v and out, and rounds the head sizes up to whole chunks: so this comes last. */
void ak_repack_problem(repacking *s, attention_problem *p, tensor_use out, ak_call *call);

/* Copies in the tensors that are read, or back those that were written. Only within ak_on_gpu. */
ak_status ak_copy_repacked(const ak_context *context, const repacking *s, tensor_use use);
