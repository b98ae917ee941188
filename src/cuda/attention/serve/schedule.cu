// Schedules a step from its lengths, which only the device knows: checks each sample, routes it to
// the tiled forward or to serve.cu, and lists the latter's splits. One CTA does it all, with a
// thread for each sample. The longest splits come first, so that the CTAs end together. Otherwise
// the lists are in any order, which changes no result.
#include "cuda/attention/serve/cohorts.cuh"

typedef schedule_params Params;
enum { TILED_ROWS = 128, MAX_JOB_SPLITS = 128, SIZE_CLASSES = 32 };

struct CohortPlan {
    int queries, first_query; // in cohort_queries
    partial_run partials;     // of its first row
};

struct Shared {
    int valid;
    int splits, partials, combined_queries, cohort_queries; // listed so far
    int class_splits[SIZE_CLASSES];                         // of this turn, the longest first
    float warp_sums[32];
    CohortPlan cohorts[SCHEDULE_THREADS]; // by leader
};
__shared__ Shared smem;

// Every thread gets the same bits, on every run.
DEVICE float cta_sum(float x) {
    const auto warp_sum = [](float y) {
        UNROLL
        for (int step = 1; step < 32; step *= 2) y += __shfl_xor_sync(ALL_LANES, y, step);
        return y;
    };
    x = warp_sum(x);
    if (blockDim.x == 32) return x;
    __syncthreads();
    smem.warp_sums[threadIdx.x / 32] = x;
    __syncthreads();
    return warp_sum(lane_id() < blockDim.x / 32 ? smem.warp_sums[lane_id()] : 0);
}

struct Job {
    int sample, first_query; // as in serve_split
    int rows;
    range keys;
};

// A tile's rows share their keys. So with key_slots, each query's rows are tiled apart.
DEVICE int rows_together(const Params *params, Job job) {
    return has(&params->problem.key_slots) ? params->problem.attention.group : job.rows;
}

DEVICE int row_tiles(const Params *params, Job job) {
    const int tiles = (rows_together(params, job) + params->tile_rows - 1U) / params->tile_rows;
    return has(&params->problem.key_slots) ? job.rows / params->problem.attention.group * tiles
                                           : tiles;
}

// In keys of a task.
DEVICE float work_of(const Params *params, Job job) {
    return (float)row_tiles(params, job) * length_of(job.keys);
}

DEVICE range keys_seen_by_queries(const decode_problem *d, const sequence *s, int first, int last) {
    const int begin = keys_seen_in_step(d, s, first).begin;
    return {begin, max_int(keys_seen_in_step(d, s, last).end, begin)};
}

// How the jobs of a turn are split.
struct SplitRule {
    float size, rounding;
};

DEVICE int count_splits(const Params *params, Job job, SplitRule rule) {
    const float keys = length_of(job.keys);
    if (params->problem.attention.deterministic) {
        const int most = (params->most_splits - 1U) / max_int(row_tiles(params, job), 1) + 1;
        return fmaxf(fminf(keys / FIXED_SPLIT_KEYS + 0.5F, most), 1);
    }
    return fmaxf(fminf(keys / rule.size + rule.rounding, MAX_JOB_SPLITS), 1);
}

// `total` is the work of all the turn's jobs. Counts round to nearest, unless rounding down spares
// a few tasks a second wave.
DEVICE SplitRule choose_split_rule(const Params *params, Job own, Job shared, float total) {
    const float filling = total / params->filling_splits;
    const float size =
        fmaxf(fminf(fmaxf(filling, params->split_keys.begin), params->split_keys.end),
              total / params->most_splits);
    const SplitRule nearest = {size, 0.5F}, down = {size, 0.01F};
    const auto fits = [&](SplitRule rule) {
        return cta_sum(row_tiles(params, own) * count_splits(params, own, rule) +
                       row_tiles(params, shared) * count_splits(params, shared, rule)) <=
               params->filling_splits;
    };
    return filling <= size && !params->tiled_ctas && !fits(nearest) && fits(down) ? down : nearest;
}

// A job's splits, and their place among those of their size.
struct Splits {
    int count; // of each tile
    int size_class, rank;
};

