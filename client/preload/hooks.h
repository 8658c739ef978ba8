/*
 * The driver's calls that this library replaces, and those that it only makes. This one table serves linking, dlsym and
 * cuGetProcAddress.
 *
 * A row is X(symbol, name, since, stream, parameters). cuGetProcAddress knows the call as `name`, and gives this form
 * of it from the version `since` on. `stream` says what a NULL stream means to it.
 */
#pragma once

#include <cuda.h>

#include "client/preload/nvml.h"

/* cuda.h has CUgraphNodeParams only from 12.2 on. This is the start of it. */
struct graph_node_parameters {
    CUgraphNodeType type;
    int reserved[3];
    union {
        CUDA_MEM_ALLOC_NODE_PARAMS alloc;
        CUdeviceptr freed;
    };
};

/* And it has these only from 12.4 and 12.1 on. */
struct CUgreenCtx_st;
#if CUDA_VERSION < 12010
CUresult cuCtxSetFlags(unsigned flags);
#endif

// clang-format off
#define CUDA_HOOKS(X)                                                                                                  \
    X(cuGetProcAddress, cuGetProcAddress, 11030, LEGACY, (const char *name, void **out, int version, cuuint64_t flags)) \
    X(cuGetProcAddress_v2, cuGetProcAddress, 12000, LEGACY,                                                            \
      (const char *name, void **out, int version, cuuint64_t flags, CUdriverProcAddressQueryResult *status))           \
                                                                                                                       \
    X(cuMemGetInfo_v2, cuMemGetInfo, 3020, LEGACY, (size_t *free_bytes, size_t *total))                                \
    X(cuDeviceTotalMem_v2, cuDeviceTotalMem, 3020, LEGACY, (size_t *total, CUdevice device))                           \
                                                                                                                       \
    X(cuMemAlloc_v2, cuMemAlloc, 3020, LEGACY, (CUdeviceptr *out, size_t size))                                        \
    X(cuMemAllocPitch_v2, cuMemAllocPitch, 3020, LEGACY,                                                               \
      (CUdeviceptr *out, size_t *pitch, size_t width, size_t height, unsigned element_size))                           \
    X(cuMemAllocManaged, cuMemAllocManaged, 6000, LEGACY, (CUdeviceptr *out, size_t size, unsigned flags))             \
    X(cuMemFree_v2, cuMemFree, 3020, LEGACY, (CUdeviceptr address))                                                    \
                                                                                                                       \
    X(cuMemGetAddressRange_v2, cuMemGetAddressRange, 3020, LEGACY,                                                     \
      (CUdeviceptr *base, size_t *size, CUdeviceptr address))                                                          \
    X(cuPointerGetAttribute, cuPointerGetAttribute, 4000, LEGACY,                                                      \
      (void *out, CUpointer_attribute attribute, CUdeviceptr address))                                                 \
    X(cuPointerGetAttributes, cuPointerGetAttributes, 7000, LEGACY,                                                    \
      (unsigned count, CUpointer_attribute *attributes, void **out, CUdeviceptr address))                              \
    X(cuPointerSetAttribute, cuPointerSetAttribute, 6000, LEGACY,                                                      \
      (const void *value, CUpointer_attribute attribute, CUdeviceptr address))                                         \
    X(cuIpcGetMemHandle, cuIpcGetMemHandle, 4010, LEGACY, (CUipcMemHandle *out, CUdeviceptr address))                  \
    X(cuIpcOpenMemHandle, cuIpcOpenMemHandle, 4010, LEGACY, (CUdeviceptr *out, CUipcMemHandle handle, unsigned flags)) \
    X(cuIpcOpenMemHandle_v2, cuIpcOpenMemHandle, 11000, LEGACY,                                                        \
      (CUdeviceptr *out, CUipcMemHandle handle, unsigned flags))                                                       \
    X(cuIpcCloseMemHandle, cuIpcCloseMemHandle, 4010, LEGACY, (CUdeviceptr address))                                   \
    X(cuCtxEnablePeerAccess, cuCtxEnablePeerAccess, 4000, LEGACY, (CUcontext owner, unsigned flags))                   \
    X(cuCtxFromGreenCtx, cuCtxFromGreenCtx, 12040, LEGACY, (CUcontext *out, struct CUgreenCtx_st *green))              \
                                                                                                                       \
    X(cuArrayCreate_v2, cuArrayCreate, 3020, LEGACY, (CUarray *out, const CUDA_ARRAY_DESCRIPTOR *shape))               \
    X(cuArray3DCreate_v2, cuArray3DCreate, 3020, LEGACY, (CUarray *out, const CUDA_ARRAY3D_DESCRIPTOR *shape))         \
    X(cuArrayDestroy, cuArrayDestroy, 2000, LEGACY, (CUarray array))                                                   \
    X(cuMipmappedArrayCreate, cuMipmappedArrayCreate, 5000, LEGACY,                                                    \
      (CUmipmappedArray *out, const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels))                                  \
    X(cuMipmappedArrayDestroy, cuMipmappedArrayDestroy, 5000, LEGACY, (CUmipmappedArray array))                        \
                                                                                                                       \
    X(cuMemCreate, cuMemCreate, 10020, LEGACY,                                                                         \
      (CUmemGenericAllocationHandle *out, size_t size, const CUmemAllocationProp *properties,                          \
       unsigned long long flags))                                                                                      \
    X(cuMemRelease, cuMemRelease, 10020, LEGACY, (CUmemGenericAllocationHandle handle))                                \
    X(cuMemRetainAllocationHandle, cuMemRetainAllocationHandle, 11000, LEGACY,                                         \
      (CUmemGenericAllocationHandle *out, void *address))                                                              \
    X(cuMemMap, cuMemMap, 10020, LEGACY,                                                                               \
      (CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,                           \
       unsigned long long flags))                                                                                      \
    X(cuMemUnmap, cuMemUnmap, 10020, LEGACY, (CUdeviceptr address, size_t size))                                       \
                                                                                                                       \
    X(cuMemAllocAsync, cuMemAllocAsync, 11020, LEGACY, (CUdeviceptr *out, size_t size, CUstream stream))               \
    X(cuMemAllocAsync_ptsz, cuMemAllocAsync, 11020, PER_THREAD, (CUdeviceptr *out, size_t size, CUstream stream))      \
    X(cuMemAllocFromPoolAsync, cuMemAllocFromPoolAsync, 11020, LEGACY,                                                 \
      (CUdeviceptr *out, size_t size, CUmemoryPool pool, CUstream stream))                                             \
    X(cuMemAllocFromPoolAsync_ptsz, cuMemAllocFromPoolAsync, 11020, PER_THREAD,                                        \
      (CUdeviceptr *out, size_t size, CUmemoryPool pool, CUstream stream))                                             \
    X(cuMemFreeAsync, cuMemFreeAsync, 11020, LEGACY, (CUdeviceptr address, CUstream stream))                           \
    X(cuMemFreeAsync_ptsz, cuMemFreeAsync, 11020, PER_THREAD, (CUdeviceptr address, CUstream stream))                  \
    X(cuMemPoolCreate, cuMemPoolCreate, 11020, LEGACY, (CUmemoryPool *out, const CUmemPoolProps *properties))          \
    X(cuMemPoolDestroy, cuMemPoolDestroy, 11020, LEGACY, (CUmemoryPool pool))                                          \
    X(cuMemPoolTrimTo, cuMemPoolTrimTo, 11020, LEGACY, (CUmemoryPool pool, size_t kept))                               \
    X(cuDeviceGetDefaultMemPool, cuDeviceGetDefaultMemPool, 11020, LEGACY, (CUmemoryPool *out, CUdevice device))       \
    X(cuDeviceGetMemPool, cuDeviceGetMemPool, 11020, LEGACY, (CUmemoryPool *out, CUdevice device))                     \
    X(cuMemGetDefaultMemPool, cuMemGetDefaultMemPool, 13000, LEGACY,                                                   \
      (CUmemoryPool *out, CUmemLocation *location, CUmemAllocationType type))                                          \
    X(cuMemGetMemPool, cuMemGetMemPool, 13000, LEGACY,                                                                 \
      (CUmemoryPool *out, CUmemLocation *location, CUmemAllocationType type))                                          \
                                                                                                                       \
    X(cuGraphAddMemAllocNode, cuGraphAddMemAllocNode, 11040, LEGACY,                                                   \
      (CUgraphNode *out, CUgraph graph, const CUgraphNode *after, size_t n_after,                                      \
       CUDA_MEM_ALLOC_NODE_PARAMS *parameters))                                                                        \
    X(cuGraphAddMemFreeNode, cuGraphAddMemFreeNode, 11040, LEGACY,                                                     \
      (CUgraphNode *out, CUgraph graph, const CUgraphNode *after, size_t n_after, CUdeviceptr address))                \
    X(cuGraphAddNode, cuGraphAddNode, 12020, LEGACY,                                                                   \
      (CUgraphNode *out, CUgraph graph, const CUgraphNode *after, size_t n_after,                                      \
       struct graph_node_parameters *parameters))                                                                      \
    X(cuGraphAddNode_v2, cuGraphAddNode, 12030, LEGACY,                                                                \
      (CUgraphNode *out, CUgraph graph, const CUgraphNode *after, const void *edges, size_t n_after,                   \
       struct graph_node_parameters *parameters))                                                                      \
    X(cuDeviceGraphMemTrim, cuDeviceGraphMemTrim, 11040, LEGACY, (CUdevice device))                                    \
                                                                                                                       \
    X(cuCtxDestroy, cuCtxDestroy, 2000, LEGACY, (CUcontext context))                                                   \
    X(cuCtxDestroy_v2, cuCtxDestroy, 4000, LEGACY, (CUcontext context))                                                \
    X(cuCtxDetach, cuCtxDetach, 2000, LEGACY, (CUcontext context))                                                     \
    X(cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease, 7000, LEGACY, (CUdevice device))                           \
    X(cuDevicePrimaryCtxRelease_v2, cuDevicePrimaryCtxRelease, 11000, LEGACY, (CUdevice device))                       \
    X(cuDevicePrimaryCtxReset, cuDevicePrimaryCtxReset, 7000, LEGACY, (CUdevice device))                               \
    X(cuDevicePrimaryCtxReset_v2, cuDevicePrimaryCtxReset, 11000, LEGACY, (CUdevice device))

