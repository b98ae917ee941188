/* Takes the CUDA back end's place in a CPU-only build. */
#include "cuda/backend.h"
#include "cuda/runtime/faults.h"

static ak_status refuse(void) {
    return FAIL(AK_UNSUPPORTED, "this build of attnkit is CPU-only; to use a GPU, build it again "
                                "with nvcc and without AK_CUDA=OFF");
}

int ak_cuda_device_count(void) { return 0; }
ak_status ak_check_faults(void) { return AK_OK; }
void ak_disown_faults(void) {}

uint64_t ak_peek_fault(const ak_context *context) {
    (void)context;
    return 0;
}

ak_status ak_collect_fault(const ak_context *context, uint64_t found) {
    (void)context, (void)found;
    return AK_OK;
}

ak_status ak_cuda_prepare_mask(const mask_problem *m, const ak_context *context) {
    (void)m, (void)context;
    return refuse();
}

ak_status ak_cuda_attention(const attention_problem *p, ak_call *call) {
    (void)p, (void)call;
    return refuse();
}

ak_status ak_cuda_attention_backward(const attention_problem *p, const attention_gradients *grads,
                                     ak_call *call) {
    (void)p, (void)grads, (void)call;
    return refuse();
}

ak_status ak_cuda_decode(const decode_problem *d, uint64_t *schedule_key, ak_call *call) {
    (void)d, (void)schedule_key, (void)call;
    return refuse();
}

ak_status ak_cuda_merge(const merge_problem *p, const ak_context *context) {
    (void)p, (void)context;
    return refuse();
}

ak_status ak_cuda_merge_backward(const merge_backward_problem *b, const ak_context *context) {
    (void)b, (void)context;
    return refuse();
}

ak_status ak_cuda_window(const window_problem *w, const attention_gradients *grads, ak_call *call) {
    (void)w, (void)grads, (void)call;
    return refuse();
}

ak_status ak_cuda_jagged(const jagged_problem *p, ak_call *call) {
    (void)p, (void)call;
    return refuse();
}

ak_status ak_cuda_jagged_offsets(const offsets_problem *p, const ak_context *context) {
    (void)p, (void)context;
    return refuse();
}