DEVICE Splits claim_splits(const Params *params, Job job, SplitRule rule) {
    if (!job.rows) return {};
    const int count = count_splits(params, job, rule);
    const float size = __fdividef(length_of(job.keys) + 32, count); // four classes to an octave
    const int size_class = clamp_int(4 * (13 - __log2f(size)), 0, SIZE_CLASSES - 1);
    return {count, size_class,
            atomicAdd(&smem.class_splits[size_class], row_tiles(params, job) * count)};
}

// Once all are claimed, the first warp turns each class's count into its start in the list.
DEVICE void place_size_classes() {
    const int own = smem.class_splits[lane_id()], end = smem.splits + warp_prefix_sum(own);
    smem.class_splits[lane_id()] = end - own;
    __syncwarp();
    if (lane_id() == 31) smem.splits = end;
}

// Lists a job's splits, and returns its first row's partials. keys_of(first row, last row) gives a
// tile's keys. Tiles that read the same keys are neighbours, so that they meet in the L2.
template <typename KeysOf>
DEVICE partial_run list_job(const Params *params, Job job, Splits claimed, bool is_part,
                            KeysOf keys_of) {
    enum { GRAIN = 32 };
    const int count = claimed.count;
    partial_run partials = {0, is_part || count > 1 ? count : 0};
    if (partials.count) partials.first = atomicAdd(&smem.partials, job.rows * count);
    const int tiles = row_tiles(params, job);
    serve_split *splits =
        params->schedule.splits + smem.class_splits[claimed.size_class] + claimed.rank;
    NO_UNROLL
    for (int tile = 0, row = 0, left = 0, rows; tile < tiles; tile++, row += rows, left -= rows) {
        if (!left) left = rows_together(params, job);
        rows = min_int(left, params->tile_rows);
        const range keys = tiles == 1 ? job.keys : keys_of(row, row + rows - 1);
        const int size = ((length_of(keys) + GRAIN - 1U) / GRAIN + count - 1) / count * GRAIN;
        NO_UNROLL
        for (int i = 0, begin = keys.begin; i < count; i++) {
            const int end = min_int(begin + size, keys.end);
            splits[i * tiles + tile] = {
                job.sample, job.first_query, row,
                rows,       {begin, end},    {partials.first + row * count + i, partials.count}};
            begin = end;
        }
    }
    return partials;
}

// The queries of a sample that goes to the tiled forward are more than this.
DEVICE int routing_line(const Params *params, const sequence *s) {
    enum { LONG_CACHE = 16384 };
    if (params->middling_queries == params->few_queries) return params->few_queries;
    if (params->problem.attention.deterministic)
        return s->k_length > LONG_CACHE ? params->middling_queries : params->few_queries;
    const int queries = s->q_length;
    const int tiles = queries > params->few_queries ? (queries - 1) / TILED_ROWS + 1 : 0;
    const bool fills = 2 * cta_sum(tiles) * params->problem.attention.heads >= params->sms;
    return fills ? params->few_queries : params->middling_queries;
}

// In keys of a task, for all heads.
struct Workload {
    float tiled, served;
};

