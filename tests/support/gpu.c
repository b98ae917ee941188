#include "support/gpu.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* From cuda.h. Handles and device addresses are pointers here, and every result is an int. */
enum {
    L2_CACHE_SIZE = 38,
    CAPABILITY_MAJOR = 75,
    STREAM_NON_BLOCKING = 1,
    RESOURCE_SM = 1,
    IGNORE_SM_COSCHEDULING = 1,
    GREEN_DEFAULT_STREAM = 1,
    CAPTURE_MODE_GLOBAL = 0
};

typedef struct {
    void *opaque[18];
} device_resource;

#define DRIVER_FUNCTIONS(X)                                                                        \
    X(cuInit, unsigned)                                                                            \
    X(cuGetErrorName, int, const char **)                                                          \
    X(cuDeviceGet, int *, int)                                                                     \
    X(cuDeviceGetName, char *, int, int)                                                           \
    X(cuDeviceGetAttribute, int *, int, int)                                                       \
    X(cuDevicePrimaryCtxRetain, void **, int)                                                      \
    X(cuDevicePrimaryCtxReset_v2, int)                                                             \
    X(cuCtxSetCurrent, void *)                                                                     \
    X(cuCtxGetCurrent, void **)                                                                    \
    X(cuDeviceGetDevResource, int, device_resource *, int)                                         \
    X(cuDevSmResourceSplitByCount, device_resource *, unsigned *, const device_resource *,         \
      device_resource *, unsigned, unsigned)                                                       \
    X(cuDevResourceGenerateDesc, void **, device_resource *, unsigned)                             \
    X(cuGreenCtxCreate, void **, void *, int, unsigned)                                            \
    X(cuGreenCtxDestroy, void *)                                                                   \
    X(cuCtxFromGreenCtx, void **, void *)                                                          \
    X(cuMemGetInfo_v2, size_t *, size_t *)                                                         \
    X(cuMemAlloc_v2, char **, size_t)                                                              \
    X(cuMemFree_v2, char *)                                                                        \
    X(cuMemsetD8Async, char *, unsigned char, size_t, void *)                                      \
    X(cuMemcpyDtoDAsync_v2, char *, const char *, size_t, void *)                                  \
    X(cuMemcpyHtoDAsync_v2, char *, const char *, size_t, void *)                                  \
    X(cuMemcpyDtoHAsync_v2, char *, const char *, size_t, void *)                                  \
    X(cuStreamCreate, void **, unsigned)                                                           \
    X(cuStreamDestroy_v2, void *)                                                                  \
    X(cuStreamSynchronize, void *)                                                                 \
    X(cuStreamBeginCapture_v2, void *, int)                                                        \
    X(cuStreamEndCapture, void *, void **)                                                         \
    X(cuGraphInstantiateWithFlags, void **, void *, unsigned long long)                            \
    X(cuGraphLaunch, void *, void *)                                                               \
    X(cuGraphDestroy, void *)                                                                      \
    X(cuGraphExecDestroy, void *)                                                                  \
    X(cuEventCreate, void **, unsigned)                                                            \
    X(cuEventRecord, void *, void *)                                                               \
    X(cuEventElapsedTime, float *, void *, void *)                                                 \
    X(cuEventDestroy_v2, void *)

#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
static struct { DRIVER_FUNCTIONS(DECLARE) } driver;
static int device;
static void *context;
static _Atomic(const char *) watched;

/* Safe in a signal handler. It skips exit handlers, in which the driver would wait for the GPU. */
static void stop(const char *where, const char *what) {
    const char *work = watched;
    const char *words[] = {"STOP ", work ? work : "between calls", ": ", where, " ", what, "\n"};
    for (size_t i = 0; i < sizeof words / sizeof *words; i++)
        if (write(STDOUT_FILENO, words[i], strlen(words[i])) < 0) break;
    _exit(2);
}

static void check(const char *function, int result) {
    const char *name = NULL;
    if (result == 0) return;
    driver.cuGetErrorName(result, &name);
    stop(function, name ? name : "failed");
}

#define CALL(name, ...) check(#name, driver.name(__VA_ARGS__))

static void on_alarm(int signal) {
    (void)signal;
    stop("the GPU", "hangs");
}

static void find(void *library, const char *name, void *function) {
    void *symbol = dlsym(library, name);
    if (!symbol) stop(name, "is not in the driver");
    memcpy(function, &symbol, sizeof symbol);
}

bool gpu_open(void) {
    if (context) return true;
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) return false;
#define FIND(name, ...) find(library, #name, &driver.name);
    DRIVER_FUNCTIONS(FIND)
    if (driver.cuInit(0) != 0 || driver.cuDeviceGet(&device, 0) != 0) return false;
    CALL(cuDevicePrimaryCtxRetain, &context, device);
    gpu_attach();
    (void)signal(SIGALRM, on_alarm);
    return true;
}