/* X(symbol, parameters) */
#define NVML_HOOKS(X)                                                                                                  \
    X(nvmlDeviceGetMemoryInfo, (nvml_device device, struct nvml_memory *out))                                          \
    X(nvmlDeviceGetMemoryInfo_v2, (nvml_device device, struct nvml_memory_v2 *out))

/* What the hooks call besides the functions that they replace. X(symbol, parameters) */
#define CUDA_CALLS(X)                                                                                                  \
    X(cuDeviceGet, (CUdevice *device, int ordinal))                                                                    \
    X(cuDeviceGetUuid_v2, (CUuuid *uuid, CUdevice device))                                                             \
    X(cuDeviceCanAccessPeer, (int *can, CUdevice device, CUdevice peer))                                               \
    X(cuDeviceGetGraphMemAttribute, (CUdevice device, CUgraphMem_attribute attribute, void *value))                    \
    X(cuDevicePrimaryCtxGetState, (CUdevice device, unsigned *flags, int *active))                                     \
    X(cuDevicePrimaryCtxRetain, (CUcontext *context, CUdevice device))                                                 \
    X(cuCtxGetCurrent, (CUcontext *context))                                                                           \
    X(cuCtxGetDevice, (CUdevice *device))                                                                              \
    X(cuCtxGetFlags, (unsigned *flags))                                                                                \
    X(cuCtxSetFlags, (unsigned flags))                                                                                 \
    X(cuCtxSynchronize, (void))                                                                                        \
    X(cuCtxPushCurrent_v2, (CUcontext context))                                                                        \
    X(cuCtxPopCurrent_v2, (CUcontext *context))                                                                        \
    X(cuStreamGetCtx, (CUstream stream, CUcontext *context))                                                           \
    X(cuStreamIsCapturing, (CUstream stream, CUstreamCaptureStatus *status))                                           \
    X(cuStreamSynchronize, (CUstream stream))                                                                          \
    X(cuThreadExchangeStreamCaptureMode, (CUstreamCaptureMode *mode))                                                  \
    X(cuMemPoolGetAttribute, (CUmemoryPool pool, CUmemPool_attribute attribute, void *value))

