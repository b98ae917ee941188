#include "timing.h"

#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "support/gpu.h"
#include "support/scratch.h"

#define CHUNK_BYTES ((size_t)256 << 20)
enum { RUNS = 7, MAX_COPIES = 1024, MAX_CHUNKS = 64, STREAMS = 8, PATIENCE_SECONDS = 20 };

/* Eight times a prime: blocks stay aligned, and rows seldom repeat. */
enum { BLOCK_ELEMENTS = 8 * 8191 };

const settings default_settings = {.precision = BF16,
                                   .left = -1,
                                   .right = -1,
                                   .parts = 2,
                                   .spread = 1,
                                   .radius = 4,
                                   .dilation = 1};

static ak_context context;

/* The memory of one measurement. */
static struct {
    char *chunks[MAX_CHUNKS], *next, *blocks[STREAMS];
    int chunk_count;
    size_t left, tensor_bytes;
} pool;

static bool on_gpu(void) { return context.device == AK_CUDA; }

static char *allocate(size_t bytes) {
    bytes = (bytes / 1024 + 1) * 1024;
    if (bytes > pool.left) {
        pool.left = bytes > CHUNK_BYTES ? bytes : CHUNK_BYTES;
        pool.next = on_gpu() ? gpu_allocate(pool.left) : aligned_alloc(1024, pool.left);
        if (!pool.next || pool.chunk_count == MAX_CHUNKS) abort();
        pool.chunks[pool.chunk_count++] = pool.next;
    }
    pool.left -= bytes;
    pool.next += bytes;
    return pool.next - bytes;
}

static void free_pool(void) {
    for (int i = 0; i < pool.chunk_count; i++) {
        if (on_gpu())
            gpu_free(pool.chunks[i]);
        else
            free(pool.chunks[i]);
    }
    memset(&pool, 0, sizeof pool);
}

static void copy_bytes(char *to, const char *from, size_t bytes, bool from_host) {
    if (on_gpu())
        (from_host ? gpu_upload : gpu_copy)(to, from, bytes, context.stream);
    else
        memcpy(to, from, bytes);
}

static size_t bytes_of(ak_tensor t) {
    size_t bytes = (size_t)element_bytes(t.dtype);
    for (int axis = 0; axis < t.rank; axis++) bytes *= (size_t)t.shape[axis];
    return bytes;
}

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

ak_tensor new_tensor(ak_dtype dtype, int rank, const int64_t *shape) {
    ak_tensor t = ak_contiguous(NULL, dtype, rank, shape);
    t.data = allocate(bytes_of(t));
    pool.tensor_bytes += bytes_of(t);
    return t;
}

ak_tensor filled_from(ak_tensor t, const void *values) {
    copy_bytes(t.data, values, bytes_of(t), true);
    return t;
}

ak_tensor randomised(ak_tensor t, int stream, double deviation) {
    const size_t size = (size_t)element_bytes(t.dtype), period = BLOCK_ELEMENTS * size;
    if (!pool.blocks[stream]) {
        char *values = scratch(period);
        for (size_t at = 0; at < period; at += size) {
            const double x = deviation * random_normal();
            encode(values + at, t.dtype, t.dtype == AK_BOOL ? x > -1 : x);
        }
        copy_bytes(pool.blocks[stream] = allocate(period), values, period, true);
    }
    const size_t bytes = bytes_of(t);
    copy_bytes(t.data, pool.blocks[stream], smaller(period, bytes), false);
    for (size_t done = period; done < bytes; done *= 2)
        copy_bytes((char *)t.data + done, t.data, smaller(done, bytes - done), false);
    return t;
}

ak_tensor new_tokens(const settings *s, int64_t rows, int64_t heads, int64_t columns) {
    const int64_t shape[] = {s->samples, rows, heads, columns};
    const int packed = s->ragged != 0;
    ak_tensor t = new_tensor(dtype_of(s->precision), 4 - packed, shape + packed);
    if (s->heads_first) {
        t.strides[t.rank - 3] = columns;
        t.strides[t.rank - 2] = rows * columns;
    }
    return t;
}

/* The forward has one product over D and one over Dv. The backward has three and two. */
double flops_per_pair(const settings *s) {
    const int forward = s->pass == BACKWARD ? 0 : s->head_size + s->v_head_size;
    const int backward = s->pass == FORWARD ? 0 : 3 * s->head_size + 2 * s->v_head_size;
    return 2.0 * s->heads * (forward + backward);
}

