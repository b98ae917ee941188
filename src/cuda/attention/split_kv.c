#include "cuda/attention/split_kv.h"

#include "cuda/attention/cost.h"
#include "cuda/runtime/repack.h"

/* Sinks would count in every part, and parts would cut across a bias's squares. */
bool ak_may_split_kv(const attention_problem *p) {
    return !is_varlen(p) && !has(&p->sinks) && !has(&p->bias) && p->window_left >= p->keys.rows &&
           p->queries.rows <= AK_MAX_LENGTH / MAX_SPLITS;
}

int ak_count_kv_splits(const attention_problem *given, int tile_rows, int sms) {
    enum { MOST_WAVES = 4 }; /* which bounds the workspace */
    /* A deterministic sample is divided as if alone, into parts that cost a full GPU little. */
    const int64_t least_keys = given->deterministic ? 1024 : 256;
    const int64_t keys = min_i64(
        given->keys.rows, given->top_left ? given->queries.rows + given->window_right : NO_WINDOW);
    if (keys < 2 * least_keys || !ak_may_split_kv(given)) return 1;
    const attention_problem alone = ak_problem_to_estimate(given, 1), *p = &alone;
    const double tiles = (double)divide_up(p->queries.rows, tile_rows) * p->heads * p->samples;
    if (given->samples == 0 || tiles == 0 || tiles > MOST_WAVES * sms) return 1;
    int best = 1;
    double least = 0.95 * ak_forward_time(p, tile_rows, 1, sms);
    for (int parts = 2; parts <= min_i64(keys / least_keys, MAX_SPLITS); parts++) {
        const double time = ak_forward_time(p, tile_rows, parts, sms);
        if (time < least) least = time, best = parts;
    }
    return best;
}

combine_params ak_reserve_partials(attention_problem *p, const kernel *k, int count,
                                   ak_call *call) {
    const partial_result combined = {p->out, p->lse};
    const int rows = count * p->queries.rows;
    p->out = ak_reserve_rows(AK_F32, p->samples, p->heads, rows, p->v_head_size, call);
    p->lse = ak_reserve_row_stats(p->samples, p->heads, rows, call);
    p->row_max = ak_reserve_row_stats(p->samples, p->heads, rows, call);
    return (combine_params){.parts = {p->out, p->lse},
                            .combined = combined,
                            .row_max = p->row_max,
                            .unit = k->score_mods ? 1 : p->scale,
                            .count = count,
                            .samples = p->samples,
                            .heads = p->heads,
                            .rows = p->queries.rows,
                            .columns = p->v_head_size};
}

ak_status ak_combine_partials(const ak_context *context, const combine_params *combine) {
    const int64_t threads =
        (int64_t)combine->samples * combine->heads * combine->rows * combine->columns / 4;
    const launch l = {.kernel = ak_find_kernel(
                          JOB_COMBINE, math_for(combine->combined.out.dtype, false), 0, false),
                      .ctas = divide_up(threads, COMBINE_THREADS),
                      .threads = COMBINE_THREADS,
                      .pdl = true};
    return ak_launch(context, &l, combine);
}
