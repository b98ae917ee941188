/* Each device has a table of words, and each caller holds one index into the tables. Nothing says
 * when a caller's last kernel has run, so a record carries its holder's tag: once the index has
 * passed on, a late record is still not taken for the new holder's. */
#include "cuda/runtime/faults.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>

#include "cuda/runtime/driver.h"

enum { WORDS = 4096, TABLE_BYTES = WORDS * sizeof(uint64_t), CALLERS_PER_THREAD = 64 };

/* ---- The tables ---- */

/* The driver forgets a mapping with the context that made it, as at a device reset. The memory is
 * ours, so its records outlast that. */
typedef struct {
    _Atomic uint64_t *_Atomic words;
    _Atomic CUdeviceptr on_device;
    _Atomic unsigned long long mapper; /* the id of that context */
} table;

static table tables[MAX_DEVICES];

/* A forked child does not inherit the words, but may still look for faults. */
static void forget_tables(void) {
    for (table *t = tables; t < tables + MAX_DEVICES; t++) {
        t->words = NULL;
        t->on_device = 0;
    }
}

static ak_status allocate_words(table *t) {
    void *words =
        mmap(NULL, TABLE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (words == MAP_FAILED) return FAIL(AK_DEVICE_ERROR, "there is no memory for fault records");
    /* Copy-on-write after a fork would leave the GPU writing to the child's pages. */
    madvise(words, TABLE_BYTES, MADV_DONTFORK);
    pthread_atfork(NULL, NULL, forget_tables);
    t->words = words;
    return AK_OK;
}

static ak_status map_table(void *data) {
    table *t = data;
    CUdeviceptr address;
    if (!t->words) TRY(allocate_words(t));
    void *words = (void *)t->words;
    if (t->on_device && ak_driver.cuMemHostGetDevicePointer(&address, words, 0) == CUDA_SUCCESS) {
        t->on_device = address; /* another context on this device keeps it mapped */
        return AK_OK;
    }
    unsigned long long id;
    TRY(DRIVER(cuCtxGetId, NULL, &id));
    TRY(DRIVER(cuMemHostRegister, words, TABLE_BYTES,
               CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP));
    TRY(DRIVER(cuMemHostGetDevicePointer, &address, words, 0));
    t->on_device = address;
    t->mapper = id;
    return AK_OK;
}

/* A reset keeps the primary context's handle, but gives it a new id. */
static ak_status keep_mapped(table *t) {
    unsigned long long id;
    TRY(DRIVER(cuCtxGetId, NULL, &id));
    return id == t->mapper && t->on_device ? AK_OK : ak_set_up(map_table, t);
}

/* ---- The callers ---- */

typedef struct {
    void *stream;
    int device_index;
    uint16_t index, tag;
} caller;

/* Stands for every graph, and for any caller that finds all the other words held. */
static const caller nobody = {.index = 0, .tag = 0};

static _Atomic uint16_t holders[WORDS]; /* each word's tag, or 0 while it is free */
static _Atomic uint64_t offers;         /* of a word so far; they go round the table */

static _Thread_local struct {
    caller callers[CALLERS_PER_THREAD]; /* the newest replaces the oldest */
    int64_t claims;
} own;

static int own_count(void) { return (int)min_i64(own.claims, CALLERS_PER_THREAD); }

void ak_disown_faults(void) {
    for (int i = 0; i < own_count(); i++) holders[own.callers[i].index] = 0;
    own.claims = 0;
}

static pthread_key_t thread_end;
static bool sees_thread_end;

static void end_thread(void *unused) {
    (void)unused;
    ak_disown_faults();
}

__attribute__((constructor)) static void load(void) {
    sees_thread_end = pthread_key_create(&thread_end, end_thread) == 0;
}

/* A thread may outlive the library. */
__attribute__((destructor)) static void unload(void) {
    if (sees_thread_end) pthread_key_delete(thread_end);
}

static const caller *find_caller(const ak_context *context) {
    for (const caller *c = own.callers, *end = c + own_count(); c < end; c++)
        if (c->stream == context->stream && c->device_index == context->device_index) return c;
    return NULL;
}

static const caller *add_caller(const ak_context *context) {
    if (!sees_thread_end || pthread_setspecific(thread_end, &own) != 0) return &nobody;
    for (int tries = 0; tries < WORDS; tries++) {
        const uint64_t offer = offers++;
        const uint16_t index = offer % WORDS, tag = (uint16_t)(offer / WORDS % UINT16_MAX + 1);
        uint16_t vacant = 0;
        if (index == nobody.index || !atomic_compare_exchange_strong(&holders[index], &vacant, tag))
            continue;
        caller *c = &own.callers[own.claims % CALLERS_PER_THREAD];
        if (own.claims++ >= CALLERS_PER_THREAD) holders[c->index] = 0;
        *c = (caller){context->stream, context->device_index, index, tag};
        return c;
    }
    return &nobody;
}

static ak_status ask_if_captured(const ak_context *context, void *captured) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE; /* as the default stream's is */
    if (context->stream) TRY(DRIVER(cuStreamIsCapturing, context->stream, &status));
    *(bool *)captured = status != CU_STREAM_CAPTURE_STATUS_NONE;
    return AK_OK;
}