int32_t *ragged_offsets(const settings *s) {
    int32_t *offsets = scratch((s->samples + 1U) * sizeof *offsets);
    seed_random("lengths");
    for (int b = 0; b < s->samples; b++) {
        const int drawn = 1 + (int)(s->queries * pow(random_uniform(), s->ragged));
        const int length = s->ragged ? drawn : s->queries;
        offsets[b + 1] = offsets[b] + (s->outlier && b == s->samples / 2 ? s->outlier : length);
    }
    return offsets;
}

typedef struct {
    const workload *w;
    pass pass;
    void *copies[MAX_COPIES];
    int count;
} rotation;

static bool run_calls(const rotation *r, pass which, int calls) {
    for (int i = 0; i < calls; i++) {
        const void *copy = r->copies[i % r->count];
        if (which != BACKWARD && r->w->run(copy, FORWARD, &context) != AK_OK) return false;
        if (which != FORWARD && r->w->run(copy, BACKWARD, &context) != AK_OK) return false;
    }
    return true;
}

/* Also runs each copy once, which loads the kernels and gives a backward its inputs. */
static bool prepare(rotation *r, const settings *s) {
    const size_t cache_bytes = on_gpu() ? gpu_l2_bytes() : 0;
    do r->copies[r->count++] = r->w->prepare(s);
    while (pool.tensor_bytes < 3 * cache_bytes && r->count < MAX_COPIES);
    const pass last = s->pass == FORWARD ? FORWARD : BACKWARD;
    context.workspace_bytes = 0;
    for (pass one = FORWARD; one <= last && r->w->measure; one++) {
        size_t bytes;
        if (r->w->measure(r->copies[0], one, &context, &bytes) != AK_OK) return false;
        if (bytes > context.workspace_bytes) context.workspace_bytes = bytes;
    }
    context.workspace = allocate(context.workspace_bytes);
    return run_calls(r, last == FORWARD ? FORWARD : BOTH, r->count);
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The seconds per call, or NaN. */
static double median_time(const rotation *r, int calls, int runs) {
    double seconds[RUNS];
    bool ok = true;
    if (on_gpu()) {
        gpu_begin_graph(context.stream);
        ok = run_calls(r, r->pass, calls);
        void *graph = gpu_end_graph(context.stream);
        gpu_replay(graph, context.stream); /* the first replay uploads the graph */
        for (int i = 0; i < runs; i++) {
            if (runs > 1) usleep(10000); /* a hot chip lowers its clock */
            seconds[i] = gpu_replay(graph, context.stream);
        }
        gpu_free_graph(graph);
    } else {
        for (int i = 0; i < runs; i++) {
            const double start = omp_get_wtime();
            ok &= run_calls(r, r->pass, calls);
            seconds[i] = omp_get_wtime() - start;
        }
    }
    qsort(seconds, (size_t)runs, sizeof *seconds, ascending);
    return ok ? seconds[runs / 2] / calls : NAN;
}

static double time_workload(const workload *w, const settings *s) {
    rotation r = {.w = w, .pass = s->pass};
    if (!prepare(&r, s)) return NAN;
    const double estimate = median_time(&r, r.count, 1), least = on_gpu() ? 1.1e-3 : 1e-2;
    if (isnan(estimate)) return NAN;
    return median_time(&r, r.count * (int)ceil(least / fmax(estimate, 1e-7) / r.count), RUNS);
}

bool report_time(const workload *w, const settings *s) {
    const size_t mark = scratch_mark();
    context.device = s->device;
    if (on_gpu() && !context.stream) context.stream = gpu_new_stream();
    if (on_gpu()) gpu_watch(w->name, PATIENCE_SECONDS);
    const double seconds = time_workload(w, s), rate = w->work(s) / seconds;
    free_pool();
    if (on_gpu()) gpu_watch(NULL, 0);
    scratch_release(mark);
    if (isnan(seconds)) {
        printf("%s", ak_last_error());
        return false;
    }
    printf("%-32s %10.1f us %7.*f %s%s/s", ak_last_kernel(), seconds * 1e6,
           rate >= 1e12 && rate < 1e13 ? 2 : 1, rate / (rate < 1e12 ? 1e9 : 1e12),
           rate < 1e12 ? "G" : "T", w->unit);
    return true;
}
