#include "cpu/decode/splits.h"

#include "core/sequence.h"
#include "cpu/attention/schedule.h"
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
static int best_panel_heads(const split_plan *plan, int lanes) {
    const int most = PANEL / plan->head_rows;
    return plan->heads_inside ? most : clamp_int(lanes / plan->head_rows, 2, most);
}

static void limit_panels(const attention_problem *p, split_plan *plan, int most_heads) {
    plan->panel_heads = (int)divide_up(p->kv_heads, divide_up(p->kv_heads, most_heads));
    plan->panels = (int)divide_up(p->kv_heads, plan->panel_heads);
}

split_plan ak_reserve_splits(const decode_problem *d, int lanes, ak_call *call) {
    const attention_problem *p = &d->attention;
    split_plan plan = {.head_rows = p->queries.rows * p->group};
    plan.heads_inside =
        p->v.head_stride <= (int64_t)(p->head_size + p->v_head_size) * dtype_bytes(p->k.dtype);
    limit_panels(p, &plan, best_panel_heads(&plan, lanes));
    plan.most_splits = p->deterministic ? SAMPLE_HEAD_SPLITS : BATCH_HEAD_SPLITS;
    for (int heads = p->kv_heads; heads > 1 && plan.most_splits > 1; heads /= 2)
        plan.most_splits /= 2;

    const int64_t each = min_i64(divide_up(most_keys_used(d), LEAST_SPLIT_KEYS), plan.most_splits);
    const int64_t by_samples = each > 1 ? each * p->samples : 0;
    /* Rounding up adds at most one split to each sample that has a whole one. */
    const int64_t by_batch = plan.most_splits + min_int(p->samples, plan.most_splits);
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
    to->keys = keys_seen_by_any(&to->step.s, 0, to->step.s.q_length);
    if (is_empty(to->keys)) to->keys = (range){0, 0};
}

void ak_split_sample(const decode_problem *d, const split_plan *plan, int sample,
                     split_sample *to) {
    find_keys(d, sample, to);
    const int keys = max_int(length_of(to->keys), 1);
    const int64_t among = d->attention.deterministic ? keys : max_i64(plan->batch_keys, 1);
    const int64_t splits = divide_up((int64_t)keys * count_splits(plan, among), among);
    to->split_keys = (int)round_up(divide_up(keys, splits), PIECE_KEYS);
    to->splits = (int)divide_up(keys, to->split_keys);
}

void ak_count_splits(const decode_problem *d, split_plan *plan, int threads) {
    const attention_problem *p = &d->attention;
    split_sample s;
    plan->batch_keys = 0;
    for (int sample = 0; sample < p->samples; sample++) {
        find_keys(d, sample, &s);
        plan->batch_keys += length_of(s.keys);
    }
    plan->work = (double)(plan->batch_keys + (int64_t)KEY_COST * p->samples) * p->kv_heads *
                 (plan->head_rows + KEY_COST) * (p->head_size + p->v_head_size);

    /* Smaller panels read more slowly, and so are only for threads that would be idle. */
    const int64_t splits = count_splits(plan, plan->batch_keys);
    const int64_t wanted = min_i64(TASKS_PER_THREAD * (threads - 1L),
                                   plan->batch_keys * p->kv_heads / LEAST_SPLIT_KEYS);
    while (plan->panel_heads > 1 && max_i64(splits, p->samples) * plan->panels < wanted)
        limit_panels(p, plan, plan->panel_heads / 2);
    plan->task_splits = 1;
    while (2L * plan->task_splits * TASKS_PER_THREAD * threads <= splits * plan->panels)
        plan->task_splits *= 2;

    plan->tasks = plan->partials = plan->split_count = 0;
    for (int sample = 0; sample < p->samples; sample++) {
        ak_split_sample(d, plan, sample, &s);
        plan->first_task[sample] = plan->tasks;
        plan->first_partial[sample] = plan->partials;
        plan->tasks += divide_up(s.splits, plan->task_splits) * plan->panels;
        if (s.splits == 1) continue;
        plan->partials += s.splits;
        plan->split_samples[plan->split_count++] = sample;
    }
}

void ak_find_split_task(const decode_problem *d, const split_plan *plan, int64_t task,
                        split_task *to) {
    const int sample = last_at_most(plan->first_task, d->attention.samples, task);
    const split_sample *s = &to->sample;
    ak_split_sample(d, plan, sample, &to->sample);
    const int64_t index = task - plan->first_task[sample];
    to->first_head = (int)(index % plan->panels) * plan->panel_heads;
    to->heads = min_int(plan->panel_heads, d->attention.kv_heads - to->first_head);
    to->first_split = (int)(index / plan->panels) * plan->task_splits;
    to->keys.begin = s->keys.begin + to->first_split * s->split_keys;
    to->keys.end =
        (int)min_i64(to->keys.begin + (int64_t)plan->task_splits * s->split_keys, s->keys.end);
}
