#include "cpu/decode/splits.h"

#include "cpu/lib/threads.h"

/* A shorter split would spend over a twentieth of its time on its partial. */
#define LEAST_SPLIT_KEYS 256

/* Splits times KV heads: in a large step, eight tasks for each of 128 threads. Under
 * `deterministic` each sample has its own, and the workspace must hold them all. */
#define BATCH_HEAD_SPLITS 1024
#define SAMPLE_HEAD_SPLITS 256

/* Reading a key takes about as long as this many rows' arithmetic with it. */
#define KEY_COST 8

/* A panel takes whole slots if the heads are neighbours. Otherwise its heads only fill the
 * softmax's lanes, and are read one after another. */
static int best_panel_heads(const split_plan *plan, int head_rows, int lanes) {
    const int most = PANEL / head_rows;
    return plan->heads_inside ? most : clamp_int(lanes / head_rows, 2, most);
}

static panel_shape even_panels(const attention_problem *p, int most_heads) {
    const int heads = (int)divide_up(p->kv_heads, divide_up(p->kv_heads, most_heads));
    return (panel_shape){heads, (int)divide_up(p->kv_heads, heads)};
}

static range few_query_counts(const decode_problem *d) {
    const attention_problem *p = &d->attention;
    const int least = is_ragged(d) ? 1 : p->queries.rows;
    if (!are_few_queries(p, least)) return (range){0, 0};
    return (range){least, min_int(p->queries.max_length, MOST_FEW_ROWS / p->group) + 1};
}

split_plan ak_reserve_splits(const decode_problem *d, int lanes, ak_call *call) {
    const attention_problem *p = &d->attention;
    split_plan plan = {.queries = few_query_counts(d)};
    if (is_empty(plan.queries)) return plan;
    plan.heads_inside =
        p->v.head_stride <= (int64_t)(p->head_size + p->v_head_size) * dtype_bytes(p->k.dtype);
    for (int queries = plan.queries.begin; queries < plan.queries.end; queries++)
        plan.panels[queries] = even_panels(p, best_panel_heads(&plan, queries * p->group, lanes));
    plan.most_splits = p->deterministic ? SAMPLE_HEAD_SPLITS : BATCH_HEAD_SPLITS;
    for (int heads = p->kv_heads; heads > 1 && plan.most_splits > 1; heads /= 2)
        plan.most_splits /= 2;

    const int64_t each = min_i64(divide_up(most_keys_used(d), LEAST_SPLIT_KEYS), plan.most_splits);
    const int64_t most_queries = plan.queries.end - 1;
    const int64_t queries = min_i64(most_queries * p->samples, (int64_t)total_rows(p, &p->queries));
    const int64_t by_samples = each > 1 ? each * queries : 0;
    /* Rounding up adds at most one split to each sample that has a whole one. */
    const int64_t by_batch =
        most_queries * (plan.most_splits + min_int(p->samples, plan.most_splits));
    plan.most_partials = (size_t)(p->deterministic ? by_samples : min_i64(by_samples, by_batch));
    plan.first_task = ak_reserve(call, sizeof(int64_t) * p->samples);
    plan.first_partial = ak_reserve(call, sizeof(int64_t) * p->samples);
    plan.split_samples = ak_reserve(call, sizeof(int) * p->samples);
    return plan;
}

/* A power of two, which divides evenly among the usual counts of threads. */
static int count_splits(const split_plan *plan, int64_t keys) {
    int splits = plan->most_splits;
    while (splits > 1 && keys < (int64_t)splits * LEAST_SPLIT_KEYS) splits /= 2;
    return splits;
}

static void find_keys(const decode_problem *d, int sample, split_sample *to) {
    find_step(d, sample, &to->step);
    const sequence *s = &to->step.s;
    to->keys = keys_in_chunks(d, s, (range){0, s->q_length}, keys_seen_by_any(s, 0, s->q_length));
    if (is_empty(to->keys)) to->keys = (range){0, 0};
}

