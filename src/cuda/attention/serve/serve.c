/* The table's row for serve.cu, which takes the steps that decode.cu cannot. */
#include "cuda/attention/decode/decode.h"
#include "cuda/attention/forward/plan.h"

#define MIDDLING_QUERIES 64
#define FIXED_TASKS 192 /* of a long deterministic sample: enough to fill a GPU */
#define MOST_WAVES 6    /* of tasks from splitting, which bounds the partials */

static bool is_served_in_slices(const decode_problem *d) {
    return is_sliced(&d->attention) || has(&d->qv);
}

static bool suits_latent(const attention_request *r) {
    const attention_problem *p = r->problem;
    const view *qv = &r->step->qv;
    return has(qv) && r->families.allowed & SM90 && r->step->chosen_count < 0 &&
           p->head_size == ROTARY_COLUMNS && p->v_head_size == LATENT_COLUMNS &&
           dtype_bytes(p->k.dtype) == 2 && !p->cache.k_chunk_stride && is_k_in_vectors(p) &&
           is_v_in_vectors(p) && is_in_vectors(&p->q, 0, ROTARY_COLUMNS) &&
           is_in_vectors(qv, 0, LATENT_COLUMNS) && is_in_vectors(&p->out, 0, LATENT_COLUMNS);
}

static const kernel *find_variant(const attention_request *r) {
    static const kernel_job jobs[][3] = {
        {JOB_SERVE, JOB_SERVE_E4M3, JOB_SERVE_INT8},
        {JOB_SERVE_SLICED, JOB_SERVE_SLICED_E4M3, JOB_SERVE_SLICED_INT8}};
    const attention_problem *p = r->problem;
    if (!r->step) return NULL;
    const bool sliced = is_served_in_slices(r->step);
    const int format = p->k.dtype == AK_E4M3 ? 1 : p->k.dtype == AK_I8 ? 2 : 0;
    const int size = sliced ? AK_MAX_HEAD_SIZE / SERVE_SLICES : widest_head(p);
    return ak_find_kernel(suits_latent(r) ? JOB_SERVE_LATENT : jobs[sliced][format],
                          format ? MATH_F16 : math_for(p->q.dtype, false), size, size, NO_MODS);
}

static double cost(const attention_request *r) {
    const bool few = is_ragged(r->step) ? r->problem->queries.max_length <= few_queries_of(r->step)
                                        : ak_has_few_queries(r);
    return few ? PREFERRED : LAST_RESORT;
}

/* Cohorts see all of their prefix, in the same way, and depend on the batch. */
static bool may_share(const decode_problem *d, int tile_rows) {
    const attention_problem *p = &d->attention;
    return p->samples > 1 && p->cache.page_size.value && p->keys.rows > LEAST_PREFIX &&
           is_short_job(p->group, tile_rows) && p->window_left >= p->keys.rows &&
           !p->cache.ring.value && !d->chunk.value && !p->key_begin.data && !has(&p->alibi) &&
           !p->deterministic && d->chosen_count < 0;
}

/* The most that a schedule can list, whatever the lengths. */
typedef struct {
    int64_t splits, partials, combined_queries, cohort_queries;
} list_sizes;