void gpu_reset(void) {
    CALL(cuDevicePrimaryCtxReset_v2, device);
    CALL(cuDevicePrimaryCtxRetain, &context, device);
    gpu_attach();
}

void gpu_attach(void) { CALL(cuCtxSetCurrent, context); }

bool gpu_is_attached(void) {
    void *current;
    CALL(cuCtxGetCurrent, &current);
    return current != NULL;
}

static struct { void *handle, *context, *stream; } green;

static void create_green_context(unsigned sms) {
    device_resource all = {0}, part = {0};
    unsigned parts = 1;
    void *description;
    CALL(cuDeviceGetDevResource, device, &all, RESOURCE_SM);
    CALL(cuDevSmResourceSplitByCount, &part, &parts, &all, NULL, IGNORE_SM_COSCHEDULING, sms);
    CALL(cuDevResourceGenerateDesc, &description, &part, 1);
    CALL(cuGreenCtxCreate, &green.handle, description, device, GREEN_DEFAULT_STREAM);
    CALL(cuCtxFromGreenCtx, &green.context, green.handle);
}

void *gpu_enter_green_context(void) {
    if (!green.handle) create_green_context(8);
    CALL(cuCtxSetCurrent, green.context);
    if (!green.stream) green.stream = gpu_new_stream();
    return green.stream;
}

void gpu_free_green_context(void) {
    gpu_attach();
    CALL(cuStreamDestroy_v2, green.stream);
    CALL(cuGreenCtxDestroy, green.handle);
    memset(&green, 0, sizeof green);
}

void gpu_watch(const char *work, unsigned seconds) {
    watched = work;
    alarm(seconds);
}

const char *gpu_name(void) {
    static char name[128];
    CALL(cuDeviceGetName, name, sizeof name, device);
    return name;
}

static int attribute(int which) {
    int value;
    CALL(cuDeviceGetAttribute, &value, which, device);
    return value;
}

int gpu_major_version(void) { return attribute(CAPABILITY_MAJOR); }
size_t gpu_l2_bytes(void) { return (size_t)attribute(L2_CACHE_SIZE); }

size_t gpu_free_bytes(void) {
    size_t available, total;
    CALL(cuMemGetInfo_v2, &available, &total);
    return available;
}

char *gpu_allocate(size_t bytes) {
    char *memory;
    CALL(cuMemAlloc_v2, &memory, bytes);
    return memory;
}

void gpu_free(char *memory) {
    if (memory) CALL(cuMemFree_v2, memory);
}

void *gpu_new_stream(void) {
    void *stream;
    CALL(cuStreamCreate, &stream, STREAM_NON_BLOCKING);
    return stream;
}

void gpu_wait(void *stream) { CALL(cuStreamSynchronize, stream); }

void gpu_fill(char *memory, unsigned char byte, size_t bytes, void *stream) {
    CALL(cuMemsetD8Async, memory, byte, bytes, stream);
}

void gpu_copy(char *to, const char *from, size_t bytes, void *stream) {
    CALL(cuMemcpyDtoDAsync_v2, to, from, bytes, stream);
}

void gpu_upload(char *to, const char *from, size_t bytes, void *stream) {
    CALL(cuMemcpyHtoDAsync_v2, to, from, bytes, stream);
}

void gpu_download(char *to, const char *from, size_t bytes, void *stream) {
    CALL(cuMemcpyDtoHAsync_v2, to, from, bytes, stream);
    gpu_wait(stream);
}

void gpu_begin_graph(void *stream) { CALL(cuStreamBeginCapture_v2, stream, CAPTURE_MODE_GLOBAL); }

void *gpu_end_graph(void *stream) {
    void *captured, *graph;
    CALL(cuStreamEndCapture, stream, &captured);
    CALL(cuGraphInstantiateWithFlags, &graph, captured, 0);
    CALL(cuGraphDestroy, captured);
    return graph;
}

void gpu_free_graph(void *graph) { CALL(cuGraphExecDestroy, graph); }

double gpu_replay(void *graph, void *stream) {
    void *start, *end;
    float milliseconds;
    CALL(cuEventCreate, &start, 0);
    CALL(cuEventCreate, &end, 0);
    CALL(cuEventRecord, start, stream);
    CALL(cuGraphLaunch, graph, stream);
    CALL(cuEventRecord, end, stream);
    gpu_wait(stream);
    CALL(cuEventElapsedTime, &milliseconds, start, end);
    CALL(cuEventDestroy_v2, start);
    CALL(cuEventDestroy_v2, end);
    return milliseconds * 1e-3;
}
