#include "cuda/attention/cost.h"

#include "cuda/attention/backward/fused.h"
#include "cuda/attention/forward/combine.h"
#include "cuda/attention/forward/sm90.h"
#include "cuda/attention/kernel.h"
#include "cuda/attention/score_mods.h"
#include "cuda/attention/short.h"

/* Past this many keys, sm80 beats the short kernels by skipping the blocks that a mask hides. */
#define SKIPPING_KEYS 512

/* What an SM takes for a tile, and for each block that the tile streams. */
typedef struct {
    double tile, block;
} unit_costs;

/* The kernels that the model knows. */
typedef enum { FORWARD, BACKWARD, SHORT_FORWARD, SHORT_BACKWARD } design;

/* Of the variant that would run. */
static int score_mods_of(design d, const attention_problem *p) {
    static const kernel_job jobs[] = {[FORWARD] = JOB_SM90_FORWARD,
                                      [BACKWARD] = JOB_SM90_FUSED_BACKWARD,
                                      [SHORT_FORWARD] = JOB_SM90_SHORT_FORWARD,
                                      [SHORT_BACKWARD] = JOB_SM90_SHORT_BACKWARD};
    const int wanted =
        d == FORWARD ? ak_sm90_forward_mods(p) : ak_score_mods_for(p, d == SHORT_FORWARD);
    if (wanted <= ALL_MODS) return wanted;
    const kernel *k = variant_for(jobs[d], p, wanted);
    return k ? k->score_mods : ALL_MODS;
}

static double score_mod_factor(design d, const attention_problem *p) {
    const int score_mods = score_mods_of(d, p);
    if (score_mods == ONLY_BIAS && d == BACKWARD) return 2;
    /* The short kernels take the heads in turn, so the sums of a long bias leave the L2. */
    if (score_mods == ONLY_BIAS && d == SHORT_BACKWARD) return p->keys.rows <= 512 ? 1.4 : 2.9;
    if (score_mods != ALL_MODS) return score_mods == NO_MODS ? 1 : 1.3;
    return d < SHORT_FORWARD ? 2 : d == SHORT_FORWARD && has(&p->bias) ? 1.85 * 1.2 : 1.85;
}

/* Fitted to 140 random problems on an H100. The sm80 kernels borrow sm90's. */
static unit_costs unit_costs_of(design d, const attention_problem *p) {
    static const unit_costs fitted[][3] = {/* up to head size 64, 128 and 256 */
                                           [FORWARD] = {{1.7, 1.17}, {1.55, 1.25}, {1.5, 2.2}},
                                           [BACKWARD] = {{5, 2.45}, {7, 1.75}, {10, 4}},
                                           [SHORT_FORWARD] = {{0.3, 0.35}, {0.75, 0.45}, {1.1, 1}},
                                           [SHORT_BACKWARD] = {{1.5, 0.53}, {2.7, 0.87}}};
    /* TMA is slow with rows that end within a 32-byte sector. */
    static const double slowest_loads[] = {
        [FORWARD] = 1.3, [SHORT_FORWARD] = 0.51, [SHORT_BACKWARD] = 0.9};
    const int size = widest_head(p);
    unit_costs found = fitted[d][(size > 64) + (size > 128)];
    if ((size > 128 && size <= 192) || (d == FORWARD && size > 64 && size <= 96))
        found.block *= 0.8;
    found.block *= score_mod_factor(d, p);
    if (size % 16) found.block = fmax(found.block, slowest_loads[d]);
    return found;
}

/* A kernel's work: its tiles, and how many blocks each streams. */
typedef struct {
    double tiles;
    double mean, longest;
} workload;

static double mean_length(const attention_problem *p, const side *s) {
    return s->offsets.data ? fmin((double)s->rows / max_int(p->samples, 1), s->max_length)
                           : s->rows;
}

/* Longer sequences hold more of the rows, so a typical row's is longer than the mean. */
static double typical_length(const attention_problem *p, const side *s) {
    return fmin(mean_length(p, s) * 4 / 3, s->max_length);
}

/* Of tiles or blocks. Unless the lengths are all alike, the last is half empty on average. */
static double mean_count(double rows, int rows_each, bool alike) {
    return alike ? ceil(rows / rows_each) : rows / rows_each + 0.5;
}

