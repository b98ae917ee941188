#include "cuda/runtime/repack.h"

#include "cuda/runtime/driver.h"

#define MAX_ROW_STRIDE ((int64_t)1 << 40) /* of a tensor map */

static int padded(int columns, ak_dtype dtype) {
    return (int)round_up(columns, VECTOR_BYTES / dtype_bytes(dtype));
}

bool ak_is_aligned(const view *v, int rows, int columns) {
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

static void repack(repacking *r, copy_params c, view *v, ak_call *call) {
    if (!c.samples || !c.heads || !c.rows) {
        *v = (view){.column_stride = dtype_bytes(v->dtype), .dtype = v->dtype};
        return;
    }
    if (ak_is_aligned(v, c.rows, c.columns)) return;
    /* What is broadcast stays so. */
    if (v->sample_stride == 0) c.samples = 1;
    if (v->head_stride == 0) c.heads = 1;
    c.row_vectors = padded(c.columns, v->dtype) * dtype_bytes(v->dtype) / VECTOR_BYTES;
    c.original = *v;
    c.repacked = *v = ak_reserve_rows(v->dtype, c.samples, c.heads, c.rows, c.columns, call);
    r->copies[r->count++] = c;
}

static copy_params copy_of(const attention_problem *p, const side *rows, int heads, int columns,
                           tensor_use use) {
    return (copy_params){.samples = rows->offsets.data ? 1 : p->samples,
                         .heads = heads,
                         .rows = rows->rows,
                         .columns = columns,
                         .back = use == WRITTEN};
}

static void repack_queries(repacking *r, const attention_problem *p, view *v, int columns,
                           tensor_use use, ak_call *call) {
    repack(r, copy_of(p, &p->queries, p->heads, columns, use), v, call);
}

static void repack_keys(repacking *r, const attention_problem *p, view *v, int columns,
                        tensor_use use, ak_call *call) {
    repack(r, copy_of(p, &p->keys, p->kv_heads, columns, use), v, call);
}

void ak_repack_gradients(repacking *r, const attention_problem *p, attention_gradients *grads,
                         ak_call *call) {
    repack_queries(r, p, &grads->out, p->v_head_size, READ, call);
    repack_queries(r, p, &grads->q, p->head_size, WRITTEN, call);
    repack_keys(r, p, &grads->k, p->head_size, WRITTEN, call);
    repack_keys(r, p, &grads->v, p->v_head_size, WRITTEN, call);
}

void ak_repack_problem(repacking *r, attention_problem *p, tensor_use out, ak_call *call) {
    if (!r->gathered_columns) repack_queries(r, p, &p->q, p->head_size, READ, call);
    repack_keys(r, p, &p->k, p->head_size, READ, call);
    repack_keys(r, p, &p->v, p->v_head_size, READ, call);
    repack_queries(r, p, &p->out, p->v_head_size, out, call);
    /* TMA faults if a map's base is not device memory, even when it only fills in zeros. */
    if (!p->k.data) p->k.data = p->v.data = p->q.data;
    if (!p->q.data) p->q.data = p->out.data = p->k.data;
    p->head_size = padded(p->head_size, p->q.dtype);
    p->v_head_size = padded(p->v_head_size, p->q.dtype);
}

ak_status ak_copy_repacked(const ak_context *context, const repacking *r, tensor_use use) {
    if (r->count == 0) return AK_OK;
    copy_rows_params params;
    launch l = {.kernel = only_kernel(JOB_COPY_ROWS), .threads = COPY_THREADS, .pdl = true};
    for (int i = 0, count = 0; i < r->count; i++) {
        if (r->copies[i].back != (use == WRITTEN)) continue;
        l.ctas += divide_up(copied_vectors(&r->copies[i]), COPY_THREADS);
        params.copies[count] = r->copies[i];
        params.end_ctas[count++] = (unsigned)l.ctas;
    }
    return ak_launch(context, &l, &params);
}