void ak_split_sample(const decode_problem *d, const split_plan *plan, int sample,
                     split_sample *to) {
    find_keys(d, sample, to);
    to->head_rows = to->step.s.q_length * d->attention.group;
    const int keys = max_int(length_of(to->keys), 1);
    const int64_t among = d->attention.deterministic ? keys : max_i64(plan->batch_keys, 1);
    const int64_t splits = divide_up((int64_t)keys * count_splits(plan, among), among);
    to->split_keys = (int)round_up(divide_up(keys, splits), PIECE_KEYS);
    to->splits = (int)divide_up(keys, to->split_keys);
}

static bool has_sample(const decode_problem *d, const split_plan *plan, int sample) {
    return contains(plan->queries, length_of(rows_of_sample(&d->attention.queries, sample).used));
}

/* Sums the keys and the work, and returns the number of this kernel's samples. */
static int weigh_samples(const decode_problem *d, split_plan *plan) {
    const attention_problem *p = &d->attention;
    int samples = 0;
    plan->batch_keys = 0;
    plan->work = 0;
    for (int sample = 0; sample < p->samples; sample++) {
        if (!has_sample(d, plan, sample)) continue;
        split_sample s;
        find_keys(d, sample, &s);
        samples++;
        plan->batch_keys += length_of(s.keys);
        plan->work +=
            (double)(length_of(s.keys) + KEY_COST) * (s.step.s.q_length * p->group + KEY_COST);
    }
    plan->work *= (double)p->kv_heads * (p->head_size + p->v_head_size);
    return samples;
}

/* Smaller panels read more slowly, and so are only for threads that would be idle. */
static void size_tasks(const attention_problem *p, split_plan *plan, int samples, int threads) {
    const panel_shape *widest = &plan->panels[plan->queries.begin];
    const int64_t splits = count_splits(plan, plan->batch_keys);
    const int64_t wanted = min_i64(TASKS_PER_THREAD * (threads - 1L),
                                   plan->batch_keys * p->kv_heads / LEAST_SPLIT_KEYS);
    while (widest->heads > 1 && max_i64(splits, samples) * widest->count < wanted) {
        const panel_shape halved = even_panels(p, widest->heads / 2);
        for (int queries = plan->queries.begin; queries < plan->queries.end; queries++)
            if (plan->panels[queries].heads > halved.heads) plan->panels[queries] = halved;
    }
    plan->task_splits = 1;
    while (2L * plan->task_splits * TASKS_PER_THREAD * threads <= splits * widest->count)
        plan->task_splits *= 2;
}

void ak_count_splits(const decode_problem *d, split_plan *plan, int threads) {
    const attention_problem *p = &d->attention;
    if (is_empty(plan->queries)) return;
    size_tasks(p, plan, weigh_samples(d, plan), threads);
    plan->tasks = plan->partials = plan->split_count = 0;
    for (int sample = 0; sample < p->samples; sample++) {
        plan->first_task[sample] = plan->tasks;
        plan->first_partial[sample] = plan->partials;
        if (!has_sample(d, plan, sample)) continue;
        split_sample s;
        ak_split_sample(d, plan, sample, &s);
        const int queries = s.step.s.q_length;
        plan->tasks += divide_up(s.splits, plan->task_splits) * plan->panels[queries].count;
        if (s.splits == 1) continue;
        plan->partials += (int64_t)s.splits * queries;
        plan->split_samples[plan->split_count++] = sample;
    }
}

void ak_find_split_task(const decode_problem *d, const split_plan *plan, int64_t task,
                        split_task *to) {
    const int sample = last_at_most(plan->first_task, d->attention.samples, task);
    const split_sample *s = &to->sample;
    ak_split_sample(d, plan, sample, &to->sample);
    const int64_t index = task - plan->first_task[sample];
    const panel_shape panels = plan->panels[s->step.s.q_length];
    to->first_head = (int)(index % panels.count) * panels.heads;
    to->heads = min_int(panels.heads, d->attention.kv_heads - to->first_head);
    to->first_split = (int)(index / panels.count) * plan->task_splits;
    to->keys.begin = s->keys.begin + to->first_split * s->split_keys;
    to->keys.end =
        (int)min_i64(to->keys.begin + (int64_t)plan->task_splits * s->split_keys, s->keys.end);
}
