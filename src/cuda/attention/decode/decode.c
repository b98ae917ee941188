/* A few queries go to the decode kernel. Many are appended first, and go to the attention kernels,
 * which read the cache where it is. */
#include "cuda/attention/decode/decode.h"

#include "cuda/attention/decode/params.h"
#include "cuda/attention/plan.h"
#include "cuda/backend.h"
#include "cuda/runtime/faults.h"

#define APPEND_RUNS_PER_SM 48
#define CLUSTER_ROUNDS 8
#define LONG_SHARE_ROUNDS 8
#define MOST_CTAS INT32_MAX

typedef struct {
    launch append, decode; /* each may have no CTAs */
    append_params for_append;
    decode_params for_decode;
    bool prefills;
    attention_plan attention;
} decode_plan;

static bool is_in_chunks(const view *v, int64_t chunk_stride, int columns) {
    const int bytes = dtype_bytes(v->dtype);
    const uint64_t address_bits =
        (uintptr_t)v->data | (uint64_t)(v->sample_stride | v->head_stride | v->row_stride |
                                        chunk_stride | (int64_t)columns * bytes);
    return address_bits % VECTOR_BYTES == 0 && v->column_stride == bytes;
}

static int64_t count_row_tiles(const attention_problem *p) {
    return divide_up((int64_t)p->queries.rows * p->group, WARP_ROWS);
}

/* An attention kernel takes as long for 128 queries of a head as the decode kernel does for 16, and
 * has more trouble to divide the keys. In a deterministic step it cannot divide them at all, so
 * the decode kernel takes what it would at least halve the time of, were the sample alone. */
static bool has_few_queries(const attention_problem *p, operation source, const gpu *device) {
    const int64_t row_tiles = count_row_tiles(p);
    if (row_tiles <= p->group) return true;
    if (p->queries.rows > 64) return false;
    if (p->deterministic) return source == OP_DECODE && p->kv_heads <= device->sms / row_tiles / 2;
    return (int64_t)p->samples * p->kv_heads <= device->sms / row_tiles &&
           (row_tiles <= 2 || !ak_may_split_kv(p));
}

static ak_status too_many_ctas(void) {
    return FAIL(AK_UNSUPPORTED, "the call needs more than 2^31 blocks of GPU threads");
}

typedef struct {
    int shares, cluster;
    int fixed_pieces; /* the most that a deterministic sample has */
} sharing;

static int half_smem(const gpu *device) { return device->smem_bytes / 2 - 1024; }

/* One CTA keeps an SM's loads flowing, except between samples. `rounds` is the most that a CTA
 * would take for a sample. Samples of one length are cut in the same places, or not at all, unless
 * they are long and that would load the SMs unevenly. If there is room, a sample's pieces make
 * whole clusters. */
static sharing share_out(int64_t ctas_per_share, int samples, int64_t rounds, int part_bytes,
                         decode_shape shape, const gpu *device) {
    const bool wants_two = ctas_per_share * samples > device->sms;
    const int ctas = device->sms * (wants_two && shape.smem_bytes <= half_smem(device) ? 2 : 1);
    const int most = clamp_int(min_i64(ctas / ctas_per_share, rounds * samples), 1, MOST_SHARES);
    const int aligned = most < samples ? (int)divide_up(samples, divide_up(samples, most))
                                       : most / samples * samples;
    const int64_t used = aligned * ctas_per_share;
    const bool lopsided = 100 * used < 85 * round_up(used, device->sms);
    if (lopsided && most > aligned && rounds * samples >= (int64_t)LONG_SHARE_ROUNDS * most)
        return (sharing){most, 1, 1};
    if (most < samples) return (sharing){aligned, 1, 1};
    const int pieces = most / samples, cluster = min_int(pieces, MOST_CLUSTER_CTAS);
    /* Clusters land unevenly on the chip, which long pieces pay for. */
    const bool pays = rounds <= (int64_t)CLUSTER_ROUNDS * cluster;
    if (device->arch < 90 || !pays || shape.smem_bytes + cluster * part_bytes > half_smem(device))
        return (sharing){pieces * samples, 1, 1};
    return (sharing){pieces / cluster * cluster * samples, cluster, 1};
}

/* A long sample has enough pieces to fill the GPU alone. `rounds` comes from the capacity, but only
 * rules out counts that no sample reaches, and so changes no bit. */
static sharing share_fixed_pieces(int64_t ctas_per_share, int samples, int rounds,
                                  decode_shape shape, const gpu *device) {
    const int filling =
        ctas_per_share < device->sms ? max_int(device->sms / (int)ctas_per_share, 2) : 1;
    const int pieces = count_fixed_pieces(rounds, filling);
    const int ctas = device->sms * (shape.smem_bytes <= half_smem(device) ? 2 : 1);
    const int64_t shares = min_i64(ctas / ctas_per_share, (int64_t)samples * pieces);
    return (sharing){clamp_int(shares, 1, MOST_SHARES), 1, pieces};
}