ak_status ak_open_fault_record(const ak_context *context, operation source, fault_record *record) {
    table *t = &tables[context->device_index];
    bool captured;
    TRY(keep_mapped(t));
    TRY(ask_if_captured(context, &captured));
    const caller *c = captured ? &nobody : find_caller(context);
    if (!c) c = add_caller(context);
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    *record = (fault_record){(uint64_t *)t->on_device + c->index, fault_origin(c->tag, source)};
    return AK_OK;
}

/* ---- Reports ---- */

static ak_status report(uint64_t found, const char *remark) {
    static const char *const names[] = {
        [OP_ATTENTION] = "attention",
        [OP_ATTENTION_BACKWARD] = "attention backward",
        [OP_DECODE] = "decode",
        [OP_WINDOW] = "window attention",
        [OP_WINDOW_BACKWARD] = "window attention backward",
        [OP_JAGGED] = "jagged",
        [OP_PREPARE_MASK] = "prepare_mask",
    };
    return FAIL(AK_INVALID, "an earlier %s call on a GPU failed at sample %d: %s%s",
                names[recorded_operation(found)], recorded_sample(found),
                ak_fault_rule(recorded_fault(found)), remark);
}

/* A newer record stays. */
static void clear(_Atomic uint64_t *word, uint64_t found) {
    atomic_compare_exchange_strong(word, &found, 0);
}

uint64_t ak_peek_fault(const ak_context *context) {
    const caller *c = find_caller(context);
    const _Atomic uint64_t *words = c ? tables[c->device_index].words : NULL;
    const uint64_t found = words ? words[c->index] : 0;
    return found && recorded_tag(found) == c->tag ? found : 0;
}

ak_status ak_collect_fault(const ak_context *context, uint64_t found) {
    bool captured;
    TRY(ak_on_gpu(context, ask_if_captured, &captured));
    if (captured) return AK_OK;
    const caller *c = find_caller(context);
    if (c) clear(&tables[c->device_index].words[c->index], found);
    return report(found, "; the present call has done its own work");
}

static bool is_another_threads(int index, uint64_t found) {
    if (index == nobody.index || holders[index] != recorded_tag(found)) return false;
    for (int i = 0; i < own_count(); i++)
        if (own.callers[i].index == index) return false;
    return true;
}

ak_status ak_check_faults(void) {
    const int used = (int)min_i64((int64_t)offers + 1, WORDS);
    uint64_t first = 0;
    int count = 0;
    for (const table *t = tables; t < tables + MAX_DEVICES; t++) {
        _Atomic uint64_t *words = t->words;
        for (int i = 0; words && i < used; i++) {
            const uint64_t found = words[i];
            if (!found || is_another_threads(i, found)) continue;
            clear(&words[i], found);
            if (count++ == 0) first = found;
        }
    }
    char others[48] = "";
    if (count > 1) (void)snprintf(others, sizeof others, "; %d more failed too", count - 1);
    return count ? report(first, others) : AK_OK;
}
