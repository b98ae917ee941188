#include "cuda/runtime/repack.h"

#include <stdlib.h>

#include "cuda/runtime/driver.h"

#define MAX_ROW_STRIDE ((int64_t)1 << 40) /* of a tensor map */

static int padded(int columns, ak_dtype dtype) {
    return (int)round_up(columns, VECTOR_BYTES / dtype_bytes(dtype));
}

bool ak_is_ready(const view *v, int rows, int columns) {
    const uint64_t address_bits =
        (uintptr_t)v->data | (uint64_t)(v->sample_stride | v->head_stride | v->row_stride);
    return address_bits % VECTOR_BYTES == 0 && columns == padded(columns, v->dtype) &&
           v->column_stride == dtype_bytes(v->dtype) &&
           (rows == 1 || (v->row_stride > 0 && v->row_stride < MAX_ROW_STRIDE));
}

view ak_reserve_rows(ak_dtype dtype, int samples, int heads, int rows, int columns, ak_call *call) {
    const int64_t head_bytes = (int64_t)padded(columns, dtype) * dtype_bytes(dtype);
    const size_t sample_bytes = size_product((size_t)(head_bytes * heads), (size_t)rows);
    return (view){
        .data = ak_reserve(call, size_product(sample_bytes, (size_t)samples)),
        .sample_stride = samples > 1 ? (int64_t)sample_bytes : 0,
        .head_stride = heads > 1 ? head_bytes : 0,
        .row_stride = head_bytes * heads,
        .column_stride = dtype_bytes(dtype),
        .dtype = dtype,
    };
}

view ak_reserve_row_stats(int samples, int heads, int rows, ak_call *call) {
    const int64_t head_bytes = rows * (int64_t)sizeof(float), sample_bytes = head_bytes * heads;
    return (view){.data = ak_reserve(call, size_product((size_t)sample_bytes, (size_t)samples)),
                  .sample_stride = samples > 1 ? sample_bytes : 0,
                  .head_stride = head_bytes,
                  .row_stride = sizeof(float),
                  .dtype = AK_F32};
}

static void stage(repacking *s, copy_params c, view *v, ak_call *call) {
    if (!c.samples || !c.heads || !c.rows) {
        *v = (view){.column_stride = dtype_bytes(v->dtype), .dtype = v->dtype};
        return;
    }
    if (ak_is_ready(v, c.rows, c.columns)) return;
    /* What is broadcast stays so. */
    if (v->sample_stride == 0) c.samples = 1;
    if (v->head_stride == 0) c.heads = 1;
    c.row_vectors = padded(c.columns, v->dtype) * dtype_bytes(v->dtype) / VECTOR_BYTES;
    c.original = *v;
    c.repacked = *v = ak_reserve_rows(v->dtype, c.samples, c.heads, c.rows, c.columns, call);
    s->copies[s->count++] = c;
}

static copy_params copy_of(const attention_problem *p, const side *rows, int heads, int columns,
                           tensor_use use) {
    return (copy_params){.samples = rows->offsets.data ? 1 : p->samples,
                         .heads = heads,
                         .rows = rows->rows,
                         .columns = columns,
                         .back = use == WRITTEN};
}

void ak_repack_queries(repacking *s, const attention_problem *p, view *v, int columns,
                       tensor_use use, ak_call *call) {
    stage(s, copy_of(p, &p->queries, p->heads, columns, use), v, call);
}

void ak_repack_keys(repacking *s, const attention_problem *p, view *v, int columns, tensor_use use,
                    ak_call *call) {
    stage(s, copy_of(p, &p->keys, p->kv_heads, columns, use), v, call);
}

/* With few keys or queries, what trimming saves is less than its launch. */
static void trim_keys(repacking *s, attention_problem *p, ak_call *call) {
    const bool is_padding = has(&p->mask) && p->mask.row_stride == 0 && !p->keys.offsets.data &&
                            !p->key_begin.data && !p->key_end.data;
    s->trimmed_samples = 0;
    if (!is_padding || p->keys.rows <= 128 || p->queries.rows <= 16 || !p->samples || !p->heads)
        return;
    if (p->deterministic && is_varlen(p)) return; /* its rows are the whole batch's */
    s->trimmed_samples = p->mask.sample_stride ? p->samples : 1;
    s->trim = (trim_params){p->mask, p->mask.head_stride ? p->heads : 1, p->keys.rows,
                            ak_reserve(call, s->trimmed_samples * sizeof *s->trim.ranges)};
    const int64_t stride = p->mask.sample_stride ? sizeof *s->trim.ranges : 0;
    /* Blocks must start where the squares of a bias do. */
    if (!has(&p->bias_fragments)) p->key_begin = (integers){(char *)s->trim.ranges, stride, false};
    p->key_end = (integers){(char *)s->trim.ranges + sizeof(int32_t), stride, false};
}

