/* The table's row for decode.cu: a few queries over many keys, with GQA packing and a stream-K
 * partition. It serves decode steps, and calls of attention that look like one. */
#include "cuda/attention/decode/decode.h"

#include "cuda/attention/cost.h"
#include "cuda/attention/forward/plan.h"

#define CLUSTER_ROUNDS 8
#define LONG_PARTITION_ROUNDS 8

/* The features that need no variant with score mods. */
enum {
    PLAIN_FEATURES = FEATURE_SOFTCAP | FEATURE_UNUSUAL_SCALE | EPILOGUE_FEATURES | FEATURE_WINDOW |
                     FEATURE_DIAGONAL | FEATURE_KEY_BEGIN | FEATURE_KEY_END | FEATURE_PAGED |
                     FEATURE_RING | FEATURE_CHUNKED_K | FEATURE_DETERMINISTIC |
                     FEATURE_UNALIGNED_CACHE | FEATURE_ANY_CAPACITY
};

/* Only the variants with score mods can load element by element, and float32 has no others. */
static const kernel *find_variant(const attention_request *r) {
    const attention_problem *p = r->problem;
    if (!p->samples || !p->heads || !p->queries.rows) return NULL;
    const bool score_mods = r->features & ~PLAIN_FEATURES || p->q.dtype == AK_F32 ||
                            !is_k_in_vectors(p) || !is_v_in_vectors(p);
    return ak_find_kernel(p->deterministic ? JOB_DECODE_DETERMINISTIC : JOB_DECODE,
                          math_for(p->q.dtype, false), p->head_size, p->v_head_size, score_mods);
}

static int64_t count_row_tiles(const attention_problem *p) {
    return divide_up((int64_t)p->queries.rows * p->group, WARP_ROWS);
}

/* A tiled forward takes as long for 128 queries of a head as the decode kernel does for 16, and
 * has more trouble to divide the keys. */
bool ak_has_few_queries(const attention_request *r) {
    const attention_problem *p = r->problem;
    const int64_t row_tiles = count_row_tiles(p);
    if (row_tiles <= p->group) return true;
    if (p->queries.rows > 64) return false;
    /* Whatever the batch, and so only where that costs a full one little. */
    if (p->deterministic) return r->step && p->queries.rows <= 32 && !ak_always_splits_kv(p);
    return (int64_t)p->samples * p->kv_heads <= r->device->sms / row_tiles &&
           (row_tiles <= 2 || !ak_may_split_kv(p));
}

static double cost(const attention_request *r) {
    return (r->step || is_like_decode(r->problem)) && ak_has_few_queries(r) ? PREFERRED
                                                                            : LAST_RESORT;
}

typedef struct {
    int partitions, cluster;
    int max_splits; /* the most that a deterministic sample has */
} stream_k_plan;

static int half_smem(const gpu *device) { return device->smem_bytes / 2 - 1024; }

/* One CTA keeps an SM's loads flowing, except between samples. `rounds` is the most that a CTA
 * would take for a sample. Samples of one length are split in the same places, or not at all,
 * unless they are long and that would load the SMs unevenly. If there is room, a sample's splits
 * make whole clusters. */
static stream_k_plan plan_stream_k(const decode_problem *d, int64_t ctas_per_partition,
                                   int64_t rounds, int partial_bytes, decode_shape shape,
                                   const gpu *device) {
    const int samples = d->attention.samples;
    const bool wants_two = ctas_per_partition * samples > device->sms;
    const int ctas = device->sms * resident_ctas(d, device, shape.smem_bytes, 1 + wants_two);
    const int most =
        clamp_int(min_i64(ctas / ctas_per_partition, rounds * samples), 1, MAX_PARTITIONS);
    const int aligned = most < samples ? (int)divide_up(samples, divide_up(samples, most))
                                       : most / samples * samples;
    const int64_t used = aligned * ctas_per_partition;
    const bool lopsided = 100 * used < 85 * round_up(used, device->sms);
    if (lopsided && most > aligned && rounds * samples >= (int64_t)LONG_PARTITION_ROUNDS * most)
        return (stream_k_plan){most, 1, 1};
    if (most < samples) return (stream_k_plan){aligned, 1, 1};
    const int num_splits = most / samples, cluster = min_int(num_splits, MAX_CLUSTER_CTAS);
    /* Clusters land unevenly on the chip, which long splits pay for. */
    const bool pays = rounds <= (int64_t)CLUSTER_ROUNDS * cluster;
    if (device->arch < 90 || !pays ||
        shape.smem_bytes + cluster * partial_bytes > half_smem(device))
        return (stream_k_plan){num_splits * samples, 1, 1};
    return (stream_k_plan){num_splits / cluster * cluster * samples, cluster, 1};
}

/* A long sample has enough splits to fill the GPU alone. `rounds` comes from the capacity, but only
 * rules out counts that no sample reaches, and so changes no bit. */
