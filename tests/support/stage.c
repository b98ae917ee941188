#include "support/stage.h"

#include <sanitizer/asan_interface.h>
#include <stdlib.h>

#include "support/gpu.h"
#include "support/scratch.h"

#define CAPACITY ((size_t)128 << 20)
enum { POISON = 0xff, GUARD_BYTES = 4096, MOST_TENSORS = 256, ALIGNMENT = 256 };

typedef struct {
    char *data;
    size_t bytes;
} buffer;

/* Kept from test to test, since allocating on a GPU is slow. */
static _Thread_local struct {
    buffer blocks[2], workspaces[2]; /* for each device */
    buffer sent, received;
    buffer spans[MOST_TENSORS];    /* from each tensor's lowest element to its highest */
    buffer homes[2][MOST_TENSORS]; /* of tensors that are apart; each ends with its span */
    void *stream;
} kept;

const char *layout_name(layout order) {
    static const char *const names[LAYOUTS] = {"dense",      "heads_first", "padded",
                                               "transposed", "backwards",   "mirrored",
                                               "shifted",    "odd_rows",    "stepped"};
    return names[order];
}

static char *exactly(buffer *b, size_t bytes, ak_device device) {
    if (bytes == b->bytes) return b->data;
    b->bytes = bytes;
    if (device == AK_CUDA) {
        gpu_free(b->data);
        return b->data = gpu_allocate(bytes);
    }
    free(b->data);
    if (posix_memalign((void **)&b->data, GUARD_BYTES, bytes) != 0) abort();
    return b->data;
}

static char *at_least(buffer *b, size_t bytes, ak_device device) {
    return bytes <= b->bytes ? b->data : exactly(b, bytes > CAPACITY ? bytes : CAPACITY, device);
}