static void set_shares(decode_plan *plan, int shares, int cluster) {
    decode_params *params = &plan->for_decode;
    params->shares = shares;
    params->cluster = divisor_of(cluster);
    params->samples_per_share = (float)params->problem.attention.samples / (float)shares;
    plan->decode.ctas = (int64_t)params->row_tiles.value * params->kv_heads.value * shares;
    plan->decode.cluster = cluster;
}

static ak_status plan_decode(const decode_problem *d, int fresh_keys, const gpu *device,
                             ak_call *call, decode_plan *plan) {
    const attention_problem *p = &d->attention;
    const bool k_in_chunks = is_in_chunks(&p->k, p->cache.k_chunk_stride, p->head_size);
    const bool v_in_chunks = is_in_chunks(&p->v, 0, p->v_head_size);
    const bool score_mods = !k_in_chunks || !v_in_chunks || has(&p->alibi) || has(&p->bias) ||
                            has(&p->mask) || d->chosen_count >= 0;
    const kernel *k = ak_find_kernel(
        p->deterministic ? JOB_DECODE_DETERMINISTIC : JOB_DECODE, math_for(p->q.dtype, false),
        max_int(p->head_size, p->v_head_size), score_mods || p->q.dtype == AK_F32);
    if (!k) return ak_no_kernel();
    const decode_shape shape = decode_shape_for(k->math, k->head_size);
    const int64_t rows = (int64_t)p->queries.rows * p->group;
    const int64_t row_tiles = count_row_tiles(p), ctas_per_share = row_tiles * p->kv_heads;
    const int64_t round_keys = (int64_t)shape.warps * shape.tile_keys;
    const int rounds = max_int((int)divide_up(most_keys_used(d), round_keys), 1);
    const int tile_rows = (int)min_i64(rows, WARP_ROWS);
    const int part_bytes = tile_rows * part_floats(k->head_size) * (int)sizeof(float);
    const sharing cut =
        p->deterministic ? share_fixed_pieces(ctas_per_share, p->samples, rounds, shape, device)
                         : share_out(ctas_per_share, p->samples, rounds, part_bytes, shape, device);
    const unsigned most_units = INT32_MAX / p->samples / cut.fixed_pieces;
    if (rows > INT32_MAX || ctas_per_share > MOST_CTAS / cut.shares || !most_units)
        return too_many_ctas();

    decode_params *params = &plan->for_decode;
    *params = (decode_params){
        .problem = *d,
        .fresh_keys = fresh_keys,
        .k_in_chunks = k_in_chunks,
        .v_in_chunks = v_in_chunks,
        .row_tiles = divisor_of((int)row_tiles),
        .kv_heads = divisor_of(p->kv_heads),
        .group = divisor_of(p->group),
        .tile_rows = tile_rows,
        .most_units = most_units,
        .most_pieces = cut.fixed_pieces,
        /* See meeting_of and fixed_meeting_of in the kernel. */
        .row_parts = p->deterministic ? min_int(p->samples, 2 * cut.shares) * cut.fixed_pieces
                                      : 2 * cut.shares,
    };
    plan->decode =
        (launch){.kernel = k,
                 .threads = 32 * shape.warps,
                 .smem_bytes = shape.smem_bytes + (cut.cluster > 1 ? cut.cluster * part_bytes : 0),
                 .pdl = true};
    set_shares(plan, cut.shares, cut.cluster);
    if (p->deterministic ? cut.fixed_pieces == 1 : cut.shares == cut.cluster) return AK_OK;
    params->counters = ak_reserve(call, sizeof *params->counters * plan->decode.ctas * tile_rows);
    params->parts = ak_reserve(call, (size_t)ctas_per_share * params->row_parts * part_bytes);
    return AK_OK;
}

/* A green context may lack the SMs for a cluster. Pieces then meet in the workspace, if the plan
 * has one: its size must not depend on the stream. */
static ak_status fit_clusters(const ak_context *context, decode_plan *plan) {
    bool fits = true;
    if (plan->decode.cluster > 1) TRY(ak_check_cluster(context, &plan->decode, &fits));
    if (!fits) set_shares(plan, plan->for_decode.parts ? plan->for_decode.shares : 1, 1);
    return AK_OK;
}

