/* The CUDA driver, opened on first use, and the devices that it shows. */
#pragma once

#include <cudaTypedefs.h>

#include "core/status.h"
#include "cuda/runtime/kernels.h"

#define MAX_DEVICES 64

#define DRIVER_FUNCTIONS(X)                                                                        \
    X(cuCtxGetDevice, 2000)                                                                        \
    X(cuCtxGetId, 12000)                                                                           \
    X(cuCtxPopCurrent, 4000)                                                                       \
    X(cuCtxPushCurrent, 4000)                                                                      \
    X(cuDeviceGet, 2000)                                                                           \
    X(cuDeviceGetAttribute, 2000)                                                                  \
    X(cuDeviceGetCount, 2000)                                                                      \
    X(cuDevicePrimaryCtxGetState, 7000)                                                            \
    X(cuDevicePrimaryCtxRetain, 7000)                                                              \
    X(cuGetErrorString, 6000)                                                                      \
    X(cuInit, 2000)                                                                                \
    X(cuKernelSetAttribute, 12000)                                                                 \
    X(cuLaunchKernelEx, 11060)                                                                     \
    X(cuLibraryGetKernel, 12000)                                                                   \
    X(cuLibraryLoadData, 12000)                                                                    \
    X(cuMemHostGetDevicePointer, 3020)                                                             \
    X(cuMemHostRegister, 6050)                                                                     \
    X(cuOccupancyMaxPotentialClusterSize, 11070)                                                   \
    X(cuStreamGetGreenCtx, 12040)                                                                  \
    X(cuStreamIsCapturing, 10000)                                                                  \
    X(cuTensorMapEncodeTiled, 12000)                                                               \
    X(cuThreadExchangeStreamCaptureMode, 10010)

/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define DECLARE_FUNCTION(name, version) PFN_##name##_v##version name;
extern struct cuda_driver { DRIVER_FUNCTIONS(DECLARE_FUNCTION) } ak_driver;

/* Calls a driver function, and gives an ak_status. */
#define DRIVER(function, ...) ak_driver_status(ak_driver.function(__VA_ARGS__), #function)
ak_status ak_driver_status(CUresult result, const char *function);

/* All that planning may know of a device. */
typedef struct {
    int arch; /* 90 for compute capability 9.0 */
    int sms;
    int smem_bytes; /* the most that one CTA can have */
    int l2_bytes;
} gpu;

/* On one SM. The driver keeps 1 KB of shared memory for each. */
static inline int ctas_that_fit(const gpu *device, int smem_bytes) {
    return (device->smem_bytes + 1024) / (smem_bytes + 1024);
}

ak_status ak_find_gpu(const ak_context *context, const gpu **found);

/* Runs `work` with a context of the device current, then restores the thread's own. */
ak_status ak_on_gpu(const ak_context *context, ak_status (*work)(const ak_context *, void *),
                    void *data);

/* Runs set-up under a lock, in a way that a graph capture in progress allows. */
ak_status ak_set_up(ak_status (*work)(void *), void *data);

typedef struct {
    const kernel *kernel;
    int64_t ctas; /* 0 launches nothing */
    int threads, smem_bytes;
    bool pdl;       /* may start before the previous kernel ends, and so must call pdl_wait */
    int cluster;    /* CTAs in each, if more than 1; sm90 on */
    int num_splits; /* of split-KV, if more than 1: the grid's rows, each of which has `ctas` */
    int slices;     /* if more than 1: the grid's layers, across which any cluster then lies */
} launch;

#define MAX_CTAS INT32_MAX

/* The error for a plan that needs more. */
ak_status ak_too_many_ctas(void);

/* Only within ak_on_gpu. Every kernel takes one struct by value. */
ak_status ak_launch(const ak_context *context, const launch *l, const void *params);

/* Whether the stream's context can schedule the launch's clusters. Only within ak_on_gpu. */
ak_status ak_check_cluster(const ak_context *context, const launch *l, bool *fits);