/* The copy must be read often enough to pay for itself and its launch, by blocks that start where
 * its squares do. The backward gains more from each reading. */
static bool suits_fragments(const attention_problem *p, double copies, bool forward) {
    const double pairs = (double)p->samples * p->heads,
                 scores = pairs * p->queries.rows * p->keys.rows;
    const int64_t down = llabs(p->bias.row_stride), across = llabs(p->bias.column_stride);
    const bool is_whole =
        down && across && (down >= across * p->keys.rows || across >= down * p->queries.rows);
    if (p->bias.dtype == AK_F32 || !is_whole)
        return false; /* a copy would outgrow rows that overlap */
    if (is_varlen(p) || p->key_begin.data || p->window_left < NO_WINDOW) return false;
    if (p->deterministic) return false; /* squares may round otherwise, and the batch decides */
    return pairs >= (forward ? 4 : 2) * copies && scores >= 1.5e6 &&
           scores / pairs * copies <= INT32_MAX;
}

static void tile_bias(repacking *s, attention_problem *p, bool forward, ak_call *call) {
    const int samples = p->bias.sample_stride ? p->samples : 1,
              heads = p->bias.head_stride ? p->heads : 1;
    s->tiling_ctas = 0;
    if (!has(&p->bias) || !suits_fragments(p, (double)samples * heads, forward)) return;
    const int rows = (int)divide_up(p->queries.rows, WARP_ROWS),
              columns = (int)divide_up(p->keys.rows, WARP_ROWS);
    const int runs = (int)divide_up(columns, TILE_BIAS_WARPS);
    const int64_t row_bytes = columns * (int64_t)sizeof(bias_fragment),
                  head_bytes = rows * row_bytes;
    p->bias_fragments = (view){.data = ak_reserve(call, (size_t)(head_bytes * heads * samples)),
                               .sample_stride = samples > 1 ? heads * head_bytes : 0,
                               .head_stride = heads > 1 ? head_bytes : 0,
                               .row_stride = row_bytes,
                               .column_stride = sizeof(bias_fragment),
                               .dtype = p->bias.dtype};
    s->tiling = (tile_bias_params){
        p->bias, p->bias_fragments, heads, p->queries.rows, p->keys.rows, rows, runs};
    s->tiling_ctas = (int64_t)samples * heads * rows * runs;
}

void ak_repack_problem(repacking *s, attention_problem *p, tensor_use out, ak_call *call) {
    if (!s->gathered_columns) ak_repack_queries(s, p, &p->q, p->head_size, READ, call);
    ak_repack_keys(s, p, &p->k, p->head_size, READ, call);
    ak_repack_keys(s, p, &p->v, p->v_head_size, READ, call);
    ak_repack_queries(s, p, &p->out, p->v_head_size, out, call);
    /* TMA faults if a map's base is not device memory, even when it only fills in zeros. */
    if (!p->k.data) p->k.data = p->v.data = p->q.data;
    if (!p->q.data) p->q.data = p->out.data = p->k.data;
    tile_bias(s, p, out == WRITTEN, call);
    trim_keys(s, p, call); /* which looks for squares */
    p->head_size = padded(p->head_size, p->q.dtype);
    p->v_head_size = padded(p->v_head_size, p->q.dtype);
}

ak_status ak_copy_repacked(const ak_context *context, const repacking *s, tensor_use use) {
    copy_rows_params params;
    launch l = {.kernel = only_kernel(JOB_COPY_ROWS), .threads = COPY_THREADS, .pdl = true};
    for (int i = 0, count = 0; i < s->count; i++) {
        if (s->copies[i].back != (use == WRITTEN)) continue;
        l.ctas += divide_up(copied_vectors(&s->copies[i]), COPY_THREADS);
        params.copies[count] = s->copies[i];
        params.end_ctas[count++] = (unsigned)l.ctas;
    }
    TRY(ak_launch(context, &l, &params));
    if (use == WRITTEN || !(s->trimmed_samples || s->tiling_ctas)) return AK_OK;
    const launch trim = {only_kernel(JOB_TRIM_KEYS), s->trimmed_samples, TRIM_THREADS, .pdl = true};
    const launch tile = {only_kernel(JOB_TILE_BIAS), s->tiling_ctas, 32 * TILE_BIAS_WARPS,
                         .pdl = true};
    TRY(ak_launch(context, &trim, &s->trim));
    return ak_launch(context, &tile, &s->tiling);
}
