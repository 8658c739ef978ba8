/* libcuda, loaded at run time. Only the files beside this one include it. */
#pragma once

#include <cuda.h>
#include <pthread.h>
#include <stdatomic.h>

#include "common/backend/backend.h"

/* The names are versioned by hand: a plain one may be an older ABI, and cuda.h's own choice changes with its release.
 */
// clang-format off
#define CUDA_FUNCTIONS(X)                                                                                              \
    X(cuInit) X(cuGetErrorName)                                                                                        \
    X(cuDeviceGetCount) X(cuDeviceGet) X(cuDeviceGetName) X(cuDeviceGetUuid_v2) X(cuDeviceTotalMem_v2)                 \
    X(cuDeviceGetAttribute) X(cuDeviceGetPCIBusId)                                                                     \
    X(cuDevicePrimaryCtxRetain) X(cuDevicePrimaryCtxRelease_v2) X(cuDevicePrimaryCtxGetState)                          \
    X(cuCtxPushCurrent_v2) X(cuCtxPopCurrent_v2) X(cuCtxGetCurrent) X(cuCtxGetDevice) X(cuCtxGetId)                    \
    X(cuCtxSynchronize) X(cuThreadExchangeStreamCaptureMode)                                                           \
    X(cuMemGetInfo_v2) X(cuMemAlloc_v2) X(cuMemFree_v2) X(cuMemsetD8_v2)                                               \
    X(cuIpcGetMemHandle) X(cuIpcOpenMemHandle_v2) X(cuIpcCloseMemHandle)                                               \
    X(cuMemGetAllocationGranularity) X(cuMemCreate) X(cuMemRelease)                                                    \
    X(cuMemExportToShareableHandle) X(cuMemImportFromShareableHandle)                                                  \
    X(cuMemAddressReserve) X(cuMemAddressFree) X(cuMemMap) X(cuMemUnmap) X(cuMemSetAccess)                             \
    X(cuMemcpyHtoDAsync_v2) X(cuMemcpyDtoHAsync_v2)                                                                    \
    X(cuMemHostAlloc) X(cuMemFreeHost) X(cuMemHostRegister_v2) X(cuMemHostUnregister)                                  \
    X(cuStreamCreate) X(cuStreamDestroy_v2) X(cuStreamSynchronize) X(cuStreamGetId) X(cuStreamIsCapturing)             \
    X(cuStreamWaitEvent) X(cuStreamAddCallback)                                                                        \
    X(cuEventCreate) X(cuEventRecord) X(cuEventQuery) X(cuEventSynchronize) X(cuEventDestroy_v2)
// clang-format on

struct cuda_functions {
#define DECLARE(name) __typeof__(name) *(name);
    CUDA_FUNCTIONS(DECLARE)
#undef DECLARE
};

/* Filled in before any struct gpu exists. */
extern struct cuda_functions cuda;

struct cuda_gpu {
    struct gpu gpu;
    CUdevice device;
    pthread_mutex_t retain_lock;
    _Atomic(CUcontext) context;  /* NULL until retained */
    _Atomic uint64_t context_id; /* as last seen */
};

static inline struct cuda_gpu *cuda_gpu_of(struct gpu *gpu)
{
    return container_of(gpu, struct cuda_gpu, gpu);
}

/* 0 for CUDA_SUCCESS. Else GPUPOOL_E_NO_MEMORY or GPUPOOL_E_DRIVER, with the driver's name for the error. */
int cuda_status(CUresult result, const char *function, struct error *err);
#define CUDA_CALL(err, function, ...) cuda_status(cuda.function(__VA_ARGS__), #function, err)

/* The time for which the GPU's primary context is this thread's current one. */
struct scope {
    uint64_t context_id;
    bool pushed, relaxed;
    CUstreamCaptureMode mode;
};

/* Makes the context if there is none, or if it has been reset. */
int scope_enter(struct gpu *gpu, struct scope *scope, struct error *err);

/* Makes no context: scope->context_id is 0 if there is none. */
int scope_enter_if_active(struct gpu *gpu, struct scope *scope, struct error *err);

/* For the allocator's fast path: it trusts the context last seen, and leaves the capture mode alone. */
int scope_enter_quickly(struct gpu *gpu, struct scope *scope, struct error *err);

/* Enters only if the context with this id still exists. What belonged to another is gone already. */
bool scope_enter_existing(struct gpu *gpu, uint64_t context_id, struct scope *scope);

/* Returns rc. */
int scope_leave(struct scope *scope, int rc);

uint64_t cuda_context_id(struct gpu *gpu);
void cuda_context_release(struct gpu *gpu);

/* What a VMM node of this GPU is made of. */
CUmemAllocationProp cuda_vmm_properties(struct gpu *gpu);

/* A backend's fill(): clears the next slice through backing->view. */
int cuda_clear_slice(struct backing *backing, struct error *err);

extern const struct gpu_ops cuda_gpu_ops;
extern const struct backend ipc_backend, vmm_backend;
