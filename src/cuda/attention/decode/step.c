/* The decode operation on a GPU: append to the cache, then attend by the kernel that the table
 * chooses. decode.cu appends a few keys and applies RoPE by itself. Any other kernel needs
 * append.cu to run first. A tiled forward then reads the cache where it is: that is a prefill.
 *
 * A ragged step may have both kinds of sample, and only the device knows. Its launches are
 *
 *     schedule -> append -> list_tiles -> tiled forward
 *                                         serve (beside it) -> combine
 *
 * A step's later layers can leave out the first, since the workspace still holds its result.
 */
#include "cuda/attention/decode/decode.h"
#include "cuda/attention/forward/plan.h"
#include "cuda/attention/table.h"
#include "cuda/backend.h"
#include "cuda/runtime/faults.h"

#define APPEND_WARPS_PER_SM 48

typedef struct {
    launch append;
    append_params append_params;
    forward_plan prefill, decode; /* each has no row if it is not needed */
    uint64_t *schedule_key;       /* the caller's; optional */
} step_plan;

static bool is_scheduled(const step_plan *plan) { return plan->decode.row == &ak_serve_kernel; }

static feature_set step_features(const decode_problem *d) {
    const attention_problem *p = &d->attention;
    const int rows = run_length(&p->cache);
    /* A cache is never repacked. */
    const bool aligned =
        ak_is_aligned(&p->k, rows, p->head_size) && ak_is_aligned(&p->v, rows, p->v_head_size);
    return FEATURE_KEY_END | FEATURE_DIAGONAL | /* by which a prefill sees the lengths */
           (aligned ? 0 : FEATURE_UNALIGNED_CACHE) |
           (d->chosen_count >= 0 ? FEATURE_HEAD_SUBSET : 0) |
           (p->deterministic ? FEATURE_ANY_CAPACITY : 0) |
           (is_ragged(d) ? FEATURE_RAGGED_STEP : 0) | (has(&d->slots) ? FEATURE_SLOTS : 0) |
           (d->lengths_include_new ? FEATURE_NEW_IN_LENGTHS : 0) |
           (has(&d->tree) && p->queries.max_length <= tree_capacity(d) ? FEATURE_TREE : 0) |
           (d->chunk.value ? FEATURE_ATTENTION_CHUNK : 0) | (has(&d->qv) ? FEATURE_QV : 0) |
           (has(&d->key_slots) ? FEATURE_KEY_SLOTS : 0);
}

static ak_status check_8_bit(const attention_problem *p) {
    if (!is_8_bit(p->k.dtype)) return AK_OK;
    if (p->q.dtype == AK_F32)
        return FAIL(AK_UNSUPPORTED,
                    "q is float32, but on a GPU an 8-bit cache needs 16-bit queries");
    if (is_k_in_vectors(p) && is_v_in_vectors(p)) return AK_OK;
    return FAIL(AK_UNSUPPORTED,
                "on a GPU the rows of an 8-bit k_cache and v_cache must be contiguous, "
                "and their sizes and addresses multiples of 16 bytes");
}

