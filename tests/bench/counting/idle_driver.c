/* Stands for libcuda.so.1, and does nothing: it has one GPU, and only hands out addresses, the last one freed first. */
#include "client/preload/hooks.h"
#include "common/base.h"

#define DRIVER(symbol, ...)                                                                                            \
    EXPORTED CUresult idle_##symbol(__VA_ARGS__) __asm__(#symbol);                                                     \
    CUresult idle_##symbol(__VA_ARGS__)

enum {
    MAX_FREED = 1 << 20,
    SPACING = 4096
};

static CUdeviceptr freed[MAX_FREED], last = UINT64_C(0x7f0000000000);
static size_t n_freed;

DRIVER(cuMemAlloc_v2, CUdeviceptr *out, size_t size)
{
    (void)size;
    *out = n_freed > 0 ? freed[--n_freed] : (last += SPACING);
    return CUDA_SUCCESS;
}

DRIVER(cuMemFree_v2, CUdeviceptr address)
{
    freed[n_freed++] = address;
    return CUDA_SUCCESS;
}

DRIVER(cuCtxGetCurrent, CUcontext *out)
{
    *out = (CUcontext)freed;
    return CUDA_SUCCESS;
}

DRIVER(cuCtxGetDevice, CUdevice *out)
{
    *out = 0;
    return CUDA_SUCCESS;
}

/* That of the fake driver's first GPU, which the daemon serves. */
DRIVER(cuDeviceGetUuid_v2, CUuuid *out, CUdevice device)
{
    (void)device;
    for (size_t i = 0; i < sizeof(out->bytes); i++)
        out->bytes[i] = (char)0xf0;
    return CUDA_SUCCESS;
}

DRIVER(cuDeviceTotalMem_v2, size_t *out, CUdevice device)
{
    (void)device;
    *out = 80 * GIB;
    return CUDA_SUCCESS;
}

DRIVER(cuMemGetInfo_v2, size_t *free_bytes, size_t *total)
{
    *free_bytes = *total = 80 * GIB;
    return CUDA_SUCCESS;
}
