#include "cuda/attention/cost.h"

#include "cuda/attention/backward/fused.h"
#include "cuda/attention/short.h"

/* What an SM takes for a tile, and for each block that the tile streams. */
typedef struct {
    double tile, block;
} pace;

typedef enum { FORWARD, BACKWARD, SHORT_FORWARD, SHORT_BACKWARD } design;

static int head_size_of(const attention_problem *p) {
    return max_int(p->head_size, p->v_head_size);
}

/* Fitted to 140 random problems on an H100. */
static pace pace_of(design d, const attention_problem *p) {
    static const pace paces[][3] = {/* up to head size 64, 128 and 256 */
                                    [FORWARD] = {{1.7, 1.17}, {1.55, 1.25}, {1.5, 2.2}},
                                    [BACKWARD] = {{5, 2.45}, {7, 1.75}, {10, 4}},
                                    [SHORT_FORWARD] = {{0.3, 0.35}, {0.75, 0.45}, {1.1, 1}},
                                    [SHORT_BACKWARD] = {{1.5, 0.53}, {2.7, 0.87}}};
    /* TMA is slow with rows that end within a 32-byte sector. */
    static const double slowest_loads[] = {
        [FORWARD] = 1.3, [SHORT_FORWARD] = 0.51, [SHORT_BACKWARD] = 0.9};
    const int size = head_size_of(p);
    pace found = paces[d][(size > 64) + (size > 128)];
    if ((size > 128 && size <= 192) || (d == FORWARD && size > 64 && size <= 96))
        found.block *= 0.8;
    if (has_score_mods(p)) found.block *= d < SHORT_FORWARD ? 2 : 1.85;
    if (d == SHORT_FORWARD && has(&p->bias)) found.block *= 1.2;
    if (size % 16) found.block = fmax(found.block, slowest_loads[d]);
    return found;
}

typedef struct {
    double tiles;
    double mean, longest; /* in blocks */
} workload;

static double mean_length(const attention_problem *p, const side *s) {
    return s->offsets.data ? fmin((double)s->rows / max_int(p->samples, 1), s->max_length)
                           : s->rows;
}

/* Longer sequences hold more of the rows, so a typical row's is longer than the mean. */
static double typical_length(const attention_problem *p, const side *s) {
    return fmin(mean_length(p, s) * 4 / 3, s->max_length);
}

static double pieces(double rows, int piece_rows, bool alike) {
    return alike ? ceil(rows / piece_rows) : rows / piece_rows + 0.5;
}

static workload workload_of(const attention_problem *p, const side *tiled, int tile_rows,
                            int block_rows) {
    const side *streamed = tiled == &p->keys ? &p->queries : &p->keys;
    const bool slanted = p->window_left < NO_WINDOW || p->window_right < NO_WINDOW;
    const bool alike = !slanted && !streamed->offsets.data;
    const double band = (double)(p->window_left + p->window_right + tile_rows);
    const double rows = typical_length(p, streamed);
    const double hidden =
        slanted ? fmax(fmin(typical_length(p, tiled), rows) - tile_rows, 0) / 2 : 0;
    const double longest = fmin(2.5 * mean_length(p, streamed), streamed->max_length);
    return (workload){.tiles = pieces(mean_length(p, tiled), tile_rows, !tiled->offsets.data) *
                               p->samples * p->heads,
                      .mean = pieces(fmin(band, rows - hidden), block_rows, alike),
                      .longest = pieces(fmin(band, longest), block_rows, alike)};
}

/* An SM has one tile at a time. Tiles of like length go in waves, and others longest first. */
static double time_in_turn(workload w, pace by, int sms) {
    const double mean = by.tile + by.block * w.mean, longest = by.tile + by.block * w.longest;
    if (w.mean > 0.8 * w.longest) return ceil(w.tiles / sms) * mean;
    return fmax(longest, w.tiles / sms * mean + longest / 4);
}

attention_problem ak_problem_to_estimate(const attention_problem *p, int samples) {
    enum { TYPICAL_LENGTH = 2048 };
    const side typical = {
        .rows = TYPICAL_LENGTH, .limit = TYPICAL_LENGTH, .max_length = TYPICAL_LENGTH};
    attention_problem estimated = *p;
    if (!p->deterministic) return estimated;
    estimated.samples = samples;
    if (p->queries.offsets.data) estimated.queries = typical;
    if (p->keys.offsets.data) estimated.keys = typical;
    return estimated;
}

double ak_forward_time(const attention_problem *p, int tile_rows, int parts, int sms) {
    const workload whole = workload_of(p, &p->queries, tile_rows, 128);
    pace by = pace_of(FORWARD, p);
    if (parts == 1) return time_in_turn(whole, by, sms);
    const workload divided = {whole.tiles * parts, whole.longest / parts, whole.longest / parts};
    by.tile += 1.5; /* each has a CTA to start */
    const double combine = 2.5 + parts / 8.0 + 0.7 * divided.tiles / sms;
    return time_in_turn(divided, by, sms) + combine;
}

double ak_backward_time(const attention_problem *p, int shares, int sms) {
    const int slabs = head_size_of(p) > 64 ? 2 : 1, heads_per_split = max_int(p->group / shares, 1);
    const workload head = workload_of(p, &p->keys, FUSED_TILE_KEYS, fused_block_rows(64 * slabs));
    const workload w = {head.tiles / heads_per_split, head.mean * heads_per_split,
                        head.longest * heads_per_split};
    const double prepare = 0.65 * slabs * workload_of(p, &p->queries, PREPARE_ROWS, 1).tiles / sms;
    const double sum = shares > 1 ? 3 + w.tiles * slabs / 80 : 0;
    return prepare + time_in_turn(w, pace_of(BACKWARD, p), sms) + sum;
}

int ak_count_head_splits(const attention_problem *given, int most_members, int sms) {
    if (given->group <= 1) return 1;
    const attention_problem alone = ak_problem_to_estimate(given, 1), *p = &alone;
    int best = p->group;
    for (int heads_per_split = 2; heads_per_split <= min_int(p->group, most_members);
         heads_per_split++) {
        if (p->group % heads_per_split) continue;
        if (ak_backward_time(p, p->group / heads_per_split, sms) < ak_backward_time(p, best, sms))
            best = p->group / heads_per_split;
    }
    return best;
}

/* An SM has several short tiles at once, so each is slower than the pace, which shows if they are
 * few. */
double ak_short_forward_time(const attention_problem *p, int sms) {
    const workload w = workload_of(p, &p->queries, SHORT_ROWS, SHORT_ROWS);
    const pace by = pace_of(SHORT_FORWARD, p);
    return hypot(w.tiles * (by.tile + by.block * w.mean) / sms, 2.4 * by.block * w.longest);
}

double ak_short_backward_time(const attention_problem *p, int sms) {
    const workload keys = workload_of(p, &p->keys, SHORT_ROWS, SHORT_ROWS);
    const workload queries = workload_of(p, &p->queries, SHORT_ROWS, SHORT_ROWS);
    const pace by = pace_of(SHORT_BACKWARD, p);
    const double blocks = keys.tiles * keys.mean + 0.75 * queries.tiles * (queries.mean - 1);
    const double sum = p->group > 1 ? keys.tiles * head_size_of(p) / 400 : 0;
    return hypot((fmax(keys.tiles, queries.tiles) * by.tile + blocks * by.block + sum) / sms,
                 1.35 * by.block * (keys.longest + queries.longest));
}