#define NVML_CALLS(X)                                                                                                  \
    X(nvmlDeviceGetUUID, (nvml_device device, char *text, unsigned size))
// clang-format on

/* Each symbol gets an index and a type. A hook is defined as hook_SYMBOL, and exported as SYMBOL. */
#define INDEX(symbol, ...) CALL_##symbol,
enum call_index {
    CUDA_HOOKS(INDEX) NVML_HOOKS(INDEX) CUDA_CALLS(INDEX) NVML_CALLS(INDEX) CALL_COUNT
};
#undef INDEX

#define EXPORTED __attribute__((visibility("default")))
#define CUDA_HOOK(symbol, name, since, stream, parameters)                                                             \
    typedef CUresult symbol##_call parameters;                                                                         \
    EXPORTED symbol##_call hook_##symbol __asm__(#symbol);
#define NVML_HOOK(symbol, parameters)                                                                                  \
    typedef nvml_result symbol##_call parameters;                                                                      \
    EXPORTED symbol##_call hook_##symbol __asm__(#symbol);
#define CUDA_CALL_TYPE(symbol, parameters) typedef CUresult symbol##_call parameters;
#define NVML_CALL_TYPE(symbol, parameters) typedef nvml_result symbol##_call parameters;
CUDA_HOOKS(CUDA_HOOK)
NVML_HOOKS(NVML_HOOK)
CUDA_CALLS(CUDA_CALL_TYPE)
NVML_CALLS(NVML_CALL_TYPE)
#undef CUDA_HOOK
#undef NVML_HOOK
#undef CUDA_CALL_TYPE
#undef NVML_CALL_TYPE

extern void *_Atomic real_calls[CALL_COUNT];

/* Never NULL: for a function that the driver lacks, it gives one that fails. */
void *real_call_find(enum call_index index);

static inline void *real_call(enum call_index index)
{
    void *known = real_calls[index];

    return known ? known : real_call_find(index);
}

/* The driver's own function. */
#define REAL(symbol) ((symbol##_call *)real_call(CALL_##symbol))
