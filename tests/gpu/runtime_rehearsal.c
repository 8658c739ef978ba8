/* NVIDIA's runtime cannot start on the fake driver. These are the few calls of it that runtime_open.c makes. */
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