static list_sizes bound_lists(const schedule_params *s, int threads) {
    const decode_problem *d = &s->problem;
    const attention_problem *p = &d->attention;
    const int64_t samples = p->samples, all = p->queries.rows * (is_ragged(d) ? 1 : samples);
    const int64_t longest = min_int(p->queries.max_length, s->middling_queries);
    const int64_t queries = min_i64(all, samples * longest);
    const int64_t tiles = has(&d->key_slots)
                              ? queries * divide_up(p->group, s->tile_rows)
                              : min_i64(queries * p->group / s->tile_rows + samples,
                                        samples * divide_up(longest * p->group, s->tile_rows));
    const int keys = most_keys_used(d);
    if (p->deterministic) {
        const int64_t count = min_int(keys / FIXED_SPLIT_KEYS + 1, s->most_splits);
        const int64_t rows = queries * p->group, spare = samples * (s->most_splits - 1);
        const int64_t partials = min_i64(rows * count, rows + spare * s->tile_rows);
        return (list_sizes){min_i64(tiles * count, tiles + spare), count > 1 ? partials : 0,
                            queries, 0};
    }
    const int64_t joined =
        s->shares ? min_i64(queries, samples * (s->tile_rows / 2 / p->group)) : 0;
    const int64_t jobs_tiles =
        tiles + (s->shares ? joined * p->group / s->tile_rows + samples / 2 : 0);
    /* Rounding gives a job at most a third more splits than its share. */
    const int64_t count = keys / s->split_keys.begin + 1;
    const int64_t parts = count == 1
                              ? 0
                              : min_i64(divide_up(samples, threads) * (s->most_splits * 3L / 2 + 1),
                                        jobs_tiles * count);
    const int64_t part_rows = s->shares ? min_i64(s->tile_rows, queries * p->group)
                                        : min_i64(s->tile_rows, longest * p->group);
    const int64_t partials = parts * part_rows + 2 * joined * p->group;
    return (list_sizes){jobs_tiles + parts, partials, min_i64(queries, partials / p->group),
                        joined};
}

/* Whole CTAs halve the partials, or need none. But they must keep nearly all SMs busy in one wave.
 */
static bool wants_whole_ctas(const attention_request *r, serve_shape shape) {
    const attention_problem *p = r->problem;
    const int sms = r->device->sms;
    const double tiles =
        (double)divide_up((int64_t)p->queries.max_length * p->group, shape.tile_rows) *
        p->kv_heads * p->samples;
    const double splits = floor(sms / fmax(tiles, 1));
    return !p->deterministic && !r->routes && splits * tiles >= (splits > 1 ? 0.85 : 0.7) * sms &&
           serve_smem_bytes(shape, shape.most_warps) < r->device->smem_bytes - 1024;
}

typedef struct {
    int threads, smem_bytes, per_sm;
    int tile_rows;
    range split_keys;
} cta_shape;

static cta_shape choose_cta_shape(const attention_request *r, const kernel *k) {
    if (k->job == JOB_SERVE_LATENT)
        return (cta_shape){LATENT_THREADS, LATENT_SMEM_BYTES, 1, LATENT_ROWS, {128, 8192}};
    const serve_shape shape = serve_shape_for(k->math, k->head_size, is_served_in_slices(r->step));
    const int warps = wants_whole_ctas(r, shape) ? shape.most_warps : shape.warps;
    const int smem_bytes = serve_smem_bytes(shape, warps), factor = warps / shape.warps;
    const bool crowded =
        has(&r->step->qv) && r->problem->head_size > (ROOMY_PARTS - SERVE_SLICES) * k->head_size;
    return (cta_shape){32 * warps,
                       smem_bytes,
                       resident_ctas(r->step, r->device, smem_bytes, shape.ctas_per_sm / factor),
                       shape.tile_rows >> crowded,
                       {128 * factor, 2048 * factor}};
}

/* Two heads, or K and V. */
static bool pairs_lines(const decode_problem *d) {
    const attention_problem *p = &d->attention;
    const bool heads = p->kv_heads % 2 == 0 && p->k.head_stride == 128 && p->v.head_stride == 128;
    return !is_served_in_slices(d) && (heads || p->v.data == p->k.data + 128);
}

static key_list key_list_of(const decode_problem *d) {
    const key_map *m = &d->attention.cache;
    const view *slots = &d->key_slots;
    if (!has(slots))
        return (key_list){m->table, 0, m->entry_stride, m->page_size,
                          m->table.data ? (unsigned)m->pages : UINT32_MAX};
    return (key_list){{slots->data, slots->sample_stride, slots->dtype == AK_I64},
                      slots->row_stride,
                      slots->column_stride,
                      divisor_of(1),
                      (unsigned)(m->pages * d->page_slots.value)};
}