static void extend(stage *s, size_t bytes) {
    bytes = (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    if (s->bytes + bytes > CAPACITY) abort();
    memset(s->sent + s->bytes, POISON, bytes);
    s->bytes += bytes;
}

stage new_stage(const backend *on) {
    stage s = {.on = on, .context.device = on->device, .apart = tensors_apart()};
    if (on->device == AK_CUDA) {
        gpu_attach();
        if (!kept.stream) kept.stream = gpu_new_stream();
        s.context.stream = kept.stream;
    }
    s.memory = at_least(&kept.blocks[on->device], CAPACITY, on->device);
    s.sent = at_least(&kept.sent, CAPACITY, AK_CPU);
    s.received = at_least(&kept.received, CAPACITY, AK_CPU);
    extend(&s, GUARD_BYTES);
    return s;
}

void stage_reset_gpu(void) {
    gpu_reset();
    kept.blocks[AK_CUDA] = kept.workspaces[AK_CUDA] = (buffer){0};
    memset(kept.homes[AK_CUDA], 0, sizeof kept.homes[AK_CUDA]);
    kept.stream = NULL;
}

/* AXES for a '1'. */
static int axis_named(char letter) { return (int)strcspn("shrc", (char[]){letter, 0}); }

/* The tensor's axis that is `rank`th fastest in memory. */
static int fastest(const char *axes, int rank, layout order) {
    const int axis = order == TRANSPOSED ? rank : (int)strlen(axes) - 1 - rank;
    const char *pair = order == HEADS_FIRST ? strstr(axes, "rh") : NULL;
    return !pair ? axis : axes[axis] == 'r' ? axis + 1 : axes[axis] == 'h' ? axis - 1 : axis;
}

static buffer span_of(ak_tensor t) {
    buffer span = {t.data, element_bytes(t.dtype)};
    for (int axis = 0; axis < t.rank; axis++) {
        if (t.shape[axis] == 0) return (buffer){t.data, 0};
        const int64_t reach = (t.shape[axis] - 1) * t.strides[axis] * element_bytes(t.dtype);
        if (reach < 0) span.data += reach;
        span.bytes += llabs(reach);
    }
    return span;
}

/* Where the kernels have a tensor's span, or NULL if that is in the block. */
static char *span_apart(const stage *s, int tensor) {
    const buffer home = kept.homes[s->on->device][tensor], span = kept.spans[tensor];
    return s->apart && span.bytes ? home.data + home.bytes - span.bytes : NULL;
}

/* The last tensor keeps its alignment. */
static void set_apart(const stage *s, ak_tensor *t) {
    const int last = s->tensors - 1;
    const buffer span = kept.spans[last];
    if (!span.bytes) return;
    exactly(&kept.homes[s->on->device][last], (uintptr_t)span.data % ALIGNMENT + span.bytes,
            s->on->device);
    t->data = span_apart(s, last) + ((char *)t->data - span.data);
}

ptrdiff_t stage_offset(const stage *s, const void *address) {
    for (int i = 0; i < s->tensors; i++) {
        const uintptr_t start = (uintptr_t)span_apart(s, i), within = (uintptr_t)address - start;
        if (start && within < kept.spans[i].bytes) return kept.spans[i].data + within - s->memory;
    }
    return (const char *)address - s->memory;
}

static ak_tensor place(stage *s, array a, ak_dtype dtype, const char *axes, layout order,
                       bool broadcasts) {
    if (!a.data) return (ak_tensor){0};
    ak_tensor t = {.dtype = dtype, .rank = (int)strlen(axes)};
    int64_t span = order == STEPPED ? 2 : 1, first = order == SHIFTED ? 1 + s->tensors % 3 : 0;
    for (int rank = 0; rank < t.rank; rank++) {
        const int axis = fastest(axes, rank, order), source = axis_named(axes[axis]);
        const int64_t size = t.shape[axis] = source < AXES ? a.shape[source] : 1;
        if (broadcasts && size > 1 && a.steps[source] == 0) continue;
        const bool negative = order == MIRRORED || (order == BACKWARDS && rank > 0);
        t.strides[axis] = negative ? -span : span;
        if (negative && size > 0) first += span * (size - 1);
        span *= size;
        if (rank == 0 && order == PADDED) span = span / 16 * 16 + 16;
        if (rank == 0 && order == ODD_ROWS) span++;
    }
    t.data = s->memory + s->bytes + first * element_bytes(dtype);
    extend(s, (size_t)(span + 3) * element_bytes(dtype) + GUARD_BYTES);
    if (s->tensors == MOST_TENSORS) abort();
    kept.spans[s->tensors++] = span_of(t);
    if (s->apart) set_apart(s, &t);
    return t;
}

/* Where a tensor's elements are in the block, in bytes along an array's axes. */
typedef struct {
    int shape[AXES + 1];
    ptrdiff_t start, steps[AXES + 1];
} footprint;

static footprint footprint_of(const stage *s, ak_tensor t, const char *axes) {
    footprint f = {{1, 1, 1, 1}, stage_offset(s, t.data), {0}};
    for (int axis = 0; axis < t.rank; axis++) {
        f.shape[axis_named(axes[axis])] = (int)t.shape[axis];
        f.steps[axis_named(axes[axis])] = t.strides[axis] * element_bytes(t.dtype);
    }
    return f;
}

static ptrdiff_t offset_of(const footprint *f, int sample, int head, int row, int column) {
    return f->start + sample * f->steps[SAMPLES] + head * f->steps[HEADS] + row * f->steps[ROWS] +
           column * f->steps[COLUMNS];
}

void stage_write(stage *s, ak_tensor t, const char *axes, array values) {
    if (!t.data) return;
    const footprint f = footprint_of(s, t, axes);
    FOR_EACH(f, b, h, r, c) {
        encode(s->sent + offset_of(&f, b, h, r, c), t.dtype, *at(&values, b, h, r, c));
    }
}

void stage_clear(stage *s, ak_tensor output) {
    stage_write(s, output, &"shrc"[AXES - output.rank], zeros(1, 1, 1, 1));
}

ak_tensor stage_input(stage *s, array values, ak_dtype dtype, const char *axes, layout order) {
    const ak_tensor t = place(s, values, dtype, axes, order, true);
    stage_write(s, t, axes, values);
    return t;
}

ak_tensor stage_output(stage *s, array like, ak_dtype dtype, const char *axes, layout order) {
    return place(s, like, dtype, axes, order, false);
}

array stage_read(stage *s, ak_tensor t, const char *axes) {
    if (!t.data) return (array){0};
    const footprint f = footprint_of(s, t, axes);
    const array values = zeros(f.shape[SAMPLES], f.shape[HEADS], f.shape[ROWS], f.shape[COLUMNS]);
    const int bytes = element_bytes(t.dtype);
    FOR_EACH(f, b, h, r, c) {
        const ptrdiff_t offset = offset_of(&f, b, h, r, c);
        *at(&values, b, h, r, c) = decode(s->received + offset, t.dtype);
        for (ptrdiff_t i = offset; i < offset + bytes; i++) s->received[i] = s->sent[i];
    }
    return values;
}

void expect_intact(const stage *s) {
    if (memcmp(s->sent, s->received, s->bytes) == 0) return;
    size_t first = 0, count = 0;
    for (size_t i = 0; i < s->bytes; i++)
        if (s->sent[i] != s->received[i] && count++ == 0) first = i;
    fail("%zu bytes written outside the outputs, from byte %zu of %zu", count, first, s->bytes);
}

static void download(const stage *s, char *to, const char *from, size_t bytes) {
    if (s->on->device == AK_CUDA)
        gpu_download(to, from, bytes, s->context.stream);
    else
        memcpy(to, from, bytes);
}

static void upload(const stage *s, char *to, const char *from, size_t bytes) {
    if (s->on->device == AK_CUDA)
        gpu_upload(to, from, bytes, s->context.stream);
    else
        memcpy(to, from, bytes);
}

void stage_send(const stage *s) {
    upload(s, s->memory, s->sent, s->bytes);
    for (int i = 0; i < s->tensors; i++) {
        char *span = span_apart(s, i);
        if (span) upload(s, span, s->sent + stage_offset(s, span), kept.spans[i].bytes);
    }
}

ak_status stage_workspace(stage *s, operation op, const void *args) {
    const ak_device device = s->on->device;
    size_t bytes = 0;
    const ak_status status = op.measure ? op.measure(args, &s->context, &bytes) : AK_OK;
    const size_t guarded = GUARD_BYTES + 1 + bytes + GUARD_BYTES;
    char *memory = at_least(&kept.workspaces[device], guarded, device);
    if (device == AK_CUDA)
        gpu_fill(memory, POISON, guarded, s->context.stream);
    else
        memset(memory, POISON, guarded);
    s->context.workspace = bytes ? memory + GUARD_BYTES + 1 : NULL;
    s->context.workspace_bytes = bytes;
    return status;
}

static bool holds_poison(const stage *s, const char *guard) {
    char bytes[GUARD_BYTES];
    download(s, bytes, guard, sizeof bytes);
    return (unsigned char)bytes[0] == POISON && memcmp(bytes, bytes + 1, sizeof bytes - 1) == 0;
}

void stage_receive(stage *s) {
    const char *workspace = s->context.workspace;
    download(s, s->received, s->memory, s->bytes);
    for (int i = 0; i < s->tensors; i++) {
        const char *span = span_apart(s, i);
        if (span) download(s, s->received + stage_offset(s, span), span, kept.spans[i].bytes);
    }
    if (!workspace) return;
    if (!holds_poison(s, workspace - GUARD_BYTES)) fail("wrote before the workspace");
    if (!holds_poison(s, workspace + s->context.workspace_bytes)) fail("wrote past the workspace");
}

/* Lets AddressSanitizer see even an unused read between tensors, or beside the workspace. */
static void fence(const stage *s, bool up) {
    if (s->on->device != AK_CPU) return;
    const buffer all[] = {
        {s->memory, s->bytes},
        {kept.workspaces[AK_CPU].data, s->context.workspace_bytes + 2UL * GUARD_BYTES}};
    for (int i = 0; i < LENGTH(all); i++) {
        ASAN_UNPOISON_MEMORY_REGION(all[i].data, all[i].bytes);
        if (up) ASAN_POISON_MEMORY_REGION(all[i].data, all[i].bytes);
    }
    for (int i = 0; i < s->tensors; i++)
        ASAN_UNPOISON_MEMORY_REGION(kept.spans[i].data, kept.spans[i].bytes);
    ASAN_UNPOISON_MEMORY_REGION(s->context.workspace, s->context.workspace_bytes);
}

ak_status stage_try(stage *s, operation op, const void *args) {
    stage_send(s);
    begin_calls(s->on);
    const ak_status measured = stage_workspace(s, op, args);
    fence(s, true);
    ak_status status = AK_OK;
    for (int i = 0; i < call_repeats() && status == AK_OK; i++) status = op.run(args, &s->context);
    fence(s, false);
    const bool ran = status == AK_OK;
    if (ran && s->on->device == AK_CUDA) {
        gpu_wait(s->context.stream);
        status = ak_check_faults();
    }
    s->faulted = ran && status != AK_OK;
    end_calls(ran);
    /* Measuring checks no overlap, so it may find a later reason to refuse. */
    const bool refused_earlier = !ran && status == AK_INVALID && measured == AK_UNSUPPORTED;
    if (measured != AK_OK && measured != status && !refused_earlier)
        fail("measuring the workspace failed");
    stage_receive(s);
    return status;
}

bool stage_run(stage *s, operation op, const void *args) {
    const ak_status status = stage_try(s, op, args);
    if (status != AK_OK) fail("status %d: %s", (int)status, ak_last_error());
    return status == AK_OK;
}

void expect_refusal(stage *s, operation op, const void *args, ak_status status, const char *words) {
    const ak_status got = stage_try(s, op, args);
    if (got != status || !strstr(ak_last_error(), words))
        fail("wanted status %d and \"%s\", but got %d and \"%s\"", (int)status, words, (int)got,
             got == AK_OK ? "" : ak_last_error());
    expect_intact(s);
}

bool expect_bad_value(stage *s, operation op, const void *args, const char *words) {
    if (s->on->device == AK_CPU) {
        expect_refusal(s, op, args, AK_INVALID, words);
        return false;
    }
    const ak_status status = stage_try(s, op, args);
    if (status == AK_INVALID && strstr(ak_last_error(), words)) return true;
    fail("the fault was not reported: %s", status == AK_OK ? "no error" : ak_last_error());
    return status == AK_OK;
}
