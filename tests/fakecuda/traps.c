/* A real driver keeps these names for older ABIs, so that a dlsym without the _v2 succeeds and then misbehaves. */
#include "tests/fakecuda/call.h"
#include "tests/fakecuda/machine.h"

static CUresult spring(const char *name)
{
    pthread_mutex_lock(&driver_lock);
    if (!machine_join())
        fatal("%s is an old ABI; ask for its _v2", name);
    misuse("%s is an old ABI; ask for its _v2", name);
    pthread_mutex_unlock(&driver_lock);
    return CUDA_ERROR_INVALID_CONTEXT;
}

#define TRAP(name)                                                                                                     \
    FAKECUDA_API CUresult trap_##name(void) __asm__(#name);                                                            \
    CUresult trap_##name(void)                                                                                         \
    {                                                                                                                  \
        return spring(#name);                                                                                          \
    }

TRAP(cuArray3DCreate)
TRAP(cuArrayCreate)
TRAP(cuCtxCreate)
TRAP(cuCtxPopCurrent)
TRAP(cuCtxPushCurrent)
TRAP(cuDeviceGetUuid)
TRAP(cuDeviceTotalMem)
TRAP(cuEventDestroy)
TRAP(cuMemAlloc)
TRAP(cuMemAllocHost)
TRAP(cuMemAllocPitch)
TRAP(cuMemFree)
TRAP(cuMemGetAddressRange)
TRAP(cuMemGetInfo)
TRAP(cuMemHostGetDevicePointer)
TRAP(cuMemHostRegister)
TRAP(cuMemcpy2DAsync)
TRAP(cuMemcpyDtoD)
TRAP(cuMemcpyDtoDAsync)
TRAP(cuMemcpyDtoH)
TRAP(cuMemcpyDtoHAsync)
TRAP(cuMemcpyHtoD)
TRAP(cuMemcpyHtoDAsync)
TRAP(cuMemsetD8)
TRAP(cuStreamBeginCapture)
TRAP(cuStreamBeginCapture_ptsz)
TRAP(cuStreamDestroy)
TRAP(cuStreamWaitValue32)
TRAP(cuStreamWaitValue32_ptsz)
TRAP(cuStreamWriteValue32)
TRAP(cuStreamWriteValue32_ptsz)
