/* NVIDIA's runtime cannot start on the fake driver. These are the calls of it that our programs make. */
#include <cuda_runtime_api.h>
#include <string.h>

#include "tests/gpu/driver.h"

cudaError_t cudaIpcOpenMemHandle(void **devPtr, cudaIpcMemHandle_t handle, unsigned flags)
{
    CUipcMemHandle bytes;

    memcpy(&bytes, &handle, sizeof(bytes));
    device_make_current(0);
    return (cudaError_t)CU(cuIpcOpenMemHandle)((CUdeviceptr *)devPtr, bytes, flags);
}

cudaError_t cudaIpcCloseMemHandle(void *devPtr)
{
    return (cudaError_t)CU(cuIpcCloseMemHandle)((CUdeviceptr)devPtr);
}

cudaError_t cudaMemcpy(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind)
{
    MUST(kind == cudaMemcpyDeviceToHost);
    return (cudaError_t)CU(cuMemcpyDtoH)(dst, (CUdeviceptr)src, count);
}

cudaError_t cudaMemset(void *devPtr, int value, size_t count)
{
    return (cudaError_t)CU(cuMemsetD8)((CUdeviceptr)devPtr, (unsigned char)value, count);
}

cudaError_t cudaDeviceSynchronize(void)
{
    return (cudaError_t)CU(cuCtxSynchronize)();
}

cudaError_t cudaSetDevice(int device)
{
    device_make_current(device);
    return cudaSuccess;
}

cudaError_t cudaDeviceReset(void)
{
    device_reset(0);
    device_make_current(0);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total)
{
    return (cudaError_t)CU(cuMemGetInfo)(free, total);
}

cudaError_t cudaMalloc(void **devPtr, size_t size)
{
    return (cudaError_t)CU(cuMemAlloc)((CUdeviceptr *)devPtr, size);
}

cudaError_t cudaMallocPitch(void **devPtr, size_t *pitch, size_t width, size_t height)
{
    return (cudaError_t)CU(cuMemAllocPitch)((CUdeviceptr *)devPtr, pitch, width, height, 4);
}

cudaError_t cudaMallocManaged(void **devPtr, size_t size, unsigned flags)
{
    return (cudaError_t)CU(cuMemAllocManaged)((CUdeviceptr *)devPtr, size, flags);
}

cudaError_t cudaFree(void *devPtr)
{
    return (cudaError_t)CU(cuMemFree)((CUdeviceptr)devPtr);
}

cudaError_t cudaMallocArray(cudaArray_t *array, const struct cudaChannelFormatDesc *desc, size_t width, size_t height,
                            unsigned flags)
{
    const CUDA_ARRAY3D_DESCRIPTOR shape = {width, height, 0, CU_AD_FORMAT_FLOAT, 1, flags};

    MUST(desc->f == cudaChannelFormatKindFloat && desc->y == 0);
    return (cudaError_t)CU(cuArray3DCreate)((CUarray *)array, &shape);
}

cudaError_t cudaFreeArray(cudaArray_t array)
{
    return (cudaError_t)CU(cuArrayDestroy)((CUarray)array);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned flags)
{
    return (cudaError_t)CU(cuStreamCreate)(pStream, flags);
}

cudaError_t cudaMallocAsync(void **devPtr, size_t size, cudaStream_t hStream)
{
    return (cudaError_t)CU(cuMemAllocAsync)((CUdeviceptr *)devPtr, size, hStream);
}

cudaError_t cudaFreeAsync(void *devPtr, cudaStream_t hStream)
{
    return (cudaError_t)CU(cuMemFreeAsync)((CUdeviceptr)devPtr, hStream);
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream)
{
    return (cudaError_t)CU(cuMemsetD8Async)((CUdeviceptr)devPtr, (unsigned char)value, count, stream);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode)
{
    return (cudaError_t)CU(cuStreamBeginCapture)(stream, (CUstreamCaptureMode)mode);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *pGraph)
{
    return (cudaError_t)CU(cuStreamEndCapture)(stream, pGraph);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *pGraphExec, cudaGraph_t graph, unsigned long long flags)
{
    return (cudaError_t)CU(cuGraphInstantiateWithFlags)(pGraphExec, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream)
{
    return (cudaError_t)CU(cuGraphLaunch)(graphExec, stream);
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec)
{
    return (cudaError_t)CU(cuGraphExecDestroy)(graphExec);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph)
{
    return (cudaError_t)CU(cuGraphDestroy)(graph);
}

cudaError_t cudaDeviceGraphMemTrim(int device)
{
    return (cudaError_t)CU(cuDeviceGraphMemTrim)(device);
}