DEVICE void schedule_turn(const Params *params, int base, Workload *workload) {
    const decode_problem *d = &params->problem;
    const attention_problem *p = &d->attention;
    const int sample = base + threadIdx.x;
    if (threadIdx.x < SIZE_CLASSES) smem.class_splits[threadIdx.x] = 0;
    __syncwarp(); // other warps meet the first in cta_sum
    decode_step step = {};
    sequence *s = &step.s;
    s->invalid = true;
    if (sample < smem.valid)
        if (const fault found = find_step(d, sample, &step))
            record_fault(&params->faults, found, sample);
    const int queries = s->q_length;
    const bool tiled = queries > routing_line(params, s);
    if (sample < p->samples) params->schedule.samples[sample] = prefill_sample_of(s, tiled);

    Job own = {sample, s->q_start, tiled ? 0 : queries * p->group, {}};
    if (queries) own.keys = keys_seen_by_queries(d, s, 0, queries - 1);
    if (s->invalid) own.keys = {};
    if (params->tiled_ctas) {
        const float keys = length_of(own.keys) - 0.5F * min_int(queries, length_of(own.keys));
        workload->tiled += p->heads * params->tile_cost *
                           cta_sum(tiled ? ((queries - 1) / TILED_ROWS + 1) * (keys + 256) : 0);
    }

    Cohort cohort = {NOBODY, 0};
    smem.cohorts[threadIdx.x].queries = 0;
    if (params->shares) {
        const bool may_join = own.rows && is_short_job(own.rows, params->tile_rows) && !s->invalid;
        cohort = find_cohort(&p->cache, {base, min_int(base + blockDim.x, p->samples)},
                             may_join ? s->diagonal : 0);
    }
    const bool joins = cohort.leader != NOBODY, leads = cohort.leader == threadIdx.x;
    CohortPlan *plan = &smem.cohorts[joins ? cohort.leader : threadIdx.x];
    const int rank = joins ? atomicAdd(&plan->queries, queries) : 0;
    if (joins) own.keys.begin = cohort.prefix;
    if (params->shares) __syncthreads();
    Job shared = {sample, 0, leads ? plan->queries * p->group : 0, {0, cohort.prefix}};

    const float total = cta_sum(work_of(params, own) + work_of(params, shared));
    workload->served += total * p->kv_heads;
    const SplitRule rule = choose_split_rule(params, own, shared, total);
    const Splits own_splits = claim_splits(params, own, rule);
    const Splits shared_splits = claim_splits(params, shared, rule);
    __syncthreads();
    if (threadIdx.x < SIZE_CLASSES) place_size_classes();
    __syncthreads();
    if (leads) {
        plan->first_query = atomicAdd(&smem.cohort_queries, plan->queries);
        shared.first_query = ~plan->first_query;
        plan->partials =
            list_job(params, shared, shared_splits, true, [&](int, int) { return shared.keys; });
    }
    if (params->shares) __syncthreads();
    if (!own.rows) return;

    const partial_run partials = list_job(params, own, own_splits, joins, [&](int first, int last) {
        return s->invalid ? range{} : keys_seen_by_queries(d, s, first / p->group, last / p->group);
    });
    if (!partials.count) return;
    const auto run_of = [&](partial_run first, int query) {
        return partial_run{first.first + query * p->group * first.count, first.count};
    };
    combined_query *combined =
        params->schedule.combined_queries + atomicAdd(&smem.combined_queries, queries);
    NO_UNROLL
    for (int i = 0; i < queries; i++) {
        const query_place at = {sample, s->q_start + i};
        combined[i] = {at, run_of(partials, i),
                       joins ? run_of(plan->partials, rank + i) : partial_run{}};
        if (joins) params->schedule.cohort_queries[plan->first_query + rank + i] = at;
    }
}

// The tasks are bound by memory and the tiles by products, so they run side by side, on SMs in
// proportion to their work. Half of the SMs can draw all that memory gives.
DEVICE int count_idle_ctas(const Params *params, Workload w) {
    const int idle =
        fminf(params->sms * w.served / (w.served + w.tiled + 1) + 0.5F, params->sms / 2);
    return max_int(params->tiled_ctas - (params->sms - idle), 0);
}

KERNEL(SCHEDULE_THREADS, 1)(const __grid_constant__ Params params) {
    const decode_problem *d = &params.problem;
    const attention_problem *p = &d->attention;
    pdl_launch_dependents();
    smem.valid = p->samples;
    smem.splits = smem.partials = smem.combined_queries = smem.cohort_queries = 0;
    __syncthreads();
    pdl_wait();
    NO_UNROLL
    for (int sample = threadIdx.x; sample < p->samples && is_ragged(d); sample += blockDim.x) {
        // Their trips to memory start together.
        if (d->lengths.data) prefetch_to_l1(d->lengths.data + sample * d->lengths.stride);
        if (step_offsets_fault(d, sample)) atomicMin(&smem.valid, sample);
    }
    __syncthreads();

    Workload workload = {};
    NO_UNROLL
    for (int base = 0; base < p->samples; base += blockDim.x) {
        schedule_turn(&params, base, &workload);
        __syncthreads();
    }
    if (threadIdx.x > 0) return;
    const int valid = smem.valid;
    if (valid < p->samples) record_fault(&params.faults, step_offsets_fault(d, valid), valid);
    const range before = rows_of(&p->queries, p->samples, valid, p->samples);
    const range after = rows_of(&p->queries, p->samples, valid, p->samples + 1);
    *params.schedule.header = {0,
                               smem.splits,
                               smem.combined_queries,
                               valid,
                               {before.end, after.begin},
                               count_idle_ctas(&params, workload)};
}
