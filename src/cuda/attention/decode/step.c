/* The decode operation on a GPU: append to the cache, then attend by the kernel that the table
 * chooses. The decode kernel appends a few keys and applies RoPE by itself. Any other needs
 * append.cu to run first, and then reads the cache where it is: that is a prefill. */
#include "cuda/attention/forward/plan.h"
#include "cuda/attention/table.h"
#include "cuda/backend.h"
#include "cuda/runtime/faults.h"

#define APPEND_WARPS_PER_SM 48

typedef struct {
    launch append;
    append_params append_params;
    forward_plan forward; /* has no row if there are no queries */
} step_plan;

static feature_set step_features(const decode_problem *d) {
    const attention_problem *p = &d->attention;
    const int rows = run_length(&p->cache);
    /* A cache is never repacked. */
    const bool aligned =
        ak_is_aligned(&p->k, rows, p->head_size) && ak_is_aligned(&p->v, rows, p->v_head_size);
    return FEATURE_KEY_END | FEATURE_DIAGONAL | /* by which a prefill sees the lengths */
           (aligned ? 0 : FEATURE_UNALIGNED_CACHE) |
           (d->chosen_count >= 0 ? FEATURE_HEAD_SUBSET : 0) |
           (p->deterministic ? FEATURE_ANY_CAPACITY : 0);
}

/* `rotated_q` is where to put the queries after RoPE, or absent. */
static ak_status plan_append(const decode_problem *d, view rotated_q, const gpu *device,
                             step_plan *plan) {
    const attention_problem *p = &d->attention;
    append_params *a = &plan->append_params;
    const kernel *k = ak_find_kernel(JOB_APPEND, math_for(p->q.dtype, false), p->head_size,
                                     p->v_head_size, false);
    if (!k) return ak_no_kernel();
    *a = (append_params){.problem = *d, .rotated_q = rotated_q};
    const int64_t tokens = max_int(d->new_keys.rows, has(&a->rotated_q) ? p->queries.rows : 1);
    /* A warp's heads share its checks and angles, but the GPU needs enough warps. */
    const int q_heads = has(&a->rotated_q) ? p->heads : 0;
    const double rows = (double)p->samples * (double)tokens * (p->kv_heads + q_heads);
    a->warp_heads = 4 * (int)fmin(ceil(rows / (4 * APPEND_WARPS_PER_SM * device->sms)), 16);
    a->kv_warps = (int)divide_up(p->kv_heads, a->warp_heads / 2);
    a->token_warps = a->kv_warps + (int)divide_up(q_heads, a->warp_heads);
    const int64_t warps = tokens * a->token_warps;
    if (warps > MAX_CTAS / p->samples) return ak_too_many_ctas();
    a->ctas_per_sample = (int)divide_up(warps, APPEND_WARPS);
    plan->append = (launch){.kernel = k,
                            .ctas = (int64_t)a->ctas_per_sample * p->samples,
                            .threads = 32 * APPEND_WARPS};
    return AK_OK;
}

/* Makes the step a problem of plain attention, whose queries and lengths the append writes. */
static ak_status plan_prefill(const attention_request *r, ak_call *call, step_plan *plan) {
    attention_problem *p = &plan->forward.problem;
    append_params *a = &plan->append_params;
    view rotated_q = {0};
    if (r->step->rotation.pairs)
        p->q = rotated_q =
            ak_reserve_rows(p->q.dtype, p->samples, p->heads, p->queries.rows, p->head_size, call);
    TRY(plan_append(r->step, rotated_q, r->device, plan));
    a->key_end = ak_reserve(call, sizeof(int) * p->samples);
    a->diagonal = ak_reserve(call, sizeof(int) * p->samples);
    p->key_end = (integers){(const char *)a->key_end, sizeof(int), false};
    p->diagonal = (integers){(const char *)a->diagonal, sizeof(int), false};
    if (run_length(&p->cache) == 1)
        p->k.row_stride = p->v.row_stride = VECTOR_BYTES; /* not a broadcast */

    TRY(plan->forward.row->forward.plan(r, call, &plan->forward));
    /* The append records the true cause of a fault, so the forward's record goes unread. */
    plan->forward.scheduler.faults.word = ak_reserve(call, sizeof(uint64_t));
    return AK_OK;
}

static ak_status plan_step(const attention_request *r, ak_call *call, step_plan *plan) {
    const decode_problem *d = r->step;
    const attention_problem *p = r->problem;
    plan->append.ctas = 0;
    plan->forward.row = NULL;
    if (p->samples == 0 || p->heads == 0) return AK_OK;
    if (p->queries.rows > 0) {
        kernel_choice choice;
        TRY(ak_choose_forward(r, &choice));
        start_forward_plan(choice, p, &plan->forward);
        if (choice.row->family != DECODE) return plan_prefill(r, call, plan);
        TRY(choice.row->forward.plan(r, call, &plan->forward));
        if (plan->forward.decode.fused_keys == d->new_keys.rows) return AK_OK;
    }
    return plan_append(d, (view){0}, r->device, plan);
}

static ak_status run(const ak_context *context, void *data) {
    step_plan *plan = data;
    fault_record *faults = &plan->append_params.faults;
    TRY(ak_open_fault_record(context, OP_DECODE, faults));
    TRY(ak_launch(context, &plan->append, &plan->append_params));
    if (!plan->forward.row) return AK_OK;
    if (plan->forward.row->family == DECODE) plan->forward.scheduler.faults = *faults;
    return ak_run_forward(context, &plan->forward);
}

ak_status ak_cuda_decode(const decode_problem *d, ak_call *call) {
    attention_request request;
    TRY(ak_make_request(&d->attention, call->context, &request));
    request.step = d;
    request.features |= step_features(d);
    request.families.allowed |= DECODE; /* AK_KERNEL chooses only the kernel of a prefill */

    step_plan plan;
    TRY(plan_step(&request, call, &plan));
    if (!ak_may_run(call)) return call->status;

    const launch *main = plan.forward.row ? &plan.forward.main : &plan.append;
    if (!main->ctas) return AK_OK;
    ak_set_kernel(main->kernel->name);
    return ak_on_gpu(call->context, run, &plan);
}