/* Takes the plan's rotated_q and samples as they are. */
static ak_status plan_append(const attention_request *r, step_plan *plan) {
    const decode_problem *d = r->step;
    const attention_problem *p = r->problem;
    append_params *a = &plan->append_params;
    const kernel *k =
        ak_find_kernel(is_8_bit(p->k.dtype) ? JOB_APPEND_8_BIT : JOB_APPEND,
                       math_for(p->q.dtype, false), p->head_size, p->v_head_size, false);
    if (!k) return ak_no_kernel();
    a->problem = *d;
    const int64_t tokens = max_int(d->new_keys.rows, has(&a->rotated_q) ? p->queries.rows : 1);
    /* A warp's heads share its checks and angles, but the GPU needs enough warps. */
    const int q_heads = has(&a->rotated_q) ? p->heads : 0;
    const double rows =
        (is_ragged(d) ? 1.0 : p->samples) * (double)tokens * (p->kv_heads + q_heads);
    a->warp_heads = 4 * (int)fmin(ceil(rows / (4 * APPEND_WARPS_PER_SM * r->device->sms)), 16);
    a->kv_warps = (int)divide_up(p->kv_heads, a->warp_heads / 2);
    a->token_warps = a->kv_warps + (int)divide_up(q_heads, a->warp_heads);
    const int64_t warps = tokens * a->token_warps;
    if (warps > (is_ragged(d) ? MAX_CTAS / 2 : MAX_CTAS / p->samples)) return ak_too_many_ctas();
    a->ctas_per_sample = (int)divide_up(warps, APPEND_WARPS);
    plan->append = (launch){
        .kernel = k,
        .ctas = is_ragged(d) ? first_append_cta(a, p->samples, p->queries.rows, d->new_keys.rows)
                             : (int64_t)a->ctas_per_sample * p->samples,
        .threads = 32 * APPEND_WARPS,
        .pdl = true};
    return AK_OK;
}

/* Makes the step a problem of plain attention, whose lengths the append or the schedule writes. */
static ak_status plan_prefill(const attention_request *r, ak_call *call, step_plan *plan) {
    attention_problem *p = &plan->prefill.problem;
    append_params *a = &plan->append_params;
    if (!a->samples) a->samples = ak_reserve(call, sizeof *a->samples * p->samples);
    if (p->key_begin.data) p->key_begin = PREFILL_MEMBER(a->samples, key_begin);
    p->key_end = PREFILL_MEMBER(a->samples, key_end);
    p->diagonal = PREFILL_MEMBER(a->samples, diagonal);
    if (run_length(&p->cache) == 1)
        p->k.row_stride = p->v.row_stride = VECTOR_BYTES; /* not a broadcast */

    TRY(plan->prefill.row->forward.plan(r, call, &plan->prefill));
    /* The true cause of a fault is recorded before, so the forward's record goes unread. */
    plan->prefill.scheduler.faults.word = ak_reserve(call, sizeof(uint64_t));
    return AK_OK;
}

static ak_status choose_kernels(attention_request *r, step_plan *plan) {
    const attention_problem *p = r->problem;
    kernel_choice choice = {&ak_serve_kernel, ak_serve_kernel.variant(r)};
    const kernel_choice serve = choice;
    if (p->queries.rows > 0)
        TRY(ak_choose_forward(r, &choice));
    else if (!is_ragged(r->step))
        return AK_OK;
    const bool tiled = choice.row->family != DECODE;
    r->routes = tiled && is_ragged(r->step);
    if (tiled) start_forward_plan(choice, p, &plan->prefill);
    if (!tiled || r->routes) start_forward_plan(tiled ? serve : choice, p, &plan->decode);
    return !plan->decode.row || plan->decode.main.kernel ? AK_OK : ak_no_kernel();
}

static ak_status plan_step(attention_request *r, ak_call *call, step_plan *plan) {
    const decode_problem *d = r->step;
    const attention_problem *p = r->problem;
    append_params *a = &plan->append_params;
    plan->append.ctas = 0;
    plan->prefill.row = plan->decode.row = NULL;
    if ((p->samples == 0 && !is_ragged(d)) || p->heads == 0) return AK_OK;
    TRY(choose_kernels(r, plan));
    if (plan->decode.row) TRY(plan->decode.row->forward.plan(r, call, &plan->decode));
    const bool fused = plan->decode.row && !is_scheduled(plan);
    if (fused && plan->decode.decode.fused_keys == d->new_keys.rows) return AK_OK;

    *a = (append_params){0};
    if (is_scheduled(plan)) {
        a->schedule = plan->decode.serve.params.schedule.header;
        a->samples = plan->decode.serve.params.schedule.samples;
        a->only_faults = true;
    }
    if (d->rotation.pairs && !fused && p->queries.rows)
        plan->prefill.problem.q = plan->decode.problem.q = a->rotated_q =
            ak_reserve_rows(p->q.dtype, is_ragged(d) ? 1 : p->samples, p->heads, p->queries.rows,
                            p->head_size, call);
    if (plan->prefill.row) TRY(plan_prefill(r, call, plan));
    if (r->routes) ak_share_batch(&plan->decode, &plan->prefill);
    /* serve.cu checks the pages that it reads. */
    const bool only_reads =
        !d->new_keys.rows && d->chosen_count <= 0 && !has(&a->rotated_q) && !plan->prefill.row;
    return (only_reads && is_scheduled(plan)) || !p->samples ? AK_OK : plan_append(r, plan);
}

