// What the kernels that follow a schedule share: which rows a task has, what each of them sees, and
// where its keys are.
#pragma once

#include "cuda/attention/serve/partials.cuh"
#include "cuda/lib/softmax.cuh"

struct Task {
    serve_split split;
    int kv_head;
};

// Whether a task can start before the kernel before has ended. The layers that share a schedule
// share its page table, but may each have their own key_slots and heads.
DEVICE bool starts_early(const Params *params) {
    return params->reuses && !has(&params->problem.key_slots) && params->problem.chosen_count < 0;
}

// Only the first call can wait.
DEVICE void await_inputs(const Params *params) {
    if (!params->beside) pdl_wait();
    pdl_launch_dependents();
}

DEVICE unsigned count_tasks(const Params *params) {
    return __ldcg(&params->schedule.header->splits) * params->kv_heads.value;
}

DEVICE Task task_at(const Params *params, unsigned task) {
    return {params->schedule.splits[quotient(task, params->kv_heads)],
            modulo(task, params->kv_heads)};
}

// For one thread. The first `dealt` tasks went to the CTAs by their numbers.
DEVICE unsigned draw_task(const Params *params, unsigned dealt, unsigned tasks) {
    return tasks > dealt ? dealt + atomicAdd(&params->schedule.header->drawn, 1) : tasks;
}

// ---- Rows ----

struct RowPlace {
    query_place at;
    int head;
};

// Rows past the task's last repeat it.
DEVICE RowPlace place_row(const Params *params, const Task &t, int row) {
    const QueryHead q = query_of_row(PackedGqaRows{params->group, t.kv_head, t.split.first_row},
                                     min_int(row, t.split.rows - 1));
    if (t.split.first_query >= 0) return {{t.split.sample, t.split.first_query + q.query}, q.head};
    return {params->schedule.cohort_queries[~t.split.first_query + q.query], q.head};
}

struct RowPlan {
    range seen;      // keys
    uint64_t hidden; // drafts
    int position;
    float slope;
    RowResult result;
};

template <int ROWS> struct RowPlans {
    RowPlan rows[ROWS];
    range plain; // the keys whose scores need no masking, ALiBi or softcap
    int diagonal;
    bool invalid;
};

// By one warp, with a lane for each row. A cohort's rows see all of its prefix.
template <int ROWS>
DEVICE void plan_rows(const Params *params, const Task &t, RowPlace own, const sequence *s,
                      int key_end, RowPlans<ROWS> *plans) {
    const decode_problem *d = &params->problem;
    const attention_problem *p = &d->attention;
    RowPlan row = {t.split.keys};
    bool invalid = false;
    if (t.split.first_query >= 0) {
        invalid = key_end < 0;
        const int query = own.at.row - s->q_start;
        row = {intersection(keys_seen_in_step(d, s, query), t.split.keys),
               hidden_drafts(d, s, query), s->diagonal + query, alibi_slope(p, s, own.head),
               result_of(d, own.at, own.head)};
        if (!runs_any(d, own.head, 1)) row.seen = {};
    }
    if (is_8_bit(p->k.dtype) && !(is_scale_valid(&p->cache.scales.k, t.kv_head) &&
                                  is_scale_valid(&p->cache.scales.v, t.kv_head))) {
        invalid = true;
        record_fault(&params->faults, BAD_SCALE, t.split.sample);
    }
    if (lane_id() < ROWS) plans->rows[lane_id()] = row;
    const int end = row.hidden ? min_int(row.seen.end, s->diagonal) : row.seen.end;
    plans->plain = {__reduce_max_sync(ALL_LANES, row.seen.begin),
                    has(&p->alibi) || p->softcap != 0 ? 0 : __reduce_min_sync(ALL_LANES, end)};
    plans->diagonal = s->diagonal;
    plans->invalid = invalid;
}

// ---- Scores ----

// The part of a score's scale that is applied apart from a softcap.
DEVICE float plain_scale(const attention_problem *p) { return p->softcap == 0 ? p->scale : 1; }