static ak_status plan_kernel(const attention_request *r, ak_call *call, forward_plan *plan) {
    const decode_problem *d = r->step;
    const attention_problem *p = r->problem;
    const kernel *k = plan->main.kernel;
    const cta_shape shape = choose_cta_shape(r, k);
    const int sms = r->device->sms, ctas = sms * shape.per_sm;
    const int slices = (int)divide_up(p->v_head_size, k->head_size);
    const bool shares = may_share(d, shape.tile_rows);
    /* Spare warps help to compare tables. */
    const int threads =
        clamp_int(round_up(p->samples * (shares ? 16L : 1), 32), 32, SCHEDULE_THREADS);
    const int few = r->routes ? few_queries_of(d) : p->queries.max_length;
    /* Alone, a deterministic sample with many heads has tiles enough. */
    const bool has_middling =
        r->routes && (p->deterministic ? p->heads < 16 : p->samples <= threads);
    const int filling = max_int(ctas / p->kv_heads, 1);
    serve_plan *serve = &plan->serve;
    schedule_params *s = &serve->schedule_params;
    *s = (schedule_params){
        .problem = *d,
        .tile_rows = shape.tile_rows,
        .few_queries = few,
        .middling_queries = has_middling ? max_int(few, MIDDLING_QUERIES) : few,
        .sms = sms,
        .tile_cost = is_8_bit(p->k.dtype) ? 2.2F : 1.5F,
        .shares = shares,
        .filling_splits = filling,
        .split_keys = shape.split_keys,
        .most_splits =
            p->deterministic ? max_int(FIXED_TASKS / p->kv_heads, 2) : MOST_WAVES * filling,
    };
    const list_sizes size = bound_lists(s, threads);
    if (max_i64(size.splits, size.partials) > INT32_MAX / 2 / p->kv_heads / slices ||
        (int64_t)p->queries.max_length * p->group > INT32_MAX / 2)
        return ak_too_many_ctas();
    s->schedule = (serve_schedule){
        .header = ak_reserve(call, sizeof(schedule_header)),
        .samples = ak_reserve(call, sizeof(prefill_sample) * p->samples),
        .splits = ak_reserve(call, sizeof(serve_split) * size.splits),
        .cohort_queries = ak_reserve(call, sizeof(query_place) * size.cohort_queries),
        .combined_queries = ak_reserve(call, sizeof(combined_query) * size.combined_queries)};
    serve->params = (serve_params){
        .problem = *d,
        .schedule = s->schedule,
        .kv_heads = divisor_of(p->kv_heads),
        .group = divisor_of(p->group),
        .keys = key_list_of(d),
        .tile_rows = shape.tile_rows,
        .slices = slices,
        .pairs_lines = pairs_lines(d),
        .teams_up = !p->deterministic && filling > 16L * p->samples,
        .k_in_vectors = is_k_in_vectors(p),
        .v_in_vectors = is_v_in_vectors(p),
        .partials = ak_reserve(call, sizeof(float) * partial_floats(k->head_size) * size.partials *
                                         p->kv_heads * slices),
        .blanks = is_ragged(d) && !p->keys.offsets.data, /* which may have a length_limit */
        .head_partials = (int)size.partials};

    serve->schedule = (launch){only_kernel(JOB_SCHEDULE_STEP), 1, threads, .pdl = true};
    /* Neither launch may be empty: the first awaits the schedule for the second, which resets it.
     */
    plan->main = (launch){k, clamp_int(size.splits * p->kv_heads, 1, ctas), shape.threads,
                          shape.smem_bytes, .pdl = true};
    const int64_t rows =
        (is_ragged(d) ? p->queries.rows : size.combined_queries) * p->heads * slices;
    serve->combine = (launch){
        ak_find_kernel(JOB_SERVE_COMBINE, MATH_ANY, k->head_size, k->head_size, NO_MODS),
        clamp_int(serve->params.teams_up ? rows : divide_up(rows, SERVE_COMBINE_WARPS), 1, 4 * sms),
        32 * SERVE_COMBINE_WARPS, .pdl = true};
    return serve->combine.kernel ? AK_OK : ak_no_kernel();
}

