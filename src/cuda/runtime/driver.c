#include "cuda/runtime/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#define OLDEST_ARCH 80

/* Kernels run on any driver of their compiler's major version, but their compression needs 12.4. */
#define OLDEST_CUDA (CUDA_VERSION < 13000 ? 12040 : CUDA_VERSION / 1000 * 1000)

typedef struct {
    gpu properties;
    CUdevice handle;
    _Atomic CUcontext primary; /* retained when a thread first comes without a context */
} device;

struct cuda_driver ak_driver;
static device devices[MAX_DEVICES];
static int device_count;
static char absence[256] = "there is no CUDA device"; /* why device_count is 0 */

ak_status ak_driver_status(CUresult result, const char *function) {
    if (result == CUDA_SUCCESS) return AK_OK;
    const char *text = NULL;
    ak_driver.cuGetErrorString(result, &text);
    return FAIL(AK_DEVICE_ERROR, "%s failed with CUDA error %d: %s", function, (int)result,
                text ? text : "unknown");
}

static ak_status open_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) return FAIL(AK_UNSUPPORTED, "there is no CUDA driver: %s", dlerror());
    PFN_cuDriverGetVersion_v2020 get_version;
    PFN_cuGetProcAddress_v12000 get_function;
    *(void **)&get_version = dlsym(library, "cuDriverGetVersion");
    *(void **)&get_function = dlsym(library, "cuGetProcAddress_v2");
    int supported = 0;
    if (get_version) get_version(&supported);
    if (!get_function || supported < OLDEST_CUDA)
        return FAIL(AK_UNSUPPORTED,
                    "the NVIDIA driver supports CUDA %d.%d, but this build of attnkit needs %d.%d",
                    supported / 1000, supported % 1000 / 10, OLDEST_CUDA / 1000,
                    OLDEST_CUDA % 1000 / 10);
#define RESOLVE(name, version)                                                                     \
    if (get_function(#name, (void **)&ak_driver.name, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM,  \
                     NULL) != CUDA_SUCCESS ||                                                      \
        !ak_driver.name)                                                                           \
        return FAIL(AK_UNSUPPORTED, "the CUDA driver lacks " #name);
    DRIVER_FUNCTIONS(RESOLVE)
    return DRIVER(cuInit, 0);
}

static ak_status describe_device(int index, device *d) {
    int major, minor;
    const struct {
        int *value;
        CUdevice_attribute attribute;
    } queries[] = {
        {&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR},
        {&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR},
        {&d->properties.sms, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT},
        {&d->properties.smem_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN},
        {&d->properties.l2_bytes, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE},
    };
    TRY(DRIVER(cuDeviceGet, &d->handle, index));
    for (int i = 0; i < COUNT_OF(queries); i++)
        TRY(DRIVER(cuDeviceGetAttribute, queries[i].value, queries[i].attribute, d->handle));
    d->properties.arch = 10 * major + minor;
    return AK_OK;
}

static ak_status find_devices(void) {
    int count;
    TRY(open_driver());
    TRY(DRIVER(cuDeviceGetCount, &count));
    count = min_int(count, MAX_DEVICES);
    for (int i = 0; i < count; i++) TRY(describe_device(i, &devices[i]));
    device_count = count;
    return AK_OK;
}

static void start(void) {
    if (find_devices() != AK_OK) (void)snprintf(absence, sizeof absence, "%s", ak_last_error());
}

int ak_cuda_device_count(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    return device_count;
}

ak_status ak_find_gpu(const ak_context *context, const gpu **found) {
    const int index = context->device_index, count = ak_cuda_device_count();
    if (count == 0) return FAIL(AK_UNSUPPORTED, "%s", absence);
    if (index < 0 || index >= count)
        return FAIL(AK_INVALID, "device_index is %d, but there are %d CUDA devices", index, count);
    *found = &devices[index].properties;
    if ((*found)->arch < OLDEST_ARCH)
        return FAIL(AK_UNSUPPORTED, "GPU %d is sm_%d, but attnkit needs sm_%d or later", index,
                    (*found)->arch, OLDEST_ARCH);
    return AK_OK;
}

ak_status ak_set_up(ak_status (*work)(void *), void *data) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    TRY(DRIVER(cuThreadExchangeStreamCaptureMode, &mode));
    pthread_mutex_lock(&lock);
    const ak_status status = work(data);
    pthread_mutex_unlock(&lock);
    ak_driver.cuThreadExchangeStreamCaptureMode(&mode);
    return status;
}