// Moves a branch out of the mainloop's way, since each jump over code costs a miss.
DEVICE bool is_rare(bool condition) { return __builtin_expect(condition, 0); }

// Finishes a warp's scores for some keys from `first_key` on, which have plain_scale already. Bit i
// of `missing` is set if key i of those has no place in the cache.
template <int M_TILES, int COUNT, int ROWS>
DEVICE void finish_step_scores(const attention_problem *p, const RowPlans<ROWS> *plans, range plain,
                               int first_key, unsigned missing, float (&s)[M_TILES][COUNT]) {
    if (!is_rare(missing || first_key < plain.begin || first_key + 2 * COUNT > plain.end)) return;
    const int pair = lane_id() % 4 * 2;
    UNROLL
    for (int m = 0; m < M_TILES; m++) {
        if (p->softcap != 0) scale_scores<COUNT>(p, s[m]);
        UNROLL
        for (int r = 0; r < 2; r++) {
            const RowPlan row = plans->rows[WARP_ROWS * m + 8 * r + lane_id() / 4];
            const int draft = first_key - plans->diagonal;
            const unsigned drafts = draft < -32 || draft > 63 ? 0
                                    : draft < 0               ? row.hidden << -draft
                                                              : row.hidden >> draft;
            const unsigned seen =
                shifted_ones(row.seen.begin - first_key) & ~shifted_ones(row.seen.end - first_key);
            const unsigned visible = (seen & ~drafts & ~missing) >> pair;
            UNROLL
            for (int i = 0; i < COUNT; i++) {
                if (row_of(i) != r) continue;
                const int distance = row.position - first_key - pair - column_of(i);
                s[m][i] = visible >> column_of(i) & 1 ? with_alibi(s[m][i], row.slope, distance)
                                                      : -INFINITY;
            }
        }
    }
}

// ---- Keys ----

// An entry of the page table or of key_slots, on its way from memory before it is needed.
struct TableEntry {
    uint32_t low, high;
};

struct Walk {
    const Params *params;
    const char *entries;
    int sample, end;
    int k_start; // if the keys are varlen, as in a call of attention
    bool bad_entry;
};

// With key_slots, a task's rows are all of one query.
DEVICE Walk start_walk(const Params *params, const Task &t) {
    const key_list *list = &params->keys;
    const int sample = t.split.sample, query = quotient(t.split.first_row, params->group);
    return {params,
            list->entries.data + sample * list->entries.stride + query * list->query_stride,
            sample,
            t.split.keys.end,
            rows_of_sample(&params->problem.attention.keys, sample).used.begin,
            false};
}

DEVICE const char *entry_address(const Walk &w, int key) {
    const key_map *m = &w.params->problem.attention.cache;
    return w.entries +
           quotient(modulo(key, m->ring), w.params->keys.entry_keys) * w.params->keys.entry_stride;
}

DEVICE TableEntry start_entry(const Walk &w, int key) {
    const integers *entries = &w.params->keys.entries;
    const char *at = entry_address(w, key);
    const bool exists = key < w.end && entries->data;
    return {load_if<4>(at, exists, w.sample), load_if<4>(at + 4, exists && entries->wide)};
}

// The page is -1 for a key past the end, a skipped slot, or a bad entry.
DEVICE key_place locate(Walk *w, int key, TableEntry entry) {
    const decode_problem *d = &w->params->problem;
    const key_list *list = &w->params->keys;
    const bool in_cache = entry.low < list->limit && !entry.high;
    key_place at = {key < w->end && in_cache ? (int)entry.low : -1,
                    w->k_start + modulo(modulo(key, d->attention.cache.ring), list->entry_keys)};
    bool skipped = key >= w->end;
    if (is_rare(has(&d->key_slots))) {
        skipped |= (int)(list->entries.wide ? entry.high : entry.low) < 0;
        at = place_slot(d, at.page);
    }
    w->bad_entry |= !skipped && !in_cache;
    return at;
}

DEVICE void record_bad_entry(const Params *params, int sample) {
    record_fault(&params->faults, has(&params->problem.key_slots) ? BAD_SLOT : BAD_PAGE, sample);
}
