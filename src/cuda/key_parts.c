#include "cuda/key_parts.h"

#include "cuda/estimate.h"
#include "cuda/staging.h"

/* Sinks would count in every part, an lse forgets its keys under a huge bias, and parts would cut
 * across a bias's squares. */
bool ak_may_divide_keys(const attention_problem *p) {
    return !is_packed(p) && !has(&p->sinks) && !has(&p->bias) && p->window_left >= p->keys.rows &&
           p->queries.rows <= AK_MAX_LENGTH / MOST_KEY_PARTS;
}

int ak_count_key_parts(const attention_problem *p, int tile_rows, int sms) {
    enum { LEAST_KEYS = 256, MOST_WAVES = 4 }; /* the second bounds the workspace */
    const int64_t keys =
        min_i64(p->keys.rows, p->top_left ? p->queries.rows + p->window_right : NO_WINDOW);
    const double tiles = (double)divide_up(p->queries.rows, tile_rows) * p->heads * p->samples;
    if (keys < 2L * LEAST_KEYS || tiles == 0 || tiles > MOST_WAVES * sms || !ak_may_divide_keys(p))
        return 1;
    int best = 1;
    double least = 0.95 * ak_forward_time(p, tile_rows, 1, sms);
    for (int parts = 2; parts <= min_i64(keys / LEAST_KEYS, MOST_KEY_PARTS); parts++) {
        const double time = ak_forward_time(p, tile_rows, parts, sms);
        if (time < least) least = time, best = parts;
    }
    return best;
}

join_params ak_reserve_key_parts(attention_problem *p, int count, ak_call *call) {
    const partial_result joined = {p->out, p->lse};
    const int rows = count * p->queries.rows;
    const int64_t head_bytes = rows * (int64_t)sizeof(float);
    p->out = ak_reserve_rows(p->out.dtype, p->samples, p->heads, rows, p->v_head_size, call);
    p->lse = (view){.data = ak_reserve(call, (size_t)(head_bytes * p->heads * p->samples)),
                    .sample_stride = head_bytes * p->heads,
                    .head_stride = head_bytes,
                    .row_stride = sizeof(float),
                    .dtype = AK_F32};
    const int row_chunks = p->v_head_size * dtype_bytes(p->out.dtype) / CHUNK_BYTES;
    return (join_params){{p->out, p->lse}, joined,          count,     p->samples,
                         p->heads,         p->queries.rows, row_chunks};
}

ak_status ak_join_key_parts(const ak_context *context, const join_params *join) {
    const int64_t chunks = (int64_t)join->samples * join->heads * join->rows * join->row_chunks;
    const launch l = {
        .kernel = ak_find_kernel(JOB_JOIN_PARTS, math_for(join->joined.out.dtype, false), 0, false),
        .ctas = divide_up(chunks, JOIN_THREADS),
        .threads = JOIN_THREADS,
        .early = true};
    return ak_launch(context, &l, join);
}