static ak_status retain_primary(void *data) {
    device *d = data;
    CUcontext primary;
    TRY(DRIVER(cuDevicePrimaryCtxRetain, &primary, d->handle));
    d->primary = primary;
    return AK_OK;
}

ak_status ak_on_gpu(const ak_context *context, ak_status (*work)(const ak_context *, void *),
                    void *data) {
    device *d = &devices[context->device_index];
    CUdevice current;
    if (ak_driver.cuCtxGetDevice(&current) == CUDA_SUCCESS && current == d->handle)
        return work(context, data);
    /* A reset leaves the primary context inactive until it is retained again. */
    unsigned flags;
    int active;
    TRY(DRIVER(cuDevicePrimaryCtxGetState, d->handle, &flags, &active));
    if (!active || !d->primary) TRY(ak_set_up(retain_primary, d));
    TRY(DRIVER(cuCtxPushCurrent, d->primary));
    const ak_status status = work(context, data);
    CUcontext popped;
    ak_driver.cuCtxPopCurrent(&popped);
    return status;
}

typedef struct {
    const launch *launch;
    int device_index;
} kernel_request;

static ak_status load_kernel(void *data) {
    const kernel_request *request = data;
    const kernel *k = request->launch->kernel;
    const device *d = &devices[request->device_index];
    if (!k->state->handle) {
        CUlibrary library;
        CUkernel handle;
        TRY(DRIVER(cuLibraryLoadData, &library, k->image, NULL, NULL, 0, NULL, NULL, 0));
        TRY(DRIVER(cuLibraryGetKernel, &handle, library, k->name));
        k->state->handle = handle;
    }
    /* Kernels have dynamic shared memory or static, never both. */
    if (request->launch->smem_bytes)
        TRY(DRIVER(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                   d->properties.smem_bytes, k->state->handle, d->handle));
    k->state->ready_devices |= (uint64_t)1 << request->device_index;
    return AK_OK;
}

static ak_status prepare_kernel(const ak_context *context, const launch *l) {
    if (l->kernel->state->ready_devices >> context->device_index & 1) return AK_OK;
    return ak_set_up(load_kernel, &(kernel_request){l, context->device_index});
}

ak_status ak_too_many_ctas(void) {
    return FAIL(AK_UNSUPPORTED, "the call needs more than 2^31 blocks of GPU threads");
}

static CUlaunchConfig config_of(const ak_context *context, const launch *l) {
    return (CUlaunchConfig){.gridDimX = (unsigned)l->ctas,
                            .gridDimY = (unsigned)max_int(l->num_splits, 1),
                            .gridDimZ = (unsigned)max_int(l->slices, 1),
                            .blockDimX = (unsigned)l->threads,
                            .blockDimY = 1,
                            .blockDimZ = 1,
                            .sharedMemBytes = (unsigned)l->smem_bytes,
                            .hStream = context->stream};
}

ak_status ak_launch(const ak_context *context, const launch *l, const void *params) {
    if (l->ctas == 0) return AK_OK;
    TRY(prepare_kernel(context, l));
    CUlaunchAttribute attributes[2];
    CUlaunchConfig config = config_of(context, l);
    config.attrs = attributes;
    if (l->pdl && devices[context->device_index].properties.arch >= 90)
        attributes[config.numAttrs++] =
            (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                .value.programmaticStreamSerializationAllowed = 1};
    const unsigned depth = config.gridDimZ;
    if (l->cluster > 1)
        attributes[config.numAttrs++] =
            (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                .value.clusterDim = {(unsigned)l->cluster / depth, 1, depth}};
    return DRIVER(cuLaunchKernelEx, &config, l->kernel->state->handle, (void *[]){(void *)params},
                  NULL);
}

/* Only a green context can have too few co-scheduled SMs, so other streams skip the slow query. */
ak_status ak_check_cluster(const ak_context *context, const launch *l, bool *fits) {
    CUgreenCtx green = NULL;
    int largest = l->cluster;
    TRY(DRIVER(cuStreamGetGreenCtx, context->stream, &green));
    if (green) {
        const CUlaunchConfig config = config_of(context, l);
        TRY(prepare_kernel(context, l));
        TRY(DRIVER(cuOccupancyMaxPotentialClusterSize, &largest, l->kernel->state->handle,
                   &config));
    }
    *fits = l->cluster <= largest;
    return AK_OK;
}