static stream_k_plan plan_fixed_splits(const decode_problem *d, int64_t ctas_per_partition,
                                       int rounds, decode_shape shape, const gpu *device) {
    const int filling =
        ctas_per_partition < device->sms ? max_int(device->sms / (int)ctas_per_partition, 2) : 1;
    const int num_splits = count_fixed_splits(rounds, filling);
    const int ctas = device->sms * resident_ctas(d, device, shape.smem_bytes, 2);
    const int64_t partitions =
        min_i64(ctas / ctas_per_partition, (int64_t)d->attention.samples * num_splits);
    return (stream_k_plan){clamp_int(partitions, 1, MAX_PARTITIONS), 1, num_splits};
}

static void set_partitions(forward_plan *plan, int partitions, int cluster) {
    decode_params *params = &plan->decode;
    params->partitions = partitions;
    params->cluster = divisor_of(cluster);
    params->samples_per_partition = (float)params->problem.attention.samples / (float)partitions;
    plan->main.ctas = (int64_t)params->row_tiles.value * params->kv_heads.value * partitions;
    plan->main.cluster = cluster;
}

static ak_status plan_step(const decode_problem *d, const gpu *device, ak_call *call,
                           forward_plan *plan) {
    const attention_problem *p = &d->attention;
    const kernel *k = plan->main.kernel;
    const decode_shape shape = decode_shape_for(k->math, k->head_size);
    const int64_t rows = (int64_t)p->queries.rows * p->group;
    const int64_t row_tiles = count_row_tiles(p), ctas_per_partition = row_tiles * p->kv_heads;
    const int64_t round_keys = (int64_t)shape.warps * shape.tile_keys;
    const int rounds = max_int((int)divide_up(most_keys_used(d), round_keys), 1);
    const int tile_rows = (int)min_i64(rows, WARP_ROWS);
    const int partial_bytes = tile_rows * partial_floats(k->head_size) * (int)sizeof(float);
    const stream_k_plan stream =
        p->deterministic
            ? plan_fixed_splits(d, ctas_per_partition, rounds, shape, device)
            : plan_stream_k(d, ctas_per_partition, rounds, partial_bytes, shape, device);
    const unsigned max_iters = INT32_MAX / p->samples / stream.max_splits;
    if (rows > INT32_MAX || ctas_per_partition > MAX_CTAS / stream.partitions || !max_iters)
        return ak_too_many_ctas();

    decode_params *params = &plan->decode;
    *params = (decode_params){
        .problem = *d,
        .fused_keys = d->new_keys.rows <= MAX_FUSED_KEYS ? d->new_keys.rows : 0,
        .k_in_vectors = is_k_in_vectors(p),
        .v_in_vectors = is_v_in_vectors(p),
        .row_tiles = divisor_of((int)row_tiles),
        .kv_heads = divisor_of(p->kv_heads),
        .group = divisor_of(p->group),
        .tile_rows = tile_rows,
        .max_iters = max_iters,
        .max_splits = stream.max_splits,
        /* See combine_site and fixed_combine_site in the kernel. */
        .row_partials = p->deterministic
                            ? min_int(p->samples, 2 * stream.partitions) * stream.max_splits
                            : 2 * stream.partitions,
    };
    plan->main = (launch){.kernel = k,
                          .threads = 32 * shape.warps,
                          .smem_bytes = shape.smem_bytes +
                                        (stream.cluster > 1 ? stream.cluster * partial_bytes : 0),
                          .pdl = true};
    set_partitions(plan, stream.partitions, stream.cluster);
    if (p->deterministic ? stream.max_splits == 1 : stream.partitions == stream.cluster)
        return AK_OK;
    params->counters = ak_reserve(call, sizeof *params->counters * plan->main.ctas * tile_rows);
    params->partials =
        ak_reserve(call, (size_t)ctas_per_partition * params->row_partials * partial_bytes);
    return AK_OK;
}

static ak_status plan_kernel(const attention_request *r, ak_call *call, forward_plan *plan) {
    if (r->step) return plan_step(r->step, r->device, call, plan);
    const decode_problem step = as_decode(r->problem);
    return plan_step(&step, r->device, call, plan);
}

static ak_status launch_kernel(const ak_context *context, forward_plan *plan) {
    /* A green context may lack the SMs for a cluster. Partials are then combined in the workspace,
     * if the plan has one: its size must not depend on the stream. */
    bool fits = true;
    if (plan->main.cluster > 1) TRY(ak_check_cluster(context, &plan->main, &fits));
    if (!fits) set_partitions(plan, plan->decode.partials ? plan->decode.partitions : 1, 1);
    plan->decode.faults = plan->scheduler.faults;
    return ak_launch(context, &plan->main, &plan->decode);
}

const attention_kernel ak_decode_kernel = {
    .family = DECODE,
    .features = DECODE_FEATURES,
    .variant = find_variant,
    .cost = cost,
    .forward = {plan_kernel, launch_kernel},
};
