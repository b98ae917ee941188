/* Kernels take rows of whole, aligned 16-byte vectors, at any outer strides. A tensor in any other
 * layout is repacked: copied to the workspace before they read it, or from there after they write.
 */
#pragma once

#include "core/call.h"
#include "core/problem.h"
#include "cuda/runtime/copy_rows.h"

typedef struct {
    copy_params copies[MAX_COPIES];
    int count;
    int gathered_columns; /* if not 0, the kernel reads this many of q where it is */
} repacking;

typedef enum { READ, WRITTEN } tensor_use;

/* Whether kernels take the tensor as it is. */
bool ak_is_aligned(const view *v, int rows, int columns);

/* An aligned tensor in the workspace. */
view ak_reserve_rows(ak_dtype dtype, int samples, int heads, int rows, int columns, ak_call *call);

/* A contiguous tensor in the workspace with one float32 for each row, as lse has. */
view ak_reserve_row_stats(int samples, int heads, int rows, ak_call *call);

/* Reserves a copy of each gradient of out, q, k and v that needs one, and points its view there. */
void ak_repack_gradients(repacking *r, const attention_problem *p, attention_gradients *grads,
                         ak_call *call);

/* The same for q, k, v and out. It rounds the head sizes up to whole vectors, so it comes last. */
void ak_repack_problem(repacking *r, attention_problem *p, tensor_use out, ak_call *call);

/* Copies in the tensors that are read, or back those that were written. Only within ak_on_gpu. */
ak_status ak_copy_repacked(const ak_context *context, const repacking *r, tensor_use use);