static workload workload_of(const attention_problem *p, const side *tiled, int tile_rows,
                            int block_rows) {
    const side *streamed = tiled == &p->keys ? &p->queries : &p->keys;
    const bool banded = p->window_left < NO_WINDOW || p->window_right < NO_WINDOW;
    const bool alike = !banded && !streamed->offsets.data;
    const double band = (double)(p->window_left + p->window_right + tile_rows);
    const double rows = typical_length(p, streamed);
    const double hidden =
        banded ? fmax(fmin(typical_length(p, tiled), rows) - tile_rows, 0) / 2 : 0;
    const double longest = fmin(2.5 * mean_length(p, streamed), streamed->max_length);
    return (workload){.tiles = mean_count(mean_length(p, tiled), tile_rows, !tiled->offsets.data) *
                               p->samples * p->heads,
                      .mean = mean_count(fmin(band, rows - hidden), block_rows, alike),
                      .longest = mean_count(fmin(band, longest), block_rows, alike)};
}

/* An SM has one tile at a time. Tiles of like length go in waves, and others longest first. */
static double makespan(workload w, unit_costs unit, int sms) {
    const double mean = unit.tile + unit.block * w.mean;
    const double longest = unit.tile + unit.block * w.longest;
    if (w.mean > 0.8 * w.longest) return ceil(w.tiles / sms) * mean;
    return fmax(longest, w.tiles / sms * mean + longest / 4);
}

/* A deterministic sample must get the same plan in any batch. So its cost is that of `samples` like
 * it, with a typical length on each varlen side. Only then is `copy` used. */
static const attention_problem *without_batch(const attention_problem *p, int samples,
                                              attention_problem *copy) {
    enum { TYPICAL_LENGTH = 2048 };
    if (!p->deterministic) return p;
    const side typical = {
        .rows = TYPICAL_LENGTH, .limit = TYPICAL_LENGTH, .max_length = TYPICAL_LENGTH};
    *copy = *p;
    copy->samples = samples;
    if (p->queries.offsets.data) copy->queries = typical;
    if (p->keys.offsets.data) copy->keys = typical;
    return copy;
}

/* Kernels are compared as if a deterministic sample's batch filled the GPU. Its work is divided as
 * if it were alone. */
static const attention_problem *in_full_batch(const attention_problem *p, int sms,
                                              attention_problem *copy) {
    return without_batch(p, (int)divide_up(4L * sms, max_int(p->heads, 1)), copy);
}

/* ---- The forward ---- */

static double forward_cost(const attention_problem *p, int tile_rows, int num_splits, int sms) {
    const workload whole = workload_of(p, &p->queries, tile_rows, 128);
    unit_costs unit = unit_costs_of(FORWARD, p);
    if (num_splits == 1) return makespan(whole, unit, sms);
    const double blocks = whole.longest / num_splits;
    const workload split = {whole.tiles * num_splits, blocks, blocks};
    unit.tile += 1.5; /* each has a CTA to start */
    const double combine = 2.5 + num_splits / 8.0 + 0.7 * split.tiles / sms;
    return makespan(split, unit, sms) + combine;
}

/* Sinks would count in every split, and splits would cut across a bias's fragments. */
bool ak_may_split_kv(const attention_problem *p) {
    return !is_varlen(p) && !has(&p->sinks) && !has(&p->bias) && p->window_left >= p->keys.rows &&
           p->queries.rows <= AK_MAX_LENGTH / MAX_SPLITS;
}

bool ak_always_splits_kv(const attention_problem *p) {
    return ak_may_split_kv(p) && p->window_left == NO_WINDOW;
}

int ak_count_kv_splits(const attention_problem *p, int tile_rows, int resident_ctas) {
    enum { MOST_WAVES = 4 }; /* which bounds the workspace */
    /* A deterministic sample keeps its splits in a full batch, where long ones cost little. */
    const int64_t least_keys = p->deterministic ? 1024 : 256;
    const int64_t keys =
        min_i64(p->keys.rows, p->top_left ? p->queries.rows + p->window_right : NO_WINDOW);
    if (keys < 2 * least_keys || !ak_may_split_kv(p) || p->samples == 0) return 1;
    attention_problem copy;
    p = without_batch(p, 1, &copy);
    const double tiles = (double)divide_up(p->queries.rows, tile_rows) * p->heads * p->samples;
    if (tiles == 0 || tiles > MOST_WAVES * resident_ctas) return 1;
    int best = 1;
    double least = 0.95 * forward_cost(p, tile_rows, 1, resident_ctas);
    for (int num_splits = 2; num_splits <= min_i64(keys / least_keys, MAX_SPLITS); num_splits++) {
        const double cost = forward_cost(p, tile_rows, num_splits, resident_ctas);
        if (cost < least) least = cost, best = num_splits;
    }
    return best;
}