/* Any CTA may find a token that int8 cannot hold, so the samples must be filled in before. */
static ak_status launch_append(const ak_context *context, step_plan *plan) {
    append_params *a = &plan->append_params;
    if (plan->append.ctas && a->samples && !a->only_faults &&
        a->problem.attention.k.dtype == AK_I8) {
        append_params checks = *a;
        launch first = plan->append;
        checks.token_warps = 0;
        checks.ctas_per_sample = 1;
        first.ctas = a->problem.attention.samples;
        TRY(ak_launch(context, &first, &checks));
        a->only_faults = true;
    }
    return ak_launch(context, &plan->append, a);
}

static ak_status launch_schedule(const ak_context *context, step_plan *plan) {
    uint64_t none = 0, *kept = plan->schedule_key ? plan->schedule_key : &none;
    const uint64_t key = is_scheduled(plan) ? ak_schedule_key(context, &plan->decode) : 0;
    if (key && key == *kept)
        plan->decode.serve.params.reuses = true;
    else if (key)
        TRY(ak_launch_schedule(context, &plan->decode));
    *kept = key;
    return AK_OK;
}

/* Whether the append would only check the pages, as an earlier layer has. */
static bool is_checked(const step_plan *plan) {
    if (!is_scheduled(plan) || !plan->decode.serve.params.reuses) return false;
    const decode_problem *d = &plan->decode.serve.params.problem;
    return !d->new_keys.rows && d->chosen_count <= 0 && !d->rotation.pairs &&
           !is_8_bit(d->attention.k.dtype);
}

static ak_status run(const ak_context *context, void *data) {
    step_plan *plan = data;
    fault_record *faults = &plan->append_params.faults;
    TRY(ak_open_fault_record(context, OP_DECODE, faults));
    plan->decode.scheduler.faults = *faults;
    TRY(launch_schedule(context, plan));
    if (!is_checked(plan)) TRY(launch_append(context, plan));
    if (plan->prefill.row) TRY(ak_run_forward(context, &plan->prefill));
    if (!plan->decode.row) return AK_OK;
    return plan->decode.row->forward.launch(context, &plan->decode);
}

ak_status ak_cuda_decode(const decode_problem *d, uint64_t *schedule_key, ak_call *call) {
    attention_request request;
    TRY(check_8_bit(&d->attention));
    TRY(ak_make_request(&d->attention, call->context, &request));
    gpu device = *request.device;
    device.sms = max_int(device.sms - d->free_sms, 1);
    request.device = &device;
    request.step = d;
    request.features |= step_features(d);
    request.families.allowed |= DECODE; /* AK_KERNEL chooses only the kernel of a prefill */

    step_plan plan;
    plan.schedule_key = schedule_key;
    TRY(plan_step(&request, call, &plan));
    if (!ak_may_run(call)) return call->status;

    const launch *main = plan.prefill.row  ? &plan.prefill.main
                         : plan.decode.row ? &plan.decode.main
                                           : &plan.append;
    if (main == &plan.append && !main->ctas) return AK_OK;
    ak_set_kernel(main->kernel->name);
    return ak_on_gpu(call->context, run, &plan);
}
