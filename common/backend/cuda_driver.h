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
    X(cuDeviceGetAttribute) X(cuDeviceGetPCIBusId) X(cuDeviceCanAccessPeer)                                            \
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
    X(cuStreamGetCtx) X(cuStreamWaitEvent) X(cuStreamAddCallback)                                                      \
    X(cuEventCreate) X(cuEventRecord) X(cuEventQuery) X(cuEventSynchronize) X(cuEventDestroy_v2)
// clang-format on

struct cuda_functions {
#define DECLARE(name) __typeof__(name) *(name);
    CUDA_FUNCTIONS(DECLARE)
#undef DECLARE
    CUresult (*cuCtxRecordEvent)(CUcontext context, CUevent event); /* NULL before driver 555 */
};

/* Filled in before any struct gpu exists. */
extern struct cuda_functions cuda;

enum {
    MAX_PEERS = 127 /* the largest NVLink domain has 72 GPUs */
};

struct cuda_gpu {
    struct gpu gpu;
    CUdevice device;
    bool has_rdma;             /* for VMM memory */
    CUdevice peers[MAX_PEERS]; /* the GPUs whose kernels can reach this one's memory */
    unsigned n_peers;

    pthread_mutex_t retain_lock;
    _Atomic(CUcontext) context;  /* the primary one; NULL until retained */
    _Atomic uint64_t context_id; /* as last seen */
};

static inline struct cuda_gpu *cuda_gpu_of(struct gpu *gpu)
{
    return container_of(gpu, struct cuda_gpu, gpu);
}

/* 0 for CUDA_SUCCESS. Else GPUPOOL_E_NO_MEMORY or GPUPOOL_E_DRIVER, with the driver's name for the error. */
int cuda_status(CUresult result, const char *function, struct error *err);
#define CUDA_CALL(err, function, ...) cuda_status(cuda.function(__VA_ARGS__), #function, err)

/* Brackets every use of the driver. Entering fails once the process is exiting. */
int driver_enter(struct error *err);
int driver_leave(int rc); /* returns rc */

int gpu_of_device(CUdevice device, struct gpu **out, struct error *err);

/* The time for which a context is this thread's current one. */
struct scope {
    bool entered, pushed, relaxed;
    CUstreamCaptureMode mode;
};

/* In relaxed capture mode. With an id of 0, it leaves the thread's context as it is. */
int scope_enter(const struct gpu_context *context, struct scope *scope, struct error *err);

/* For calls that no capture mode forbids, which saves two calls. */
int scope_enter_quickly(const struct gpu_context *context, struct scope *scope, struct error *err);

/* Enters the working context of the GPU, and says which that is. */
int scope_enter_gpu(struct gpu *gpu, struct gpu_context *out, struct scope *scope, struct error *err);

/* For freeing. Enters only if the context still exists: what belonged to one that was reset is gone already. */
bool scope_enter_to_free(const struct gpu_context *context, struct scope *scope);

/* Returns rc. */
int scope_leave(struct scope *scope, int rc);

/* These are operations of struct gpu_ops. */
int cuda_primary_context(struct gpu *gpu, bool create, struct gpu_context *out, struct error *err);
uint64_t cuda_primary_id(struct gpu *gpu);
void cuda_primary_release(struct gpu *gpu);
int cuda_current_context(struct gpu_context *out, struct error *err);
int cuda_working_context(struct gpu *gpu, struct gpu_context *out, struct error *err);

/* Fills in all that is known of a context, from its handle. */
int cuda_describe_context(CUcontext handle, struct gpu_context *out, struct error *err);

static inline bool context_was_reset(const struct gpu_context *context)
{
    return context->primary && cuda_primary_id(context->gpu) != context->id;
}

/* Whether a call failed only because the thread has no context, or a dead one. */
static inline bool lacks_context(CUresult result)
{
    return result == CUDA_ERROR_INVALID_CONTEXT || result == CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

/* What a VMM node of this GPU is made of. */
CUmemAllocationProp cuda_vmm_properties(struct gpu *gpu);

/* A backend's fill(): clears the next slice through backing->view. */
int cuda_clear_slice(struct backing *backing, struct error *err);

extern const struct gpu_ops cuda_gpu_ops;
extern const struct backend ipc_backend, vmm_backend;
