/* Launches the kernels that merge partial results, and their backward. */
#include "cuda/attention/merge/merge.h"
#include "cuda/backend.h"
#include "cuda/runtime/driver.h"

typedef struct {
    launch launch;
    const void *params;
} merge_launch;

static ak_status run(const ak_context *context, void *data) {
    const merge_launch *m = data;
    return ak_launch(context, &m->launch, m->params);
}

static ak_status merge(kernel_job job, const merge_problem *p, const void *params,
                       const ak_context *context) {
    const gpu *device;
    TRY(ak_find_gpu(context, &device));
    merge_launch m = {{.kernel = only_kernel(job),
                       .ctas = divide_up(line_count(p) << line_lanes_log2(p), MERGE_THREADS),
                       .threads = MERGE_THREADS},
                      params};
    ak_set_kernel(m.launch.kernel->name);
    return ak_on_gpu(context, run, &m);
}

ak_status ak_cuda_merge(const merge_problem *p, const ak_context *context) {
    return merge(JOB_MERGE, p, p, context);
}

ak_status ak_cuda_merge_backward(const merge_backward_problem *b, const ak_context *context) {
    return merge(JOB_MERGE_BACKWARD, &b->problem, b, context);
}