/* Only forward/sm90.cu can leave SMs to serve.cu, and only if no copy of out follows it. */
void ak_share_batch(forward_plan *served, forward_plan *tiled) {
    serve_plan *serve = &served->serve;
    serve_params *params = &serve->params;
    tiled->scheduler.route = (tile_route){.leaves_rest = params->blanks,
                                          .tiled = PREFILL_MEMBER(params->schedule.samples, tiled),
                                          .idle_ctas = &params->schedule.header->idle_ctas};
    params->beside = tiled->row->family == SM90 && !params->problem.free_sms &&
                     !is_sliced(&tiled->problem) &&
                     tiled->problem.out.data == served->problem.out.data;
    serve->schedule_params.tiled_ctas = params->beside ? (int)tiled->main.ctas : 0;
}

ak_status ak_launch_schedule(const ak_context *context, forward_plan *served) {
    serve_plan *serve = &served->serve;
    serve->schedule_params.faults = served->scheduler.faults;
    return ak_launch(context, &serve->schedule, &serve->schedule_params);
}

#define LIST_WORDS(list) (intptr_t)(list).data, (list).stride, (list).wide
#define SIDE_WORDS(s) LIST_WORDS((s).offsets), (s).rows, (s).limit, (s).max_length

uint64_t ak_schedule_key(const ak_context *context, const forward_plan *served) {
    const schedule_params *s = &served->serve.schedule_params;
    const decode_problem *d = &s->problem;
    const attention_problem *p = &d->attention;
    const rotary *r = &d->rotation;
    /* clang-format off */
    const int64_t words[] = {
        (intptr_t)context->stream, (intptr_t)s->schedule.header, (intptr_t)s->schedule.combined_queries,
        (intptr_t)served->main.kernel, s->few_queries, s->middling_queries, s->sms, s->tiled_ctas, s->shares,
        s->tile_rows, s->filling_splits, s->split_keys.end, has(&d->key_slots),
        p->samples, p->heads, p->kv_heads, p->deterministic,
        SIDE_WORDS(p->queries), SIDE_WORDS(p->keys), SIDE_WORDS(d->new_keys),
        LIST_WORDS(d->lengths), d->length, d->lengths_include_new, LIST_WORDS(p->key_begin),
        p->window_left, p->window_right, d->chunk.value,
        LIST_WORDS(p->cache.table), p->cache.entry_stride, p->cache.page_size.value, p->cache.pages,
        p->cache.ring.value,
        r->pairs, r->same_queries, r->by_token, r->last_start, has(&r->cos), LIST_WORDS(r->start)};
    /* clang-format on */
    uint64_t key = 0;
    for (size_t i = 0; i < sizeof words / sizeof *words; i++) {
        key = (key ^ (uint64_t)words[i]) * 0x9e3779b97f4a7c15U;
        key ^= key >> 32;
    }
    return key | 1; /* 0 stands for none */
}

static ak_status launch_kernel(const ak_context *context, forward_plan *plan) {
    serve_plan *serve = &plan->serve;
    serve->params.problem.attention.q = plan->problem.q;
    serve->params.faults = plan->scheduler.faults;
    TRY(ak_launch(context, &plan->main, &serve->params));
    return ak_launch(context, &serve->combine, &serve->params);
}

const attention_kernel ak_serve_kernel = {
    .family = DECODE,
    .features = (DECODE_FEATURES & ~(FEATURE_MASK | FEATURE_BIAS)) | PREFILL_FEATURES |
                FEATURE_VARLEN_Q | FEATURE_VARLEN_K | FEATURE_TREE | FEATURE_ATTENTION_CHUNK |
                FEATURE_8_BIT | FEATURE_QV | FEATURE_KEY_SLOTS,
    .variant = find_variant,
    .cost = cost,
    .forward = {plan_kernel, launch_kernel},
};