static ak_status plan_append(const decode_problem *d, const gpu *device, decode_plan *plan) {
    const attention_problem *p = &d->attention;
    append_params *a = &plan->for_append;
    const kernel *k = ak_find_kernel(JOB_APPEND, math_for(p->q.dtype, false),
                                     max_int(p->head_size, p->v_head_size), false);
    if (!k) return ak_no_kernel();
    a->problem = *d;
    const int64_t tokens = max_int(d->new_keys, has(&a->rotated_q) ? p->queries.rows : 1);
    /* Long runs share their checks and angles, but the GPU needs enough of them. */
    const int q_heads = has(&a->rotated_q) ? p->heads : 0;
    const double rows = (double)p->samples * (double)tokens * (p->kv_heads + q_heads);
    a->run_heads = 4 * (int)fmin(ceil(rows / (4 * APPEND_RUNS_PER_SM * device->sms)), 16);
    a->key_runs = (int)divide_up(p->kv_heads, a->run_heads / 2);
    a->runs = a->key_runs + (int)divide_up(q_heads, a->run_heads);
    const int64_t jobs = tokens * a->runs;
    if (jobs > MOST_CTAS / p->samples) return too_many_ctas();
    a->ctas_per_sample = (int)divide_up(jobs, APPEND_WARPS);
    plan->append = (launch){.kernel = k,
                            .ctas = (int64_t)a->ctas_per_sample * p->samples,
                            .threads = 32 * APPEND_WARPS};
    return AK_OK;
}

/* A cache is never staged. */
static bool suits_attention(const decode_problem *d) {
    const attention_problem *p = &d->attention;
    const int rows = run_length(&p->cache);
    return d->chosen_count < 0 && !p->cache.k_chunk_stride &&
           ak_is_ready(&p->k, rows, p->head_size) && ak_is_ready(&p->v, rows, p->v_head_size);
}

static ak_status plan_prefill(const decode_problem *d, const gpu *device, ak_call *call,
                              decode_plan *plan) {
    attention_problem p = d->attention;
    append_params *a = &plan->for_append;
    if (d->rotation.pairs)
        p.q = a->rotated_q =
            ak_reserve_rows(p.q.dtype, p.samples, p.heads, p.queries.rows, p.head_size, call);
    a->key_end = ak_reserve(call, sizeof(int) * p.samples);
    a->diagonal = ak_reserve(call, sizeof(int) * p.samples);
    p.key_end = (integers){(const char *)a->key_end, sizeof(int), false};
    p.diagonal = (integers){(const char *)a->diagonal, sizeof(int), false};
    if (run_length(&p.cache) == 1)
        p.k.row_stride = p.v.row_stride = VECTOR_BYTES; /* not a broadcast */
    plan->prefills = true;
    TRY(ak_plan_attention(&p, p.deterministic, device, call, &plan->attention));
    /* The append records the true cause of a fault, so this record goes unread. */
    plan->attention.scheduler.faults.word = ak_reserve(call, sizeof(uint64_t));
    return plan_append(d, device, plan);
}

static ak_status plan_step(const decode_problem *d, operation source, const gpu *device,
                           ak_call *call, decode_plan *plan) {
    const attention_problem *p = &d->attention;
    if (p->samples == 0 || p->heads == 0) return AK_OK;
    if (p->queries.rows == 0) return plan_append(d, device, plan);
    if (!has_few_queries(p, source, device) && suits_attention(d))
        return plan_prefill(d, device, call, plan);
    if (d->new_keys <= MOST_FRESH_KEYS) return plan_decode(d, d->new_keys, device, call, plan);
    TRY(plan_append(d, device, plan));
    return plan_decode(d, 0, device, call, plan);
}

typedef struct {
    decode_plan plan;
    operation source;
} decode_job;

static ak_status run(const ak_context *context, void *data) {
    decode_job *job = data;
    decode_plan *plan = &job->plan;
    TRY(ak_open_fault_record(context, job->source, &plan->for_append.faults));
    plan->for_decode.faults = plan->for_append.faults;
    TRY(fit_clusters(context, plan));
    TRY(ak_launch(context, &plan->append, &plan->for_append));
    return plan->prefills ? ak_run_attention(context, &plan->attention)
                          : ak_launch(context, &plan->decode, &plan->for_decode);
}

static ak_status plan_and_run(const decode_problem *d, operation source, const gpu *device,
                              ak_call *call) {
    decode_job job = {.source = source};
    decode_plan *plan = &job.plan;
    TRY(plan_step(d, source, device, call, plan));
    if (!ak_may_run(call)) return call->status;
    const launch *main = plan->prefills      ? &plan->attention.main
                         : plan->decode.ctas ? &plan->decode
                                             : &plan->append;
    if (!main->ctas) return AK_OK;
    ak_set_kernel(main->kernel->name);
    return ak_on_gpu(call->context, run, &job);
}

ak_status ak_cuda_decode(const decode_problem *d, ak_call *call) {
    gpu device;
    TRY(ak_find_target(call->context, &device));
    return plan_and_run(d, OP_DECODE, &device, call);
}

bool ak_suits_decode(const attention_problem *p, const gpu *device) {
    const bool has_work = p->samples && p->heads && p->queries.rows;
    return !device->forced && has_work && is_like_decode(p) &&
           has_few_queries(p, OP_ATTENTION, device);
}

ak_status ak_attend_by_decode(const attention_problem *p, const gpu *device, ak_call *call) {
    const decode_problem d = as_decode(p);
    return plan_and_run(&d, OP_ATTENTION, device, call);
}
