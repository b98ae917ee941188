/* A libcuda.so.1 that runs nothing, and prints each launch. MOCK_CARD names the card it shows. */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT_OF(list) (sizeof(list) / sizeof *(list))

static const struct card {
    const char *name;
    int arch, sms, smem_kib, l2_mib;
} cards[] =
    {
        {"H100", 90, 132, 227, 50},   {"H100-MIG", 90, 16, 227, 5}, {"A100", 80, 108, 163, 40},
        {"RTX4090", 89, 128, 99, 72}, {"B200", 100, 148, 227, 126}, {"RTX5090", 120, 170, 99, 96},
},
  *card;

static CUresult init(unsigned flags) {
    const char *name = getenv("MOCK_CARD");
    (void)flags;
    for (size_t i = 0; name && i < COUNT_OF(cards); i++)
        if (strcmp(name, cards[i].name) == 0) card = &cards[i];
    return card ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

static CUresult get_attribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    (void)device;
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = card->arch / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = card->arch % 10; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = card->sms; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
        *value = card->smem_kib << 10;
        break;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: *value = card->l2_mib << 20; break;
    default: return CUDA_ERROR_NOT_SUPPORTED;
    }
    return CUDA_SUCCESS;
}

static CUresult get_count(int *count) {
    *count = 1;
    return CUDA_SUCCESS;
}

static CUresult get_device(CUdevice *device) {
    *device = 0;
    return CUDA_SUCCESS;
}

static CUresult get_context_id(CUcontext context, unsigned long long *id) {
    (void)context;
    *id = 1;
    return CUDA_SUCCESS;
}

static CUresult allocate_on_host(void **memory, size_t bytes) {
    *memory = malloc(bytes);
    return *memory ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult get_device_pointer(CUdeviceptr *address, void *memory) {
    *address = (CUdeviceptr)memory;
    return CUDA_SUCCESS;
}

/* A kernel's handle is its name. */
static CUresult get_kernel(CUkernel *kernel, CUlibrary library, const char *name) {
    (void)library;
    *kernel = (CUkernel)strdup(name);
    return CUDA_SUCCESS;
}

static CUresult launch(const CUlaunchConfig *c, CUfunction kernel) {
    unsigned cluster = 1;
    int pdl = 0;
    for (const CUlaunchAttribute *a = c->attrs; a < c->attrs + c->numAttrs; a++) {
        if (a->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
            cluster = a->value.clusterDim.x * a->value.clusterDim.y * a->value.clusterDim.z;
        else if (a->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
            pdl = a->value.programmaticStreamSerializationAllowed;
        else
            return CUDA_ERROR_NOT_SUPPORTED;
    }
    printf("launch %s grid=%ux%ux%u block=%ux%ux%u cluster=%u smem=%u pdl=%d\n", (char *)kernel,
           c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ, cluster,
           c->sharedMemBytes, pdl);
    return CUDA_SUCCESS;
}

static CUresult succeed(void) { return CUDA_SUCCESS; }

/* So a plan that comes to need another function fails, and is not made from an unset result. */
static CUresult refuse(void) { return CUDA_ERROR_NOT_SUPPORTED; }

typedef void function(void);

/* Each leaves out the last arguments, if it has no use for them. */
static const struct {
    const char *name;
    function *address;
} functions[] = {
    {"cuCtxGetDevice", (function *)get_device},
    {"cuCtxGetId", (function *)get_context_id},
    {"cuDeviceGet", (function *)get_device},
    {"cuDeviceGetAttribute", (function *)get_attribute},
    {"cuDeviceGetCount", (function *)get_count},
    {"cuInit", (function *)init},
    {"cuKernelSetAttribute", (function *)succeed},
    {"cuLaunchKernelEx", (function *)launch},
    {"cuLibraryGetKernel", (function *)get_kernel},
    {"cuLibraryLoadData", (function *)succeed},
    {"cuMemHostAlloc", (function *)allocate_on_host},
    {"cuMemHostGetDevicePointer", (function *)get_device_pointer},
    {"cuMemHostRegister", (function *)succeed},
    {"cuStreamGetGreenCtx", (function *)succeed},
    {"cuTensorMapEncodeTiled", (function *)succeed},
    {"cuThreadExchangeStreamCaptureMode", (function *)succeed},
};

CUresult cuDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char *symbol, void **pfn, int cudaVersion, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *symbolStatus) {
    function *found = (function *)refuse;
    (void)cudaVersion, (void)flags, (void)symbolStatus;
    for (size_t i = 0; i < COUNT_OF(functions); i++)
        if (strcmp(symbol, functions[i].name) == 0) found = functions[i].address;
    memcpy(pfn, &found, sizeof found);
    return CUDA_SUCCESS;
}