int ak_most_fixed_splits(const attention_problem *p, int tile_rows, int resident_ctas) {
    if (!ak_always_splits_kv(p)) return 1;
    const int64_t tiles = divide_up(p->queries.rows, tile_rows) * p->heads;
    return clamp_int(resident_ctas / max_i64(tiles, 1), 1, MAX_SPLITS);
}

double ak_sm90_forward_cost(const attention_problem *p, int sms) {
    const int size = max_int(widest_head(p), 64);
    const int tile_rows =
        sm90_forward_shape_for(size, size, score_mods_of(FORWARD, p), has_prepared_mask(p), BY_TMA)
            .tile_rows;
    const int num_splits = ak_count_kv_splits(p, tile_rows, sms);
    /* A deterministic sample may be alone, and then it needs a kernel that has split-KV. */
    if (p->deterministic && num_splits > 1) return PREFERRED;
    attention_problem copy;
    return forward_cost(in_full_batch(p, sms, &copy), tile_rows, num_splits, sms);
}

/* An SM has several short tiles at once, so each takes longer than its unit costs, which shows if
 * they are few. */
double ak_short_forward_cost(const attention_problem *p, int sms) {
    if (p->q.dtype == AK_F32) return PREFERRED; /* no other TF32 kernel has wgmma */
    attention_problem copy;
    const bool mask_rows = has_mask_rows(p);
    p = in_full_batch(p, sms, &copy);
    if (mask_rows && p->keys.max_length > SKIPPING_KEYS) return LAST_RESORT;
    const workload w = workload_of(p, &p->queries, SHORT_ROWS, SHORT_ROWS);
    const unit_costs unit = unit_costs_of(SHORT_FORWARD, p);
    return hypot(w.tiles * (unit.tile + unit.block * w.mean) / sms, 2.4 * unit.block * w.longest);
}

/* ---- The backward ---- */

static double backward_cost(const attention_problem *p, int head_splits, int sms) {
    const int slabs = widest_head(p) > 64 ? 2 : 1;
    const int heads_per_split = max_int(p->group / head_splits, 1);
    const workload head = workload_of(p, &p->keys, FUSED_TILE_KEYS, fused_block_rows(64 * slabs));
    const workload w = {head.tiles / heads_per_split, head.mean * heads_per_split,
                        head.longest * heads_per_split};
    const double prepare = 0.65 * slabs * workload_of(p, &p->queries, PREPARE_ROWS, 1).tiles / sms;
    const double sum = head_splits > 1 ? 3 + w.tiles * slabs / 80 : 0;
    return prepare + makespan(w, unit_costs_of(BACKWARD, p), sms) + sum;
}

int ak_count_head_splits(const attention_problem *p, int most_heads, int sms) {
    if (p->group <= 1) return 1;
    attention_problem copy;
    p = without_batch(p, 1, &copy);
    int best = p->group;
    double least = backward_cost(p, best, sms);
    for (int heads = 2; heads <= min_int(p->group, most_heads); heads++) {
        if (p->group % heads) continue;
        const double cost = backward_cost(p, p->group / heads, sms);
        if (cost < least) least = cost, best = p->group / heads;
    }
    return best;
}

double ak_sm90_backward_cost(const attention_problem *p, int sms) {
    attention_problem copy;
    return backward_cost(in_full_batch(p, sms, &copy), ak_count_head_splits(p, p->group, sms), sms);
}

double ak_short_backward_cost(const attention_problem *p, int sms) {
    attention_problem copy;
    const bool mask_rows = has_mask_rows(p);
    p = in_full_batch(p, sms, &copy);
    /* No other TF32 kernel has wgmma. But each query head has its own grad_k and grad_v to sum. */
    if (p->q.dtype == AK_F32)
        return p->group == 1 || p->keys.rows <= 2L * p->queries.rows ? PREFERRED : LAST_RESORT;
    if (mask_rows && p->keys.max_length > SKIPPING_KEYS) return LAST_RESORT;
    const workload keys = workload_of(p, &p->keys, SHORT_ROWS, SHORT_ROWS);
    const workload queries = workload_of(p, &p->queries, SHORT_ROWS, SHORT_ROWS);
    const unit_costs unit = unit_costs_of(SHORT_BACKWARD, p);
    const double blocks = keys.tiles * keys.mean + 0.75 * queries.tiles * (queries.mean - 1);
    const double sum = p->group > 1 ? keys.tiles * widest_head(p) / 400 : 0;
    return hypot((fmax(keys.tiles, queries.tiles) * unit.tile + blocks * unit.block + sum) / sms,
                 1.35 * unit.block * (keys.longest + queries.longest));
}
